"""A sequence classifier in a policy's place: one score for each sample, on the fast path or the plain one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from grpo.models.architectures import head_modules
from grpo.models.forwards import replaced
from grpo.models.hardware import Precision
from grpo.models.mixing.interface import Mixing
from grpo.models.packing import MicroBatch, model_inputs, padded, scored_tokens
from grpo.models.policy import Policy
from grpo.models.scores import ClassifierScores
from grpo.models.truncation import Truncation
from grpo.models.vision.interface import Vision
from grpo.records import Sample


class ClassifierPolicy(Policy):
    """Gives each sample the score that the classifier's own forward pass gives its `model_inputs`, alone.

    The fast path serves decoders, whose layer `score` reads the last token that is not the pad id.
    """

    must_be_causal = False

    def __init__(self, model: Any, precision: Precision = "fp32", vision: Vision | None = None) -> None:
        super().__init__(model, precision, vision)
        head = [layer for part in head_modules(self.language_model).values() for layer in part.modules()]
        self._last_layers = [layer for layer in head if type(layer) is nn.Linear and layer.out_features == 1]
        self._shows_states = False

    @property
    def head_chunk_bytes(self) -> int:
        return 0

    def head_chunks(self, batch: MicroBatch) -> int:
        return 1

    def tree_obstacle(self) -> str | None:
        if list(head_modules(self.language_model)) != ["score"]:
            return "it is not a decoder with one layer for a head"
        return super().tree_obstacle()

    @contextmanager
    def running(self) -> Iterator[None]:
        last = _unchanged if self._shows_states else in_fp32
        with super().running(), replaced({layer: partial(last, layer) for layer in self._last_layers}):
            yield

    def forward(
        self,
        batch: MicroBatch,
        temperature: float = 1.0,
        head_chunks: int | None = None,
        truncation: Truncation | None = None,
        mixing: Mixing | None = None,
        least_samples: int = 0,
    ) -> ClassifierScores:
        """The score of each sample whose mask is on anywhere. The options of a language model's head do not apply."""
        with self.running():
            scores = self._on_tree(batch, mixing) if self.fast else self._one_by_one(padded(batch, least_samples))
        return ClassifierScores(scores, torch.zeros_like(scores))

    def probed(self, batch: MicroBatch) -> Tensor:
        """The states that the head reads. A few scores would hide a fault, and those of a head of zeros any fault.

        The first sample is made to end in padding, so that the place of its state is checked too.
        """
        first, *others = batch.samples
        pad = self.text_config.pad_token_id
        if pad is not None:
            first = replace(first, ids=np.concatenate([first.ids[:-2], [pad, 0]]).astype(np.int32))
        self._shows_states = True
        try:
            return self(MicroBatch(batch.indices, [first, *others])).logprobs
        finally:
            self._shows_states = False

    def _on_tree(self, batch: MicroBatch, mixing: Mixing | None) -> Tensor:
        tree = batch.tree
        hidden = self.tree_states(batch, tree, mixing)
        paths = zip(tree.paths, batch.samples, strict=True)
        places = [path[self._place_read(sample)] for path, sample in paths if scored_tokens(sample)]
        # Unlike `index_select`, this sums the gradients of a shared token in a fixed order on a GPU too.
        rows = nn.functional.embedding(self.indices(places), hidden)
        return self.language_model.score(rows).flatten().clone()  # FSDP warns of a result that is a view

    def _place_read(self, sample: Sample) -> int:
        is_text = model_inputs(sample) != self.text_config.pad_token_id
        return int(np.flatnonzero(is_text).max(initial=0))

    def _one_by_one(self, batch: MicroBatch) -> Tensor:
        scores = []
        for sample in batch.samples:
            ids = self.indices(model_inputs(sample))[None]
            inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            if getattr(self.text_config, "use_cache", False):  # a recomputed layer would add to it again
                inputs["use_cache"] = False
            if sample.token_types is not None:
                inputs["token_type_ids"] = self.indices(sample.token_types)[None]
            score = self.language_model(**inputs).logits.flatten().float()
            scores.append(score if scored_tokens(sample) else score[:0])
        return torch.cat(scores)


def in_fp32(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """A classifier's last layer, computed in fp32. bf16 has so few values that scores would tie."""
    bias = None if layer.bias is None else layer.bias.float()
    return nn.functional.linear(inputs.float(), layer.weight.float(), bias)


def _unchanged(_layer: nn.Linear, inputs: Tensor) -> Tensor:
    return inputs.float()
