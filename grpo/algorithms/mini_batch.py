"""Turns groups into the samples of one update."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from grpo.algorithms.config import LossConfig
from grpo.algorithms.losses import LOSSES, Totals
from grpo.learner.results import PassResult
from grpo.records import Group, Sample, TokenSequence, Trajectory


@dataclass
class MiniBatch:
    """The samples of one update."""

    samples: list[Sample]
    totals: Totals
    left_out: list[TokenSequence]  # in the totals, but with no gradient to compute
    has_old_logprobs: bool = False

    def add_array(self, name: str, values: Sequence[Tensor]) -> None:
        """`values` has, for each sample, an entry for each id whose mask is on."""
        for index, (sample, own) in enumerate(zip(self.samples, values, strict=True)):
            array = np.zeros(len(sample.ids), np.float32)
            array[sample.loss_mask] = own.numpy()
            self.samples[index] = replace(sample, arrays={**sample.arrays, name: array})

    def keep_as_old(self, result: PassResult) -> None:
        """Makes a pass's log-probs the ones that later ratios are taken against."""
        self.add_array("old_logprobs", result.logprobs)
        if result.log_kept:
            self.add_array("old_log_kept", result.log_kept)
        self.has_old_logprobs = True


def mini_batch(groups: Sequence[Group], config: LossConfig, max_completion_length: int) -> MiniBatch:
    """A trajectory with no reward is left out altogether. One that could have no gradient gets no pass."""
    scored = [one for group in groups for one in group.trajectories if one.advantage is not None]
    counted = scored
    if config.mask_truncated_completions:  # one that was cut off counts as a response of no tokens
        counted = [one for one in scored if one.finish_reason != "length"]
    trained = [one for one in counted if one.sampled_tokens]
    if _is_zero_without_advantage(config):  # one runs even so, to measure the sampler's gap
        trained = [one for one in trained if one.advantage] or trained[:1]
    totals = Totals(
        tokens=sum(one.sampled_tokens for one in counted),
        responses=len(scored),
        max_completion_length=max_completion_length,
    )
    is_trained = set(trained)
    left_out = [sequence for one in scored if one not in is_trained for sequence in one.sequences]
    return MiniBatch([sample for one in trained for sample in _samples(one)], totals, left_out)


def _is_zero_without_advantage(config: LossConfig) -> bool:
    """Whether a response whose advantage is 0 has no loss. Of a user's own loss, that is not known."""
    return config.type in LOSSES and not config.beta and not config.entropy_coef and not config.teacher


def _samples(trajectory: Trajectory) -> list[Sample]:
    """One for each sequence in which the policy wrote, with the arrays that `PolicyLoss` takes."""
    assert trajectory.advantage is not None
    return [
        sequence.to_sample(
            sampler_logprobs=sequence.logprobs, advantages=trajectory.advantage, length=trajectory.sampled_tokens
        )
        for sequence in trajectory.sequences
        if sequence.loss_mask.any()
    ]
