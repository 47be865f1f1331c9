"""Lets a vLLM server load weights that the learner passes through shared memory. It needs nothing else of ours.

For each piece, the learner fills the memory and writes a line of JSON to a socket, which says what lies where. The
worker answers with a byte once it has its own copies. A line with `null` ends the weights.
"""

import json
import math
import socket
from collections.abc import Iterator
from typing import Any

import torch
from grpo_cpu_experts import ExpertReloading


class SharedMemoryLoading(ExpertReloading):
    """A class for `--worker-extension-cls`, whose methods the server's workers then have."""

    def reload_from_memory(self: Any, socket_path: str, memory_path: str, method: str) -> None:
        """Has `method`, which is `reload_weights` or its like, load all the weights as they arrive."""
        with socket.socket(socket.AF_UNIX) as learner:
            learner.connect(socket_path)
            getattr(self, method)(weights_iterator=_received(learner, memory_path, self.device))


def _received(learner: socket.socket, memory_path: str, device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
    """Each weight as a copy on `device`. vLLM may keep one until later, when the memory holds another piece."""
    memory = torch.empty(0, dtype=torch.uint8, device="cpu")
    with learner.makefile("rb") as lines:
        for piece in map(json.loads, lines):
            if piece is None:
                return
            if len(memory) < piece["size"]:
                memory = torch.from_file(memory_path, shared=True, size=piece["size"], dtype=torch.uint8, device="cpu")
            places = zip(piece["names"], piece["dtype_names"], piece["shapes"], piece["offsets"], strict=True)
            for name, dtype_name, shape, offset in places:
                dtype = getattr(torch, dtype_name)
                stored = memory.narrow(0, offset, math.prod(shape) * dtype.itemsize)
                yield name, stored.view(dtype).view(shape).to(device, copy=True)
            learner.sendall(b".")
    raise ConnectionError("The learner stopped before it had sent all the weights.")
