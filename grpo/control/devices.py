"""What SAC does differently on a GPU, where the host runs ahead of the device and pays for each kernel's launch."""

import warnings
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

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

    def run(self, update: Callable[[], Losses], kind: Hashable, constants: object) -> Losses:
        """Takes one update of that kind. The losses that it returns are overwritten by the next.

        `constants` are the Python numbers that an update reads. When they change, it is recorded again.
        """
        if constants != self._constants:
            self.clear()
            self._constants = constants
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
            graph = torch.cuda.CUDAGraph()
            # A simulator's threads may be using the GPU too.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._graphs[kind] = graph, update()
        caller.wait_stream(self._stream)
        return losses
