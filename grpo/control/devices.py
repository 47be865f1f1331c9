"""What SAC does differently on a GPU, where the host runs ahead of the device and pays for each kernel's launch."""

import gc
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from grpo.runtime.console import warn
from grpo.runtime.errors import brief

Losses = dict[str, Tensor]


def runs_ahead(device: torch.device) -> bool:
    """Whether the host must wait to read a value that is on this device."""
    return device.type == "cuda"


class UpdateGraphs:
    """Replays updates as CUDA graphs. An update must read and write only tensors that stay in place.

    The graphs have a stream of their own and end together, since one that ends frees its stream's cuBLAS workspace.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Losses]] = {}
        self._constants: object = None
        self._has_failed = False

    def run(self, update: Callable[[], Losses], kind: Hashable, constants: object) -> Losses:
        """Takes one update of that kind. The losses that it returns are overwritten by the next.

        `constants` are the Python numbers that an update reads. When they change, it is recorded again.
        """
        if constants != self._constants:
            self.clear()
            self._constants = constants
        if self._has_failed:
            return update()
        if kind not in self._graphs:
            return self._run_and_record(update, kind)
        graph, losses = self._graphs[kind]
        graph.replay()
        return losses

    def clear(self) -> None:
        """Forgets the graphs, when a tensor or a number that they hold has been replaced."""
        self._graphs.clear()

    def _run_and_record(self, update: Callable[[], Losses], kind: Hashable) -> Losses:
        """The run makes what an update keeps, such as Adam's moments. The recording computes nothing."""
        caller = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(caller)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
            losses = update()
            try:
                self._graphs[kind] = self._record(update)
            except RuntimeError as error:
                warn(f"SAC's update cannot be recorded as a CUDA graph, so it will be slower. {brief(error)}")
                self._has_failed = True
        caller.wait_stream(self._stream)
        return losses

    def _record(self, update: Callable[[], Losses]) -> tuple[torch.cuda.CUDAGraph, Losses]:
        # A recording that begins in inference mode leaves the generator's state unfit for other code's graphs.
        with torch.inference_mode(False), _no_collection():
            graph = torch.cuda.CUDAGraph()
            # A simulator's threads may be using the GPU too.
            recording = torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")
            with recording, torch.inference_mode():
                return graph, update()


@contextmanager
def _no_collection() -> Iterator[None]:
    """Holds off the garbage collector. Another graph that it ended would break the recording under way."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
