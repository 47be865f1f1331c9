"""All weights from the learner's GPU to the servers', with no copy on the host."""

import asyncio
import json
import socket
import threading
from concurrent.futures import Executor, Future
from typing import Any
from urllib.parse import urlsplit

import torch

from grpo.models.export import Export
from grpo.models.weights import check_complete
from grpo.rollout.engines.delivery import Delivery
from grpo.rollout.engines.replica import Lost
from grpo.rollout.engines.vllm.hosts import free_port
from grpo.rollout.engines.vllm.server import Server
from grpo.runtime.console import warn
from grpo.runtime.errors import RunError, brief

_OTHER_WAY = "To do without NCCL, set rollout.vllm.delivery to files."


class NcclDelivery(Delivery):
    """Each server has a group of its own, with the learner as rank 0, so that losing one disturbs no other.

    Joining and broadcasting block each side until the other takes part, so the request runs beside our half.
    """

    def __init__(self, weights: Export, device: torch.device, compute: Executor, timeout: float) -> None:
        self._weights, self._device, self._compute, self._timeout = weights, device, compute, timeout
        self._groups: dict[Server, Any] = {}
        self._turn = asyncio.Lock()
        self._announced: list[tuple[str, torch.dtype, tuple[int, ...]]] = []

    def stage(self, label: str) -> None:
        """A server sizes its buffers by what is announced, so the order counts too. That never changes."""
        if not self._announced:
            pieces = self._weights.pieces()
            found = [(name, weight.dtype, tuple(weight.shape)) for piece in pieces for name, weight in piece.items()]
            check_complete({name: shape for name, _, shape in found}, self._weights.outline())
            self._announced = found

    async def send(self, server: Server, label: str) -> None:
        if server not in self._groups:
            await self._connect(server)
        async with self._turn:  # broadcasts go one at a time, and a server's timeout must not count the others'
            await self._update(server)

    async def leave(self, server: Server) -> None:
        if group := self._groups.pop(server, None):
            await asyncio.to_thread(group.destroy)

    async def _update(self, server: Server) -> None:
        names, dtypes, shapes = zip(*self._announced, strict=True)
        update = {"names": names, "dtype_names": [str(one).removeprefix("torch.") for one in dtypes], "shapes": shapes}
        try:
            await server.post("/start_weight_update")
        except Lost as loss:
            warn(f"If an earlier run ended during a delivery, restart the server: {loss}")
            raise
        try:
            ours = asyncio.wrap_future(self._compute.submit(self._broadcast, server))
            await asyncio.gather(server.post("/update_weights", update_info=update), ours)
        except Exception:
            await self.leave(server)  # frees the learner's thread from a broadcast that nobody receives
            raise
        await server.post("/finish_weight_update")

    async def _connect(self, server: Server) -> None:
        workers = json.loads(await server.get("/get_world_size"))["world_size"]
        address = _own_address(server.url)
        meeting = {"master_address": address, "master_port": free_port(address), "world_size": 1 + workers}
        # A join cannot be called off if the server dies, and it moves its thread to another CUDA stream.
        joined: Future[Any] = Future()
        joined.set_running_or_notify_cancel()
        threading.Thread(target=self._join, args=(meeting, joined), name="grpo-nccl", daemon=True).start()
        theirs = server.post("/init_weight_transfer_engine", init_info={**meeting, "rank_offset": 1, "packed": False})
        try:
            _, self._groups[server] = await asyncio.gather(
                theirs, asyncio.wait_for(asyncio.wrap_future(joined), self._timeout)
            )
        except TimeoutError:
            raise server.lose(f"it did not join the learner's NCCL group. {_OTHER_WAY}") from None

    def _join(self, meeting: dict[str, Any], joined: Future[Any]) -> None:
        try:
            from vllm.distributed.weight_transfer.nccl_common import trainer_init

            with torch.cuda.device(self._device):
                group = trainer_init(meeting)
            if group.disabled:  # its broadcasts would do nothing, silently
                raise RuntimeError("vLLM's NCCL library is disabled, or did not load")
            joined.set_result(group)
        except Exception as error:
            joined.set_exception(RunError(f"The learner could not start NCCL ({brief(error)}). {_OTHER_WAY}"))

    def _broadcast(self, server: Server) -> None:
        stream, announced = torch.cuda.current_stream(self._device), iter(self._announced)
        for piece in self._weights.pieces():
            for name, weight in piece.items():
                if (name, weight.dtype, tuple(weight.shape)) != next(announced, None):
                    raise RunError(f"The weights for vLLM are not those announced, from {name} on.")
                if not (group := self._groups.get(server)):  # being destroyed
                    return
                group.broadcast(weight.contiguous(), src=0, stream=stream)
        if left := next(announced, None):
            raise RunError(f"The weights for vLLM are not complete: {left[0]} is missing.")
        stream.synchronize()


def _own_address(url: str) -> str:
    """Ours on the route to the server: loopback for one on this machine. No packet is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((urlsplit(url).hostname, urlsplit(url).port or 80))
        return probe.getsockname()[0]
