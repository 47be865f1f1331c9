"""Where the sequences of an episode fork from each other, so that a log or a checkpoint holds what they share once."""

from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from grpo.records import Ids, Image, TokenSequence


class Fork(NamedTuple):
    """Where a sequence leaves an earlier one."""

    parent: int  # the index of the earlier sequence
    shared: int  # how many leading ids of its prompt are those of the parent's prompt and ids
    shared_images: int  # how many of its leading images are the parent's, at the same places


def forks(sequences: Sequence[TokenSequence]) -> Iterator[Fork]:
    """For each sequence after the first, the earlier one that has the most of its prompt."""
    if len(sequences) < 2:
        return
    # In sorted order, the longest common prefix is with a neighbour.
    earlier = [(whole_ids(sequences[0]).tobytes(), 0)]
    for index, sequence in enumerate(sequences[1:], 1):
        entry = (whole_ids(sequence).tobytes(), index)
        place = bisect(earlier, entry)
        neighbours = earlier[max(place - 1, 0) : place + 1]
        candidates = [_fork(sequence, parent, sequences[parent]) for _, parent in neighbours]
        yield max(candidates, key=lambda fork: (fork.shared, fork.shared_images))
        earlier.insert(place, entry)


def distinct_tokens(sequences: Sequence[TokenSequence]) -> int:
    """The tokens of an episode, prompts included, less those that a branch shares with an earlier sequence."""
    total = sum(len(sequence.prompt_ids) + len(sequence.ids) for sequence in sequences)
    return total - sum(fork.shared for fork in forks(sequences))


def whole_ids(sequence: TokenSequence) -> Ids:
    """Its prompt and what followed."""
    return np.concatenate([sequence.prompt_ids, sequence.ids]).astype(np.int32, copy=False)


def common_length(rows: NDArray[Any], other: NDArray[Any]) -> int:
    """How many leading entries, along their first axis, two arrays have in common."""
    length = min(len(rows), len(other))
    differences = np.nonzero(rows[:length] != other[:length])[0]
    return int(differences[0]) if len(differences) else length


def _fork(sequence: TokenSequence, index: int, parent: TokenSequence) -> Fork:
    shared_images = sum(takewhile(bool, map(_is_same_image, sequence.images, parent.images)))
    return Fork(index, common_length(sequence.prompt_ids, whole_ids(parent)), shared_images)


def _is_same_image(image: Image, other: Image) -> bool:
    return image is other or (image.data == other.data and np.array_equal(image.places, other.places))
