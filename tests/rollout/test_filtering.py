"""Dynamic sampling: the scheduler with a scripted worker, then whole runs."""

import asyncio
import random
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock

import numpy as np
import pytest

from grpo import GRPOConfig
from grpo.algorithms.filters import choose_filter
from grpo.curriculum.sources import ShuffledTasks
from grpo.records import Task
from grpo.rollout.engines.interface import SamplingParams
from grpo.rollout.scheduler import make_scheduler
from grpo.runtime.errors import RunError
from tests.runs import assert_same_run, low_ids, metrics, read_lines, rollouts, train
from tests.tiny import make_sequence, make_trajectory
from tests.trainer.test_algorithm import from_the_manual


class Listening(ShuffledTasks):
    def observe(self, prompt_id, rewards):
        return {"prompt_id": prompt_id}


def schedule(steps, staleness=0, timing=0, **rollout):
    """Only every third prompt has a right and a wrong answer, but all have totals that differ."""
    delays, version = random.Random(timing), 0

    async def run(task, *_):
        began = np.array([version], np.int32)
        for _ in range(delays.randrange(30)):
            await asyncio.sleep(0)
        accuracies = [0.0, float(task.prompt_id % 3 == 0)]
        response = make_trajectory([1], [2], sequences=(replace(make_sequence([1], [2]), versions=began),))
        return [
            replace(response, reward=one + index / 10, scores={"accuracy": one}) for index, one in enumerate(accuracies)
        ]

    async def all_steps():
        nonlocal version
        worker, rows = SimpleNamespace(engine=AsyncMock(), run=run), []
        for version in range(steps):
            batch = await scheduler.next_batch(worker, version, None, steps - version)
            for _ in range(10):  # the learner's turn
                await asyncio.sleep(0)
            row = {
                "prompts": [group.prompt_id for group in batch],
                "heard": [one["prompt_id"] for one in scheduler.outcomes],
                "lag": version - min(group.policy_version for group in batch),
            }
            rows.append(row | scheduler.take_metrics())
        return rows

    settings = {"group_size": 2, "prompts_per_step": 3, "group_filter": "not_flat", "group_filter_reward": "accuracy"}
    source = Listening([Task(number, "", np.ones(1, np.int32), {}) for number in range(999)], 0, shuffle=False)
    config = GRPOConfig(rollout=settings | rollout).rollout
    scheduler = make_scheduler(source, config, SamplingParams(1), 0, staleness, choose_filter(config, ["accuracy"]))
    return asyncio.run(all_steps())


def test_flat_groups_are_replaced_counted_and_heard_of():
    first, second = schedule(2)
    assert (first["prompts"], second["prompts"]) == ([0, 3, 6], [9, 12, 15])
    assert (first["heard"], sorted(second["heard"])) == ([1, 2, 4, 5, 0, 3, 6], list(range(7, 16)))
    assert [second[f"groups/{fate}"] for fate in ("started", "trained", "dropped/filtered", "held")] == [16, 6, 10, 0]


def test_by_default_the_filter_reads_the_total():
    assert schedule(1, group_filter_reward=None)[0]["prompts"] == [0, 1, 2]


@pytest.mark.parametrize("timing", range(4))
def test_the_bound_spares_the_same_groups_whichever_finishes_first(timing):
    rows = schedule(2, timing=timing, max_resamples=1)
    assert [row["prompts"] for row in rows] == [[0, 2, 3], [5, 6, 7]]
    assert [(row["groups/dropped/filtered"], row["group_filter/overruled"]) for row in rows] == [(1, 1), (2, 2)]


@pytest.mark.parametrize("bound", [2, 100])
def test_an_asynchronous_run_keeps_its_bounds(bound):
    rows, filtered = schedule(20, staleness=2, max_resamples=bound), 0
    for row in rows:
        assert row["groups/started"] == row["groups/trained"] + row["groups/dropped/filtered"] + row["groups/held"]
        assert row["groups/held"] <= 6 and row["lag"] <= 2
        assert len(row["heard"]) - 3 <= bound
        filtered += len(row["heard"]) - 3
    assert any(row["lag"] for row in rows) and filtered == rows[-1]["groups/dropped/filtered"] > 0
    assert sorted(prompt for row in rows for prompt in row["heard"]) == list(range(rows[-1]["groups/started"]))
    assert all(prompt % 3 == 0 for row in rows for prompt in row["prompts"]) == (bound == 100)


def test_a_filter_of_ones_own(tmp_path):
    (tmp_path / "mine.py").write_text(from_the_manual("mostly_finished") + "\ndef vague(rewards): return rewards > 0")
    (row,) = schedule(1, group_filter=f"{tmp_path}/mine.py:mostly_finished")  # all are cut off
    assert (row["groups/dropped/filtered"], row["group_filter/overruled"]) == (4 * 3, 3)
    with pytest.raises(RunError, match=r"rollout.group_filter: .*mine.py:vague must return True or False"):
        schedule(1, group_filter=f"{tmp_path}/mine.py:vague")


def test_a_filtered_run_with_a_curriculum_resumes_bit_for_bit(tiny_model, tmp_path):
    def flat_if_odd(completion_ids, answer, **_):
        return [0.0] * 4 if int(answer[0]) % 2 else low_ids(completion_ids)

    settings = {"rollout": {"group_filter": "not_flat"}, "curriculum": {"sampler": "learnability"}}
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    for folder, steps in ((whole, 4), (resumed, 2), (resumed, 4)):
        train(tiny_model, folder, flat_if_odd, max_steps=steps, resume=True, **settings)
    assert_same_run(whole, resumed)
    assert all(row["prompt_id"] % 2 == 0 for row in rollouts(whole))
    assert len(read_lines(resumed / "curriculum.jsonl")) == metrics(whole)[-1]["groups/started"] > 8
