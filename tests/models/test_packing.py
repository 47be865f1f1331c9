from itertools import combinations, pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from grpo.models.packing import build_tree, split_by_budget, split_evenly

token_lists = st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=7), min_size=1, max_size=9)


def prefixes(lists):
    return {tuple(ids[:length]) for ids in lists for length in range(1, len(ids) + 1)}


@given(token_lists)
def test_each_prefix_appears_once_and_sees_exactly_its_ancestors(lists):
    tree = build_tree([np.array(ids, np.int32) for ids in lists])
    assert len(tree.ids) == len(prefixes(lists))
    for ids, path in zip(lists, tree.paths, strict=True):
        assert tree.ids[path].tolist() == ids
        assert tree.positions[path].tolist() == list(range(len(ids)))
        for depth, token in enumerate(path):
            assert [j for j in range(len(tree.ids)) if j <= token < tree.ends[j]] == path[: depth + 1].tolist()


@given(token_lists, st.integers(1, 20))
def test_parts_hold_each_sequence_once_within_the_budget(lists, budget):
    parts = split_by_budget([np.array(ids, np.int32) for ids in lists], budget)
    assert sorted(index for part in parts for index in part) == list(range(len(lists)))
    assert all(len(part) == 1 or len(prefixes(lists[index] for index in part)) <= budget for part in parts)
    assert len(parts) == 1 or len(prefixes(lists)) > budget


@given(token_lists, st.integers(1, 5))
def test_no_rank_gets_much_more_than_its_share_of_the_tokens(lists, ranks):
    parts = split_evenly([np.array(ids, np.int32) for ids in lists], ranks)
    assert len(parts) == ranks
    assert sorted(index for part in parts for index in part) == list(range(len(lists)))
    largest = max(len(prefixes(lists[index] for index in part)) for part in parts)
    assert largest <= len(prefixes(lists)) / ranks + max(map(len, lists))


def test_ranks_are_balanced_by_tokens_and_not_by_responses():
    sequences = [np.full(length, token, np.int32) for token, length in enumerate([60, 10, 10, 10, 10, 10, 10])]
    assert sorted(map(sorted, split_evenly(sequences, 2))) == [[0], [1, 2, 3, 4, 5, 6]]


def test_cuts_fall_between_groups_where_that_computes_less():
    groups = [[np.array([prompt] * 30 + [10 + own] * 10, np.int32) for own in range(4)] for prompt in range(3)]
    parts = split_by_budget([sequence for group in groups for sequence in group], 120)
    assert parts == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


@given(token_lists, st.integers(7, 20))
def test_no_other_cuts_compute_fewer_tokens(lists, budget):
    parts = split_by_budget([np.array(ids, np.int32) for ids in lists], budget)
    order = [lists[index] for part in parts for index in part]
    every_cut = (cuts for count in range(len(order)) for cuts in combinations(range(1, len(order)), count))
    sizes = ([len(prefixes(order[a:b])) for a, b in pairwise([0, *cuts, len(order)])] for cuts in every_cut)
    least = min(sum(one) + len(one) for one in sizes if max(one) <= budget)  # a pass counts as one token here
    assert sum(len(prefixes(lists[index] for index in part)) + 1 for part in parts) == least
