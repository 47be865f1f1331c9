"""Prefill: computes the keys and values of contexts into the prefix cache, for only the tokens that it lacks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from grpo.models.attention.interface import AttentionOptions
from grpo.models.packing import shared_length
from grpo.models.policy import Policy
from grpo.models.transfers import upload
from grpo.records import Ids
from grpo.rollout.engines.local.prefix_cache import Placement, PrefixCache, Slots

_TOKENS_PER_PASS = 4096


@dataclass(frozen=True, eq=False)
class Prefilled:
    """The contexts that one forward pass has computed. Their slots are valid until the cache is next added to."""

    indices: list[int]  # which of the contexts
    slots: list[Slots]
    hidden: Tensor  # [contexts, hidden], of each one's last token
    tokens_computed: int


def prefill(policy: Policy, cache: PrefixCache, contexts: Sequence[Ids]) -> Iterator[Prefilled]:
    """Computes the contexts, in as many forward passes as they need.

    A context's last token is always computed, since the cache has no hidden states.
    """
    for indices in _passes(cache, contexts):
        placement = cache.add([contexts[index] for index in indices])
        tree = placement.tree
        last_tokens = [path[-1] for path in tree.paths]
        queries = np.union1d(np.flatnonzero(placement.is_new), last_tokens)
        attend = _CachedAttention(policy, cache, placement, queries)
        hidden = policy.hidden_states(tree.ids[queries], tree.positions[queries], attend)
        last_hidden = hidden[upload(np.searchsorted(queries, last_tokens), policy.device)]
        slots = [placement.slots[path] for path in tree.paths]
        yield Prefilled(indices, slots, last_hidden, tokens_computed=len(queries))


def _passes(cache: PrefixCache, contexts: Sequence[Ids]) -> Iterator[list[int]]:
    """Splits the contexts into forward passes, as lists of indices. Those that share a prefix go together.

    It is lazy, so that each pass is planned once the cache holds the one before.
    """
    indices: list[int] = []
    tokens = 0
    for index in sorted(range(len(contexts)), key=lambda index: contexts[index].tobytes()):
        context = contexts[index]
        shared = shared_length(contexts[indices[-1]], context) if indices else 0
        added = len(context) - max(shared, len(cache.find(context)))
        if indices and tokens + added > min(_TOKENS_PER_PASS, cache.limit):
            yield indices
            indices = []
            tokens = 0
            added = len(context) - len(cache.find(context))
        indices.append(index)
        tokens += added
    if indices:
        yield indices


class _CachedAttention:
    """An `Attend` that stores the keys and values of the tokens computed, and attends to those of the whole tree."""

    def __init__(self, policy: Policy, cache: PrefixCache, placement: Placement, queries: NDArray[np.int64]) -> None:
        self._cache = cache
        self._attend = policy.kernels.tree_attention(placement.tree, queries, policy.device)
        self._all_slots = upload(placement.slots, policy.device)
        self._computed_slots = upload(placement.slots[queries], policy.device)
        self._layer = count()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        keys, values = self._cache.layer(next(self._layer), key, value)
        keys.index_copy_(0, self._computed_slots, key)
        values.index_copy_(0, self._computed_slots, value)
        return self._attend(
            query, keys.index_select(0, self._all_slots), values.index_select(0, self._all_slots), options
        )
