"""Continuous batching: requests leave and join a running batch, in which each prompt is computed and stored once."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from grpo.models.inputs import Context
from grpo.models.packing import Keys, shared_length
from grpo.models.policy import Policy
from grpo.rollout.engines.local.attention import MOST_ROWS
from grpo.rollout.engines.local.kv_cache import LEAD, OWN, PROMPTS, KVCache, Tier, TierIndex
from grpo.rollout.engines.local.prefill import Prefilled, prefill
from grpo.rollout.engines.local.prefix_cache import PrefixCache
from grpo.rollout.engines.local.recurrent_states import RecurrentStates
from grpo.rollout.engines.local.request_state import RequestState
from grpo.rollout.engines.local.sampling import BYTES_PER_LOGIT, extend
from grpo.rollout.engines.local.steps import RowState, StepRunner
from grpo.runtime.phases import phase


@dataclass(frozen=True, eq=False)
class _Prompt:
    """A prompt whose keys and values are in the batch's KV cache."""

    sequence: int  # in the prompts' tier
    hidden: Tensor  # of its last token, from which each of its responses draws its first
    states: list[Tensor]  # of each recurrent layer, from which each of its responses starts
    position_shift: int


class Batch:
    """The requests that are decoded together, with their KV cache.

    It is sized for the requests that wait when it is made. Later ones join if they fit, or wait for the next batch.
    Running request i keeps its keys in row i of the cache, so the rows in use are always the first ones.
    """

    def __init__(self, policy: Policy, prefixes: PrefixCache, waiting: deque[RequestState], memory: int) -> None:
        self.running: list[RequestState] = []
        self.tokens_computed = 0
        self._policy = policy
        self._prefixes = prefixes
        self._waiting = waiting
        self._distribution = waiting[0].distribution
        requests = [request for request in waiting if request.distribution == self._distribution]
        self._lead = _lead_of([request.keys for request in requests])
        self._cache = KVCache(self._tiers_within(memory, requests), policy.device)
        self._states = RecurrentStates(self.capacity, policy.device)
        self._could_be_larger = self.capacity == len(requests)
        readers = Counter(request.context_key for request in requests)  # a prompt's readers are the rows that share it
        self._most_readers = min(max(readers.values()), self.capacity)
        self._runner = StepRunner(policy, self._cache, self._states, requests[0].sampling, self._most_readers)
        self._prompts: dict[bytes, _Prompt] = {}

    @property
    def capacity(self) -> int:
        return self._cache.tiers[OWN].sequences

    @property
    def bytes_needed(self) -> int:
        return self._bytes_of(self._cache.tiers)

    @property
    def is_outgrown(self) -> bool:
        """Whether the memory allowed more rows, and twice as many are wanted by now, as when groups come one by one."""
        wanted = len(self.running)
        if self._could_be_larger:
            wanted += sum(request.distribution == self._distribution for request in self._waiting)
        return wanted >= 2 * self.capacity

    def step(self) -> bool:
        """Adds one token or more to every request that can run. Returns whether there was any."""
        with phase("prefill"):
            joined = self._admit()
        if not self.running:
            return False
        with phase("decode"):
            if joined:
                hidden = torch.stack([self._prompts[request.context_key].hidden for request in joined])
                extend(joined, self._policy.logits(hidden))
                self._retire()
            if self.running:
                self._decode()
                self._retire()
        return True

    def _tiers_within(self, memory: int, requests: Sequence[RequestState]) -> list[Tier]:
        """The tiers for as many of the requests as fit in `memory` at their full length, and for at least one.

        There is room for twice their prompts, so that the next groups can start while the last of these finish.
        """
        lead = Tier(sequences=1, length=len(self._lead))
        prompt_length = max(len(request.context) for request in requests) - lead.length
        own_length = max(1, max(request.tokens_left for request in requests) - 1)  # the last token is never read
        tiers: list[Tier] = []
        all_prompts = len({request.context_key for request in requests})
        prompts = set()
        for rows, request in enumerate(requests[:MOST_ROWS], 1):
            prompts.add(request.context_key)
            prompt_tier = Tier(sequences=min(2 * len(prompts), all_prompts), length=prompt_length)
            own_tier = Tier(sequences=rows, length=own_length)
            larger = [lead, prompt_tier, own_tier]
            if tiers and self._bytes_of(larger) > memory:
                break
            tiers = larger
        return tiers

    def _bytes_of(self, tiers: Sequence[Tier]) -> int:
        policy = self._policy
        keys = sum(tier.tokens for tier in tiers) * policy.cache_bytes_per_token
        states = (tiers[PROMPTS].sequences + tiers[OWN].sequences) * policy.survey.state_bytes
        logits = tiers[OWN].sequences * policy.text_config.vocab_size * BYTES_PER_LOGIT
        return keys + states + logits

    def _admit(self) -> list[RequestState]:
        """Gives rows to waiting requests, in their order, and prefills the new prompts. Returns those that joined."""
        if not self._waiting:
            return []
        readers = Counter(request.context_key for request in self.running)
        in_use = {*readers, self._waiting[0].context_key}
        self._prompts = {key: prompt for key, prompt in self._prompts.items() if key in in_use}
        taken = {prompt.sequence for prompt in self._prompts.values()}
        free = [sequence for sequence in range(self._cache.tiers[PROMPTS].sequences) if sequence not in taken]
        new: dict[bytes, RequestState] = {}
        first_row = len(self.running)
        while self._waiting and len(self.running) < self.capacity:
            request = self._waiting[0]
            is_new = request.context_key not in self._prompts and request.context_key not in new
            is_full = readers[request.context_key] == self._most_readers or (is_new and len(new) == len(free))
            if is_full or not self._fits(request):
                break
            if is_new:
                new[request.context_key] = request
            readers[request.context_key] += 1
            self.running.append(self._waiting.popleft())
        self._prefill(list(new.values()), free)
        self._load_states(first_row)
        return self.running[first_row:]

    def _prefill(self, requests: Sequence[RequestState], free: Sequence[int]) -> None:
        """Computes the requests' contexts, which all differ, into the `free` sequences of the prompts' tier."""
        contexts = [Context(request.context, request.images) for request in requests]
        for prefilled in prefill(self._policy, self._prefixes, contexts):
            self.tokens_computed += prefilled.tokens_computed
            self._load(prefilled, [free[index] for index in prefilled.indices])
            for index, hidden, states in zip(prefilled.indices, prefilled.hidden, prefilled.states, strict=True):
                shift = self._position_shift(contexts[index])
                self._prompts[requests[index].context_key] = _Prompt(free[index], hidden, states, shift)

    def _position_shift(self, context: Context) -> int:
        """The position of the token that follows the context, less its index."""
        vision = self._policy.vision
        if not (vision and context.images):
            return 0
        return int(vision.positions(context.ids, context.images).max()) + 1 - len(context)

    def _load_states(self, first_row: int) -> None:
        """Starts the rows from `first_row` on from their prompts' recurrent states."""
        readers = defaultdict(list)
        for row in range(first_row, len(self.running)):
            readers[self.running[row].context_key].append(row)
        for key, rows in readers.items():
            self._states.load(rows, self._prompts[key].states)

    def _fits(self, request: RequestState) -> bool:
        lead, prompts, own = self._cache.tiers
        has_room = 0 < len(request.context) - lead.length <= prompts.length and request.tokens_left - 1 <= own.length
        has_lead = np.array_equal(request.keys[: lead.length], self._lead)
        return has_room and has_lead and request.distribution == self._distribution

    def _load(self, prefilled: Prefilled, sequences: list[int]) -> None:
        """Copies prefilled contexts from the prefix cache into these sequences of the prompts' tier."""
        lead = len(self._lead)
        if not self._cache.layers:
            self._cache.allocate(like=self._prefixes.layers)
            lead_index = TierIndex.first(sequences=[0], lengths=[lead])
            self._cache.load(LEAD, lead_index, self._prefixes, prefilled.slots[0][:lead])
        rests = [slots[lead:] for slots in prefilled.slots]
        index = TierIndex.first(sequences, lengths=[len(rest) for rest in rests])
        self._cache.load(PROMPTS, index, self._prefixes, np.concatenate(rests))

    def _decode(self) -> None:
        """Runs one burst of decoding steps, and appends its tokens to the running requests."""
        steps = min(self._runner.longest_burst, *(request.tokens_left for request in self.running))
        rows = [
            RowState(
                token=request.ids[-1],
                prompt=self._prompts[request.context_key].sequence,
                prompt_length=len(request.context) - len(self._lead),
                own_length=len(request.ids_past_context) - 1,
                position_shift=self._prompts[request.context_key].position_shift,
            )
            for request in self.running
        ]
        tokens, logprobs = self._runner.run(rows, np.stack([request.draws(steps) for request in self.running]))
        for request, own_tokens, own_logprobs in zip(self.running, tokens, logprobs, strict=True):
            for token, logprob in zip(own_tokens, own_logprobs, strict=True):
                if not request.finish_reason:
                    request.append(token, logprob)
                    self.tokens_computed += 1

    def _retire(self) -> None:
        """Takes finished requests out of the batch, and moves the last rows into the holes that they leave."""
        finished = [row for row, request in enumerate(self.running) if request.finish_reason]
        if not finished:
            return
        if not self._policy.survey.state_bytes:  # a row's state may have run on, so a next turn reads this one again
            self._remember(finished)
        staying = len(self.running) - len(finished)
        holes = [row for row in finished if row < staying]
        movers = [row for row in range(staying, len(self.running)) if not self.running[row].finish_reason]
        if holes:
            longest = max(len(self.running[row].ids_past_context) for row in movers)
            self._cache.move_rows(sources=movers, targets=holes, length=longest)
            self._states.move_rows(sources=movers, targets=holes)
        for hole, mover in zip(holes, movers, strict=True):
            self.running[hole] = self.running[mover]
        del self.running[staying:]

    def _remember(self, rows: Sequence[int]) -> None:
        """Copies what these rows wrote to the prefix cache, for a next turn, if it has their contexts and the room."""
        sequences = {}
        contexts = set()
        room = self._prefixes.limit - len(self._lead)
        for row in rows:
            request = self.running[row]
            read = request.ids_past_context[:-1]  # the last token has no keys yet
            needed = len(read)
            if request.context_key not in contexts:
                needed += len(request.context) - len(self._lead)
            if read and needed <= room and len(self._prefixes.find(request.keys)) == len(request.context):
                sequences[row] = np.concatenate([request.keys, np.array(read, np.int32)])
                contexts.add(request.context_key)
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
        self._cache.store(TierIndex(owners[new], offsets[new]), self._prefixes, placement.slots[new])


def _lead_of(contexts: Sequence[Keys]) -> Keys:
    """The prefix that all contexts share, or none if that is under a third of the longest.

    A tier costs every step more than a short lead saves.
    """
    first = contexts[0][:-1]  # so that no prompt is all lead
    shared = min(shared_length(first, context[:-1]) for context in contexts)
    is_worthwhile = 3 * shared >= max(map(len, contexts))
    return first[:shared] if is_worthwhile else first[:0]
