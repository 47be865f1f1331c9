"""Decoding on the fast path: a batch that responses leave and join, with each prompt computed and stored once."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from grpo.models.forwards import replaced, sampling_linears
from grpo.models.packing import build_tree, shared_length, split_by_budget
from grpo.models.policy import Policy
from grpo.rollout.local.cache import Decode, Prefill, Shelf
from grpo.rollout.local.sampling import BYTES_PER_LOGIT, Draft, extend
from grpo.runtime.phases import phase
from grpo.runtime.records import Ids

_PREFILL_TOKENS = 4096


@dataclass(eq=False)
class _Prompt:
    slot: int
    hidden: Tensor | None = None  # of its last token, from which each of its responses draws its first


class SharedPrefixDecoder:
    """Sized for the drafts that wait when it is made. Later ones join if they fit, or wait for the next decoder.

    Running draft i keeps its keys in row i of `own`, so the rows in use are always the first ones.
    """

    def __init__(self, policy: Policy, waiting: deque[Draft], memory: int) -> None:
        self._policy, self._waiting = policy, waiting
        self._linears = sampling_linears(policy.model, policy.compute_dtype)
        first = waiting[0].context[:-1]  # each prompt keeps a token of its own, to give it a hidden state
        self._lead_ids = first[: min(shared_length(first, draft.context[:-1]) for draft in waiting)]
        self._lead = Shelf(1, len(self._lead_ids))
        self._prompts, self._own = self._shelves_within(memory)
        self._stored: dict[bytes, _Prompt] = {}
        self.running: list[Draft] = []
        self._hidden: list[Tensor] = []  # for each running draft, the state that gives its next token

    def step(self) -> bool:
        """Adds a token to every draft that can run. Returns whether there was any."""
        with torch.inference_mode(), self._policy.running(), self._policy.autocast(), replaced(self._linears):
            self._admit()
            if not self.running:
                return False
            with phase("decode"):
                extend(self.running, self._policy.logits(torch.stack(self._hidden)))
                self._retire()
                self._hidden = list(self._advance()) if self.running else []
        return True

    def _shelves_within(self, memory: int) -> tuple[Shelf, Shelf]:
        """Room for as many of the waiting drafts as the budget allows at their full length, and at least one."""
        prompt_length = max(len(draft.context) for draft in self._waiting) - self._lead.capacity
        own_length = max(draft.allowance for draft in self._waiting)
        token = self._policy.cache_bytes_per_token
        row = own_length * token + self._policy.text_config.vocab_size * BYTES_PER_LOGIT
        rows, prompts = 0, set()
        for draft in self._waiting:
            prompts.add(draft.context_key)
            shared = (self._lead.capacity + len(prompts) * prompt_length) * token
            if rows and shared + (rows + 1) * row > memory:
                break
            rows += 1
        return Shelf(len(prompts), prompt_length), Shelf(rows, own_length)

    def _admit(self) -> None:
        if not self._waiting:
            return
        in_use = {draft.context_key for draft in (*self.running, self._waiting[0])}
        self._stored = {key: prompt for key, prompt in self._stored.items() if key in in_use}
        free = sorted(set(range(self._prompts.slots)) - {prompt.slot for prompt in self._stored.values()}, reverse=True)
        new: list[Draft] = []
        while self._waiting and len(self.running) < self._own.slots and self._fits(draft := self._waiting[0]):
            if draft.context_key not in self._stored:
                if not free:
                    break
                self._stored[draft.context_key] = _Prompt(free.pop())
                new.append(draft)
            self.running.append(self._waiting.popleft())
        with phase("prefill"):
            self._prefill(new)
        for draft in self.running[len(self._hidden) :]:
            hidden = self._stored[draft.context_key].hidden
            assert hidden is not None
            self._hidden.append(hidden)

    def _fits(self, draft: Draft) -> bool:
        lead = self._lead.capacity
        has_room = 0 < len(draft.context) - lead <= self._prompts.capacity and draft.allowance <= self._own.capacity
        return has_room and np.array_equal(draft.context[:lead], self._lead_ids)

    def _prefill(self, drafts: Sequence[Draft]) -> None:
        lead = self._lead.capacity
        if drafts and lead and not self._lead.layers:
            self._store([self._lead_ids], 0, self._lead, [0])
        for part in split_by_budget([draft.context for draft in drafts], lead + _PREFILL_TOKENS):
            prompts = [self._stored[drafts[index].context_key] for index in part]
            contexts = [drafts[index].context for index in part]
            hidden = self._store(contexts, lead, self._prompts, [prompt.slot for prompt in prompts])
            for prompt, last in zip(prompts, hidden, strict=True):
                prompt.hidden = last

    def _store(self, sequences: list[Ids], known: int, shelf: Shelf, slots: list[int]) -> Tensor:
        """Runs all but the first `known` tokens onto the shelf. Returns each sequence's last hidden state."""
        tree = build_tree(sequences)
        attend = Prefill(tree, self._lead, known, shelf, slots, self._policy.device)
        hidden = self._policy.hidden_states(tree.ids[known:], tree.positions[known:], attend)
        return hidden[[int(path[-1]) - known for path in tree.paths]]

    def _retire(self) -> None:
        """Fills the rows of finished drafts from the end."""
        staying = sum(not draft.finish_reason for draft in self.running)
        holes = [row for row in range(staying) if self.running[row].finish_reason]
        movers = [row for row in range(staying, len(self.running)) if not self.running[row].finish_reason]
        if holes:
            self._own.move(movers, holes, max(len(self.running[row].ids) for row in movers))
        for hole, mover in zip(holes, movers, strict=True):
            self.running[hole] = self.running[mover]
        del self.running[staying:]

    def _advance(self) -> Tensor:
        attend = Decode(
            (self._lead, self._prompts, self._own),
            [self._stored[draft.context_key].slot for draft in self.running],
            [len(draft.context) for draft in self.running],
            [len(draft.ids) - 1 for draft in self.running],
            self._policy.device,
        )
        return self._policy.hidden_states([draft.ids[-1] for draft in self.running], attend.positions, attend)
