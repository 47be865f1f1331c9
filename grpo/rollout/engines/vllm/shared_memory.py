"""The delivery of all weights to servers on this machine, a piece at a time through shared memory.

extension/grpo_shared_memory.py is the servers' side, and describes the exchange.
"""

import asyncio
import json
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch

from grpo.models.export import Export
from grpo.models.weights import Named
from grpo.rollout.engines.delivery import Delivery, living, on_each
from grpo.rollout.engines.replica import Lost
from grpo.rollout.engines.vllm.client import Refused
from grpo.rollout.engines.vllm.delivery import reload_method
from grpo.rollout.engines.vllm.server import Server
from grpo.rollout.engines.vllm.streaming import describe, gathered_pieces
from grpo.rollout.engines.vllm.transit import MemoryFile
from grpo.runtime.private_folder import PrivateFolder

_ALIGNMENT = 64  # of each tensor, in bytes
_SECONDS_FOR_A_CAUSE = 5  # from a worker's failure to the reply that names it


class SharedMemoryDelivery(Delivery):
    """Gathers each piece once into memory that all the servers read. That memory is the size of the largest piece."""

    def __init__(self, weights: Export, compute: Executor, has_experts: bool = False) -> None:
        self._weights = weights
        self._compute = compute
        self._has_experts = has_experts
        self._file = MemoryFile()
        self._memory = torch.empty(0, dtype=torch.uint8)  # the file, mapped

    async def deliver(self, servers: Sequence[Server], label: str) -> None:
        with ExitStack() as stack:
            folder = stack.enter_context(closing(PrivateFolder(for_sockets=True))).path
            reloads = {
                server: stack.enter_context(closing(_Reload(server, folder / f"{number}.sock")))
                for number, server in enumerate(servers)
            }
            await on_each(servers, lambda server: reloads[server].start(self._file.path, self._has_experts))
            async for piece in gathered_pieces(self._weights, self._compute):
                if not living(servers):
                    return
                await self._pass_on(piece, reloads)
            await on_each(servers, lambda server: reloads[server].finish())

    def close(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8)
        self._file.close()

    async def _pass_on(self, piece: Named, reloads: dict[Server, "_Reload"]) -> None:
        contents = await asyncio.wrap_future(self._compute.submit(self._write, piece))
        await on_each(list(reloads), lambda server: reloads[server].announce(contents))

    def _write(self, piece: Named) -> dict[str, Any]:
        """Copies a piece into the memory, from any device. Returns what lies where."""
        offsets = []
        size = 0
        for weight in piece.values():
            offsets.append(size)
            size += weight.nbytes + -weight.nbytes % _ALIGNMENT
        if len(self._memory) < size:  # this lengthens the file too
            self._memory = torch.from_file(self._file.path, shared=True, size=size, dtype=torch.uint8)
        for offset, weight in zip(offsets, piece.values(), strict=True):
            self._memory.narrow(0, offset, weight.nbytes).view(weight.dtype).view(weight.shape).copy_(weight)
        return describe(piece) | {"offsets": offsets, "size": len(self._memory)}


class _Reload:
    """One server's reload: a call that lasts until the last piece, and a connection from each of its workers.

    Each step has a timeout of its own, so a server that hangs does not use up the others' time.
    """

    def __init__(self, server: Server, socket: Path) -> None:
        self._server = server
        self._socket = socket
        self._workers: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
        self._listener: asyncio.Server | None = None
        self._call: asyncio.Task[None] | None = None

    async def start(self, memory_path: str, has_experts: bool) -> None:
        """Returns once all the server's workers wait for the first piece."""
        count = json.loads(await self._server.get("/get_world_size"))["world_size"]
        all_connected = asyncio.Event()

        def note(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._workers.append((reader, writer))
            if len(self._workers) == count:
                all_connected.set()

        self._listener = await asyncio.start_unix_server(note, self._socket)
        self._call = asyncio.create_task(self._reload(memory_path, reload_method(self._server, has_experts)))
        await self._server.in_time(all_connected.wait(), "a request to load weights")

    async def announce(self, contents: dict[str, Any]) -> None:
        """Returns once all its workers have copied the piece that is in the memory."""
        self._tell(contents)
        await self._server.in_time(self._answers(), "a piece of the weights")

    async def finish(self) -> None:
        assert self._call
        self._tell(None)
        await self._server.in_time(self._call, "the end of the weights")

    def close(self) -> None:
        """A worker that still waits for a piece then raises an error."""
        if self._call:
            self._call.cancel()
        if self._listener:
            self._listener.close()
        for _, writer in self._workers:
            writer.close()

    async def _reload(self, memory_path: str, method: str) -> None:
        try:
            await self._server.call_workers(
                "reload_from_memory", socket_path=str(self._socket), memory_path=memory_path, method=method
            )
        except (Lost, Refused) as error:
            self._server.lose(str(error))  # which ends whichever step is waiting

    async def _answers(self) -> None:
        assert self._call
        try:
            for reader, _ in self._workers:
                await reader.readexactly(1)
        except (asyncio.IncompleteReadError, ConnectionError):
            await asyncio.wait([self._call], timeout=_SECONDS_FOR_A_CAUSE)
            raise self._server.lose("one of its workers stopped reading the weights") from None

    def _tell(self, message: dict[str, Any] | None) -> None:
        for _, writer in self._workers:
            writer.write(json.dumps(message).encode() + b"\n")
