"""Packs samples into micro-batches in which each shared prefix appears once."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from grpo.records import Ids, Image, Sample

# A sequence's ids, but for a negative number at each image's placeholders, which stands for that picture.
# Two sequences share what the model computes for as long as their keys are equal.
Keys = NDArray[np.int32 | np.int64]
# The indices of each example's sequences, which are never parted. By default each sequence is an example.
Examples = list[list[int]]


@dataclass(frozen=True, eq=False)
class TokenTree:
    """Sequences merged into a prefix tree and laid out depth first in one row of T tokens.

    A token's descendants directly follow it, so token i attends to token j exactly when j <= i < ends[j].
    `starts` has the one exception.
    """

    ids: Keys  # [T]
    positions: NDArray[np.int64]  # [T]
    ends: NDArray[np.int64]  # [T]
    paths: list[NDArray[np.int64]]  # for each sequence, where in the row its tokens are
    # For layers in which an image's tokens see its later ones too: [T], the first token that attends to each.
    image_starts: NDArray[np.int64] | None = None
    starts_need_window: bool = False  # whether only the layers with a sliding window do that

    def starts(self, window: int | None) -> NDArray[np.int64]:
        """[T], the first token that attends to each, in a layer with this window."""
        if self.image_starts is None or (self.starts_need_window and not window):
            return np.arange(len(self.ids))
        return self.image_starts


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """The samples of one forward pass. Their ids and masks are arrays.

    Log-probs come back for the tokens that `loss_mask` keeps, sample after sample.
    """

    indices: list[int]  # which of the packed samples it holds; none if it is padding
    samples: list[Sample]

    @property
    def tree(self) -> TokenTree:
        """Built at each use: a whole step's trees would be several times the size of its samples."""
        return build_tree([input_keys(sample) for sample in self.samples])

    @property
    def scored_tokens(self) -> int:
        return sum(map(scored_tokens, self.samples))


# For a rank that must keep in step with the others. It scores no token.
PADDING = MicroBatch([], [Sample(np.zeros(2, np.int32), np.zeros(2, np.bool_))])


def padded(batch: MicroBatch, least_samples: int) -> MicroBatch:
    """The batch, and after it as many samples that score no token as make up `least_samples`."""
    return MicroBatch(batch.indices, batch.samples + PADDING.samples * (least_samples - len(batch.samples)))


class _Cost(NamedTuple):
    """What an example's sequences cost, in tokens."""

    sequences: list[int]  # their indices
    alone: int
    added: int  # at most, to a tree that holds the example before it


def prefix_keys(ids: Ids, images: Sequence[Image]) -> Keys:
    """The keys of a sequence. Every picture has the same placeholder ids, so those alone would not tell two apart."""
    if not images:
        return ids
    keys = ids.astype(np.int64)
    for image in images:
        keys[image.places] = -1 - int(image.digest, 16) % 2**63
    return keys


def as_bytes(keys: Keys) -> bytes:
    """The keys in a form that can be hashed, and that sorts those with a common prefix together."""
    return keys.astype(np.int64, copy=False).tobytes()


def shared_length(first: Keys, second: Keys) -> int:
    """The length of their common prefix."""
    length = min(len(first), len(second))
    differences = (first[:length] != second[:length]).nonzero()[0]
    return int(differences[0]) if len(differences) else length


def build_tree(sequences: Sequence[Keys]) -> TokenTree:
    """Merges the sequences, so that each prefix which some of them share is there once."""
    pieces = []
    positions = []
    paths = [np.empty(0, np.int64)] * len(sequences)
    ends = np.empty(sum(map(len, sequences)), np.int64)
    previous = sequences[0][:0]
    path = paths[0]
    size = 0
    for index in _neighbours_first(sequences):
        sequence = sequences[index]
        shared = shared_length(previous, sequence)
        pieces.append(sequence[shared:])
        positions.append(np.arange(shared, len(sequence)))
        path = np.concatenate([path[:shared], np.arange(size, size + len(sequence) - shared)])
        size += len(sequence) - shared
        ends[path] = size
        paths[index] = path
        previous = sequence
    return TokenTree(np.concatenate(pieces), np.concatenate(positions), ends[:size], paths)


def split_by_budget(sequences: Sequence[Keys], budget: int, examples: Examples | None = None) -> list[list[int]]:
    """Indices, in parts whose trees have at most `budget` tokens. An example larger than that is a part alone.

    A cut has what its two sides share computed twice, so the cuts fall where that costs least in all.
    """
    costs = _costs(sequences, examples)
    overhead = 1 + budget // 32  # what one more pass is worth, in tokens
    # For each place where the last part may start: the waste so far, the place, and the tokens before its tree.
    candidates: list[tuple[int, int, int]] = []
    starts = []  # for each place, the best start of a part that ends there
    waste = 0
    total = 0
    for place, cost in enumerate(costs):
        total += cost.added
        while candidates and total - candidates[0][2] > budget:
            heappop(candidates)
        heappush(candidates, (waste + cost.alone - cost.added + overhead, place, total - cost.alone))
        waste, start, _ = candidates[0]
        starts.append(start)
    parts = []
    stop = len(costs)
    while stop:
        start = starts[stop - 1]
        parts.append([index for cost in costs[start:stop] for index in cost.sequences])
        stop = start
    return parts[::-1]


def split_evenly(sequences: Sequence[Keys], count: int, examples: Examples | None = None) -> list[list[int]]:
    """Indices, in `count` parts of neighbours, the largest of whose trees is as small as can be. Some may be empty."""
    costs = _costs(sequences, examples)
    budgets = range(sum(map(len, sequences)) + 1)
    smallest = bisect_left(budgets, True, key=lambda budget: len(_cut(costs, budget)) <= count)
    parts = _cut(costs, smallest)
    return parts + [[] for _ in range(count - len(parts))]


def model_inputs(sample: Sample) -> Ids:
    """The ids that the model reads. The last one is only predicted."""
    return sample.ids[:-1]


def input_keys(sample: Sample) -> Keys:
    """The keys of the ids that the model reads."""
    return prefix_keys(sample.ids, sample.images)[:-1]


def scored_tokens(sample: Sample) -> int:
    return int(np.count_nonzero(sample.loss_mask))


def examples_of(samples: Sequence[Sample]) -> Examples:
    """The indices of each example's samples, in order. A sample that names no example is one by itself."""
    examples: dict[tuple[str, int], list[int]] = {}
    for index, sample in enumerate(samples):
        key = ("alone", index) if sample.example is None else ("named", sample.example)
        examples.setdefault(key, []).append(index)
    return list(examples.values())


def tree_tokens(samples: Sequence[Sample]) -> int:
    """How many tokens the samples' tree has."""
    return sum(cost.added for cost in _costs([input_keys(sample) for sample in samples]))


def pack(samples: Sequence[Sample], budget: int) -> list[MicroBatch]:
    """Micro-batches of at most `budget` tokens each, a shared prefix counted once.

    An example's samples are in one micro-batch, side by side and in their order.
    """
    parts = split_by_budget([input_keys(sample) for sample in samples], budget, examples_of(samples))
    return [MicroBatch(part, [samples[index] for index in part]) for part in parts]


def _costs(sequences: Sequence[Keys], examples: Examples | None = None) -> list[_Cost]:
    """The cost of each example, in the dictionary order of their first sequences."""
    if examples is None:
        examples = [[index] for index in range(len(sequences))]
    in_order = [_sorted([sequences[index] for index in example]) for example in examples]
    costs = []
    previous: Keys = np.empty(0, np.int32)
    for number in _neighbours_first([own[0] for own in in_order]):
        own = in_order[number]
        alone = sum(map(len, own)) - sum(starmap(shared_length, pairwise(own)))
        costs.append(_Cost(examples[number], alone, added=alone - shared_length(previous, own[0])))
        previous = own[-1]
    return costs


def _sorted(sequences: list[Keys]) -> list[Keys]:
    return sorted(sequences, key=as_bytes) if len(sequences) > 1 else sequences


def _cut(costs: list[_Cost], budget: int) -> list[list[int]]:
    """Fills each part up to `budget` before it starts the next."""
    parts: list[list[int]] = []
    size = 0
    for cost in costs:
        size += cost.added
        if not parts or size > budget:
            parts.append([])
            size = cost.alone
        parts[-1] += cost.sequences
    return parts


def _neighbours_first(sequences: Sequence[Keys]) -> list[int]:
    """In dictionary order, a sequence shares no more with any earlier one than with the one just before it."""
    return sorted(range(len(sequences)), key=lambda index: as_bytes(sequences[index]))
