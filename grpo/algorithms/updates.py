"""An update of a learner that is skipped, and counted, if its loss or gradient is not finite."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from grpo.learner.learner import Learner
from grpo.learner.results import NotFinite, PassResult
from grpo.records import Sample
from grpo.runtime.console import warn
from grpo.runtime.errors import RunError

MAX_SKIPS_IN_A_ROW = 3


class Updates:
    """Applies a run's updates, and ends the run when too many in a row are skipped."""

    def __init__(self, learner: Learner) -> None:
        self.skipped = 0
        self._skipped_in_a_row = 0
        self._learner = learner

    @property
    def is_skipping(self) -> bool:
        """Whether the last update was not finite, so that the weights may have diverged."""
        return self._skipped_in_a_row > 0

    def apply(
        self, samples: Sequence[Sample], loss: Callable[..., Any], rate: float, before_update: Callable[[], None]
    ) -> tuple[PassResult, float]:
        """Returns the pass's result and the gradient's norm. Nothing changes until `before_update` is called."""
        try:
            result = self._learner.forward_backward(samples, loss)
        except NotFinite as error:
            assert error.result
            before_update()
            self._count_skip("loss")
            return error.result, math.nan
        before_update()
        try:
            grad_norm = self._learner.optim_step(rate)["grad_norm"]
        except NotFinite:
            self._count_skip("gradient")
            return result, math.nan
        self._skipped_in_a_row = 0
        return result, grad_norm

    def metrics(self, rate: float) -> dict[str, float]:
        """What a step logs of its updates."""
        scale = self._learner.loss_scale
        return ({"loss_scale": scale} if scale else {}) | {"learning_rate": rate, "skipped_updates": self.skipped}

    def state_dict(self) -> dict[str, Any]:
        return {"skips": {"total": self.skipped, "in_a_row": self._skipped_in_a_row}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skipped = state["skips"]["total"]
        self._skipped_in_a_row = state["skips"]["in_a_row"]

    def _count_skip(self, culprit: str) -> None:
        self.skipped += 1
        self._skipped_in_a_row += 1
        if self._skipped_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise RunError(
                f"The loss or gradient was not finite in {MAX_SKIPS_IN_A_ROW} updates in a row. None was applied, and "
                "the checkpoints are intact. Try a lower optim.learning_rate, or precision fp32."
            )
        warn(f"Skipped an update whose {culprit} is not finite.")
