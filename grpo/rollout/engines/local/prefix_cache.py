"""The prefix cache: the keys and values of the sequences that the engine has seen since the weights last changed."""

from bisect import bisect_left, insort
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grpo.models.packing import Keys, TokenTree, as_bytes, build_tree, shared_length
from grpo.models.transfers import upload

Slots = NDArray[np.int64]

_NO_SLOTS = np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class _Entry:
    """One cached sequence."""

    ids: Keys
    slots: Slots  # one for each id


@dataclass(frozen=True, eq=False)
class Placement:
    """Where the tokens of some sequences lie in the cache."""

    tree: TokenTree
    slots: Slots  # [T]
    is_new: NDArray[np.bool_]  # [T], the slots that are yet to be written


class PrefixCache:
    """A pool of keys and values with a slot for each token. Sequences share slots as far as they share a prefix.

    It grows up to `limit` tokens, and then forgets the sequences that were added longest ago.

    A hybrid can go on only from a token whose recurrent states are here too. Those are large, so few slots have them.
    """

    def __init__(self, device: torch.device) -> None:
        self.limit = 0
        self.layers: list[tuple[Tensor, Tensor]] = []  # keys and values, as [slots, kv_heads, D]
        self.states: dict[int, list[Tensor]] = {}  # each recurrent layer's state after a slot's token; oldest first
        self.state_limit = 0
        self._device = device
        self._entries: dict[bytes, _Entry] = {}  # oldest first
        self._sorted: list[bytes] = []  # in this order a sequence shares most with one of its neighbours
        self._refcounts = np.zeros(0, np.int64)  # for each slot, the entries that hold it
        self._free: list[int] = []

    @property
    def capacity(self) -> int:
        return len(self._refcounts)

    def find(self, ids: Keys) -> Slots:
        """The slots of the longest prefix of `ids` that is cached."""
        place = bisect_left(self._sorted, as_bytes(ids))
        neighbours = [self._entries[key] for key in self._sorted[max(0, place - 1) : place + 1]]
        matches = [entry.slots[: shared_length(entry.ids, ids)] for entry in neighbours]
        return max(matches, key=len, default=_NO_SLOTS)

    def add(self, sequences: Sequence[Keys]) -> Placement:
        """Gives each of their tokens a slot, past the limit if need be. The caller must write the new slots."""
        tree = build_tree(sequences)
        slots = np.full(len(tree.ids), -1)
        for sequence, path in zip(sequences, tree.paths, strict=True):
            found = self.find(sequence)
            slots[path[: len(found)]] = found
        is_new = slots < 0
        kept = slots[~is_new]
        self._refcounts[kept] += 1  # so that making room does not free them
        slots[is_new] = self._allocate(int(is_new.sum()))
        for sequence, path in zip(sequences, tree.paths, strict=True):
            self._insert(_Entry(sequence, slots[path]))
        self._refcounts[kept] -= 1
        return Placement(tree, slots, is_new)

    def layer(self, index: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's cached keys and values. The first call for a layer makes them, shaped like `key` and `value`."""
        if index == len(self.layers):
            keys = key.new_empty(self.capacity, *key.shape[1:])
            values = value.new_empty(self.capacity, *value.shape[1:])
            self.layers.append((keys, values))
        return self.layers[index]

    def add_states(self, states: Mapping[int, list[Tensor]]) -> None:
        """Keeps the states of these slots, the last of them longest, and forgets the oldest past `state_limit`."""
        for slot, own in states.items():
            self.states.pop(slot, None)
            self.states[slot] = own
        while len(self.states) > self.state_limit:
            del self.states[next(iter(self.states))]

    def limit_to(self, tokens: int, states: int = 0) -> None:
        """Sets the limits, and frees any memory past them by evicting sequences and compacting the rest."""
        self.limit = tokens
        self.state_limit = states
        self.add_states({})
        if self.capacity <= tokens:
            return
        self._evict_until(free=self.capacity - tokens)
        held = np.flatnonzero(self._refcounts)
        moved_to = np.cumsum(self._refcounts > 0) - 1
        self._entries = {key: _Entry(entry.ids, moved_to[entry.slots]) for key, entry in self._entries.items()}
        self.states = {int(moved_to[slot]): own for slot, own in self.states.items()}
        self._refcounts = self._refcounts[held]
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
        self._refcounts = np.pad(self._refcounts, (0, more))
        for index, layer in enumerate(self.layers):
            keys, values = (torch.cat([part, part.new_empty(more, *part.shape[1:])]) for part in layer)
            self.layers[index] = keys, values

    def _evict_until(self, free: int) -> None:
        while len(self._free) < free and self._entries:
            self._remove(next(iter(self._entries)))

    def _insert(self, entry: _Entry) -> None:
        """Adds an entry, in place of any that it repeats or continues."""
        key = as_bytes(entry.ids)
        self._refcounts[entry.slots] += 1
        place = bisect_left(self._sorted, key)
        for neighbour in self._sorted[max(0, place - 1) : place + 1]:
            if key.startswith(neighbour):
                self._remove(neighbour)
        self._entries[key] = entry
        insort(self._sorted, key)

    def _remove(self, key: bytes) -> None:
        slots = self._entries.pop(key).slots
        del self._sorted[bisect_left(self._sorted, key)]
        self._refcounts[slots] -= 1
        freed = slots[self._refcounts[slots] == 0].tolist()
        self._free += freed
        for slot in self.states.keys() & freed:
            del self.states[slot]
