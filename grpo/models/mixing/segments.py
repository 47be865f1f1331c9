"""Cuts a tree of tokens into segments, each of which a recurrence scans from the state that its parent ends in."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from grpo.models.packing import TokenTree

START = -1  # the parent of a sequence's first token
# Responses often share their first few tokens. Each scans those again, which is cheaper than waiting for their state.
_SHORTEST_SHARED = 32
_CHUNK = 64  # kernels pad a sequence to a multiple of this, or of more


@dataclass(frozen=True, eq=False)
class Segment:
    """A run of tokens along one path of the tree."""

    tokens: NDArray[np.int64]  # their places in the tree
    parent: int  # the place of the token before the first, or START
    depth: int  # how many segments must be scanned before it


def segments(tree: TokenTree, queries: NDArray[np.int64], kept: Collection[int] = ()) -> list[Segment]:
    """Segments that cover the tokens `queries`. One ends at each of the `kept` tokens, whose states are wanted.

    A segment's parent is the end of another, or else a token that is not among `queries`.
    """
    parents = np.full(len(tree.ids), START)
    for path in tree.paths:
        parents[path[1:]] = path[:-1]
    children = np.bincount(parents[queries] + 1, minlength=len(parents) + 1)[1:]
    is_wanted = children == 0
    is_wanted[list(kept)] = True
    previous = queries[:-1]
    goes_on = (parents[queries[1:]] == previous) & (children[previous] == 1) & ~is_wanted[previous]

    found = []
    heads: dict[int, Segment] = {}  # for the last token of each run, how the segments of its children begin
    for start, stop in pairwise([0, *np.flatnonzero(~goes_on) + 1, len(queries)]):
        run = queries[start:stop]
        parent = int(parents[run[0]])
        last = int(run[-1])
        head = heads.get(parent, Segment(run[:0], parent, depth=0))
        segment = Segment(np.concatenate([head.tokens, run]), head.parent, head.depth)
        if is_wanted[last] or len(segment.tokens) >= _SHORTEST_SHARED:
            found.append(segment)
            heads[last] = Segment(run[:0], last, segment.depth + 1)
        else:
            heads[last] = segment
    return found


def batches(found: Sequence[Segment]) -> Iterator[list[Segment]]:
    """The segments in batches, parents first. Each has its longest first: at most two chunks, or twice its shortest."""
    in_order = sorted(found, key=lambda segment: (segment.depth, -len(segment.tokens)))
    for _, of_one_depth in groupby(in_order, key=lambda segment: segment.depth):
        batch: list[Segment] = []
        for segment in of_one_depth:
            if batch and len(batch[0].tokens) > 2 * max(len(segment.tokens), _CHUNK):
                yield batch
                batch = []
            batch.append(segment)
        yield batch


def in_powers_of_two(batch: list[Segment]) -> Iterator[list[Segment]]:
    """The batch in parts whose sizes are powers of two."""
    while batch:
        size = 1 << (len(batch).bit_length() - 1)
        yield batch[:size]
        batch = batch[size:]
