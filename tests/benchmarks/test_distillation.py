"""How the benchmark of distillation compares two curves."""

import pytest

from benchmarks.distillation import compare, mean_curve


def curve(every, *scores):
    return [
        {"score": score, "samples": every * at, "seconds": at, "cpu_seconds": at} for at, score in enumerate(scores)
    ]


def test_each_side_counts_from_where_it_first_has_grpos_last_score():
    grpo = curve(100, 0.1, 0.3, 0.7, 0.6)  # first at 175
    assert compare("", grpo, curve(50, 0.1, 0.4, 0.9)) == pytest.approx(175 / 70)
    assert compare("", grpo, curve(50, 0.1, 0.4, 0.59)) == 0


def test_seeds_are_averaged_at_each_evaluation():
    assert mean_curve([curve(100, 0.0, 0.5), curve(100, 0.5, 1.0)]) == curve(100, 0.25, 0.75)
