"""Chooses and checks the teacher that `loss.teacher` names, before any weights load."""

from typing import Protocol

import torch

from grpo.algorithms.config import LossConfig
from grpo.algorithms.teachers.interface import Teacher
from grpo.algorithms.teachers.local import LocalTeacherPlan
from grpo.algorithms.teachers.vllm import VllmTeacher
from grpo.models.config import LoadingConfig
from grpo.models.hardware import Precision
from grpo.models.source import ModelSource
from grpo.rollout.config import RolloutConfig
from grpo.runtime.errors import UserError
from grpo.runtime.ranks import Ranks


class TeacherPlan(Protocol):
    """A teacher that has passed its checks."""

    def gpu_bytes(self) -> int:
        """What it will keep on each rank's GPU."""

    def open(self, ranks: Ranks, device: torch.device) -> Teacher:
        """Loads any weights. Rank 0 calls it, while it leads."""


def plan_teacher(
    loss: LossConfig,
    rollout: RolloutConfig,
    loading: LoadingConfig,
    student: ModelSource,
    precision: Precision,
    longest: int,
) -> TeacherPlan | None:
    """`loading` is the student's, and `longest` the most tokens in a prompt and its response."""
    if not loss.teacher:
        return None
    temperature = loss.teacher_temperature or rollout.temperature
    if loss.teacher_is_served:
        _check_can_be_served(loss.teacher, rollout, student, temperature)
        return VllmTeacher(loss, student, longest)
    own_loading = LoadingConfig(
        trust_remote_code=loading.trust_remote_code,
        processor_kwargs=loading.processor_kwargs if student.reads_images else {},
    )
    plan = LocalTeacherPlan(loss.teacher, own_loading, precision, temperature, longest, student.reads_images)
    plan.check(student)
    return plan


def _check_can_be_served(url: str, rollout: RolloutConfig, student: ModelSource, temperature: float) -> None:
    if url in rollout.vllm.urls:
        raise UserError("loss.teacher is also in rollout.vllm.urls, whose servers get the student's weights.")
    if student.reads_images:
        raise UserError(
            "loss.teacher: a vLLM server is not sent images. Give the teacher's Hub id or folder. If the run has no "
            "images, set episodes.images to false."
        )
    if temperature != 1:
        raise UserError(
            f"loss.teacher: vLLM scores given tokens at a temperature of 1, not {temperature:g}. Set "
            "rollout.temperature to 1. Or set loss.teacher_temperature to 1, and the student learns to match that "
            "teacher when it is sampled at rollout.temperature."
        )
