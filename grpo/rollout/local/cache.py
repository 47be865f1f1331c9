"""Keys and values in three tiers: the lead that all prompts share, each prompt's rest, each response's own."""

from collections import Counter
from collections.abc import Sequence
from itertools import count

import numpy as np
import torch
from torch import Tensor

from grpo.models.attention import MASKED, TreeAttention, capped, product
from grpo.models.packing import TokenTree


class Shelf:
    """For each layer, keys and values as [slots, kv_heads, capacity, D], made when the layer first shows its shapes."""

    def __init__(self, slots: int, capacity: int) -> None:
        self.slots, self.capacity = slots, capacity
        self.layers: list[tuple[Tensor, Tensor]] = []

    def layer(self, index: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if index == len(self.layers):
            shape = (self.slots, key.shape[1], self.capacity)
            self.layers.append((key.new_zeros(*shape, key.shape[2]), value.new_zeros(*shape, value.shape[2])))
        return self.layers[index]

    def move(self, sources: list[int], targets: list[int], length: int) -> None:
        for layer in self.layers:
            for stored in layer:
                stored[targets, :, :length] = stored[sources, :, :length]


class Prefill:
    """An `Attend` over a tree whose first `known` tokens are on `lead`. Stores the rest of each path in its slot."""

    def __init__(
        self, tree: TokenTree, lead: Shelf, known: int, shelf: Shelf, slots: Sequence[int], device: torch.device
    ) -> None:
        self._attention = TreeAttention(tree, device, known)
        self._lead, self._known, self._shelf, self._layer = lead, known, shelf, count()
        tokens = np.concatenate([path[known:] for path in tree.paths])
        slot_of_token = np.repeat(slots, [len(path) - known for path in tree.paths])
        self._tokens, self._slots, self._places = (
            torch.as_tensor(index, device=device)
            for index in (tokens - known, slot_of_token, tree.positions[tokens] - known)
        )

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, softcap: float | None) -> Tensor:
        layer, whole = next(self._layer), []
        shelves = self._shelf.layer(layer, key, value), self._lead.layer(layer, key, value)
        for new, stored, lead in zip((key, value), *shelves, strict=True):
            stored[self._slots, :, self._places] = new[self._tokens]
            whole.append(torch.cat([lead[0, :, : self._known].transpose(0, 1), new]))
        return self._attention(query, whole[0], whole[1], window, softcap)


class Decode:
    """An `Attend` for one new token in each of the first n rows of `own`.

    Rows that share a lead or a prompt put their queries together and read its keys once. The three tiers'
    scores then go through one softmax.
    """

    def __init__(
        self,
        shelves: tuple[Shelf, Shelf, Shelf],
        prompt_slots: Sequence[int],
        prompt_lengths: Sequence[int],
        own_lengths: Sequence[int],
        device: torch.device,
    ) -> None:
        """The lengths are of what each row has stored: its prompt with the lead, and its own earlier tokens."""
        lead, prompts, self._own = shelves
        self._tiers = [
            _SharedTier(lead, [0] * len(own_lengths), lead.capacity, device),
            _SharedTier(prompts, prompt_slots, max(prompt_lengths) - lead.capacity, device),
        ]
        self._layer, self._own_length = count(), max(own_lengths) + 1
        self._rows = torch.arange(len(own_lengths), device=device)
        self._places = torch.tensor(own_lengths, device=device)
        prompt_end = torch.tensor(prompt_lengths, device=device)[:, None]
        self.positions = prompt_end[:, 0] + self._places
        in_prompt = torch.arange(max(prompt_lengths), device=device)
        # How far back each stored key lies; negative where a row has none.
        to_prompt = (self.positions[:, None] - in_prompt).masked_fill_(in_prompt >= prompt_end, -1)
        to_own = self._places[:, None] - torch.arange(self._own_length, device=device)
        self._distances = torch.cat([to_prompt, to_own], -1)[:, None, None]
        self._biases: dict[int | None, Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, softcap: float | None) -> Tensor:
        layer = next(self._layer)
        keys, values = (stored[: len(query), :, : self._own_length] for stored in self._own.layer(layer, key, value))
        keys[self._rows, :, self._places], values[self._rows, :, self._places] = key, value
        tiers = [tier for tier in self._tiers if tier.length]
        scores = torch.cat([*(tier.scores(layer, query) for tier in tiers), product(query, keys.mT)], -1)
        weights = capped(scores, softcap).add_(self._bias(window)).softmax(-1)
        *shared, own = weights.split([*(tier.length for tier in tiers), self._own_length], -1)
        output = product(own, values)
        for tier, part in zip(tiers, shared, strict=True):
            output += tier.mix(layer, part)
        return output

    def _bias(self, window: int | None) -> Tensor:
        if window not in self._biases:
            hidden = self._distances < 0
            self._biases[window] = (hidden | (self._distances >= window) if window else hidden) * MASKED
        return self._biases[window]


class _SharedTier:
    """A shelf in which several rows read one slot. Each such row has a seat at its slot."""

    def __init__(self, shelf: Shelf, slots: Sequence[int], length: int, device: torch.device) -> None:
        self._shelf, self.length = shelf, length
        taken: Counter[int] = Counter()
        seats = []
        for slot in slots:
            seats.append(taken[slot])
            taken[slot] += 1
        self._slots, self._seats = torch.tensor(slots, device=device), torch.tensor(seats, device=device)
        self._seating = torch.zeros(max(slots) + 1, max(seats) + 1, dtype=torch.long, device=device)
        self._seating[self._slots, self._seats] = torch.arange(len(slots), device=device)
        # Rows that already lie slot by slot, as the lead's always do, need no gathering.
        self._in_order = self._seating.numel() == len(slots) and list(slots) == sorted(slots)

    def scores(self, layer: int, query: Tensor) -> Tensor:
        return self._times(query, self._shelf.layers[layer][0][: len(self._seating), :, : self.length].mT)

    def mix(self, layer: int, weights: Tensor) -> Tensor:
        return self._times(weights, self._shelf.layers[layer][1][: len(self._seating), :, : self.length])

    def _times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """[n, H, G, X] by each row's slot in [slots, H, X, Y], to [n, H, G, Y]."""
        seated = (rows.unflatten(0, self._seating.shape) if self._in_order else rows[self._seating]).transpose(1, 2)
        result = product(seated.flatten(2, 3), matrices).unflatten(2, seated.shape[2:4])
        return result.transpose(1, 2).flatten(0, 1) if self._in_order else result[self._slots, :, self._seats]
