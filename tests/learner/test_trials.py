"""The search for a budget, on a device whose use of memory is arithmetic."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from grpo import Sample
from grpo.learner.trials import Trials
from grpo.models.packing import pack
from grpo.runtime.ranks import Ranks

LENGTH = 100
# They share no prefix, so a micro-batch has LENGTH tokens for each.
SAMPLES = [Sample(np.full(LENGTH + 1, first, np.int32), np.arange(LENGTH + 1) > 0) for first in range(200)]


class Device:
    """The first pass makes a gradient, which stays. Its own peak is reached before that, and so is lower."""

    def __init__(self, capacity, gradient=0, per_token=10):
        self.size = capacity
        self.gradient = gradient
        self.per_token = per_token
        self.held = 500
        self.has_gradient = False
        self.peaks = []

    def allocated(self):
        return self.held + self.gradient * self.has_gradient

    def capacity(self):
        return self.size

    def peak_of(self, work):
        work()
        return self.peaks[-1]

    def run(self, batches):
        tokens = sum(len(batch.tree.ids) for batch in batches)
        self.peaks.append(self.allocated() + self.per_token * tokens)
        self.has_gradient = True


def largest_pass(budget):
    return max(len(batch.tree.ids) for batch in pack(SAMPLES, budget))


@given(gradient=st.integers(0, 10**6), per_token=st.integers(1, 1000), fitting=st.integers(LENGTH, 30_000))
def test_no_trial_and_no_pass_takes_more_than_there_is(gradient, per_token, fitting):
    device = Device(500 + gradient + per_token * fitting, gradient, per_token)
    budget = Trials(device, Ranks(), head_bytes=0).budget(SAMPLES, 10**6, device.run)
    assert max(device.peaks) <= device.size
    assert LENGTH <= largest_pass(budget) <= fitting


def test_the_budget_comes_near_what_fits_and_later_updates_need_no_trial(capsys):
    device = Device(capacity=100_500, gradient=20_000)  # of which 85% leaves room for 6,500 tokens
    trials = Trials(device, Ranks(), head_bytes=0)
    budget = trials.budget(SAMPLES, 10**6, device.run)
    assert 5500 < budget <= 6500
    passes = len(device.peaks)
    assert trials.budget(SAMPLES, 10**6, device.run) == budget  # a second call, with the gradient there
    device.has_gradient = False
    trials.measure_again()
    assert trials.budget(SAMPLES, 10**6, device.run) == budget
    assert len(device.peaks) == passes
    assert "".join(capsys.readouterr()).count("Trial passes") == 1


def test_the_budget_falls_when_adam_takes_memory():
    device = Device(capacity=100_500, gradient=20_000)
    trials = Trials(device, Ranks(), head_bytes=0)
    trials.budget(SAMPLES, 10**6, device.run)
    device.has_gradient = False
    device.held += 60_000  # which leaves room for 2,000 tokens, and 1,400 within 85%
    trials.measure_again()
    assert 1000 < trials.budget(SAMPLES, 10**6, device.run) <= 1400
    assert max(device.peaks) <= device.size


def test_a_budget_that_fits_is_left_as_it_is(capsys):
    device = Device(capacity=10**6)
    assert Trials(device, Ranks(), head_bytes=0).budget(SAMPLES, 3000, device.run) == 3000
    assert not "".join(capsys.readouterr())
