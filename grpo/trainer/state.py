"""All that a GRPO run carries from one step to the next, and so all that a checkpoint holds."""

import math
from typing import Any

from transformers import TrainerState

from grpo.algorithms.grpo import GRPO
from grpo.learner.learner import Learner
from grpo.models.checkpoints import check_same_model, describe_model
from grpo.models.weights import whole_shape
from grpo.rollout.scheduler import Scheduler, make_scheduler
from grpo.runtime.checkpoint import Checkpoint
from grpo.runtime.console import say
from grpo.runtime.disk import DiskUse, checkpoints_added
from grpo.runtime.progress import times_due
from grpo.runtime.ranks import Ranks
from grpo.trainer.plan import RunPlan


class GRPOState:
    """A plan, opened on a learner. It is rank 0's, and is the `TrainingState` that a `Run` saves."""

    def __init__(self, plan: RunPlan, learner: Learner, ranks: Ranks, progress: TrainerState) -> None:
        self.plan = plan
        self.config = plan.config
        self.learner = learner
        self.progress = progress  # the step, epoch and history, as callbacks and rewards see them
        self.algorithm = GRPO(learner, plan.config.loss, plan.custom_loss, plan.engine.truncates_logprobs)
        self.scheduler = self._make_scheduler()
        # Groups go on finishing while the learner steps, so a checkpoint takes the scheduler from this snapshot.
        self.scheduler_at_step_end = self.scheduler.state_dict()
        self._ranks = ranks

    @property
    def step(self) -> int:
        """The number of steps that are done, which is also the version of the weights."""
        return int(self.progress.global_step)

    @property
    def checkpoints_to_keep(self) -> int | None:
        """While updates are being skipped, an older checkpoint may be the last good one."""
        return None if self.algorithm.is_skipping else self.config.save_total_limit

    def is_reachable(self) -> bool:
        return self.learner.sharding.is_replicated or not self._ranks.is_broken

    def is_finite(self) -> bool:
        return self.learner.sharding.are_finite()

    def state_dict(self) -> dict[str, Any]:
        return {
            "config": self.config.model_dump(mode="json"),
            "precision": self.plan.precision,
            "model": describe_model(self.learner.model, self.learner.tokenizer, self.plan.model.processor),
            "learner": self.learner.state_dict() | self.algorithm.state_dict(),
            "inputs": self.plan.inputs.state_dict(),
            "scheduler": self.scheduler_at_step_end,
            "episodes": self.plan.episodes.state_dict(),
            "rewards_get_messages": self.config.data.chat is True,
        }

    def load(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.state
        inputs = self.plan.inputs
        check_same_model(saved["model"], self.learner.model, self.learner.tokenizer)
        self._keep_images_unshown(saved["config"]["data"])
        inputs.follow(checkpoint)
        self._keep_reward_arguments(saved)
        self.scheduler = self._make_scheduler()  # the inputs may have made a new source
        self.scheduler.load_state_dict(inputs.scheduler_state(checkpoint))
        self.scheduler_at_step_end = self.scheduler.state_dict()
        self.learner.load_state_dict(saved["learner"])
        self.algorithm.load_state_dict(saved["learner"])
        self.plan.episodes.load_state_dict(saved.get("episodes"))
        self.progress.global_step = checkpoint.step
        self.progress.epoch = inputs.source.epoch

    def disk_use(self, step: int, checkpoints_held: int) -> DiskUse:
        """What training on from `step` will write."""
        config = self.config
        sharding = self.learner.sharding
        weights = sum(math.prod(whole_shape(weight)) for weight in sharding.trained.values())
        bytes_per_weight = 6 if config.optim.optimizer == "adamw_8bit" else 12  # fp32, and Adam's two moments
        saves = times_due(config.save_steps, step, config.max_steps)
        return DiskUse(
            checkpoints=checkpoints_added(saves, config.save_total_limit, checkpoints_held),
            checkpoint_bytes=weights * bytes_per_weight,
            final_bytes=weights * sharding.policy.compute_dtype.itemsize,
        )

    def _make_scheduler(self) -> Scheduler:
        plan = self.plan
        return make_scheduler(
            plan.inputs.source,
            self.config.rollout,
            self.learner.engine.sampling,
            self.config.seed,
            plan.engine.max_staleness,
            plan.keeps_group,
        )

    def _keep_images_unshown(self, saved_data: dict[str, Any]) -> None:
        """For a checkpoint that was not known when the plan was made."""
        if self.plan.inputs.keep_images_unshown(saved_data):
            self.plan.inputs.remake_tasks()
        if not self.config.data.image_columns:
            saved_data.setdefault("image_columns", [])  # so that it is not logged as a change

    def _keep_reward_arguments(self, saved: dict[str, Any]) -> None:
        """A run whose rewards got messages goes on so. In a checkpoint of format 2, `data.chat: auto` meant that."""
        saved_data = saved["config"]["data"]
        got_messages = saved.get("rewards_get_messages", saved_data["chat"] is not False)
        if got_messages and self.config.data.chat == "auto" and self.learner.tokenizer.chat_template:
            self.config.data.chat = True
            saved_data["chat"] = True  # so that it is not logged as a change
            self.plan.inputs.remake_tasks()
            say("This run's rewards have had messages, so it goes on with data.chat true.")
