"""Where the sequences of an episode fork from each other, so that a log or a checkpoint holds what they share once."""

from bisect import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from grpo.records import Ids, TokenSequence


class Fork(NamedTuple):
    """Where a sequence leaves an earlier one."""

    parent: int  # the index of the earlier sequence
    shared: int  # how many leading ids of its prompt are those of the parent's prompt and ids


def forks(sequences: Sequence[TokenSequence]) -> Iterator[Fork]:
    """For each sequence after the first, the earlier one that has the most of its prompt."""
    if len(sequences) < 2:
        return
    # In sorted order, the longest common prefix is with a neighbour.
    earlier = [(_whole(sequences[0]).tobytes(), 0)]
    for index, sequence in enumerate(sequences[1:], 1):
        entry = (_whole(sequence).tobytes(), index)
        place = bisect(earlier, entry)
        neighbours = earlier[max(place - 1, 0) : place + 1]
        candidates = [
            Fork(parent, _common_length(sequence.prompt_ids, np.frombuffer(ids, np.int32)))
            for ids, parent in neighbours
        ]
        yield max(candidates, key=lambda fork: fork.shared)
        earlier.insert(place, entry)


def distinct_tokens(sequences: Sequence[TokenSequence]) -> int:
    """The tokens of an episode, prompts included, less those that a branch shares with an earlier sequence."""
    total = sum(len(sequence.prompt_ids) + len(sequence.ids) for sequence in sequences)
    return total - sum(fork.shared for fork in forks(sequences))


def _whole(sequence: TokenSequence) -> Ids:
    return np.concatenate([sequence.prompt_ids, sequence.ids]).astype(np.int32)


def _common_length(ids: Ids, other: Ids) -> int:
    length = min(len(ids), len(other))
    differences = np.flatnonzero(ids[:length] != other[:length])
    return int(differences[0]) if len(differences) else length
