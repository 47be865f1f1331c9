"""Repeats a pass that ran out of memory, in smaller pieces."""

import gc
import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from grpo.models.memory import is_out_of_memory
from grpo.runtime.console import warn
from grpo.runtime.errors import RunError, brief
from grpo.trainer.batches import Piece

T = TypeVar("T")

_REMEDIES = (
    "set optim.activation_checkpointing, train an adapter (lora.rank), or lower rollout.max_completion_length or "
    "data.max_prompt_length"
)


class MemoryGuard:
    """`budget` is not saved: a resume may have more memory, or other settings."""

    def __init__(self, can_repeat: bool, drop_gradient: Callable[[], None]) -> None:
        self._can_repeat, self._drop_gradient = can_repeat, drop_gradient
        self.budget = sys.maxsize

    def run(self, passes: Callable[[], T], batches: Sequence[list[Piece]]) -> T:
        """`passes` reads some of `batches`, which are split in place until it succeeds."""
        while True:
            try:
                return passes()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                cause = brief(error)
            # Outside the handler, whose traceback holds the failed pass's tensors.
            self._drop_gradient()
            gc.collect()
            torch.cuda.empty_cache()
            self._lower_budget([piece for pieces in batches for piece in pieces], cause)
            for pieces in batches:
                pieces[:] = [part for piece in pieces for part in piece.split(self.budget)]

    def _lower_budget(self, pieces: Sequence[Piece], cause: str) -> None:
        sizes = [len(piece.batch.tree.ids) for piece in pieces if len(piece.advantages) > 1]
        if not sizes:
            raise RunError(f"A training pass ran out of memory with one response in it. To fit, {_REMEDIES}. {cause}")
        if not self._can_repeat:
            raise RunError(
                f"A training pass of up to {max(sizes)} tokens ran out of memory, and with several ranks or ZeRO it "
                f"cannot be repeated. Resume with optim.tokens_per_micro_batch {max(sizes) // 2 or 1}, or "
                f"{_REMEDIES}. {cause}"
            )
        self.budget = max(sizes) // 2
        warn(
            f"A training pass ran out of memory, and is repeated in smaller pieces with the same gradient. "
            f"From now on optim.tokens_per_micro_batch is at most {self.budget}."
        )
