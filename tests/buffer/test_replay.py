import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from grpo.buffer.replay import ReplayBuffer, Transitions
from grpo.runtime.errors import UserError

GAMMA = 0.5
# A step goes on, is terminal, or meets a time limit with or without its last observation.
OUTCOMES = st.sampled_from(["on", "on", "on", "terminal", "limit", "blind"])


def make(capacity=100, num_envs=1, n_steps=1):
    return ReplayBuffer(capacity, 1, 1, num_envs, n_steps, torch.device("cpu"))


def add(buffer, time, outcomes):
    """Environment e sees 100 e + time, earns 1 more than that, and then sees a half more."""
    obs = torch.tensor([[100.0 * env + time] for env in range(len(outcomes))])
    discounts = torch.tensor([0 if outcome == "terminal" else GAMMA for outcome in outcomes])
    usable = torch.tensor([outcome != "blind" for outcome in outcomes])
    ended = torch.tensor([outcome != "on" for outcome in outcomes])
    buffer.add(Transitions(obs, -obs, obs[:, 0] + 1, discounts, obs + 0.5), ended, usable)


def held(buffer):
    batch = buffer.sample(torch.arange(2000) / 2000)
    return sorted(set(map(tuple, torch.column_stack(batch).tolist())))


def expected_row(history, start, env, n_steps):
    total, discount = 0.0, 1.0
    for time in range(start, min(start + n_steps, len(history))):
        if (outcome := history[time][env]) == "blind":
            break
        total += discount * (100 * env + time + 1)
        discount, last = discount * (0 if outcome == "terminal" else GAMMA), 100 * env + time + 0.5
        if outcome != "on":
            break
    return 100 * env + start, -(100 * env + start), total, discount, last


@given(st.lists(st.tuples(OUTCOMES, OUTCOMES), max_size=12), st.integers(1, 4), st.integers(8, 30))
def test_every_row_is_the_return_that_a_plain_loop_gives(steps, n_steps, capacity):
    history, buffer = [("on", "on"), *steps], make(capacity, 2, n_steps)
    for time, outcomes in enumerate(history):
        add(buffer, time, outcomes)
    starts = [(time, env) for time, outcomes in enumerate(history) for env in (0, 1) if outcomes[env] != "blind"]
    assert held(buffer) == sorted(expected_row(history, *start, n_steps) for start in starts[-capacity:])


@pytest.mark.parametrize(("steps", "expected"), [(4, [0, 1, 2, 3]), (7, [2, 3, 4, 6])])
def test_quantiles_run_from_the_oldest_row_to_the_newest(steps, expected):
    buffer = make(5)
    for time in range(steps):
        add(buffer, time, ["on"])
    quantiles = torch.tensor([0, 0.26, 0.51, 1 - 2**-53], dtype=torch.float64)
    assert buffer.sample(quantiles).obs[:, 0].tolist() == expected


def test_no_return_reaches_across_a_cut():
    buffer = make(n_steps=3)
    add(buffer, 0, ["on"])
    buffer.cut()
    add(buffer, 1, ["on"])
    assert held(buffer) == [(0, 0, 1, GAMMA, 0.5), (1, -1, 2, GAMMA, 1.5)]


@pytest.mark.parametrize(("capacity", "kept"), [(3, [5, 6, 7]), (5, [3, 4, 5, 6, 7]), (9, [2, 3, 4, 5, 6, 7])])
def test_a_restored_ring_goes_on_over_its_oldest_row(capacity, kept):
    saved, restored = make(5), make(capacity)
    for time in range(7):
        add(saved, time, ["on"])
    restored.load_state_dict(saved.state_dict())
    add(restored, 7, ["on"])
    assert [row[0] for row in held(restored)] == kept


@pytest.mark.parametrize(("capacity", "message"), [(11, "must hold 3 steps of 4"), (10**15, "20,000,000.0 GB")])
def test_a_size_that_cannot_work_is_refused(capacity, message):
    with pytest.raises(UserError, match=message):
        make(capacity, 4, 3)
