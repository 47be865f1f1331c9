"""The tensors of a checkpoint that the ranks write, each its own parts, while training goes on."""

import socket
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from rich.filesize import decimal
from torch import Tensor

from grpo.runtime.console import warn
from grpo.runtime.errors import RankFailed, RunError, brief
from grpo.runtime.files import flush_to_disk
from grpo.runtime.host_memory import available_host_bytes
from grpo.runtime.ranks import Ranks
from grpo.runtime.tensor_files import checksum, empty_on_host, in_files, write_tensors

T = TypeVar("T")

BYTES_PER_FILE = 2**30
_SHARE_TO_STAGE = 0.75  # of the host's available memory. Training goes on in the rest.


class Part(NamedTuple):
    """A rank's elements of a tensor whose whole has `shape`: those from `start` on, when it is flattened."""

    values: Tensor
    start: int
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Parted:
    """Stands in a state for the tensor whose parts `writer` writes under `name`."""

    name: str
    writer: "PartWriter"


@dataclass(frozen=True)
class Writing:
    """A write of all the ranks' parts that has begun."""

    index: dict[str, dict[str, Any]]  # each tensor's shape, and the file and first element of each of its parts
    is_staged: bool  # if not, the tensors must stay as they are until `checksums` is done
    checksums: Future[dict[str, str]]  # of the files, once all of them are on the disk


class PartWriter:
    """Every rank makes one, and rank 0 calls `start` while it leads.

    Each rank writes in a thread, which then reports to rank 0's thread on a channel of their own. So the write needs
    nothing more of the main threads, and a rank that dies fails it.

    Args:
        ranks: The ranks of the run.
        own_parts: This rank's parts by name, given the number of ranks that write.
        can_write_alone: Whether rank 0 has everything, and so can still save once another rank is lost.
    """

    def __init__(self, ranks: Ranks, own_parts: Callable[[int], dict[str, Part]], can_write_alone: bool) -> None:
        self._ranks = ranks
        self._own_parts = own_parts
        self._can_write_alone = can_write_alone
        self._reports = _Reports(is_distributed=ranks.count > 1)
        self._thread = ThreadPoolExecutor(1, "checkpoint")  # one, so that writes and their reports stay in order
        self._checksums: Future[dict[str, str]] = Future()  # of this rank's last write
        self._is_staged = False
        self._has_warned = False
        ranks.serve(self)

    def start(self, folder: Path, stage: bool) -> Writing:
        """Has the ranks begin to write into `folder`. With `stage`, they write copies, if those fit on the host."""
        folder = folder.absolute()
        try:
            places = self._ranks.each(self._start, [(folder, stage)] * self._ranks.count)
        except RuntimeError:
            if not (self._ranks.is_broken and self._can_write_alone):
                raise
            places = [self._begin(folder, stage=False, writers=Ranks(), reports=_Reports())]
        index: dict[str, dict[str, Any]] = {}
        for own in places:
            for name, (file, start, shape) in own.items():
                index.setdefault(name, {"shape": shape, "parts": []})["parts"].append((file, start))
        return Writing(index, self._is_staged, self._checksums)

    def _start(self, job: tuple[Path, bool]) -> dict[str, tuple[str, int, tuple[int, ...]]]:
        return self._begin(*job, writers=self._ranks, reports=self._reports)

    def _begin(
        self, folder: Path, stage: bool, writers: Ranks, reports: "_Reports"
    ) -> dict[str, tuple[str, int, tuple[int, ...]]]:
        """Returns the file, first element and whole shape of each of this rank's parts."""
        parts = self._own_parts(writers.count)
        tensors = {name: part.values for name, part in parts.items()}
        self._is_staged = stage and self._can_stage(sum(tensor.nbytes for tensor in tensors.values()))
        if self._is_staged:
            copies = _copies_on_host(tensors)
            self._is_staged = all(writers.all_gather(copies is not None))
            tensors = copies or tensors
        files = {
            f"part-{writers.rank}-{number}.safetensors": held
            for number, held in enumerate(in_files(tensors, BYTES_PER_FILE))
        }
        places = {name: (file, parts[name].start, parts[name].shape) for file, held in files.items() for name in held}
        self._checksums = self._thread.submit(self._write, folder, files, reports)
        return places

    def _can_stage(self, size: int) -> bool:
        """Whether every machine has the memory for its ranks' copies. The ranks measure before any of them copies."""
        measured = self._ranks.all_gather((socket.gethostname(), size, available_host_bytes()))
        needed: dict[str, int] = defaultdict(int)
        for host, own_size, _ in measured:
            needed[host] += own_size
        for host, _, available in measured:
            if needed[host] > _SHARE_TO_STAGE * available:
                if not self._has_warned and not self._ranks.rank:
                    warn(
                        f"Training waits while a checkpoint is written, since a copy of it would take "
                        f"{decimal(needed[host])} of the {decimal(max(available, 0))} of memory available on {host}."
                    )
                self._has_warned = True
                return False
        return True

    def _write(self, folder: Path, files: dict[str, dict[str, Tensor]], reports: "_Reports") -> dict[str, str]:
        """Runs in the thread. On rank 0 it ends once every rank has written, failed or died."""
        outcome: dict[str, str] | Exception
        try:
            outcome = _write_files(folder, files)
        except OSError as error:  # as it is, so that a full disk is known for one
            outcome = error
        except Exception as error:
            outcome = RunError(f"Rank {reports.rank} could not write its part of a checkpoint. {brief(error)}")
        files.clear()
        checksums: dict[str, str] = {}
        outcomes = reports.to_leader(outcome)
        if None in outcomes:
            self._ranks.is_broken = True
            raise RankFailed(f"Rank {outcomes.index(None)} ended before it had written its part of a checkpoint.")
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
            checksums |= outcome
        return checksums


class _Reports(Ranks):
    """A channel beside the run's, for the threads that write."""

    def to_leader(self, value: Any) -> list[Any]:
        """On rank 0, every rank's value, or None for a rank that has ended. The others get nothing.

        Each is sent directly, since a collective could wait for ever on a rank whose neighbour has died.
        """
        if self.rank:
            dist.send_object_list([value], 0, self._channel)
            return []
        return [value, *map(self._receive, range(1, self.count))]

    def _receive(self, rank: int) -> Any:
        box = [None]
        try:
            dist.recv_object_list(box, rank, self._channel)
        except RuntimeError:
            return None
        return box[0]


def in_background(work: Callable[[], T]) -> Future[T]:
    """Starts a thread, which Python waits for before it exits."""
    thread = ThreadPoolExecutor(1, "checkpoint")
    future = thread.submit(work)
    thread.shutdown(wait=False)
    return future


def _copies_on_host(tensors: dict[str, Tensor]) -> dict[str, Tensor] | None:
    """None if the system refuses the memory, as under a limit on the address space."""
    try:
        return {name: empty_on_host(tensor.shape, tensor.dtype).copy_(tensor) for name, tensor in tensors.items()}
    except MemoryError:
        return None


def _write_files(folder: Path, files: dict[str, dict[str, Tensor]]) -> dict[str, str]:
    """Returns their checksums. Each file's tensors are let go once it is written, which frees a staged copy."""
    checksums = {}
    for name, tensors in files.items():
        write_tensors(folder / name, tensors, tensors.items())
        tensors.clear()
        checksums[name] = checksum(folder / name)
        flush_to_disk(folder / name)
    return checksums
