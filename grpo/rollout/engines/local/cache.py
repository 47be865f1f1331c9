"""A batch's keys and values, in three tiers: the lead that all prompts share, each prompt's rest, each row's own."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grpo.models.attention.interface import attention_dtype
from grpo.models.transfers import upload
from grpo.rollout.engines.local.prefix_cache import PrefixCache, Slots

LEAD, PROMPTS, OWN = range(3)


class Tier(NamedTuple):
    """Room for `sequences` of up to `length` tokens."""

    sequences: int
    length: int

    @property
    def tokens(self) -> int:
        return self.sequences * self.length


class Places(NamedTuple):
    """Tokens of one tier: for each its sequence, and its place in that."""

    sequences: NDArray[np.int64]
    offsets: NDArray[np.int64]

    @classmethod
    def first(cls, sequences: Sequence[int], lengths: Sequence[int]) -> "Places":
        """The first `lengths` tokens of each of these sequences."""
        return cls(np.repeat(sequences, lengths), np.concatenate([np.arange(length) for length in lengths]))


@dataclass(frozen=True, eq=False)
class Buffer:
    """One layer's keys, or its values."""

    flat: Tensor  # [tokens * kv_heads, D], tier after tier
    tiers: list[Tensor]  # views of it, as [sequences, kv_heads, length, D]


class BatchCache:
    """Allocated once, so that a CUDA graph can hold on to its addresses."""

    def __init__(self, tiers: Sequence[Tier], device: torch.device) -> None:
        self.tiers = tiers
        self.layers: list[tuple[Buffer, Buffer]] = []
        self._device = device

    @property
    def tokens(self) -> int:
        return sum(tier.tokens for tier in self.tiers)

    def allocate(self, like: Sequence[tuple[Tensor, Tensor]]) -> None:
        """`like` has each layer's keys and values, as [tokens, kv_heads, D]."""
        self.layers = [(self._new_buffer(keys), self._new_buffer(values)) for keys, values in like]

    def load(self, tier: int, places: Places, source: PrefixCache, slots: Slots) -> None:
        sequences, offsets, rows = (upload(index, self._device) for index in (*places, slots))
        for own, theirs in self._beside(source):
            own.tiers[tier][sequences, :, offsets] = theirs[rows].to(own.flat.dtype)

    def store(self, places: Places, target: PrefixCache, slots: Slots) -> None:
        """From the rows' own tier."""
        sequences, offsets, rows = (upload(index, self._device) for index in (*places, slots))
        for own, theirs in self._beside(target):
            theirs[rows] = own.tiers[OWN][sequences, :, offsets].to(theirs.dtype)

    def move_rows(self, sources: list[int], targets: list[int], length: int) -> None:
        source_rows = upload(sources, self._device)
        target_rows = upload(targets, self._device)
        for layer in self.layers:
            for buffer in layer:
                rows = buffer.tiers[OWN][:, :, :length]
                rows[target_rows] = rows[source_rows]

    def _beside(self, other: PrefixCache) -> list[tuple[Buffer, Tensor]]:
        layers = zip(self.layers, other.layers, strict=True)
        return [pair for own, theirs in layers for pair in zip(own, theirs, strict=True)]

    def _new_buffer(self, like: Tensor) -> Buffer:
        """Zeros, since a masked NaN would still spoil a product."""
        _, heads, width = like.shape
        flat = like.new_zeros(self.tokens * heads, width, dtype=attention_dtype(like.device, like.dtype))
        parts = flat.tensor_split(list(accumulate(tier.tokens * heads for tier in self.tiers[:-1])))
        shapes = [(tier.sequences, heads, tier.length, width) for tier in self.tiers]
        return Buffer(flat, [part.view(shape) for part, shape in zip(parts, shapes, strict=True)])
