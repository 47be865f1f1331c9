import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from grpo.rollout.engines.local.prefix_cache import PrefixCache

SEQUENCES = st.lists(st.lists(st.sampled_from([1, 2, 256]), min_size=1, max_size=9), min_size=1, max_size=4)


def fingerprints(ids):
    """For each token a number that only its prefix gives, as its key is."""
    return [float(hash(tuple(ids[: end + 1])) % 2**40) for end in range(len(ids))]


def add(cache, sequences):
    placement = cache.add([np.array(ids, np.int32) for ids in sequences])
    like = torch.zeros(0, 1, 1, dtype=torch.float64)
    keys, _ = cache.layer(0, like, like)
    for ids, path in zip(sequences, placement.tree.paths, strict=True):
        new = placement.is_new[path]
        keys[placement.slots[path][new], 0, 0] = torch.tensor(fingerprints(ids), dtype=torch.float64)[new]


@given(st.lists(st.tuples(SEQUENCES, st.integers(0, 40)), max_size=12))
def test_a_slot_that_is_found_holds_that_prefix_whatever_was_evicted_or_moved(rounds):
    cache = PrefixCache(torch.device("cpu"))
    history = []
    for sequences, limit in rounds:
        cache.limit_to(limit)
        assert cache.capacity <= limit
        add(cache, sequences)
        assert cache.capacity <= max(limit, sum(map(len, sequences)))
        history += sequences
        for ids in history:
            slots = cache.find(np.array(ids, np.int32))
            assert cache.layers[0][0][slots, 0, 0].tolist() == fingerprints(ids)[: len(slots)]
            assert len(slots) == len(ids) or ids not in sequences


def test_the_sequence_that_was_added_longest_ago_goes_first():
    cache = PrefixCache(torch.device("cpu"))
    cache.limit_to(7)
    for ids in ([1, 2, 3], [1, 4, 5], [1, 2, 3, 6], [7, 8]):
        add(cache, [ids])
    assert [len(cache.find(np.array(ids, np.int32))) for ids in ([1, 2, 3, 6], [1, 4, 5], [7, 8])] == [4, 1, 2]
