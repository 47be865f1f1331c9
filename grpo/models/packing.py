"""Packs responses into micro-batches in which each shared prefix appears once."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heappop, heappush

import numpy as np
from numpy.typing import NDArray

from grpo.records import Ids, Response


@dataclass(frozen=True, eq=False)
class TokenTree:
    """Sequences merged into a prefix tree and laid out depth first in one row of T tokens.

    A token's descendants directly follow it, so token i attends to token j exactly when j <= i < ends[j].
    """

    ids: Ids  # [T]
    positions: NDArray[np.int64]  # [T]
    ends: NDArray[np.int64]  # [T]
    paths: list[NDArray[np.int64]]  # for each sequence, where in the row its tokens are


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """Log-probs come back for the tokens that `loss_mask` keeps, response after response."""

    indices: list[int]  # which of the packed responses it holds; none if it is padding
    responses: list[Response]

    @property
    def tree(self) -> TokenTree:
        """Built at each use: a whole step's trees would be several times the size of its responses."""
        return build_tree([model_inputs(response) for response in self.responses])

    @property
    def scored_tokens(self) -> int:
        return sum(int(np.count_nonzero(response.loss_mask)) for response in self.responses)


_TOKEN = np.zeros(1, np.int32)
# For a rank that must keep in step with the others. It scores no token.
PADDING = MicroBatch([], [Response("", _TOKEN, _TOKEN, np.zeros(1, np.float32), _TOKEN, _TOKEN != 0, "length")])


def shared_length(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def build_tree(sequences: Sequence[Ids]) -> TokenTree:
    pieces, positions = [], []
    paths = [np.empty(0, np.int64)] * len(sequences)
    ends = np.empty(sum(map(len, sequences)), np.int64)
    previous, path, size = sequences[0][:0], paths[0], 0
    for index in _neighbours_first(sequences):
        sequence = sequences[index]
        shared = shared_length(previous, sequence)
        pieces.append(sequence[shared:])
        positions.append(np.arange(shared, len(sequence)))
        path = np.concatenate([path[:shared], np.arange(size, size + len(sequence) - shared)])
        size += len(sequence) - shared
        ends[path] = size
        paths[index], previous = path, sequence
    return TokenTree(np.concatenate(pieces), np.concatenate(positions), ends[:size], paths)


def split_by_budget(sequences: Sequence[Ids], budget: int) -> list[list[int]]:
    """Indices, in parts whose trees have at most `budget` tokens. A sequence longer than that is a part alone.

    A cut has what its two sides share computed twice, so the cuts fall where that costs least in all.
    """
    costs, overhead = _costs(sequences), 1 + budget // 32  # what one more pass is worth, in tokens
    # For each place where the last part may start: the waste so far, the place, and the tokens before its tree.
    candidates: list[tuple[int, int, int]] = []
    starts, waste, total = [], 0, 0
    for place, (_, length, added) in enumerate(costs):
        total += added
        while candidates and total - candidates[0][2] > budget:
            heappop(candidates)
        heappush(candidates, (waste + length - added + overhead, place, total - length))
        waste, start, _ = candidates[0]
        starts.append(start)
    parts, stop = [], len(costs)
    while stop:
        parts.append([index for index, _, _ in costs[starts[stop - 1] : stop]])
        stop = starts[stop - 1]
    return parts[::-1]


def split_evenly(sequences: Sequence[Ids], count: int) -> list[list[int]]:
    """Indices, in `count` parts of neighbours, the largest of whose trees is as small as can be. Some may be empty."""
    costs = _costs(sequences)
    budgets = range(sum(map(len, sequences)) + 1)
    parts = _cut(costs, bisect_left(budgets, True, key=lambda budget: len(_cut(costs, budget)) <= count))
    return parts + [[] for _ in range(count - len(parts))]


def model_inputs(response: Response) -> Ids:
    """The last token is only predicted, never read."""
    return np.concatenate([response.prompt_ids, response.ids[:-1]])


def pack(responses: Sequence[Response], budget: int) -> list[MicroBatch]:
    parts = split_by_budget([model_inputs(response) for response in responses], budget)
    return [MicroBatch(part, [responses[index] for index in part]) for part in parts]


def _costs(sequences: Sequence[Ids]) -> list[tuple[int, int, int]]:
    """In order: each one's index, its length, and what it adds to a tree that holds the one before."""
    costs, previous = [], _TOKEN[:0]
    for index in _neighbours_first(sequences):
        sequence = sequences[index]
        costs.append((index, len(sequence), len(sequence) - shared_length(previous, sequence)))
        previous = sequence
    return costs


def _cut(costs: list[tuple[int, int, int]], budget: int) -> list[list[int]]:
    parts: list[list[int]] = []
    size = 0
    for index, length, added in costs:
        size += added
        if not parts or size > budget:
            parts.append([])
            size = length
        parts[-1].append(index)
    return parts


def _neighbours_first(sequences: Sequence[Ids]) -> list[int]:
    """In dictionary order, a sequence shares no more with any earlier one than with the one just before it."""
    return sorted(range(len(sequences)), key=lambda index: sequences[index].astype(np.int32, copy=False).tobytes())
