"""All weights from the learner's GPU to the servers', with no copy on the host."""

import asyncio
import json
import socket
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor
from typing import Any
from urllib.parse import urlsplit

import torch

from grpo.models.export import weight_outline, weight_pieces
from grpo.models.policy import Policy
from grpo.rollout.vllm.client import Server
from grpo.rollout.vllm.delivery import check_complete
from grpo.rollout.vllm.hosts import free_port
from grpo.runtime.errors import RunError


class NcclDelivery:
    """Each server has a group of its own, with the learner as rank 0, so that losing one disturbs no other."""

    replaces_all_weights = True

    def __init__(self, policy: Policy, compute: Executor) -> None:
        self._policy, self._compute = policy, compute
        self._groups: dict[Server, Any] = {}
        self._announced: list[tuple[str, torch.dtype, tuple[int, ...]]] = []

    def stage(self, label: str) -> None:
        """A server sizes its buffers by what is announced, so the order counts too. That never changes."""
        if not self._announced:
            pieces = weight_pieces(self._policy)
            found = [(name, weight.dtype, tuple(weight.shape)) for piece in pieces for name, weight in piece.items()]
            check_complete({name: shape for name, _, shape in found}, weight_outline(self._policy))
            self._announced = found

    async def send(self, server: Server, label: str) -> None:
        if server not in self._groups:
            await self._connect(server)
        names, dtypes, shapes = zip(*self._announced, strict=True)
        update = {"names": names, "dtype_names": [str(one).removeprefix("torch.") for one in dtypes], "shapes": shapes}
        group = self._groups[server]
        await server.post("/start_weight_update")
        try:
            await self._together(server.post("/update_weights", update_info=update), lambda: self._broadcast(group))
        except Exception:
            await self.leave(server)  # frees the learner's thread from a broadcast that nobody receives
            raise
        await server.post("/finish_weight_update")

    async def leave(self, server: Server) -> None:
        if group := self._groups.pop(server, None):
            await asyncio.to_thread(group.destroy)

    async def _connect(self, server: Server) -> None:
        from vllm.distributed.weight_transfer.nccl_common import trainer_init

        workers = json.loads(await server.get("/get_world_size"))["world_size"]
        address = _own_address(server.url)
        meeting = {"master_address": address, "master_port": free_port(address), "world_size": 1 + workers}

        def join() -> None:
            with torch.cuda.device(self._policy.device):
                self._groups[server] = trainer_init(meeting)

        invitation = {**meeting, "rank_offset": 1, "packed": False}
        await self._together(server.post("/init_weight_transfer_engine", init_info=invitation), join)

    async def _together(self, theirs: Coroutine[Any, Any, str], ours: Callable[[], None]) -> None:
        """Each side blocks until the other takes part."""
        await asyncio.gather(theirs, asyncio.wrap_future(self._compute.submit(ours)))

    def _broadcast(self, group: Any) -> None:
        stream, announced = torch.cuda.current_stream(self._policy.device), iter(self._announced)
        for piece in weight_pieces(self._policy):
            for name, weight in piece.items():
                if (name, weight.dtype, tuple(weight.shape)) != next(announced, None):
                    raise RunError(f"The weights for vLLM are not those announced, from {name} on.")
                group.broadcast(weight.contiguous(), src=0, stream=stream)
        if left := next(announced, None):
            raise RunError(f"The weights for vLLM are not complete: {left[0]} is missing.")
        stream.synchronize()


def _own_address(url: str) -> str:
    """Ours on the route to the server: loopback for one on this machine. No packet is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((urlsplit(url).hostname, urlsplit(url).port or 80))
        return probe.getsockname()[0]
