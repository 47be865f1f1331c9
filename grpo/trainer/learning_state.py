"""What every run of a language model carries from one step to the next, whatever it trains by."""

import math
from abc import ABC, abstractmethod
from typing import Any

from transformers import TrainerState

from grpo.learner.learner import Learner
from grpo.models.weights import whole_shape
from grpo.runtime.checkpoint import Checkpoint
from grpo.runtime.disk import DiskUse, checkpoints_added
from grpo.runtime.progress import times_due
from grpo.runtime.ranks import Ranks
from grpo.trainer.config import TrainingConfig


class LearningState(ABC):
    """A learner and its progress. It is rank 0's, and is the `TrainingState` that a `Run` saves."""

    def __init__(self, config: TrainingConfig, learner: Learner, ranks: Ranks, progress: TrainerState) -> None:
        self.config = config
        self.learner = learner
        self.progress = progress  # the step, epoch and history, as callbacks and rewards see them
        self._ranks = ranks

    @property
    @abstractmethod
    def is_skipping(self) -> bool:
        """Whether the last update was not finite, so that the weights may have diverged."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """All that a checkpoint holds."""

    @abstractmethod
    def load(self, checkpoint: Checkpoint) -> None: ...

    @property
    def step(self) -> int:
        """The number of steps that are done, which is also the version of the weights."""
        return int(self.progress.global_step)

    @property
    def checkpoints_to_keep(self) -> int | None:
        """While updates are being skipped, an older checkpoint may be the last good one."""
        return None if self.is_skipping else self.config.save_total_limit

    def is_reachable(self) -> bool:
        return self.learner.sharding.is_replicated or not self._ranks.is_broken

    def is_finite(self) -> bool:
        return self.learner.sharding.are_finite()

    def disk_use(self, step: int, checkpoints_held: int) -> DiskUse:
        """What training on from `step` will write."""
        config = self.config
        sharding = self.learner.sharding
        weights = sum(math.prod(whole_shape(weight)) for weight in sharding.trained.values())
        bytes_per_weight = 6 if config.optim.optimizer == "adamw_8bit" else 12  # fp32, and Adam's two moments
        saves = times_due(config.save_interval, step, config.max_steps)
        checkpoints = checkpoints_added(saves, config.save_total_limit, checkpoints_held)
        if config.keeps_best and saves:
            checkpoints += 1
        return DiskUse(
            checkpoints=checkpoints,
            checkpoint_bytes=weights * bytes_per_weight,
            final_bytes=weights * sharding.policy.compute_dtype.itemsize,
        )
