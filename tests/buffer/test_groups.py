import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo.algorithms.advantages import batch_advantages
from grpo.buffer import GroupAwareReplayBuffer
from grpo.buffer.advantages import group_advantages
from grpo.buffer.groups import GroupBuffer
from grpo.records import Group
from grpo.runtime.checkpoint import Checkpoints
from tests.tiny import make_trajectory


def fill(buffer, prompt, rewards=(0, 1), version=0, **options):
    for reward in rewards:
        buffer.add_response(prompt, f"{prompt}:{reward}", -0.5, reward, version, **options)


def test_a_group_shows_only_when_complete():
    buffer = GroupAwareReplayBuffer(group_size=4)
    for reward, version in ((1.0, 5), (0.0, np.array([3, 4])), (0.0, 6)):
        buffer.add_response("p", "text", [-1.0], reward, version)
        assert buffer.sample_ready() is None
    buffer.add_response("p", "last", [-2.0], 0.0, 6)
    group = buffer.sample_ready()
    assert (group.prompt_id, group.policy_version, group.is_complete) == ("p", 3, True)
    assert (group.responses[-1], group.log_probs[-1], group.rewards) == ("last", [-2.0], [1, 0, 0, 0])
    assert group.advantages == pytest.approx([math.sqrt(3)] + [-1 / math.sqrt(3)] * 3)
    assert buffer.sample_ready() is None


@pytest.mark.parametrize("missing", [None, math.nan, math.inf])
def test_a_missing_reward_is_excluded_not_zero(missing):
    def centred(rewards):
        (advantages,) = batch_advantages(np.array([rewards], np.float64), "none", "population")
        return [None if math.isnan(advantage) else advantage for advantage in advantages]

    assert group_advantages([-1, None, 1]) == pytest.approx([-1, None, 1])
    buffer = GroupAwareReplayBuffer(4, advantage_fn=centred)
    fill(buffer, "p", [-1, -1, missing, -0.5])
    fill(buffer, "q", [missing, missing, missing, 1])
    assert buffer.sample_ready().advantages == pytest.approx([-1 / 6, -1 / 6, None, 1 / 3])
    assert buffer.sample_ready() is None
    assert buffer.counts()["dropped/unscored"] == 1


@pytest.mark.parametrize(("reward", "size"), [(0.35, 8), (0.1, 3), (1e9 + 0.1, 7)])
def test_equal_rewards_give_exact_zeros(reward, size):
    assert group_advantages([reward] * size) == [0.0] * size
    assert not batch_advantages(np.full((1, size), reward), "group", "population").any()


def test_trls_form_of_the_deviation():
    expected = 0.5 / (math.sqrt(0.5) + 1e-4)
    (advantages,) = batch_advantages(np.array([[0.0, 1.0]]), "group", "sample")
    assert advantages.tolist() == pytest.approx([-expected, expected], rel=1e-12)


def test_two_groups_of_one_prompt_stay_apart():
    buffer = GroupAwareReplayBuffer(2)
    first, second = buffer.start_group("p", 0), buffer.start_group("p", 0)
    for group_id, reward in ((second, 10), (first, 1), (second, 20), (first, 2)):
        fill(buffer, "p", [reward], group_id=group_id)
    fill(buffer, "p", [3, 4, 5, 6])
    assert [group.rewards for group in buffer.sample_batch(4)] == [[1, 2], [10, 20], [3, 4], [5, 6]]


def test_misuse_is_refused():
    buffer = GroupAwareReplayBuffer(2, 4)
    fill(buffer, "p")
    for prompt, group_id, message in (("p", 0, "already has"), ("q", 0, "is for prompt"), ("p", 1, "never started")):
        with pytest.raises(ValueError, match=message):
            fill(buffer, prompt, group_id=group_id)
    with pytest.raises(ValueError, match="cannot come from"):
        buffer.sample_batch(5)
    with pytest.raises(ValueError, match="at least 2"):
        GroupAwareReplayBuffer(1)


def test_a_full_buffer_drops_the_oldest():
    buffer = GroupAwareReplayBuffer(2, max_groups=2)
    for prompt in "abc":
        fill(buffer, prompt)
    assert [group.prompt_id for group in buffer.sample_batch(2)] == ["b", "c"]
    assert buffer.counts()["dropped/overflow"] == 1


def test_a_half_filled_group_expires_and_its_late_response_is_ignored():
    buffer = GroupAwareReplayBuffer(2, expire_after=0.2)
    late = buffer.start_group("late", 0)
    fill(buffer, "late", [1], group_id=late)
    fill(buffer, "whole")
    time.sleep(0.25)
    fill(buffer, "late", [0], group_id=late)
    assert buffer.sample_ready().prompt_id == "whole"
    assert (len(buffer), buffer.counts()["dropped/expired"]) == (0, 1)


def test_staleness_is_that_of_the_oldest_token():
    buffer = GroupAwareReplayBuffer(2, max_staleness=2)
    fill(buffer, "stale", version=np.array([2, 5, 5]))
    fill(buffer, "just fresh", version=3)
    assert buffer.sample_ready(current_version=5).prompt_id == "just fresh"
    assert buffer.counts()["dropped/stale"] == 1


def test_a_batch_waits_for_a_group_on_its_last_chance():
    buffer = GroupAwareReplayBuffer(2, max_staleness=2)
    slow = buffer.start_group("slow", version=0)
    fill(buffer, "quick", version=1)
    fill(buffer, "quick too", version=1)
    assert buffer.sample_batch(1, current_version=1)[0].prompt_id == "quick"
    with pytest.raises(TimeoutError):
        buffer.sample_batch(1, current_version=2, timeout=0.05)
    threading.Timer(0.05, fill, (buffer, "slow"), {"group_id": slow}).start()
    assert buffer.sample_batch(1, current_version=2, timeout=30)[0].prompt_id == "slow"


@given(st.integers(1, 3), st.integers(0, 3), st.randoms())
def test_in_whatever_order_groups_finish_none_goes_stale(size, staleness, random):
    """More groups than a batch can reach their last chance together, so the wait has to begin earlier."""
    buffer, unfinished = GroupAwareReplayBuffer(2, max_staleness=staleness), []
    for version in range(12):
        unfinished += [buffer.start_group("p", version) for _ in range(size * (staleness + 1) - len(buffer))]
        while buffer.counts()["trained"] == size * version:
            try:
                assert all(version - one.policy_version <= staleness for one in buffer.sample_batch(size, version, 0))
            except TimeoutError:
                group_id = unfinished.pop(random.choice([-1, random.randrange(len(unfinished))]))
                fill(buffer, "p", version=version, group_id=group_id)
    assert buffer.counts()["dropped/stale"] == 0


def test_many_threads_lose_and_mix_nothing():
    buffer = GroupAwareReplayBuffer(8)

    def produce(thread):
        for prompt in range(200):
            buffer.add_response(prompt, (prompt, thread), 0.0, thread, 0)

    with ThreadPoolExecutor(8) as pool:
        pool.map(produce, range(8))
        groups = [group for _ in range(50) for group in buffer.sample_batch(4, timeout=60)]
    assert sorted(group.prompt_id for group in groups) == list(range(200))
    assert all(sorted(group.responses) == [(group.prompt_id, thread) for thread in range(8)] for group in groups)


@given(st.lists(st.tuples(st.integers(0, 4), st.sampled_from([None, 0, 1]), st.integers(0, 3), st.booleans())))
def test_every_group_is_accounted_for(events):
    buffer, taken = GroupAwareReplayBuffer(2, 3, max_staleness=1), 0
    for prompt, reward, version, take in events:
        fill(buffer, prompt, [reward], version)
        taken += take and buffer.sample_ready(version) is not None
        counts = buffer.counts()
        assert counts.pop("started") == sum(counts.values())
        assert counts["trained"] == taken
        assert counts["held"] <= 3


def test_state_survives_a_checkpoint(tmp_path):
    buffer = GroupAwareReplayBuffer(2)
    response = make_trajectory([1, 2], [3, 4], [1, 0], [-0.25, -2])
    for prompt, reward in (("whole", 0), ("half", 3), ("whole", 1)):
        buffer.add_response(prompt, response, response.sequences[0].logprobs, reward, response.sequences[0].versions)
    state = buffer.state_dict()
    fill(buffer, "half", [9])
    Checkpoints(tmp_path).save(1, state)
    restored = GroupAwareReplayBuffer(2)
    restored.load_state_dict(Checkpoints(tmp_path).load(1))
    fill(restored, "half", [5])
    whole, half = restored.sample_batch(2, timeout=0)
    assert (whole.rewards, half.rewards, restored.counts()["started"]) == ([0, 1], [3, 5], 2)
    np.testing.assert_equal(asdict(whole.responses[0]), asdict(response))


def test_a_state_of_a_later_format_is_refused():
    buffer = GroupAwareReplayBuffer(2)
    with pytest.raises(ValueError, match="needs a later grpo"):
        buffer.load_state_dict(buffer.state_dict() | {"format_version": 99})


def test_a_rejected_group_is_counted_once():
    buffer = GroupAwareReplayBuffer(2)
    group_id = buffer.start_group("prompt", 0)
    assert [buffer.reject(group_id), buffer.reject(group_id)] == [True, False]
    assert [buffer.counts()[fate] for fate in ("started", "dropped/filtered", "held")] == [1, 1, 0]


def whole_group(group_id, rewards, version=0):
    return Group(group_id, "p", version, tuple(make_trajectory([1], [2], reward=reward) for reward in rewards))


def test_a_whole_group_comes_out_as_the_very_object_that_went_in_unless_it_is_dropped():
    buffer = GroupBuffer(2, max_staleness=1)
    stale, unscored, kept, rejected = (buffer.start_group("p", 2) for _ in range(4))
    buffer.reject(rejected)
    group = whole_group(kept, [0, 1], version=1)
    for added in (whole_group(stale, [0, 1]), whole_group(unscored, [None, 1]), group, whole_group(rejected, [0, 1])):
        buffer.add_group(added)
    for message, mistake in {"already added": group, "1 of 2": whole_group(kept, [0])}.items():
        with pytest.raises(ValueError, match=message):
            buffer.add_group(mistake)
    assert buffer.sample_ready(current_version=2) is group
    fates = ("trained", "dropped/stale", "dropped/unscored", "dropped/filtered", "held")
    assert [buffer.counts()[fate] for fate in fates] == [1, 1, 1, 1, 0]
