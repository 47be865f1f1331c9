"""A causal language model as a policy: the log-probs of given tokens, on the fast path or the plain one."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from grpo.models.attention.interface import IMPLEMENTATION, Attend, attention_dtype, capped
from grpo.models.compiler import Compiler, compiled, eager
from grpo.models.forwards import Forwards, replaced
from grpo.models.fused import fused_layers
from grpo.models.hardware import DTYPES, Precision
from grpo.models.kernels import Kernels
from grpo.models.packing import MicroBatch
from grpo.models.plain import score_plainly
from grpo.models.quantization import keep_trainable_layout, quantized_forwards, quantized_layers
from grpo.models.rope import rope_switch
from grpo.models.scores import Scores, Scoring, joined
from grpo.models.transfers import upload
from grpo.models.truncation import Truncation
from grpo.models.vision.interface import Vision


class Policy(torch.nn.Module):
    """Wraps a transformers or PEFT model, which stays in eval mode: dropout would part learner from sampler.

    `fast` and `kernels` are off until `parity.choose_path` has shown that they give the model's own results.
    """

    def __init__(self, model: Any, precision: Precision = "fp32", vision: Vision | None = None) -> None:
        super().__init__()
        self.model = model.eval()
        self.vision = vision
        self.compute_dtype = DTYPES[precision]
        self.text_config = self.config = model.config.get_text_config()  # Accelerate sizes ZeRO's buffers by `config`
        self.rope_switch = rope_switch(model.config)
        self.fast = False
        self.kernels = Kernels()
        self.quantized = quantized_layers(model)
        keep_trainable_layout(self.quantized)
        self._fused: dict[Compiler, Forwards] = {one: fused_layers(model, one) for one in (eager, compiled)}

    @property
    def language_model(self) -> Any:
        """The transformers model. An adapter's layers are inside it."""
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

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
    def cache_bytes_per_token(self) -> int:
        config = self.text_config
        heads = getattr(config, "num_attention_heads", None) or 1
        width = getattr(config, "head_dim", None) or config.hidden_size // heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        itemsize = attention_dtype(self.device, self.compute_dtype).itemsize
        return 2 * config.num_hidden_layers * kv_heads * width * itemsize

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds every pass, and a backward pass that recomputes layers. Outside it the model is as loaded."""
        own = self.text_config._attn_implementation
        if self.model.training:
            self.model.eval()
        try:
            self.text_config._attn_implementation = IMPLEMENTATION if self.fast else own
            fused = self._fused[self.kernels.compiler] if self.fast and self.kernels.fused_layers else {}
            with replaced({**fused, **quantized_forwards(self.quantized, self.compute_dtype)}):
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

    def hidden_states(self, ids: Any, positions: Any, attend: Attend) -> Tensor:
        """[T] ids and positions to [T, hidden]."""
        ids = self.indices(ids)[None]
        positions = self.indices(positions)[None]
        backbone = self.language_model.base_model
        return backbone(input_ids=ids, position_ids=positions, use_cache=False, attend=attend)[0][0]

    def logits(self, hidden: Tensor) -> Tensor:
        """The output head, and what models do to its result: Cohere and Granite scale it, Gemma 2 caps it."""
        config = self.text_config
        logits = self.language_model.get_output_embeddings()(hidden)
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        return capped(logits if scale == 1 else logits * scale, getattr(config, "final_logit_softcapping", None))

    def forward(
        self,
        batch: MicroBatch,
        temperature: float = 1.0,
        head_chunks: int | None = None,
        truncation: Truncation | None = None,
    ) -> Scores:
        """The log-prob and entropy at each token whose mask is on.

        `head_chunks` fixes how many times the head is called, for ranks that must keep in step.
        `truncation` adds `log_kept` to the scores, and changes nothing else.
        """
        scoring = partial(Scoring, temperature=temperature, truncation=truncation)
        with self.running():
            if self.fast:
                return joined(self._score_tree(batch, scoring, head_chunks))
            return joined(score_plainly(self, batch, scoring, head_chunks))

    def _score_tree(
        self, batch: MicroBatch, make_scoring: Callable[..., Scoring], head_chunks: int | None
    ) -> list[Scores]:
        tree = batch.tree
        attend = self.kernels.tree_attention(tree, np.arange(len(tree.ids)), self.device)
        hidden = self.hidden_states(tree.ids, tree.positions, attend)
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
