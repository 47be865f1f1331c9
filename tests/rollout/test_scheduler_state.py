"""The scheduler's stored state, in the present layout and as checkpoints of formats 2 and 3 hold it.

Each file in stored/ was written by the scheduler of its time, after one step of three groups of two. It holds group 3
(single responses), group 4 (episodes) and group 5 (unfinished, with one token of its first response).
"""

import asyncio
import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock

import numpy as np
import pytest

from grpo.curriculum.sources import ShuffledTasks
from grpo.records import Task, TokenSequence, Trajectory
from grpo.rollout.engines.interface import SamplingParams
from grpo.rollout.scheduler import Scheduler
from grpo.rollout.scheduler_state import with_rewards_dropped
from grpo.runtime.checkpoint import Checkpoints

NEW = Trajectory("", (TokenSequence(*[np.ones(1, np.int32)] * 5),), "stop", text="new")


def make_scheduler(state):
    tasks = [Task(number, f"Q{number}", np.array([1, number], np.int32), {}) for number in range(9)]
    source = ShuffledTasks(tasks, 0, shuffle=False)
    scheduler = Scheduler(source, SamplingParams(4), group_size=2, batch_size=3, seed=0, max_staleness=1)
    scheduler.load_state_dict(state)
    return scheduler


def read_stored(name):
    def as_array(found):
        return np.array(found["values"], found["dtype"]) if "dtype" in found else found

    return json.loads((Path(__file__).parent / f"stored/{name}.json").read_text(), object_hook=as_array)


@pytest.fixture(params=["checkpoint-2", "checkpoint-3", "present"])
def state(request, tmp_path):
    if request.param != "present":
        return read_stored(request.param)
    Checkpoints(tmp_path).save(1, make_scheduler(read_stored("checkpoint-3")).state_dict())
    return Checkpoints(tmp_path).load(1)


def last_step(scheduler):
    """The batch, and for each prompt that the worker was given the ids and finish reasons of its drafts."""
    given = {}

    async def run(task, sampling, seeds, trainer_state, drafts):
        given[task.prompt_id] = [(draft.ids.tolist(), draft.finish_reason) for draft in drafts]
        return [replace(NEW, reward=reward) for reward in (5.0, 6.0)]

    worker = SimpleNamespace(engine=AsyncMock(), run=run)
    return asyncio.run(scheduler.next_batch(worker, 1, None, steps_left=1)), given


def test_held_groups_come_back_whole_and_an_unfinished_one_goes_on(state):
    scheduler = make_scheduler(state)
    (single, episodes, unfinished), given = last_step(scheduler)
    assert given == {5: [([7], "abort"), ([], "abort")]}
    assert (unfinished.group_id, unfinished.rewards) == (5, [5, 6])
    assert (single.group_id, single.prompt_id, single.policy_version) == (3, 3, 0)
    assert (single.rewards, single.advantages) == ([0, 1], [None, None])

    response = single.trajectories[1]
    assert (response.prompt, response.text, response.finish_reason) == ("Q3", "A1", "stop")
    assert (response.messages, response.extras) == (None, {"messages": "a reward's column"})
    assert response.scores == {"right": 1}
    (sequence,) = response.sequences
    assert (sequence.images, sequence.routing) == ((), None)
    assert {name: array.tolist() for name, array in vars(sequence).items() if isinstance(array, np.ndarray)} == {
        "prompt_ids": [1, 3],
        "ids": [31, 9],
        "logprobs": [-0.25, -2],
        "versions": [0, 0],
        "loss_mask": [True, True],
    }

    episode = episodes.trajectories[0]
    assert episode.messages == [{"role": "assistant", "content": "Go"}]
    assert (episode.extras, episode.sampled_tokens) == ({"env_reward": 1, "end": "done"}, 1)
    assert [scheduler.buffer.counts()[fate] for fate in ("started", "trained", "held")] == [6, 6, 0]


def test_a_rows_string_survives_from_format_3():
    (single, *_), _ = last_step(make_scheduler(read_stored("checkpoint-3")))
    assert single.trajectories[0].string_prompt == "Q3"


def test_with_rewards_dropped_responses_are_scored_again_and_episodes_played_again(state):
    batch, given = last_step(make_scheduler(with_rewards_dropped(state, {})))
    assert [group.rewards for group in batch] == [[5, 6]] * 3
    assert given == {
        3: [([30, 9], "stop"), ([31, 9], "stop")],
        4: [([], "abort")] * 2,
        5: [([7], "abort"), ([], "abort")],
    }


def test_a_group_follows_its_row_or_is_dropped_with_it(state):
    scheduler = make_scheduler(with_rewards_dropped(state, {3: 8, 5: None}))
    batch, given = last_step(scheduler)
    assert [(group.group_id, group.prompt_id) for group in batch] == [(3, 8), (4, 4), (6, 6)]
    assert given[8] == [([], "abort")] * 2  # its prompt has other ids now
    assert scheduler.buffer.counts()["dropped/stale"] == 1
