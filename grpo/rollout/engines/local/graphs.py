"""Replays a decoding step as a CUDA graph, which the host launches in one call."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache

import torch

_is_on_trial = ContextVar("is_on_trial", default=False)


class StepGraphs:
    """The CUDA graphs of one batch's step, one for each number of rows. The step's tensors must stay in place.

    They share their scratch memory and must end together: one that ends frees the cuBLAS workspace of all.
    """

    def __init__(self, device: torch.device, scratch_bytes: int) -> None:
        self._device = device
        self._scratch_bytes = scratch_bytes
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def run(self, step: Callable[[], None], rows: int) -> None:
        """Takes one step: by replaying its graph, or the first time by calling it, and then recording it."""
        if rows in self._graphs:
            self._graphs[rows].replay()
            return
        caller = torch.cuda.current_stream(self._device)
        recorder = _recording_stream(self._device)
        recorder.wait_stream(caller)
        try:
            with torch.cuda.stream(recorder):
                step()  # so that what it compiles or loads is not recorded
                self._graphs[rows] = self._record(step)
        finally:
            caller.wait_stream(recorder)

    def _record(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """Records a step as a graph, without running it.

        `torch.cuda.graph` would always empty the allocator's cache, which the next training pass must fill again.
        """
        free, total = torch.cuda.mem_get_info(self._device)
        if free < self._scratch_bytes + total // 8:  # while it records, the allocator cannot give cached memory back
            torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        pool = next((other.pool() for other in self._graphs.values()), None)
        graph.capture_begin(pool, capture_error_mode="thread_local")  # a reward model may be using the GPU too
        try:
            with _raising_on_waits() if _is_on_trial.get() else nullcontext():
                step()
        finally:
            graph.capture_end()
        return graph


@contextmanager
def on_trial() -> Iterator[None]:
    """A block in which a step that waits for the GPU while it is recorded raises an error.

    Some models do wait, which would break the recording and the process with it. The guard holds for every thread, so
    it is for the check at start-up alone.
    """
    token = _is_on_trial.set(True)
    try:
        yield
    finally:
        _is_on_trial.reset(token)


@contextmanager
def _raising_on_waits() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
