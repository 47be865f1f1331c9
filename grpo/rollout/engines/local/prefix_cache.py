"""The keys and values of every sequence that the engine has read or written since the weights last changed."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grpo.models.packing import TokenTree, build_tree, shared_length
from grpo.models.transfers import upload
from grpo.records import Ids

Slots = NDArray[np.int64]

_NO_SLOTS = np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class _Entry:
    ids: Ids
    slots: Slots  # one for each id


@dataclass(frozen=True, eq=False)
class Placement:
    """Where the tokens of some sequences lie in the cache."""

    tree: TokenTree
    slots: Slots  # [T]
    is_new: NDArray[np.bool_]  # [T], the slots that are yet to be written


class PrefixCache:
    """A pool with a slot for each token, which sequences share as far as they share a prefix.

    It grows up to `limit` tokens, and then forgets the sequences that were added longest ago.
    """

    def __init__(self, device: torch.device) -> None:
        self.limit = 0
        self.layers: list[tuple[Tensor, Tensor]] = []  # keys and values, as [slots, kv_heads, D]
        self._device = device
        self._entries: dict[bytes, _Entry] = {}  # oldest first
        self._sorted: list[bytes] = []  # in this order a sequence shares most with one of its neighbours
        self._users = np.zeros(0, np.int64)  # for each slot, the entries that hold it
        self._free: list[int] = []

    @property
    def capacity(self) -> int:
        return len(self._users)

    def find(self, ids: Ids) -> Slots:
        """The slots of the longest prefix that it holds."""
        place = bisect_left(self._sorted, _key(ids))
        neighbours = [self._entries[key] for key in self._sorted[max(0, place - 1) : place + 1]]
        return max((one.slots[: shared_length(one.ids, ids)] for one in neighbours), key=len, default=_NO_SLOTS)

    def add(self, sequences: Sequence[Ids]) -> Placement:
        """Makes room for all of them, past the limit if need be. The caller must then write the new slots."""
        tree = build_tree(sequences)
        slots = np.full(len(tree.ids), -1)
        for sequence, path in zip(sequences, tree.paths, strict=True):
            found = self.find(sequence)
            slots[path[: len(found)]] = found
        is_new = slots < 0
        kept = slots[~is_new]
        self._users[kept] += 1
        slots[is_new] = self._allocate(int(is_new.sum()))
        for sequence, path in zip(sequences, tree.paths, strict=True):
            self._insert(_Entry(sequence, slots[path]))
        self._users[kept] -= 1
        return Placement(tree, slots, is_new)

    def layer(self, index: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Made when the layer first shows its shapes."""
        if index == len(self.layers):
            keys, values = (part.new_empty(self.capacity, *part.shape[1:]) for part in (key, value))
            self.layers.append((keys, values))
        return self.layers[index]

    def limit_to(self, tokens: int) -> None:
        """Gives back any memory past that."""
        self.limit = tokens
        if self.capacity <= tokens:
            return
        self._evict_until(free=self.capacity - tokens)
        held = np.flatnonzero(self._users)
        moved_to = np.cumsum(self._users > 0) - 1
        self._entries = {key: _Entry(one.ids, moved_to[one.slots]) for key, one in self._entries.items()}
        self._users = self._users[held]
        self._free = []
        places = upload(held, self._device)
        for index, (keys, values) in enumerate(self.layers):
            self.layers[index] = keys[places], values[places]

    def _allocate(self, count: int) -> list[int]:
        if len(self._free) < count and self.capacity < self.limit:
            self._grow_to(min(self.limit, self.capacity + max(count, self.capacity)))
        self._evict_until(free=count)
        if len(self._free) < count:
            self._grow_to(self.capacity + count - len(self._free))
        slots = self._free[:count]
        del self._free[:count]
        return slots

    def _grow_to(self, capacity: int) -> None:
        more = capacity - self.capacity
        self._free += range(self.capacity, capacity)
        self._users = np.pad(self._users, (0, more))
        for index, layer in enumerate(self.layers):
            keys, values = (torch.cat([part, part.new_empty(more, *part.shape[1:])]) for part in layer)
            self.layers[index] = keys, values

    def _evict_until(self, free: int) -> None:
        while len(self._free) < free and self._entries:
            self._remove(next(iter(self._entries)))

    def _insert(self, entry: _Entry) -> None:
        """It takes the place of an entry that it repeats or continues."""
        key = _key(entry.ids)
        self._users[entry.slots] += 1
        place = bisect_left(self._sorted, key)
        for neighbour in self._sorted[max(0, place - 1) : place + 1]:
            if key.startswith(neighbour):
                self._remove(neighbour)
        self._entries[key] = entry
        insort(self._sorted, key)

    def _remove(self, key: bytes) -> None:
        slots = self._entries.pop(key).slots
        del self._sorted[bisect_left(self._sorted, key)]
        self._users[slots] -= 1
        self._free += slots[self._users[slots] == 0].tolist()


def _key(ids: Ids) -> bytes:
    return ids.astype(np.int32, copy=False).tobytes()
