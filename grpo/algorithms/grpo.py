"""GRPO's update: a batch of groups in, the next version of the weights out. It uses only the learner's public calls."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from grpo.algorithms.config import LossConfig
from grpo.algorithms.custom_loss import CustomLoss
from grpo.algorithms.losses import PolicyLoss
from grpo.algorithms.mini_batch import MiniBatch, mini_batch
from grpo.learner.learner import Learner
from grpo.learner.results import NotFinite, PassResult
from grpo.records import Group
from grpo.runtime.console import warn
from grpo.runtime.errors import RunError

MAX_SKIPS_IN_A_ROW = 3


class GRPO:
    """Trains a learner on groups whose advantages are set."""

    def __init__(
        self, learner: Learner, config: LossConfig, custom: CustomLoss | None = None, is_truncated: bool = False
    ) -> None:
        """`is_truncated` says that the sampler's log-probs were taken after top-k and top-p."""
        self.learner = learner
        self._config = config
        self._custom = custom
        self._is_truncated = is_truncated
        self._needs_reference = bool(config.beta or (custom and custom.needs_reference))
        self._skipped = 0
        self._skipped_in_a_row = 0
        if self._needs_reference:
            learner.keep_reference()

    @property
    def is_skipping(self) -> bool:
        """Whether the last update was not finite, so that the weights may have diverged."""
        return self._skipped_in_a_row > 0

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
        if learner.loss_scale:
            metrics["loss_scale"] = learner.loss_scale
        return metrics | {"learning_rate": rate, "skipped_updates": self._skipped}

    def state_dict(self) -> dict[str, Any]:
        return {"skips": {"total": self._skipped, "in_a_row": self._skipped_in_a_row}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._skipped = state["skips"]["total"]
        self._skipped_in_a_row = state["skips"]["in_a_row"]

    def _run_updates(
        self, batches: Sequence[MiniBatch], rate: float, before_update: Callable[[], None]
    ) -> list[dict[str, float]]:
        """An update on each mini-batch, `optim.num_iterations` times over. Returns each update's metrics."""
        learner = self.learner
        iterations = learner.config.optim.num_iterations
        if self._needs_reference:
            for batch in batches:
                batch.add_array("ref_logprobs", learner.logprobs(batch.samples, reference=True))
        # Old log-probs are those before any update. The first mini-batch gets them from its own training pass.
        for batch in batches[1:]:
            batch.keep_as_old(learner.forward(batch.samples, self._loss(batch)))

        updates = []
        for _ in range(iterations):
            for batch in batches:
                result, grad_norm = self._update(batch, rate, before_update)
                updates.append(self._metrics(batch, result) | {"grad_norm": grad_norm})
                if iterations > 1 and not batch.has_old_logprobs:
                    batch.keep_as_old(result)
        return updates

    def _update(self, batch: MiniBatch, rate: float, before_update: Callable[[], None]) -> tuple[PassResult, float]:
        """Returns the pass's result and the gradient's norm. An update that is not finite is skipped."""
        try:
            result = self.learner.forward_backward(batch.samples, self._loss(batch))
        except NotFinite as error:
            assert error.result
            before_update()
            self._count_skip("loss")
            return error.result, math.nan
        before_update()
        try:
            grad_norm = self.learner.optim_step(rate)["grad_norm"]
        except NotFinite:
            self._count_skip("gradient")
            return result, math.nan
        self._skipped_in_a_row = 0
        return result, grad_norm

    def _loss(self, batch: MiniBatch) -> Callable[..., Any]:
        loss = PolicyLoss(self._config, batch.totals, self._custom)
        return loss.after_truncation if self._is_truncated and not batch.has_old_logprobs else loss

    def _metrics(self, batch: MiniBatch, result: PassResult) -> dict[str, float]:
        """Where every token was masked, the means are 0."""
        names = [*PolicyLoss.METRICS, "kl"] if self._needs_reference else PolicyLoss.METRICS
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

    def _count_skip(self, culprit: str) -> None:
        self._skipped += 1
        self._skipped_in_a_row += 1
        if self._skipped_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise RunError(
                f"The loss or gradient was not finite in {MAX_SKIPS_IN_A_ROW} updates in a row. None was applied, and "
                "the checkpoints are intact. Try a lower optim.learning_rate, or precision fp32."
            )
        warn(f"Skipped an update whose {culprit} is not finite.")
