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
