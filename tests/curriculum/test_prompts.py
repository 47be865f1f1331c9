"""A curriculum in real GRPO runs, and the sources behind it."""

from collections import Counter
from statistics import fmean

import pytest

from grpo.curriculum.config import PromptCurriculumConfig
from grpo.curriculum.prompts import LearnableRows, RowsByColumns
from grpo.records import Task
from grpo.runtime.checkpoint import Checkpoints
from grpo.runtime.errors import UserError
from tests.runs import assert_same_run, make_trainer, metrics, read_lines, rollouts, train

LEVEL = {"level": {"min_value": 1, "max_value": 5, "integer": True}}
ROWS = [{"prompt": f"Question {number}", "Level": str(1 + number % 5)} for number in range(20)]
ACTIVE = {"warmup_steps": 2, "num_mc": 16, "raw_samples": 8, "num_restarts": 1}


def question(seed, level):
    return {"prompt": f"Question {seed % 1000} of level {level}"}


def rambling(seed, level):
    return {"prompt": "Question" + "?" * 10_000 * (level == 5)}


def not_a_row(seed, level):
    return "Question"


def half_right_at_four(completions, level, **_):
    return [float(int(one) < 4 or (int(one) == 4 and index % 2)) for index, one in enumerate(level)]


def generated(function="question", **more):
    return {"generator": f"{__name__}:{function}", "parameters": LEVEL, **more}


@pytest.mark.parametrize("rows", [ROWS, None], ids=["rows", "a generator"])
def test_fewer_flat_groups_are_generated_and_the_choices_are_logged(rows, tiny_model, tmp_path):
    curriculum = ({"parameters": LEVEL} if rows else generated()) | {"learnability": {"bandwidth": 0.05}}
    rollout = {"prompts_per_step": 8, "max_completion_length": 1}
    train(tiny_model, tmp_path, half_right_at_four, rows, curriculum=curriculum, rollout=rollout, max_steps=10)
    steps, chosen = metrics(tmp_path), read_lines(tmp_path / "curriculum.jsonl")
    assert fmean(row["frac_reward_zero_std"] for row in steps[3:]) < 0.4  # uniform gives 0.8
    assert len({one["parameters"]["level"] for one in chosen[24:]}) > 2
    for one, response in zip(chosen, rollouts(tmp_path)[::4], strict=True):
        level = one["parameters"]["level"]
        assert (one["step"], one["prompt_id"]) == (response["step"], response["prompt_id"])
        assert one["performance"] == {4: 0.5, 5: 0}.get(level, 1)
        assert level == 1 + one["prompt_id"] % 5 if rows else f"of level {level}" in str(response["prompt"])
    assert steps[0]["curriculum/level/mean"] == fmean(one["parameters"]["level"] for one in chosen[:8])


@pytest.mark.parametrize(
    ("rows", "curriculum"),
    [
        (ROWS[:3], {"sampler": "learnability"}),
        (ROWS, {"parameters": LEVEL, "num_batch": 3, "active_learning": ACTIVE}),
        (None, generated(sampler="learnability", num_batch=1, num_repeat=3)),
    ],
    ids=["rows", "columns", "a generator"],
)
def test_a_resumed_run_equals_an_unbroken_one(rows, curriculum, tiny_model, tmp_path):
    settings = {"rows": rows, "curriculum": curriculum, "max_steps": 6, "save_steps": 2}
    train(tiny_model, tmp_path / "whole", **settings)
    train(tiny_model, tmp_path / "parts", **settings | {"max_steps": 5})
    (tmp_path / "parts/checkpoints/step-5").rename(tmp_path / "lost")
    train(tiny_model, tmp_path / "parts", **settings, resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert read_lines(tmp_path / "whole/curriculum.jsonl") == read_lines(tmp_path / "parts/curriculum.jsonl")
    with pytest.raises(UserError, match=r"curriculum\.sampler = 'uniform', but the run being resumed"):
        changed = {"curriculum": curriculum | {"sampler": "uniform"}}
        make_trainer(tiny_model, tmp_path / "parts", **settings | changed, resume=True)


def test_a_generator_is_evaluated_on_the_same_tasks_over_its_whole_range(tiny_model, tmp_path):
    seen = []

    def reward(prompts, level, **_):
        seen.append(str(prompts[0]))
        return half_right_at_four(prompts, level)

    for seed in (0, 1):
        settings = {"curriculum": generated(), "data": {"eval_size": 10}, "seed": seed, "max_steps": 1}
        train(tiny_model, tmp_path / str(seed), reward, None, **settings)
    assert metrics(tmp_path / "0")[0]["eval/reward"] == pytest.approx(0.6)
    assert sorted(Counter(seen).values()) == [1] * 4 + [4] * 10


def test_groups_with_no_rewards_are_reported_and_not_sought_out(tiny_model, tmp_path):
    def reward(completions, level, **_):
        return half_right_at_four(completions, level) if level[0] > 2 else [None] * len(level)

    rollout = {"prompts_per_step": 8, "max_completion_length": 1}
    curriculum = generated(learnability={"bandwidth": 0.05})  # the levels have nothing in common
    train(tiny_model, tmp_path, reward, None, curriculum=curriculum, rollout=rollout, max_steps=10)
    unscored = [one for one in read_lines(tmp_path / "curriculum.jsonl") if one["performance"] is None]
    assert len(unscored) == metrics(tmp_path)[-1]["groups/dropped/unscored"] < 35  # uniform would drop 53
    assert not Checkpoints(tmp_path / "checkpoints").load(10)["scheduler"]["source"]["unanswered"]


def test_uniform_over_columns_is_the_plain_shuffle(tiny_model, tmp_path):
    train(tiny_model, tmp_path / "plain", rows=ROWS)
    train(tiny_model, tmp_path / "logged", rows=ROWS, curriculum={"parameters": LEVEL})
    assert rollouts(tmp_path / "plain") == rollouts(tmp_path / "logged")
    assert [path.parent.name for path in tmp_path.glob("*/curriculum.jsonl")] == ["logged"]


@pytest.mark.parametrize(("wrong", "right"), [(0, 1), (1, 2), (-1, 0), (0, 0.2)])
def test_the_learnable_level_is_found_on_any_scale_of_reward_and_among_gaps_in_the_data(wrong, right):
    groups = {1: [right] * 2, 2: [wrong, right], 3: [wrong] * 2, 4: [], 900: [wrong] * 2}
    tasks = [Task(number, "", [], {"level": level}) for number, level in enumerate(groups)]
    config = PromptCurriculumConfig(sampler="learnability", parameters={"level": {"min_value": 0, "max_value": 1000}})
    source, drawn = RowsByColumns(tasks, 0, True, config, "rows"), Counter()
    for _ in range(300):
        task = source.next()
        source.observe(task.prompt_id, groups[task.columns["level"]])
        drawn[task.columns["level"]] += 1
    assert drawn.pop(2) > 120 and max(drawn.values()) < 65  # uniform gives 60 each


@pytest.mark.parametrize("wrong", [0, -3])
def test_a_row_is_kept_by_how_learnable_its_last_group_was(wrong):
    groups = [[wrong + reward for reward in group] for group in ([0, 0], [1, 1], [0, 1], [0, 0, 0, 1])]
    tasks = [Task(number, "", [], {}) for number in range(5)]
    source = LearnableRows(tasks, 0, True, PromptCurriculumConfig(exploration=0.2))
    assert sorted(source.next().prompt_id for _ in tasks) == [0, 1, 2, 3, 4]
    for number, rewards in enumerate(groups):
        source.observe(number, rewards)
    drawn = Counter(source.next().prompt_id for _ in range(6400))
    assert drawn == pytest.approx({0: 400, 1: 400, 2: 2000, 3: 1600, 4: 2000}, abs=60)


@pytest.mark.parametrize(
    ("rows", "curriculum", "message"),
    [
        ([{"prompt": "a"}], {"parameters": LEVEL}, "has no 'level'. It has: prompt"),
        ([*ROWS, {"prompt": "a", "level": "hard"}], {"parameters": LEVEL}, "row 21: level must be a number from 1"),
        ([*ROWS, {"prompt": "a", "level": 6}], {"parameters": LEVEL}, "row 21: .* from 1 to 5, not 6"),
        (ROWS, generated(), "either curriculum.generator or data"),
        (None, generated("rambling"), "with {'level': 5} the prompt is too long"),
        (None, generated("not_a_row"), "must return a dict of columns"),
        (None, generated("half_right_at_four"), "failed on .*'seed'.*TypeError"),
    ],
)
def test_mistakes_are_named_before_the_run(rows, curriculum, message, tiny_model, tmp_path):
    with pytest.raises(UserError, match=message):
        make_trainer(tiny_model, tmp_path, rows=rows, curriculum=curriculum)
