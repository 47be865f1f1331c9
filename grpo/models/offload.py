"""Moves a policy and its training state to host memory and back, so that a server can use their GPU."""

import mmap
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from grpo.models.occupancy import MOVES, Move
from grpo.models.policy import Policy
from grpo.models.sizes import outermost_layers
from grpo.runtime.console import warn
from grpo.runtime.interrupts import signals_deferred

_ALIGNMENT = 256
_SECONDS_FOR_A_SERVER_TO_EXIT = 20


@dataclass(frozen=True)
class Room:
    """What a server asks of the ranks whose GPUs it shares."""

    move: Move  # the least that they move
    free_bytes: int = 0  # they move more while less than this is free
    ranks: tuple[int, ...] = (0,)


class Tenant(Protocol):
    """What has a GPU while a server sleeps: a learner, or a policy that is being evaluated."""

    def make_room(self, room: Room) -> None:
        """Moves what is asked for, and then more for as long as the GPU has too little free."""

    def free_cache(self) -> None:
        """Gives the GPU back what torch has cached."""

    def come_back(self) -> None:
        """Puts everything where it was. If the GPU has no room, it raises, and all can still be read and saved."""

    def close(self) -> None:
        """Comes back, and frees the host's memory."""


class Offload:
    """The `Tenant` of one process.

    It empties storages on the device, and fills the same ones again, so all tensors and views keep their identity.
    Meanwhile each tensor's `.data` is its copy on the host, where it can be read and saved. A layer that is called
    comes back for that call, so a pass with no gradient still works. Embeddings, the head and buffers never move.
    """

    def __init__(self, policy: Policy, training_state: Callable[[], Sequence[Tensor]] = list) -> None:
        """`training_state` gives the tensors that only training reads."""
        self._policy = policy
        self._training_state = training_state
        self._away: dict[Move, list[_Storage]] = {}
        self._blocks: dict[Move, _HostBlock] = {}  # kept from one move to the next, since pinning memory is slow
        self._hooks: list[Any] = []
        self._is_repacked = False

    @property
    def moved_bytes(self) -> int:
        return sum(storage.nbytes for storages in self._away.values() for storage in storages)

    def make_room(self, room: Room) -> None:
        self.free_cache()
        for move in MOVES[1:]:
            is_asked = MOVES.index(move) <= MOVES.index(room.move)
            if move not in self._away and (is_asked or self._free_bytes() < room.free_bytes):
                with signals_deferred():
                    self._move(move)
                self.free_cache()

    def come_back(self) -> None:
        if not self._away:
            return
        self.free_cache()  # or a weight would keep a larger block from being freed at the next move
        deadline = time.monotonic() + _SECONDS_FOR_A_SERVER_TO_EXIT  # one that was killed frees its memory later
        while self._free_bytes() < self.moved_bytes and time.monotonic() < deadline:
            time.sleep(0.1)
        with signals_deferred():
            while self._hooks:
                self._hooks.pop().remove()
            try:
                for storages in reversed(self._away.values()):
                    for storage in storages:
                        storage.fill()
            finally:
                self._wait()
            self._away = {}

    def close(self) -> None:
        self.come_back()
        self._blocks = {}

    def free_cache(self) -> None:
        torch.cuda.empty_cache()

    def _move(self, move: Move) -> None:
        layers = outermost_layers(self._policy)
        state = self._training_state()
        in_layers = {weight for layer in layers for weight in layer.parameters()}
        weights = list(self._policy.parameters())
        if move == "state":
            storages = self._storages(state, staying=weights)  # in fp32 a master is the policy's own weight
        else:  # transformers takes a model's device from its first weight
            outside = [weight for weight in weights if weight not in in_layers or weight is weights[0]]
            storages = self._storages([*weights, *state], staying=outside)
        needed = sum(storage.aligned_bytes for storage in storages)
        if needed > (self._blocks[move].nbytes if move in self._blocks else 0):
            self._blocks.pop(move, None)  # first, or both would exist at once
            self._blocks[move] = _HostBlock(needed, self._policy.device)
        offset = 0
        for storage in storages:
            storage.copy_to(self._blocks[move].part(offset, storage.nbytes))
            offset += storage.aligned_bytes
        self._wait()
        self._away[move] = storages
        for storage in storages:
            storage.empty()
        if move == "layers":
            self._lend_to_calls(layers, storages)
            self._repack()

    def _repack(self) -> None:
        """Gives what stays on the device new places, once. Torch cannot free a block while any tensor is left in it.

        Transformers loads a quantised model into a single block, in which the embeddings would keep all of it.
        """
        if self._is_repacked:
            return
        policy = self._policy
        scales = [tensor for layer in policy.quantized for tensor in _scales(layer)]
        storages = self._storages([*policy.parameters(), *policy.buffers(), *scales], staying=[])
        for storage in storages:
            storage.copy_to(torch.empty(storage.nbytes, dtype=torch.uint8, device="cpu"))
        self._wait()
        if policy.device.type == "cuda":
            torch._C._cuda_clearCublasWorkspaces()  # they lie in such blocks too, and are made again
        try:
            for storage in storages:
                storage.empty()
            self.free_cache()
        finally:
            for storage in storages:
                storage.fill()
            self._wait()
        self._is_repacked = True

    def _storages(self, tensors: Iterable[Tensor], staying: Iterable[Tensor]) -> list["_Storage"]:
        """Those on the device that hold `tensors`, and none of `staying`."""
        gone = {id(tensor) for storages in self._away.values() for storage in storages for tensor in storage.tensors}
        kept = {tensor.untyped_storage().data_ptr() for tensor in staying}
        by_address: dict[int, dict[int, Tensor]] = defaultdict(dict)
        for tensor in tensors:
            storage = tensor.untyped_storage()
            can_move = tensor.device == self._policy.device and storage.nbytes() > 0 and storage.resizable()
            if can_move and id(tensor) not in gone and storage.data_ptr() not in kept:
                by_address[storage.data_ptr()][id(tensor)] = tensor
        return [_Storage(list(sharing.values())) for sharing in by_address.values()]

    def _lend_to_calls(self, layers: Sequence[nn.Module], storages: Sequence["_Storage"]) -> None:
        holders = {id(tensor): storage for storage in storages for tensor in storage.tensors}
        for layer in layers:
            own = {holders[id(weight)] for weight in layer.parameters() if id(weight) in holders}
            self._hooks.append(layer.register_forward_pre_hook(partial(_for_each, own, _Storage.fill)))
            self._hooks.append(layer.register_forward_hook(partial(_for_each, own, _Storage.empty), always_call=True))

    def _free_bytes(self) -> float:
        device = self._policy.device
        return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else float("inf")

    def _wait(self) -> None:
        if self._policy.device.type == "cuda":
            torch.cuda.synchronize(self._policy.device)


class _Storage:
    """One storage on the device, and the tensors that are known to lie in it."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        self._storage = tensors[0].untyped_storage()
        self.nbytes = self._storage.nbytes()
        self.aligned_bytes = -(-self.nbytes // _ALIGNMENT) * _ALIGNMENT
        self._on_device = [tensor.data for tensor in tensors]

    def copy_to(self, host: Tensor) -> None:
        """Starts the copy of its bytes."""
        self._host = host.copy_(self._as_bytes(), non_blocking=True)
        self._on_host = [
            torch.empty(0, dtype=view.dtype, device="cpu").set_(
                host.untyped_storage(), view.storage_offset(), view.shape, view.stride()
            )
            for view in self._on_device
        ]

    def empty(self) -> None:
        self._point_at(self._on_host)
        self._storage.resize_(0)

    def fill(self) -> None:
        if self._storage.nbytes() == 0:
            self._storage.resize_(self.nbytes)
            self._as_bytes().copy_(self._host, non_blocking=True)
        self._point_at(self._on_device)

    def _as_bytes(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self._storage.device).set_(self._storage)

    def _point_at(self, views: Sequence[Tensor]) -> None:
        for tensor, view in zip(self.tensors, views, strict=True):
            tensor.data = view


class _HostBlock:
    """Host memory of an exact size. Torch's own pinned allocator rounds each tensor up to a power of two."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.nbytes = nbytes
        self._memory = mmap.mmap(-1, nbytes)
        whole = self.part(0, nbytes)
        if device.type == "cuda" and _pin(whole, device):
            weakref.finalize(self, _unpin, whole).atexit = False

    def part(self, offset: int, nbytes: int) -> Tensor:
        """Bytes with a storage of their own, which keeps the memory mapped."""
        return torch.frombuffer(self._memory, dtype=torch.uint8, count=nbytes, offset=offset)


def _scales(layer: Any) -> list[Tensor]:
    """The tensors that bitsandbytes keeps beside a quantised layer's weight."""
    state = getattr(layer.weight, "quant_state", None)
    holders = (layer.weight, getattr(layer, "state", None), state, getattr(state, "state2", None))
    found = (getattr(holder, name, None) for holder in holders for name in ("SCB", "absmax"))
    return [tensor for tensor in found if tensor is not None]


def _pin(whole: Tensor, device: torch.device) -> bool:
    """Returns whether it could. A driver may limit pinned memory, as under WSL."""
    cudart = torch.cuda.cudart()
    if cudart.cudaHostRegister(whole.data_ptr(), whole.nbytes, 0) == cudart.cudaError.success:
        return True
    with suppress(RuntimeError):  # the next kernel's launch reports the error, and so clears it
        torch.ones(1, device=device)
    warn(f"{whole.nbytes / 2**30:.1f} GiB of host memory could not be pinned, so the learner's moves are slower.")
    return False


def _unpin(whole: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(whole.data_ptr())


def _for_each(storages: Iterable[_Storage], action: Callable[[_Storage], None], *_: Any) -> None:
    with signals_deferred():
        for storage in storages:
            action(storage)
