"""Finds how large a micro-batch fits on a GPU, without ever running out of memory.

Sharded ranks cannot repeat a pass that failed: the others are left inside a collective. So they try small passes first.
A pass needs a fixed amount of memory, and an amount for each token. If one of m tokens took p bytes, one of n > m
tokens therefore takes at most p * n / m. Each trial stays within that bound, and tightens it for the next.
"""

import os
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch

from grpo.models.packing import MicroBatch, model_inputs, pack, tree_tokens
from grpo.records import Sample
from grpo.runtime.console import warn
from grpo.runtime.ranks import Ranks

NO_LIMIT = sys.maxsize
_USABLE = 0.85  # the rest is for fragmentation, for the loss, and for batches of other shapes than the trial's
_MOST_GROWTH = 4  # from one trial to the next, since a few layers' memory grows faster than the tokens
_ALIKE = 1.25  # sizes within this ratio need only one trial

# A pass that changes nothing, made by all ranks together. Given no micro-batch, it runs padding.
Run = Callable[[list[MicroBatch]], None]


class Memory(Protocol):
    """The gauges of one device, in bytes."""

    def allocated(self) -> int:
        """What this process's tensors take now."""

    def capacity(self) -> int:
        """The most that they could take."""

    def peak_of(self, work: Callable[[], None]) -> int:
        """The most that they take during `work`."""


class GpuMemory:
    """The `Memory` of a CUDA device.

    All that PyTorch has cached counts as room. That holds only with expandable segments: otherwise a small tensor that
    stays, such as Adam's state, pins the large block that it was cut from. A user's own allocator settings are kept.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        if not os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
            torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
            torch.cuda.empty_cache()

    def allocated(self) -> int:
        return torch.cuda.memory_allocated(self._device)

    def capacity(self) -> int:
        free, total = torch.cuda.mem_get_info(self._device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self._device))
        return min(free + torch.cuda.memory_reserved(self._device), allowed)

    def peak_of(self, work: Callable[[], None]) -> int:
        torch.cuda.reset_peak_memory_stats(self._device)
        work()
        return torch.cuda.max_memory_allocated(self._device)


def memory_of(device: torch.device) -> Memory | None:
    """A CPU has no gauges: how much Linux would give is not known until it kills the process."""
    return GpuMemory(device) if device.type == "cuda" else None


class _Trial(NamedTuple):
    tokens: int
    peak: int  # above what was allocated when the update began, so with the gradient


class Trials:
    """One rank's measurements of one kind of pass. All ranks call `budget` together."""

    def __init__(self, memory: Memory, ranks: Ranks, head_bytes: int) -> None:
        """`head_bytes` is the most that the head takes, which a trial with few scored tokens would not show."""
        self._memory = memory
        self._ranks = ranks
        self._head_bytes = head_bytes
        self._trials: list[_Trial] = []
        self._baseline: int | None = None
        self._has_warned = False

    def measure_again(self) -> None:
        """Says that there is no gradient now, and that other tensors may come and go before the next pass."""
        self._baseline = None

    def budget(self, samples: Sequence[Sample], wanted: int, run: Run) -> int:
        """`wanted`, or less if a rank has no room for that. Then all take less, as they wait for it in each pass."""
        if self._baseline is None:
            self._baseline = self._memory.allocated()
        limit = self._common_limit(samples, wanted, run)
        if limit != NO_LIMIT and not self._has_warned and self._ranks.rank == 0:
            warn(
                f"Trial passes show room for {limit} tokens in a micro-batch, so optim.tokens_per_micro_batch is "
                "lowered to what fits. The gradient is the same."
            )
            self._has_warned = True
        return min(wanted, limit)

    def _common_limit(self, samples: Sequence[Sample], wanted: int, run: Run) -> int:
        """Makes trials for as long as any rank can learn from one. Returns the lowest of the ranks' limits."""
        while True:
            own_limit, trial = self._next_trial(samples, wanted)
            limits, are_trying = zip(*self._ranks.all_gather((own_limit, trial is not None)), strict=True)
            if not any(are_trying):
                return min(limits)
            run([])  # makes the gradient, which the first pass of an update is without and the later ones are not
            self._try(trial, run)

    def _next_trial(self, samples: Sequence[Sample], wanted: int) -> tuple[int, MicroBatch | None]:
        """This rank's limit so far, and a micro-batch within it whose trial may raise it."""
        # The longest sample has to fit in any case, so shorter ones may share a pass of its size.
        safe = max([self._safe_tokens(), *(len(model_inputs(sample)) for sample in samples)])
        if wanted <= safe or max(map(_tokens, pack(samples, wanted)), default=0) <= safe:
            return NO_LIMIT, None
        largest = max(pack(samples, safe), key=_tokens)
        tokens = _tokens(largest)
        was_tried = any(1 / _ALIKE <= trial.tokens / tokens <= _ALIKE for trial in self._trials)
        return safe, None if was_tried else largest

    def _safe_tokens(self) -> int:
        assert self._baseline is not None
        room = int(_USABLE * (self._memory.capacity() - self._baseline)) - self._head_bytes
        fitting = [trial for trial in self._trials if trial.peak <= room]
        return max((int(trial.tokens * min(room / trial.peak, _MOST_GROWTH)) for trial in fitting), default=0)

    def _try(self, batch: MicroBatch | None, run: Run) -> None:
        """Measures a pass over `batch`. With None, it only keeps in step with the ranks that do."""
        if batch is None:
            run([])
            return
        assert self._baseline is not None
        peak = self._memory.peak_of(lambda: run([batch])) - self._baseline
        self._trials.append(_Trial(_tokens(batch), max(peak, 1)))


def _tokens(batch: MicroBatch) -> int:
    return tree_tokens(batch.samples)
