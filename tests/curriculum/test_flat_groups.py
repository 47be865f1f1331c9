"""The learnability sampler avoids flat groups, also where rewards give partial credit."""

from collections import Counter

import pytest

from grpo.curriculum.config import PromptCurriculumConfig
from grpo.curriculum.learnability import binary_performance
from grpo.curriculum.prompts import GeneratedTasks, LearnableRows, RowsByColumns
from grpo.curriculum.stream import TaskStream
from grpo.records import Task

LEVEL = {"level": {"min_value": 0, "max_value": 2, "integer": True}}


def by_level(**settings):
    return PromptCurriculumConfig(**{"sampler": "learnability", "parameters": LEVEL} | settings)


def rows_at(*levels):
    return [Task(number, "", [], {"level": level}) for number, level in enumerate(levels)]


def draws(source, count):
    return Counter(source.next().prompt_id for _ in range(count))


def test_a_row_whose_responses_all_get_half_marks_is_passed_over():
    source = LearnableRows(rows_at(0, 0, 0), 0, True, PromptCurriculumConfig(exploration=0.2))
    for number, rewards in enumerate([[0, 1], [0.5, 0.5], [0.25, 0.75]]):
        source.observe(number, rewards)
    assert draws(source, 1600) == pytest.approx({0: 1000, 1: 200, 2: 400}, abs=40)  # 0.2 + 0.8 * 4 * variance


@pytest.mark.parametrize("generated", [False, True], ids=["rows", "a generator"])
def test_a_level_whose_responses_all_get_half_marks_is_avoided(generated):
    groups = {0: [0.5] * 4, 1: [0, 0, 0, 1], 2: [0] * 4}
    if generated:
        source = GeneratedTasks(lambda number, columns: Task(number, "", [], columns), 0, by_level())
    else:
        source = RowsByColumns(rows_at(0, 1, 2), 0, True, by_level(), "rows")
    levels = Counter()
    for _ in range(200):
        task = source.next()
        source.observe(task.prompt_id, groups[task.columns["level"]])
        levels[task.columns["level"]] += 1
    assert levels[1] > 130 and levels[0] < 40  # uniform gives 67 each


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([2, 2, 12], 16 / 3),  # right and wrong alone: the mean
        ([], 2),
        ([6, 6], 2),
        ([8, 8], 12),
        ([3, 9], 3),  # a deviation of 3, as 2 and 12 have if a tenth are 12
        ([5, 11], 11),
    ],
)
def test_a_group_counts_as_one_of_right_and_wrong_with_the_same_variance(rewards, expected):
    assert binary_performance(rewards, [2, 12]) == pytest.approx(expected)


def test_the_active_sampler_hears_a_groups_mean():
    stream = TaskStream(by_level(sampler="active"), 0)
    stream.observe_group({"level": 1}, [2, 4])
    stream.observe_group({"level": 1}, [3, 3])
    assert stream.state_dict()["behavior"]["waiting"] == [[0.5, 3], [0.5, 3]]
