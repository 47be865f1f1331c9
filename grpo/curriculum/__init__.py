"""Chooses the next task."""

from grpo.curriculum.config import ActiveLearningSettings, LearnabilitySettings, ParameterRange, TaskSettings
from grpo.curriculum.manager import TaskManager

__all__ = ["ActiveLearningSettings", "LearnabilitySettings", "ParameterRange", "TaskManager", "TaskSettings"]
