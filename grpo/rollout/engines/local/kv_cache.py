"""The KV cache of one batch, which stores the tokens that rows share only once.

It has three tiers, and a row attends to one sequence of each:

- `LEAD`: the one prefix that all the batch's prompts share, such as a system prompt or few-shot examples.
- `PROMPTS`: the rest of each distinct prompt.
- `OWN`: the tokens that each row has written.
"""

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
    """The size of one tier: room for `sequences` of up to `length` tokens."""

    sequences: int
    length: int

    @property
    def tokens(self) -> int:
        return self.sequences * self.length


class TierIndex(NamedTuple):
    """An index of tokens in one tier: for each token its sequence, and its offset in that sequence."""

    sequences: NDArray[np.int64]
    offsets: NDArray[np.int64]

    @classmethod
    def first(cls, sequences: Sequence[int], lengths: Sequence[int]) -> "TierIndex":
        """The first `lengths` tokens of each of these sequences."""
        return cls(np.repeat(sequences, lengths), np.concatenate([np.arange(length) for length in lengths]))


@dataclass(frozen=True, eq=False)
class TieredTensor:
    """One layer's keys, or its values, for all three tiers."""

    flat: Tensor  # [tokens * kv_heads, D], tier after tier
    tiers: list[Tensor]  # views of it, as [sequences, kv_heads, length, D]


class KVCache:
    """Every layer's keys and values for a batch. It is allocated once, so that a CUDA graph can keep its addresses."""

    def __init__(self, tiers: Sequence[Tier], device: torch.device) -> None:
        self.tiers = tiers
        self.layers: list[tuple[TieredTensor, TieredTensor]] = []
        self._device = device

    @property
    def tokens(self) -> int:
        return sum(tier.tokens for tier in self.tiers)

    def allocate(self, like: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Makes the tensors, sized after `like`: each layer's keys and values, [tokens, kv_heads, D]."""
        self.layers = [(self._new_tensor(keys), self._new_tensor(values)) for keys, values in like]

    def load(self, tier: int, index: TierIndex, source: PrefixCache, slots: Slots) -> None:
        """Copies tokens from the prefix cache's `slots` into a tier."""
        sequences = upload(index.sequences, self._device)
        offsets = upload(index.offsets, self._device)
        source_slots = upload(slots, self._device)
        for own, theirs in self._paired_with(source):
            own.tiers[tier][sequences, :, offsets] = theirs[source_slots].to(own.flat.dtype)

    def store(self, index: TierIndex, target: PrefixCache, slots: Slots) -> None:
        """Copies tokens from the tier `OWN` into the prefix cache's `slots`."""
        sequences = upload(index.sequences, self._device)
        offsets = upload(index.offsets, self._device)
        target_slots = upload(slots, self._device)
        for own, theirs in self._paired_with(target):
            theirs[target_slots] = own.tiers[OWN][sequences, :, offsets].to(theirs.dtype)

    def move_rows(self, sources: list[int], targets: list[int], length: int) -> None:
        """Copies the first `length` tokens of each source row over its target row."""
        source_rows = upload(sources, self._device)
        target_rows = upload(targets, self._device)
        for layer in self.layers:
            for tensor in layer:
                rows = tensor.tiers[OWN][:, :, :length]
                rows[target_rows] = rows[source_rows]

    def _paired_with(self, other: PrefixCache) -> list[tuple[TieredTensor, Tensor]]:
        """Each tensor of keys or values here, with the same layer's in the prefix cache."""
        layers = zip(self.layers, other.layers, strict=True)
        return [pair for own, theirs in layers for pair in zip(own, theirs, strict=True)]

    def _new_tensor(self, like: Tensor) -> TieredTensor:
        """A tensor of zeros. Uninitialised memory might hold a NaN, which spoils a product even where it is masked."""
        _, heads, width = like.shape
        flat = like.new_zeros(self.tokens * heads, width, dtype=attention_dtype(like.device, like.dtype))
        parts = flat.tensor_split(list(accumulate(tier.tokens * heads for tier in self.tiers[:-1])))
        shapes = [(tier.sequences, heads, tier.length, width) for tier in self.tiers]
        return TieredTensor(flat, [part.view(shape) for part, shape in zip(parts, shapes, strict=True)])
