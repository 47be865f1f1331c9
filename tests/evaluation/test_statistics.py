from itertools import combinations
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo.evaluation.statistics import best_of_n, mean_and_interval, pass_at_k, share_interval


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.data())
def test_pass_at_k_is_the_mean_over_every_subset(passes, data):
    k = data.draw(st.integers(1, len(passes)))
    assert pass_at_k(len(passes), sum(passes), k) == pytest.approx(fmean(map(any, combinations(passes, k))))


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-5, 5)), min_size=1, max_size=7), st.data())
def test_best_of_n_is_the_mean_over_every_subset(responses, data):
    n = data.draw(st.integers(1, len(responses)))
    picks = [fmean(truth for score, truth in some if score == max(some)[0]) for some in combinations(responses, n)]
    assert best_of_n(*zip(*responses, strict=True), n) == pytest.approx(fmean(picks), abs=1e-12)


def test_intervals_by_arithmetic():
    z = 1.959964
    for end in share_interval(0.3, 40):  # Wilson's ends are where the score test just rejects
        assert abs(0.3 - end) / (end * (1 - end) / 40) ** 0.5 == pytest.approx(z)
    assert share_interval(0, 10) == pytest.approx([0, z**2 / (10 + z**2)])
    assert mean_and_interval([1, 3]) == (2, pytest.approx([2 - z, 2 + z], abs=1e-6))
    assert (mean_and_interval([5]), mean_and_interval([]), share_interval(0, 0)) == ((5, None), (None, None), None)


def test_an_interval_over_groups_covers_the_truth_though_their_members_agree():
    generator, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        sizes = generator.integers(2, 9, 100)
        _, (low, high) = mean_and_interval(sizes * (generator.random(100) < 0.3), sizes)
        covered += low <= 0.3 <= high
    assert 925 <= covered <= 970
