"""GRPO's update: a batch of groups in, the next version of the weights out. It uses only the learner's public calls."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import torch

from grpo.algorithms.config import LossConfig
from grpo.algorithms.custom_loss import CustomLoss
from grpo.algorithms.losses import PolicyLoss
from grpo.algorithms.mini_batch import MiniBatch, mini_batch
from grpo.algorithms.teachers.interface import Teacher, teacher_kl
from grpo.algorithms.updates import Updates
from grpo.learner.learner import Learner
from grpo.learner.results import PassResult
from grpo.records import Group, Trajectory


class GRPO:
    """Trains a learner on groups whose advantages are set."""

    def __init__(
        self,
        learner: Learner,
        config: LossConfig,
        custom: CustomLoss | None = None,
        is_truncated: bool = False,
        teacher: Teacher | None = None,
    ) -> None:
        """`is_truncated` says that the sampler's log-probs were taken after top-k and top-p.

        `teacher` is the one that `config` names.
        """
        self.learner = learner
        self.teacher = teacher
        self._config = config
        self._custom = custom
        self.is_truncated = is_truncated
        self._needs_reference = bool(config.beta or (custom and custom.needs_reference))
        self._updates = Updates(learner)
        if self._needs_reference:
            learner.keep_reference()

    @property
    def is_skipping(self) -> bool:
        """Whether the last update was not finite, so that the weights may have diverged."""
        return self._updates.is_skipping

    def learn(
        self, groups: Sequence[Group], version: int, before_update: Callable[[], None] = lambda: None
    ) -> dict[str, float]:
        """Takes the weights from `version` to the next. Nothing changes until `before_update` is first called."""
        learner = self.learner
        rate = learner.scheduled_rate(version)
        count = learner.config.optim.num_mini_batches
        max_length = learner.config.rollout.max_completion_length
        batches = [mini_batch(groups[index::count], self._config, max_length) for index in range(count)]
        try:
            updates = self._run_updates(batches, rate, before_update)
        finally:
            learner.zero_grad()  # a skipped or interrupted update's gradient would take the engine's memory

        names = dict.fromkeys(name for update in updates for name in update)  # one with no tokens has no `experts/*`
        metrics = {name: fmean(update[name] for update in updates if name in update) for name in names}
        return metrics | self._updates.metrics(rate)

    def distance_to_teacher(self, trajectories: Sequence[Trajectory]) -> float | None:
        """`teacher/kl` of the present weights, on responses that are not trained on. None if they have no tokens."""
        assert self.teacher
        sequences = [sequence for one in trajectories for sequence in one.sequences]
        samples = [sequence.to_sample() for sequence in sequences if sequence.loss_mask.any()]
        if not samples:
            return None
        student = torch.cat(self.learner.logprobs(samples))
        return teacher_kl(student, torch.cat(self.teacher.logprobs(samples))).mean().item()

    def state_dict(self) -> dict[str, Any]:
        return self._updates.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._updates.load_state_dict(state)

    def _run_updates(
        self, batches: Sequence[MiniBatch], rate: float, before_update: Callable[[], None]
    ) -> list[dict[str, float]]:
        """An update on each mini-batch, `optim.num_iterations` times over. Returns each update's metrics."""
        learner = self.learner
        iterations = learner.config.optim.num_iterations
        if self._needs_reference:
            for batch in batches:
                batch.add_array("ref_logprobs", learner.logprobs(batch.samples, reference=True))
        if self.teacher:
            for batch in batches:
                batch.add_array("teacher_logprobs", self.teacher.logprobs(batch.samples))
        # Old log-probs are those before any update. The first mini-batch gets them from its own training pass.
        for batch in batches[1:]:
            batch.keep_as_old(learner.forward(batch.samples, self._loss(batch)))

        updates = []
        for _ in range(iterations):
            for batch in batches:
                result, grad_norm = self._updates.apply(batch.samples, self._loss(batch), rate, before_update)
                updates.append(self._metrics(batch, result) | {"grad_norm": grad_norm})
                if iterations > 1 and not batch.has_old_logprobs:
                    batch.keep_as_old(result)
        return updates

    def _loss(self, batch: MiniBatch) -> Callable[..., Any]:
        loss = PolicyLoss(self._config, batch.totals, self._custom)
        return loss.after_truncation if self.is_truncated and not batch.has_old_logprobs else loss

    def _metrics(self, batch: MiniBatch, result: PassResult) -> dict[str, float]:
        """Where every token was masked, the means are 0."""
        names = list(PolicyLoss.METRICS)
        if self._needs_reference:
            names.append("kl")
        if self.teacher:
            names.append("teacher/kl")
        means = {name: result.metrics.get(name, 0.0) for name in names}
        load = {name: value for name, value in result.metrics.items() if name.startswith("experts/")}
        return {"loss": result.loss, **means, "entropy": self._entropy(batch, result), **load}

    def _entropy(self, batch: MiniBatch, result: PassResult) -> float:
        """For a response that had no pass, the surprise of its sampled tokens estimates the entropy.

        Under top-k or top-p that would fall short, since the surprising tokens are never sampled.
        """
        rollout = self.learner.config.rollout
        tokens = sum(map(len, result.logprobs))
        total = tokens * result.metrics.get("entropy", 0.0)
        if not rollout.top_k and rollout.top_p == 1:
            for sequence in batch.left_out:
                total -= float(sequence.logprobs[sequence.loss_mask].sum())
                tokens += int(sequence.loss_mask.sum())
        return total / max(tokens, 1)
