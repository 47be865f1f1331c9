"""Replays a decoding step as a CUDA graph, which the host launches in one call."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache

import torch


class _Recorder:
    """One for each GPU. All graphs take their scratch memory from one pool, which lives as long as one of them does."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._latest: torch.cuda.CUDAGraph | None = None
        self._most_rows = 0
        self.refuses_waits = False

    def run_and_record(self, step: Callable[[], None], rows: int) -> torch.cuda.CUDAGraph:
        """The step runs once first, so that what it compiles or loads is not recorded."""
        graph = torch.cuda.CUDAGraph()
        caller = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(caller)
        try:
            with torch.cuda.stream(self._stream):
                step()
                if rows > self._most_rows:  # the pool will grow, and while recording no cached memory is given back
                    torch.cuda.empty_cache()
                    self._most_rows = rows
                pool = self._latest.pool() if self._latest else None
                # A reward model may be using the GPU from another thread.
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    with _raising_on_waits() if self.refuses_waits else nullcontext():
                        step()
                finally:
                    graph.capture_end()
        finally:
            caller.wait_stream(self._stream)
        self._latest = graph
        return graph


_recorder = cache(_Recorder)


@contextmanager
def on_trial(device: torch.device) -> Iterator[None]:
    """For a model that may wait for the GPU within a step, which would break the recording and the process with it.

    The wait raises instead. That holds for every thread, so it is for the check at start-up alone.
    """
    _recorder(device).refuses_waits = True
    try:
        yield
    finally:
        _recorder(device).refuses_waits = False


@contextmanager
def _raising_on_waits() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


class StepGraphs:
    """A graph of one batch's step for each number of rows. The step keeps its state in tensors that stay in place."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def run(self, step: Callable[[], None], rows: int) -> None:
        if rows in self._graphs:
            self._graphs[rows].replay()
        else:
            self._graphs[rows] = _recorder(self._device).run_and_record(step, rows)
