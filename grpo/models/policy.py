"""A causal language model as a policy: the log-probs of given tokens, on the fast path or the plain one."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from grpo.models.attention.interface import attention_dtype
from grpo.models.compiler import Compiler, compiled, eager
from grpo.models.experts.mixture import Mixture
from grpo.models.forwards import Forwards, replaced
from grpo.models.fused import fused_layers
from grpo.models.hardware import DTYPES, Precision
from grpo.models.head import Head
from grpo.models.inputs import Context, tree_inputs
from grpo.models.kernels import Kernels
from grpo.models.mixing.interface import IMPLEMENTATION, Mixing, mixing_by
from grpo.models.mixing.layers import MixingLayers
from grpo.models.mixing.tree import TreeRecurrence
from grpo.models.packing import MicroBatch, TokenTree, model_inputs, padded
from grpo.models.plain.scoring import score_plainly
from grpo.models.positions import Positions
from grpo.models.quantization import keep_trainable_layout, quantized_forwards, quantized_layers
from grpo.models.rope import rope_switch
from grpo.models.scores import Scores, Scoring, joined
from grpo.models.survey import Survey
from grpo.models.transfers import upload
from grpo.models.truncation import Truncation
from grpo.models.vision.interface import Vision
from grpo.records import Image, Sample


class Policy(torch.nn.Module):
    """Wraps a transformers or PEFT model, which stays in eval mode: dropout would part learner from sampler.

    `fast` and `kernels` are off until `parity.choose_path` has shown that they give the model's own results.
    """

    must_be_causal = True

    def __init__(self, model: Any, precision: Precision = "fp32", vision: Vision | None = None) -> None:
        super().__init__()
        self.model = model
        self.language_model.use_kernels = False  # the Hub's, for a model in eval mode, may have no backward pass
        model.eval()
        self.vision = vision
        self.compute_dtype = DTYPES[precision]
        self.text_config = self.config = model.config.get_text_config()  # Accelerate sizes ZeRO's buffers by `config`
        self.sizes = _main_stack(self.text_config)  # for estimates of memory
        self.rope_switch = rope_switch(model.config)
        self.fast = False
        self.kernels = Kernels()
        self.quantized = quantized_layers(model)
        keep_trainable_layout(self.quantized)
        self.mixing_layers = MixingLayers(model)
        self._head = Head(self.language_model)
        self._positions = Positions(self.text_model)
        self._survey: Survey | None = None
        self.experts = Mixture(model)
        self._fused: dict[Compiler, Forwards] = {one: fused_layers(model, one) for one in (eager, compiled)}

    @property
    def language_model(self) -> Any:
        """The transformers model. An adapter's layers are inside it."""
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    @property
    def text_model(self) -> Any:
        """The part between the embeddings and the head. A multimodal model has its towers beside it."""
        model = self.language_model
        if model.config is not self.text_config:
            return model.get_decoder()
        if model.base_model is not model:
            return model.base_model
        # Taken from a multimodal checkpoint, a model may name as its base a part that it lacks.
        return next((part for part in model.children() if isinstance(part, PreTrainedModel)), model)

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def has_fused_layers(self) -> bool:
        return bool(self._fused[eager])

    @property
    def head_chunk_bytes(self) -> int:
        """The size of the logits that exist at once."""
        return 2**28 if self.device.type == "cpu" else 2**30

    def head_chunks(self, batch: MicroBatch) -> int:
        size = batch.scored_tokens * self.text_config.vocab_size * self.compute_dtype.itemsize
        return max(1, math.ceil(size / self.head_chunk_bytes))

    @property
    def survey(self) -> Survey:
        """What the fast path finds in the model."""
        return self._survey or self.take_survey()

    def tree_obstacle(self) -> str | None:
        """Why the fast path cannot serve the model, if its parts say so."""
        return self.mixing_layers.obstacle(self.text_config)

    def take_survey(self) -> Survey:
        """Makes the survey, in a pass over two tokens, which all ranks make together."""
        survey = Survey()
        with self.using(Kernels()):
            self.read(np.zeros(3, np.int32), Mixing(survey.attend, survey.recur))
        self._survey = survey
        return survey

    @torch.no_grad()
    def read(self, ids: Any, mixing: Mixing) -> None:
        """A pass over one sequence, for a `mixing` that takes notes.

        It is a whole call of the policy. Outside one, ZeRO-3 does not gather a weight that a layer reads of its child.
        """
        sample = Sample(ids, loss_mask=np.arange(len(ids)) == len(ids) - 1)
        self(MicroBatch([0], [sample]), mixing=mixing)

    @property
    def cache_bytes_per_token(self) -> int:
        """The size of a token's keys and values. On the plain path it is an estimate from the config."""
        numbers = self.survey.cached_per_token if self.fast else _cached_per_token(self.sizes)
        return max(numbers, 1) * attention_dtype(self.device, self.compute_dtype).itemsize

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds every pass, and a backward pass that recomputes layers. Outside it the model is as loaded."""
        own = self.text_config._attn_implementation
        if self.model.training:
            self.model.eval()
        try:
            self.text_config._attn_implementation = IMPLEMENTATION if self.fast else own
            fused = self._fused[self.kernels.compiler] if self.fast and self.kernels.fused_layers else {}
            # The packages' kernels round fp32 products, which would blur the check at start-up.
            uses_packages = self.kernels.recurrent_packages if self.fast else self.compute_dtype != torch.float32
            mixing = self.mixing_layers.forwards(self.fast, uses_packages)
            experts = self.experts.forwards(self.compute_dtype)
            quantized = quantized_forwards(self.quantized, self.compute_dtype)
            with replaced({**fused, **mixing, **experts, **quantized}):
                yield
        finally:
            self.text_config._attn_implementation = own

    @contextmanager
    def using(self, kernels: Kernels) -> Iterator[None]:
        own = self.kernels
        self.kernels = kernels
        try:
            yield
        finally:
            self.kernels = own

    def hidden_states(self, ids: Any, positions: Any, mixing: Mixing, images: Sequence[Image] = ()) -> Tensor:
        """A row of [T] ids, with [axes, T] positions and the images that have places in it, to [T, hidden]."""
        ids = self.indices(ids)[None]
        positions = self.indices(positions)
        position_ids = self._positions.position_ids(ids[0], positions, mixing.recur)
        inputs = self.vision.text_inputs(ids, images) if self.vision else {"input_ids": ids}
        with mixing_by(mixing), replaced(self._positions.forwards(positions)):
            return self.text_model(**inputs, position_ids=position_ids, use_cache=False)[0][0]

    def logits(self, hidden: Tensor) -> Tensor:
        """[N, hidden] to [N, vocabulary]."""
        return self._head(hidden)

    def forward(
        self,
        batch: MicroBatch,
        temperature: float = 1.0,
        head_chunks: int | None = None,
        truncation: Truncation | None = None,
        mixing: Mixing | None = None,
        least_samples: int = 0,
    ) -> Scores:
        """The log-prob and entropy at each token whose mask is on.

        `head_chunks` fixes how many times the head is called, for ranks that must keep in step.
        For them too, the plain path, which calls the layers for each sample, adds padding up to `least_samples`.
        `truncation` adds `log_kept` to the scores, and changes nothing else. `mixing` replaces the tree's own.
        """
        scoring = partial(Scoring, temperature=temperature, truncation=truncation)
        with self.running():
            if self.fast:
                return joined(self._score_tree(batch, scoring, head_chunks, mixing))
            return joined(score_plainly(self, padded(batch, least_samples), scoring, head_chunks))

    def probed(self, batch: MicroBatch) -> Tensor:
        """The numbers by which the check at start-up compares the two paths."""
        return self(batch).logprobs

    def tree_states(self, batch: MicroBatch, tree: TokenTree, mixing: Mixing | None) -> Tensor:
        """[T, hidden], the last hidden state of each token in the batch's tree."""
        queries = np.arange(len(tree.ids))
        contexts = [Context(model_inputs(sample), sample.images) for sample in batch.samples]
        inputs = tree_inputs(tree, contexts, queries, self.vision)
        mixing = mixing or Mixing(
            attend=self.kernels.tree_attention(inputs.tree, queries, self.device),
            recur=TreeRecurrence(tree, queries, self.device),
        )
        return self.hidden_states(inputs.ids, inputs.positions, mixing, inputs.images)

    def _score_tree(
        self, batch: MicroBatch, make_scoring: Callable[..., Scoring], head_chunks: int | None, mixing: Mixing | None
    ) -> list[Scores]:
        tree = batch.tree
        hidden = self.tree_states(batch, tree, mixing)
        # A token is predicted at the place of the one before it.
        places = np.concatenate(
            [path[sample.loss_mask[1:]] for path, sample in zip(tree.paths, batch.samples, strict=True)]
        )
        targets = np.concatenate([sample.ids[sample.loss_mask] for sample in batch.samples])
        chunks = head_chunks or self.head_chunks(batch)

        def score(rows: Tensor, scoring: Scoring) -> Scores:
            return scoring(self.logits(rows))

        # Unlike `index_select`, this sums the gradients of a shared token in a fixed order on a GPU too.
        rows = torch.nn.functional.embedding(self.indices(places), hidden).tensor_split(chunks)
        scorings = [
            make_scoring(ids, compiler=self.kernels.compiler) for ids in self.indices(targets).tensor_split(chunks)
        ]
        # A chunk's logits are freed at once and made again in the backward pass, which starts with the last chunk.
        *earlier, last = zip(rows, scorings, strict=True)
        return [checkpoint(score, *chunk, use_reentrant=False) for chunk in earlier] + [score(*last)]

    def indices(self, values: Any) -> Tensor:
        return upload(values, self.device, torch.long)


def _cached_per_token(config: Any) -> int:
    """The numbers in a token's keys and values, if every layer has them."""
    layers = config.per_layer_config if config.is_heterogeneous else [config] * config.num_hidden_layers
    total = 0
    for layer in layers:
        heads = getattr(layer, "num_attention_heads", None) or 1
        width = getattr(layer, "head_dim", None) or layer.hidden_size // heads
        kv_heads = getattr(layer, "num_key_value_heads", None) or heads
        total += 2 * kv_heads * width
    return total


def _main_stack(config: Any) -> Any:
    """The config that has the layers' sizes. A model of several stacks has one for each, and this is the deepest."""
    if hasattr(config, "num_hidden_layers") or not config.sub_configs:
        return config
    return max((getattr(config, name) for name in config.sub_configs), key=lambda stack: stack.num_hidden_layers)
