"""All that a GRPO run carries from one step to the next, and so all that a checkpoint holds."""

from dataclasses import replace
from typing import Any

from transformers import TrainerState

from grpo.algorithms.grpo import GRPO
from grpo.learner.learner import Learner
from grpo.models.checkpoints import check_same_model, describe_model
from grpo.rollout.plan import EnginePlan
from grpo.rollout.scheduler import Scheduler, make_scheduler
from grpo.runtime.checkpoint import Checkpoint
from grpo.runtime.console import say
from grpo.runtime.ranks import Ranks
from grpo.trainer.config import RunConfig
from grpo.trainer.learning_state import LearningState
from grpo.trainer.plan import RunPlan


class GRPOState(LearningState):
    """A plan, opened on a learner."""

    config: RunConfig

    def __init__(self, plan: RunPlan, learner: Learner, ranks: Ranks, progress: TrainerState) -> None:
        super().__init__(plan.config, learner, ranks, progress)
        self.plan = plan
        teacher = plan.teacher.open(ranks, learner.sharding.policy.device) if plan.teacher else None
        self.algorithm = GRPO(learner, plan.config.loss, plan.custom_loss, plan.engine.truncates_logprobs, teacher)
        self.scheduler = self._make_scheduler()
        # Groups go on finishing while the learner steps, so a checkpoint takes the scheduler from this snapshot.
        self.scheduler_at_step_end = self.scheduler.state_dict()

    @property
    def is_skipping(self) -> bool:
        return self.algorithm.is_skipping

    def use_engine(self, engine: EnginePlan) -> None:
        """Follows a change of engine, which comes before any group is started."""
        if engine is self.plan.engine:
            return
        self.plan = replace(self.plan, engine=engine)
        self.algorithm.is_truncated = engine.truncates_logprobs
        self.scheduler = self._make_scheduler()
        self.scheduler.load_state_dict(self.scheduler_at_step_end)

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
