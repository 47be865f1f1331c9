"""Packs responses into micro-batches in which each shared prefix appears once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from grpo.runtime.records import Ids, Response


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
    tree: TokenTree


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
    """Indices, in parts whose trees have at most `budget` tokens. A sequence longer than that is a part alone."""
    parts: list[list[int]] = []
    size = 0
    for index in _neighbours_first(sequences):
        sequence = sequences[index]
        if parts:
            size += len(sequence) - shared_length(sequences[parts[-1][-1]], sequence)
        if not parts or size > budget:
            parts.append([])
            size = len(sequence)
        parts[-1].append(index)
    return parts


def model_inputs(response: Response) -> Ids:
    """The last token is only predicted, never read."""
    return np.concatenate([response.prompt_ids, response.ids[:-1]])


def pack(responses: Sequence[Response], budget: int, at_least: int = 0) -> list[MicroBatch]:
    """Micro-batches that score no token make the count up to `at_least`, for ranks that must keep in step."""
    inputs = [model_inputs(response) for response in responses]
    batches = [
        MicroBatch(part, [responses[index] for index in part], build_tree([inputs[index] for index in part]))
        for part in split_by_budget(inputs, budget)
    ]
    token = np.zeros(1, np.int32)
    unscored = Response("", token, token, np.zeros(1, np.float32), token, np.zeros(1, np.bool_), "length")
    return batches + [MicroBatch([], [unscored], build_tree([token]))] * (at_least - len(batches))


def _neighbours_first(sequences: Sequence[Ids]) -> list[int]:
    """In dictionary order, a sequence shares no more with any earlier one than with the one just before it."""
    return sorted(range(len(sequences)), key=lambda index: sequences[index].astype(np.int32, copy=False).tobytes())
