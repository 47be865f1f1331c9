from contextlib import ExitStack

import torch

from grpo.runtime.phases import phase, timed


def test_phases_that_overlap_count_once_and_only_while_timed(monkeypatch):
    now, times = [0], {}
    monkeypatch.setattr("time.perf_counter", lambda: now[0])

    def spend(seconds):
        now[0] += seconds

    with phase("outside"):
        spend(1)
    with timed("step", torch.device("cpu"), times):
        spend(2)
        with phase("rewards"):
            spend(4)
            with phase("rewards"), phase("decode"):
                spend(8)
        spend(16)
        with phase("rewards"):
            spend(32)
    assert times == {"step": 62, "step/rewards": 44, "step/decode": 8}


def test_a_reward_that_outlasts_the_update_is_counted_in_the_wait_that_it_causes(monkeypatch):
    now, times = [0], {}
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    with ExitStack() as reward:
        with timed("learn", torch.device("cpu"), times):
            now[0] += 1
            reward.enter_context(phase("rewards"))
            now[0] += 2
        now[0] += 4
        with timed("rollout", torch.device("cpu"), times):
            now[0] += 8
            reward.close()
            now[0] += 16
    assert times == {"learn": 3, "learn/rewards": 2, "rollout": 24, "rollout/rewards": 8}
