"""A batch that responses leave and join, in which each prompt is computed and stored once."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from grpo.models.packing import shared_length
from grpo.models.policy import Policy
from grpo.records import Ids
from grpo.rollout.engines.local.attention import MOST_ROWS
from grpo.rollout.engines.local.cache import LEAD, OWN, PROMPTS, BatchCache, Places, Tier
from grpo.rollout.engines.local.prefill import Prefilled, prefill
from grpo.rollout.engines.local.prefix_cache import PrefixCache
from grpo.rollout.engines.local.sampling import BYTES_PER_LOGIT, Draft, extend
from grpo.rollout.engines.local.steps import RowState, Steps
from grpo.runtime.phases import phase


@dataclass(frozen=True, eq=False)
class _Prompt:
    sequence: int  # in the prompts' tier
    hidden: Tensor  # of its last token, from which each of its responses draws its first


class Batch:
    """Sized for the drafts that wait when it is made. Later ones join if they fit, or wait for the next batch.

    Running draft i keeps its keys in row i of the cache, so the rows in use are always the first ones.
    """

    def __init__(self, policy: Policy, prefixes: PrefixCache, waiting: deque[Draft], memory: int) -> None:
        self.running: list[Draft] = []
        self.tokens_computed = 0
        self._policy = policy
        self._prefixes = prefixes
        self._waiting = waiting
        self._distribution = waiting[0].distribution
        drafts = [draft for draft in waiting if draft.distribution == self._distribution]
        self._lead = _lead_of([draft.context for draft in drafts])
        self._cache = BatchCache(self._tiers_within(memory, drafts), policy.device)
        self._could_be_larger = self.capacity == len(drafts)
        self._most_readers = min(max(Counter(draft.context_key for draft in drafts).values()), self.capacity)
        self._steps = Steps(policy, self._cache, drafts[0].sampling, self._most_readers)
        self._prompts: dict[bytes, _Prompt] = {}

    @property
    def capacity(self) -> int:
        return self._cache.tiers[OWN].sequences

    @property
    def bytes_needed(self) -> int:
        return self._bytes_of(self._cache.tiers)

    @property
    def is_outgrown(self) -> bool:
        """As when groups arrive one by one: the memory allowed more rows, and twice as many are wanted by now."""
        waiting = (
            sum(draft.distribution == self._distribution for draft in self._waiting) if self._could_be_larger else 0
        )
        return len(self.running) + waiting >= 2 * self.capacity

    def step(self) -> bool:
        """Adds one token or more to every draft that can run. Returns whether there was any."""
        with phase("prefill"):
            joined = self._admit()
        if not self.running:
            return False
        with phase("decode"):
            if joined:
                hidden = torch.stack([self._prompts[draft.context_key].hidden for draft in joined])
                extend(joined, self._policy.logits(hidden))
                self._retire()
            if self.running:
                self._decode()
                self._retire()
        return True

    def _tiers_within(self, memory: int, drafts: Sequence[Draft]) -> list[Tier]:
        """Room for as many of the drafts as the budget allows at their full length, and at least one.

        There are places for twice their prompts, so that the next groups can start while the last of these finish.
        """
        lead = Tier(1, len(self._lead))
        prompt_length = max(len(draft.context) for draft in drafts) - lead.length
        own_length = max(1, max(draft.allowance for draft in drafts) - 1)  # the last token is never read
        tiers: list[Tier] = []
        all_prompts = len({draft.context_key for draft in drafts})
        prompts = set()
        for rows, draft in enumerate(drafts[:MOST_ROWS], 1):
            prompts.add(draft.context_key)
            larger = [lead, Tier(min(2 * len(prompts), all_prompts), prompt_length), Tier(rows, own_length)]
            if tiers and self._bytes_of(larger) > memory:
                break
            tiers = larger
        return tiers

    def _bytes_of(self, tiers: Sequence[Tier]) -> int:
        logits = tiers[OWN].sequences * self._policy.text_config.vocab_size
        return sum(tier.tokens for tier in tiers) * self._policy.cache_bytes_per_token + logits * BYTES_PER_LOGIT

    def _admit(self) -> list[Draft]:
        """Gives rows to waiting drafts, in their order, and reads the prompts that are new."""
        if not self._waiting:
            return []
        readers = Counter(draft.context_key for draft in self.running)
        in_use = {*readers, self._waiting[0].context_key}
        self._prompts = {key: prompt for key, prompt in self._prompts.items() if key in in_use}
        taken = {prompt.sequence for prompt in self._prompts.values()}
        free = [sequence for sequence in range(self._cache.tiers[PROMPTS].sequences) if sequence not in taken]
        new: dict[bytes, Draft] = {}
        first_row = len(self.running)
        while self._waiting and len(self.running) < self.capacity:
            draft = self._waiting[0]
            is_new = draft.context_key not in self._prompts and draft.context_key not in new
            is_full = readers[draft.context_key] == self._most_readers or (is_new and len(new) == len(free))
            if is_full or not self._fits(draft):
                break
            if is_new:
                new[draft.context_key] = draft
            readers[draft.context_key] += 1
            self.running.append(self._waiting.popleft())
        drafts = list(new.values())
        for read in prefill(self._policy, self._prefixes, [draft.context for draft in drafts]):
            self.tokens_computed += read.tokens_computed
            self._load(read, [free[index] for index in read.indices])
            for index, hidden in zip(read.indices, read.hidden, strict=True):
                self._prompts[drafts[index].context_key] = _Prompt(free[index], hidden)
        return self.running[first_row:]

    def _fits(self, draft: Draft) -> bool:
        lead, prompts, own = self._cache.tiers
        has_room = 0 < len(draft.context) - lead.length <= prompts.length and draft.allowance - 1 <= own.length
        has_lead = np.array_equal(draft.context[: lead.length], self._lead)
        return has_room and has_lead and draft.distribution == self._distribution

    def _load(self, read: Prefilled, sequences: list[int]) -> None:
        lead = len(self._lead)
        if not self._cache.layers:
            self._cache.allocate(like=self._prefixes.layers)
            self._cache.load(LEAD, Places.first([0], [lead]), self._prefixes, read.slots[0][:lead])
        rests = [slots[lead:] for slots in read.slots]
        places = Places.first(sequences, [len(rest) for rest in rests])
        self._cache.load(PROMPTS, places, self._prefixes, np.concatenate(rests))

    def _decode(self) -> None:
        steps = min(self._steps.longest_burst, *(draft.allowance for draft in self.running))
        rows = [
            RowState(
                token=draft.ids[-1],
                prompt=self._prompts[draft.context_key].sequence,
                prompt_length=len(draft.context) - len(self._lead),
                own_length=len(draft.ids_past_context) - 1,
            )
            for draft in self.running
        ]
        tokens, logprobs = self._steps.run(rows, np.stack([draft.draws(steps) for draft in self.running]))
        for draft, own_tokens, own_logprobs in zip(self.running, tokens, logprobs, strict=True):
            for token, logprob in zip(own_tokens, own_logprobs, strict=True):
                if not draft.finish_reason:
                    draft.append(token, logprob)
                    self.tokens_computed += 1

    def _retire(self) -> None:
        """Fills the rows of finished drafts from the end."""
        finished = [row for row, draft in enumerate(self.running) if draft.finish_reason]
        if not finished:
            return
        self._remember(finished)
        staying = len(self.running) - len(finished)
        holes = [row for row in finished if row < staying]
        movers = [row for row in range(staying, len(self.running)) if not self.running[row].finish_reason]
        if holes:
            self._cache.move_rows(movers, holes, max(len(self.running[row].ids_past_context) for row in movers))
        for hole, mover in zip(holes, movers, strict=True):
            self.running[hole] = self.running[mover]
        del self.running[staying:]

    def _remember(self, rows: Sequence[int]) -> None:
        """Copies what these rows wrote to the prefix cache, for a next turn, if it has their contexts and the room."""
        sequences = {}
        contexts = set()
        room = self._prefixes.limit - len(self._lead)
        for row in rows:
            draft = self.running[row]
            read = draft.ids_past_context[:-1]
            needed = len(read) + (draft.context_key not in contexts) * (len(draft.context) - len(self._lead))
            if read and needed <= room and len(self._prefixes.find(draft.context)) == len(draft.context):
                sequences[row] = np.concatenate([draft.context, np.array(read, np.int32)])
                contexts.add(draft.context_key)
                room -= needed
        if not sequences:
            return
        placement = self._prefixes.add(list(sequences.values()))
        owners = np.empty_like(placement.slots)
        offsets = np.empty_like(placement.slots)
        for row, path in zip(sequences, placement.tree.paths, strict=True):
            own = path[len(self.running[row].context) :]
            owners[own] = row
            offsets[own] = np.arange(len(own))
        new = placement.is_new
        self._cache.store(Places(owners[new], offsets[new]), self._prefixes, placement.slots[new])


def _lead_of(contexts: Sequence[Ids]) -> Ids:
    """What all start with, if that is a good part of them. A tier costs every step more than a short lead saves."""
    first = contexts[0][:-1]  # so that no prompt is all lead
    shared = min(shared_length(first, context[:-1]) for context in contexts)
    return first[: shared if 3 * shared >= max(map(len, contexts)) else 0]
