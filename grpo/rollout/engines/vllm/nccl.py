"""The delivery of all weights from the learner's GPU to the servers' over NCCL, with no copy on the host."""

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
    """Broadcasts the weights to one server after another.

    Each server has an NCCL group of its own, with the learner as rank 0, so that losing one disturbs no other. Joining
    and broadcasting block each side until the other takes part, so the HTTP request runs beside our half.
    """

    def __init__(self, weights: Export, device: torch.device, compute: Executor, timeout: float) -> None:
        self._weights = weights
        self._device = device
        self._compute = compute
        self._timeout = timeout
        self._groups: dict[Server, Any] = {}
        self._turn = asyncio.Lock()
        # What a server is told to expect, and sizes its buffers by: each weight's name, dtype and shape.
        self._announced: list[tuple[str, torch.dtype, tuple[int, ...]]] = []

    def stage(self, label: str) -> None:
        """Lists the weights' names, dtypes and shapes, in the order in which they are sent. That never changes."""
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
        group = self._groups.pop(server, None)
        if group:
            await asyncio.to_thread(group.destroy)

    async def _update(self, server: Server) -> None:
        names, dtypes, shapes = zip(*self._announced, strict=True)
        dtype_names = [str(dtype).removeprefix("torch.") for dtype in dtypes]
        update = {"names": names, "dtype_names": dtype_names, "shapes": shapes}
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
        """Forms an NCCL group of the learner and this server's workers."""
        workers = json.loads(await server.get("/get_world_size"))["world_size"]
        address = _own_address(server.url)
        rendezvous = {"master_address": address, "master_port": free_port(address), "world_size": 1 + workers}
        # A join cannot be called off if the server dies, and it moves its thread to another CUDA stream.
        joined: Future[Any] = Future()
        joined.set_running_or_notify_cancel()
        threading.Thread(target=self._join, args=(rendezvous, joined), name="grpo-nccl", daemon=True).start()
        theirs = server.post(
            "/init_weight_transfer_engine", init_info={**rendezvous, "rank_offset": 1, "packed": False}
        )
        try:
            _, self._groups[server] = await asyncio.gather(
                theirs, asyncio.wait_for(asyncio.wrap_future(joined), self._timeout)
            )
        except TimeoutError:
            raise server.lose(f"it did not join the learner's NCCL group. {_OTHER_WAY}") from None

    def _join(self, rendezvous: dict[str, Any], joined: Future[Any]) -> None:
        """The learner's half of forming a group, on a thread of its own. `joined` gets the group or the error."""
        try:
            from vllm.distributed.weight_transfer.nccl_common import trainer_init

            with torch.cuda.device(self._device):
                group = trainer_init(rendezvous)
            if group.disabled:  # its broadcasts would do nothing, silently
                raise RuntimeError("vLLM's NCCL library is disabled, or did not load")
            joined.set_result(group)
        except Exception as error:
            joined.set_exception(RunError(f"The learner could not start NCCL ({brief(error)}). {_OTHER_WAY}"))

    def _broadcast(self, server: Server) -> None:
        """The learner's half of an update, on the learner's thread."""
        stream = torch.cuda.current_stream(self._device)
        announced = iter(self._announced)
        for piece in self._weights.pieces():
            for name, weight in piece.items():
                if (name, weight.dtype, tuple(weight.shape)) != next(announced, None):
                    raise RunError(f"The weights for vLLM are not those announced, from {name} on.")
                group = self._groups.get(server)
                if not group:  # being destroyed
                    return
                group.broadcast(weight.contiguous(), src=0, stream=stream)
        unsent = next(announced, None)
        if unsent:
            raise RunError(f"The weights for vLLM are not complete: {unsent[0]} is missing.")
        stream.synchronize()


def _own_address(url: str) -> str:
    """This machine's address on the route to the server: loopback for a local one. No packet is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((urlsplit(url).hostname, urlsplit(url).port or 80))
        return probe.getsockname()[0]
