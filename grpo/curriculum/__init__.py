"""Chooses the next task.

A GRPO run takes its prompts from a `TaskSource`: a plain shuffle (`sources`), a mixture (`mixed`), a stream
(`streamed`), or a curriculum (`prompts`).

A curriculum sees a task as numeric parameters (`space`). A `Behavior` gathers results in rounds and fits a `Sampler` to
them (`learnability` or `active`), which proposes the next parameters. GRPO reaches it through a `TaskStream`, SAC
through an `EpisodeStream`, and a user's own loop through the `TaskManager`.
"""

from grpo.curriculum.config import ActiveLearningSettings, LearnabilitySettings, ParameterRange, TaskSettings
from grpo.curriculum.manager import TaskManager

__all__ = ["ActiveLearningSettings", "LearnabilitySettings", "ParameterRange", "TaskManager", "TaskSettings"]
