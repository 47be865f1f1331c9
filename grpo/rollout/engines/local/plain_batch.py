"""One batch of requests on the plain path, and the ways in which prompts of different lengths can share it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from grpo.models.plain.chunked_pass import head_reading
from grpo.models.plain.placeholders import embedding_escaped_ids, escape_placeholders
from grpo.models.policy import Policy
from grpo.rollout.engines.local.request_state import RequestState
from grpo.rollout.engines.local.sampling import extend

ImageInputs = Mapping[str, Tensor]  # what shows one context's images to the model


@dataclass(frozen=True)
class Batching:
    """How the plain path decodes a model. The first way is the fastest, and each later one asks less of the model."""

    is_padded: bool = False  # shorter contexts are padded on the left; else longer ones are read on, a token a step
    is_cached: bool = True  # through `generate`, which knows the model's own cache; else each step reads all again
    is_alone: bool = False  # one request at a time


class PlainBatch:
    """Requests that are extended together, a column of tokens at a time. They share a distribution.

    Prefill reads the first `width` columns. Without padding that is the shortest context, and a row with more is fed
    the rest while the others sample. No row then holds anything but its own tokens, at their own positions.
    """

    def __init__(self, policy: Policy, batching: Batching, requests: Sequence[RequestState]) -> None:
        self._policy = policy
        self._batching = batching
        self._requests = requests
        lengths = [len(request.context) for request in requests]
        self._width = max(lengths) if batching.is_padded else min(lengths)
        self._steps_taken = 0

    @property
    def tokens_computed(self) -> int:
        """The tokens that were read for requests that needed them."""
        columns = self._width + self._steps_taken - 1
        return sum(min(len(one.context) + max(len(one.ids_past_context) - 1, 0), columns) for one in self._requests)

    @torch.no_grad()
    def run(self, image_inputs: Sequence[ImageInputs], interrupted: Callable[[], bool]) -> None:
        """Extends the requests until they end, or for as long as one cache serves. Each has its `image_inputs`."""
        policy = self._policy
        inputs = self._joined(image_inputs)
        last_token_only = head_reading(policy, lambda hidden: hidden[..., -1:, :])
        with policy.running(), embedding_escaped_ids(policy), last_token_only:
            if self._batching.is_cached:
                self._generate(inputs, interrupted)
            else:
                self._recompute(inputs, interrupted)

    def _generate(self, inputs: dict[str, Tensor], interrupted: Callable[[], bool]) -> None:
        policy = self._policy
        column = inputs["input_ids"][:, -1].clone()

        def choose(_ids: Tensor, logits: Tensor) -> Tensor:
            column.copy_(self._next_column(logits))
            return logits

        def is_done(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            ids[:, -1] = column  # in place of greedy search's tokens; an escaped id is not one that it could pick
            return torch.full((len(ids),), self._is_finished or interrupted(), device=ids.device)

        # `generate` would apply the checkpoint's own top-k or repetition penalty, which the learner does not.
        shipped = policy.language_model.generation_config
        policy.language_model.generation_config = GenerationConfig()
        try:
            policy.model.generate(
                **inputs,
                max_new_tokens=self._most_steps(),
                logits_processor=LogitsProcessorList([choose]),
                stopping_criteria=StoppingCriteriaList([is_done]),
                synced_gpus=False,
            )
        finally:
            policy.language_model.generation_config = shipped

    def _recompute(self, inputs: dict[str, Tensor], interrupted: Callable[[], bool]) -> None:
        for _ in range(self._most_steps()):
            logits = self._policy.model(**inputs, use_cache=False).logits[:, -1]
            length = inputs["input_ids"].shape[1]
            inputs = {name: pad(one, (0, 1)) if _is_per_token(one, length) else one for name, one in inputs.items()}
            inputs["input_ids"][:, -1] = self._next_column(logits)
            inputs["attention_mask"][:, -1] = 1
            if self._is_finished or interrupted():
                return

    @property
    def _is_finished(self) -> bool:
        return all(request.finish_reason for request in self._requests)

    def _most_steps(self) -> int:
        """No row may pass the longest request's end, where positions may run out, or LongRoPE's switch."""
        end = max(len(request.context) + request.tokens_left for request in self._requests)
        switch = self._policy.rope_switch
        if switch and self._width <= switch:
            end = min(end, switch + 1)
        return end - self._width

    def _next_column(self, logits: Tensor) -> Tensor:
        """Each row's next token: one of its context, or one sampled from its row of `logits`."""
        requests = self._requests
        place = self._width + self._steps_taken
        self._steps_taken += 1
        rows = [row for row, one in enumerate(requests) if len(one.context) <= place and not one.finish_reason]
        if rows:
            extend([requests[row] for row in rows], logits[rows])
        tokens = [one.context[place] if place < len(one.context) else one.ids[-1] for one in requests]
        return self._policy.indices(escape_placeholders(self._policy, np.array(tokens, np.int32)))

    def _joined(self, image_inputs: Sequence[ImageInputs]) -> dict[str, Tensor]:
        """The model's arguments for prefill."""
        rows = []
        for request, images in zip(self._requests, image_inputs, strict=True):
            ids = self._policy.indices(escape_placeholders(self._policy, request.context, request.images))[None]
            own = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **images}
            length = len(request.context)
            rows.append({name: self._fitted(one) if _is_per_token(one, length) else one for name, one in own.items()})
        return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}

    def _fitted(self, row: Tensor) -> Tensor:
        """A [1, tokens] row, cut to the width or padded to it with zeros on the left."""
        row = row[:, : self._width]
        return pad(row, (self._width - row.shape[1], 0))


def image_inputs(policy: Policy, request: RequestState) -> ImageInputs:
    """The arguments that show the request's images to the model, if it has any."""
    if not request.images:
        return {}
    assert policy.vision is not None
    return policy.vision.model_inputs(request.context, request.images)


def layout(inputs: ImageInputs, length: int) -> dict[str, tuple[int, ...]]:
    """What the image inputs of contexts must have in common to be joined. `length` is the context's."""
    return {name: tuple(one.shape[1:]) for name, one in inputs.items() if not _is_per_token(one, length)}


def _is_per_token(tensor: Tensor, length: int) -> bool:
    """Whether an argument of the model has an entry for each token, as ids, masks and token types do."""
    return tensor.ndim == 2 and tensor.shape[1] == length and not tensor.is_floating_point()
