"""Prefill: computes contexts into the prefix cache, from the last token at which what it has lets each go on."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from grpo.models.attention.interface import Attend, AttentionOptions
from grpo.models.inputs import Context, tree_inputs
from grpo.models.mixing.interface import Mixing, Recurrence
from grpo.models.mixing.tree import TreeRecurrence
from grpo.models.packing import as_bytes, shared_length
from grpo.models.policy import Policy
from grpo.models.transfers import upload
from grpo.rollout.engines.local.prefix_cache import Placement, PrefixCache, Slots

_TOKENS_PER_PASS = 4096


@dataclass(frozen=True, eq=False)
class Prefilled:
    """The contexts that one forward pass has computed. Their slots are valid until the cache is next added to."""

    indices: list[int]  # which of the contexts
    slots: list[Slots]
    hidden: Tensor  # [contexts, hidden], of each one's last token
    states: list[list[Tensor]]  # for each, every recurrent layer's state after its last token
    tokens_computed: int


def prefill(policy: Policy, cache: PrefixCache, contexts: Sequence[Context]) -> Iterator[Prefilled]:
    """Computes the contexts, in as many forward passes as they need."""
    for indices in _passes(policy, cache, contexts):
        yield _compute(policy, cache, [contexts[index] for index in indices], indices)


def _compute(policy: Policy, cache: PrefixCache, contexts: Sequence[Context], indices: list[int]) -> Prefilled:
    """One forward pass."""
    starts = [_reusable(policy, cache, context) for context in contexts]
    placement = cache.add([context.keys for context in contexts])
    paths = placement.tree.paths
    queries = np.unique(np.concatenate([path[start:] for path, start in zip(paths, starts, strict=True)]))
    last_tokens = [int(path[-1]) for path in paths]
    inputs = tree_inputs(placement.tree, contexts, queries, policy.vision)
    attend = policy.kernels.tree_attention(inputs.tree, queries, policy.device)
    recur = _CachedRecurrence(policy, cache, placement, queries, last_tokens)
    mixing = Mixing(_CachedAttention(policy, attend, cache, placement.slots, queries), recur)
    hidden = policy.hidden_states(inputs.ids, inputs.positions, mixing, inputs.images)
    cache.add_states({int(placement.slots[token]): states for token, states in recur.states.items()})
    return Prefilled(
        indices=indices,
        slots=[placement.slots[path] for path in paths],
        hidden=hidden[upload(np.searchsorted(queries, last_tokens), policy.device)],
        states=[recur.states.get(token, []) for token in last_tokens],
        tokens_computed=len(queries),
    )


def _reusable(policy: Policy, cache: PrefixCache, context: Context) -> int:
    """How many of the context's tokens need not be computed. The last one must: the cache has no hidden states."""
    slots = cache.find(context.keys)[: len(context) - 1]
    can_go_on = np.isin(slots, list(cache.states)) if policy.survey.state_bytes else np.ones(len(slots), np.bool_)
    for image in context.images:  # which is read whole
        can_go_on[image.places[0] : image.places[-1]] = False
    return int(np.flatnonzero(can_go_on).max(initial=-1)) + 1


def _passes(policy: Policy, cache: PrefixCache, contexts: Sequence[Context]) -> Iterator[list[int]]:
    """Splits the contexts into forward passes, as lists of indices. Those that share a prefix go together.

    It is lazy, so that each pass is planned once the cache holds the one before.
    """
    indices: list[int] = []
    tokens = 0
    for index in sorted(range(len(contexts)), key=lambda index: as_bytes(contexts[index].keys)):
        context = contexts[index]
        shared = shared_length(contexts[indices[-1]].keys, context.keys) if indices else 0
        added = len(context) - max(shared, _reusable(policy, cache, context))
        if indices and tokens + added > min(_TOKENS_PER_PASS, cache.limit):
            yield indices
            indices = []
            tokens = 0
            added = len(context) - _reusable(policy, cache, context)
        indices.append(index)
        tokens += added
    if indices:
        yield indices


class _CachedAttention:
    """An `Attend` that stores the keys and values of the tokens computed, and attends to those of the whole tree."""

    def __init__(
        self, policy: Policy, attend: Attend, cache: PrefixCache, slots: Slots, queries: NDArray[np.int64]
    ) -> None:
        self._cache = cache
        self._attend = attend
        self._all_slots = upload(slots, policy.device)
        self._computed_slots = upload(slots[queries], policy.device)
        self._layer = count()
        self._attention_layers: list[tuple[Tensor, Tensor]] = []

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if options.index:
            index_key, _ = self._of_tree(self._store(options.index.key, options.index.key[..., :0]))
            options = replace(options, index=replace(options.index, key=index_key))
        if options.keys_from is None:
            self._attention_layers.append(self._store(key, value))
        cached = self._attention_layers[-1 if options.keys_from is None else options.keys_from]
        return self._attend(query, *self._of_tree(cached), options)

    def _store(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Writes to the cache's next layer, and returns that. An index's keys are a layer whose values are empty."""
        keys, values = self._cache.layer(next(self._layer), key, value)
        keys.index_copy_(0, self._computed_slots, key)
        values.index_copy_(0, self._computed_slots, value)
        return keys, values

    def _of_tree(self, cached: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        keys, values = cached
        return keys.index_select(0, self._all_slots), values.index_select(0, self._all_slots)


class _CachedRecurrence:
    """A `Recur` that starts from the cache's states, and collects those from which later contexts may go on.

    Those are after each context, as for an episode's next turn, and after what the contexts share with each other or
    with the cache, such as a few-shot lead.
    """

    def __init__(
        self,
        policy: Policy,
        cache: PrefixCache,
        placement: Placement,
        queries: NDArray[np.int64],
        last_tokens: Sequence[int],
    ) -> None:
        tree = placement.tree
        last_cached = [path[~placement.is_new[path]][-1:] for path in tree.paths]
        last_common = np.flatnonzero(tree.ends[: min(last_tokens) + 1] == len(tree.ids))[-1:]
        shared = np.intersect1d(np.concatenate([*last_cached, last_common]), queries).tolist()
        self._tree = TreeRecurrence(tree, queries, policy.device, kept=dict.fromkeys([*last_tokens, *shared]))
        has_states = np.flatnonzero(np.isin(placement.slots, list(cache.states))).tolist()
        self._earlier = {token: cache.states[placement.slots[token]] for token in has_states}
        self._layer = count()
        self.states: dict[int, list[Tensor]] = defaultdict(list)  # by their tokens' places in the tree

    def __call__(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        layer = next(self._layer)
        earlier = {token: states[layer] for token, states in self._earlier.items()}
        outputs, kept = self._tree.scan(recurrence, inputs, earlier)
        for token, state in kept.items():
            self.states[token].append(state.clone())  # a view would hold on to its whole batch
        return outputs
