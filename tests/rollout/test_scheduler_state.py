"""The scheduler's stored state, in the present layout and as checkpoints of formats 2 to 4 hold it.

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
from grpo.records import Image, Task, TokenSequence, Trajectory
from grpo.rollout.engines.interface import NOTHING, Generation, SamplingParams
from grpo.rollout.scheduler import Scheduler
from grpo.rollout.scheduler_state import with_rewards_dropped
from grpo.runtime.checkpoint import Checkpoints

NEW = Trajectory("", (TokenSequence(*[np.ones(1, np.int32)] * 5),), "stop", text="new")


def make_scheduler(state, images=()):
    tasks = [Task(number, f"Q{number}", np.array([1, number], np.int32), {}, images=images) for number in range(9)]
    source = ShuffledTasks(tasks, 0, shuffle=False)
    scheduler = Scheduler(source, SamplingParams(4), group_size=2, batch_size=3, seed=0, max_staleness=1)
    if state:
        scheduler.load_state_dict(state)
    return scheduler


def read_stored(name):
    def as_array(found):
        return np.array(found["values"], found["dtype"]) if "dtype" in found else found

    return json.loads((Path(__file__).parent / f"stored/{name}.json").read_text(), object_hook=as_array)


@pytest.fixture(params=["checkpoint-2", "checkpoint-3", "checkpoint-4", "present"])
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


PICTURE = Image(b"a picture's file" * 1000, np.array([1]))
ROUTING = np.arange(12, dtype=np.int16).reshape(2, 3, 2)


@pytest.fixture
def with_images(tmp_path):
    """A stored state with a picture and routing in finished group 3, and in the first draft of group 4."""
    scheduler = make_scheduler(None, images=(PICTURE,))
    one = np.ones(1, np.int32)

    async def run(task, sampling, seeds, trainer_state, drafts):
        if task.prompt_id > 3:
            drafts[0] = Generation(one, one, one, "abort", ROUTING)
            await asyncio.Event().wait()
        copy = Image(bytes(bytearray(PICTURE.data)), PICTURE.places)  # as from another process
        sequence = TokenSequence(task.prompt_ids, one, one, one, one, (copy,), ROUTING)
        return [Trajectory("", (sequence,), "stop", reward=reward) for reward in (0.0, 1.0)]

    async def one_step():
        await scheduler.next_batch(SimpleNamespace(engine=AsyncMock(), run=run), 0, None)
        await asyncio.sleep(0)
        return scheduler.state_dict()

    Checkpoints(tmp_path).save(1, asyncio.run(one_step()))
    return Checkpoints(tmp_path).load(1)


def drafts_on_resume(scheduler):
    """The batch, and for each prompt that the worker was given its first draft."""
    given = {}

    async def run(task, sampling, seeds, trainer_state, drafts):
        given[task.prompt_id] = drafts[0]
        return [replace(NEW, reward=reward) for reward in (5.0, 6.0)]

    worker = SimpleNamespace(engine=AsyncMock(), run=run)
    return asyncio.run(scheduler.next_batch(worker, 1, None, steps_left=1)), given


def test_images_and_routing_come_back_whole_and_a_picture_is_stored_once(with_images, tmp_path):
    (finished, *_), given = drafts_on_resume(make_scheduler(with_images, images=(PICTURE,)))
    for trajectory in finished.trajectories:
        (sequence,) = trajectory.sequences
        assert [(image.data, image.places.tolist()) for image in sequence.images] == [(PICTURE.data, [1])]
        assert sequence.routing.dtype == np.int16 and np.array_equal(sequence.routing, ROUTING)
    assert np.array_equal(given[4].routing, ROUTING)
    assert sum(path.read_bytes().count(PICTURE.data) for path in (tmp_path / "step-1").iterdir()) == 1


def test_a_response_is_kept_only_for_the_picture_that_it_was_written_for(with_images):
    state = with_rewards_dropped(with_images, {})
    _, given = drafts_on_resume(make_scheduler(state, images=(PICTURE,)))
    assert given[3].finish_reason == "stop" and np.array_equal(given[3].routing, ROUTING)
    _, given = drafts_on_resume(make_scheduler(state, images=(Image(b"another", PICTURE.places),)))
    assert given[3] is given[4] is NOTHING
