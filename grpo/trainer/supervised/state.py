"""All that a run on a fixed data set carries from one step to the next, and so all that a checkpoint holds."""

from typing import Any

from transformers import TrainerState

from grpo.algorithms.updates import Updates
from grpo.learner.learner import Learner
from grpo.models.checkpoints import check_same_model, describe_model
from grpo.runtime.checkpoint import Checkpoint
from grpo.runtime.ranks import Ranks
from grpo.trainer.learning_state import LearningState
from grpo.trainer.supervised.plan import SupervisedPlan


class SupervisedState(LearningState):
    """A plan, opened on a learner. The step alone says where in the data it is."""

    def __init__(self, plan: SupervisedPlan, learner: Learner, ranks: Ranks, progress: TrainerState) -> None:
        super().__init__(plan.config, learner, ranks, progress)
        self.plan = plan
        self.updates = Updates(learner)

    @property
    def is_skipping(self) -> bool:
        return self.updates.is_skipping

    def state_dict(self) -> dict[str, Any]:
        return {
            "config": self.config.model_dump(mode="json"),
            "precision": self.plan.precision,
            "model": describe_model(self.learner.model, self.learner.tokenizer, self.plan.objective.model.processor),
            "learner": self.learner.state_dict() | self.updates.state_dict(),
            "supervised": {"contents": self.plan.data.contents, "tokens": self.progress.num_input_tokens_seen},
        }

    def load(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.state
        self.plan.check_same_data(checkpoint)
        check_same_model(saved["model"], self.learner.model, self.learner.tokenizer)
        self.learner.load_state_dict(saved["learner"])
        self.updates.load_state_dict(saved["learner"])
        self.progress.global_step = checkpoint.step
        self.progress.epoch = checkpoint.step / self.plan.steps_per_epoch
        self.progress.num_input_tokens_seen = saved["supervised"]["tokens"]
