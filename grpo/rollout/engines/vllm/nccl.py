"""The delivery of all weights from the learner's GPU to the servers' over NCCL, with no copy on the host."""

import asyncio
import ipaddress
import json
import socket
from collections.abc import Awaitable, Iterable, Sequence
from concurrent.futures import Executor
from typing import Any
from urllib.parse import urlsplit

import torch

from grpo.models.export import Export
from grpo.models.weights import Named
from grpo.rollout.engines.delivery import Delivery, living, on_each
from grpo.rollout.engines.replica import Lost
from grpo.rollout.engines.vllm.hosts import free_port
from grpo.rollout.engines.vllm.server import Server
from grpo.rollout.engines.vllm.streaming import describe, gathered_pieces
from grpo.runtime.console import warn
from grpo.runtime.errors import RunError, brief
from grpo.runtime.event_loop import in_daemon_thread

_OTHER_WAY = "To do without NCCL, set rollout.vllm.delivery to files."
_LOOPBACK = "127.0.0.1"


class NcclGroup:
    """The learner's end of an NCCL group, in which it is rank 0. Making one blocks until all the others have joined."""

    def __init__(self, rendezvous: dict[str, Any], device: torch.device) -> None:
        from vllm.distributed.weight_transfer.nccl_common import trainer_init

        self._device = device
        self._is_aborted = False
        with torch.cuda.device(device):
            self._communicator = trainer_init(rendezvous)
        if self._communicator.disabled:  # its broadcasts would do nothing, silently
            raise RuntimeError("vLLM's NCCL library is disabled, or did not load")

    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        """Returns once they are sent, or the group is aborted."""
        stream = torch.cuda.current_stream(self._device)
        for tensor in tensors:
            if not self._is_aborted:
                self._communicator.broadcast(tensor.to(self._device).contiguous(), src=0, stream=stream)
        stream.synchronize()

    def abort(self) -> None:
        """Ends the group, from any thread. That frees a broadcast which nobody receives."""
        self._is_aborted = True
        self._communicator.destroy()


class NcclDelivery(Delivery):
    """Gathers each piece once, and broadcasts it once to all the servers.

    A broadcast needs every member of its group. So the group is always exactly the servers that are being sent to,
    and is formed again when those change, as when one is lost or replaced.
    """

    def __init__(self, weights: Export, device: torch.device, compute: Executor, timeout: float) -> None:
        self._weights = weights
        self._device = device
        self._compute = compute
        self._timeout = timeout
        self._group: NcclGroup | None = None
        self._members: list[Server] = []

    async def deliver(self, servers: Sequence[Server], label: str) -> None:
        await self._regroup(servers)  # first, so that a failure leaves no server in the middle of an update
        await on_each(servers, _start_update)
        async for piece in gathered_pieces(self._weights, self._compute):
            await self._regroup(servers)
            if not self._members:
                return
            await self._broadcast(piece)
        await on_each(servers, lambda server: server.post("/finish_weight_update"))

    async def leave(self, server: Server) -> None:
        if server in self._members:
            await self._disband()

    async def _regroup(self, servers: Sequence[Server]) -> None:
        """Makes the group that of the living ones among these servers, unless it is that already."""
        if self._members == living(servers):
            return
        await self._disband()
        workers: dict[Server, int] = {}

        async def count_workers(server: Server) -> None:
            workers[server] = json.loads(await server.get("/get_world_size"))["world_size"]

        await on_each(servers, count_workers)
        members = living(servers)
        if not members:
            return
        address = _own_address([server.url for server in members])
        size = 1 + sum(workers[server] for server in members)
        rendezvous = {"master_address": address, "master_port": free_port(address), "world_size": size}
        theirs = []
        first_rank = 1
        for server in members:
            settings = {**rendezvous, "rank_offset": first_rank, "packed": False}
            theirs.append(server.post("/init_weight_transfer_engine", init_info=settings))
            first_rank += workers[server]
        # A join cannot be called off if a server dies, and it moves its thread to another CUDA stream.
        joined = in_daemon_thread(lambda: self._join(rendezvous))
        if await self._together(members, theirs, asyncio.wrap_future(joined)):
            self._group = joined.result()
            self._members = members

    def _join(self, rendezvous: dict[str, Any]) -> NcclGroup:
        try:
            return NcclGroup(rendezvous, self._device)
        except Exception as error:
            raise RunError(f"The learner could not start NCCL ({brief(error)}). {_OTHER_WAY}") from None

    async def _broadcast(self, piece: Named) -> None:
        assert self._group
        theirs = [server.post("/update_weights", update_info=describe(piece)) for server in self._members]
        ours = self._compute.submit(self._group.broadcast, list(piece.values()))
        await self._together(self._members, theirs, asyncio.wrap_future(ours))

    async def _together(self, members: list[Server], theirs: list[Any], ours: Awaitable[Any]) -> bool:
        """Awaits a collective: each member's request, and the learner's half. Returns whether all got through.

        If one does not, the others wait inside NCCL, where no request can reach them. So all are then marked as lost.
        """
        halves = [asyncio.ensure_future(half) for half in (*theirs, ours)]
        try:
            await asyncio.wait_for(asyncio.gather(*halves), self._timeout)
        except (Lost, TimeoutError):
            first = next((server for server in members if server.lost.done()), None)
            cause = f"{first.name} was lost" if first else f"it took more than {self._timeout:g} s"
            for server in members:
                server.lose(f"its NCCL group broke: {cause}. {_OTHER_WAY}")
            await self._disband()
            return False
        except BaseException:
            await self._disband()
            raise
        finally:
            for half in halves:
                half.cancel()
        return True

    async def _disband(self) -> None:
        group = self._group
        self._group = None
        self._members = []
        if group:
            await asyncio.to_thread(group.abort)


async def _start_update(server: Server) -> None:
    try:
        await server.post("/start_weight_update")
    except Lost as loss:
        warn(f"If an earlier delivery to {server.name} was cut short, restart it: {loss}")
        raise


def _own_address(urls: Sequence[str]) -> str:
    """An address of this machine that all these servers can reach: loopback if all are local. No packet is sent."""
    for url in map(urlsplit, urls):
        if url.hostname:  # a Unix socket has none
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
                probe.connect((url.hostname, url.port or 80))
                address = probe.getsockname()[0]
            if not ipaddress.ip_address(address).is_loopback:
                return address
    return _LOOPBACK
