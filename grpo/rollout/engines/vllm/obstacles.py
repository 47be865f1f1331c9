"""The reasons for which vLLM cannot serve a model, whatever is trained of it and whatever the memory."""

from grpo.models.hardware import Precision
from grpo.models.rope import rope_switch
from grpo.models.source import ModelSource
from grpo.rollout.config import RolloutConfig
from grpo.rollout.engines.vllm.architecture import Architecture
from grpo.runtime.extras import install_command


def run_obstacle(rollout: RolloutConfig, source: ModelSource, executable: str | None, longest: int) -> str | None:
    """Why vLLM cannot serve this model, if there is a reason."""
    config = rollout.vllm
    runs_elsewhere = config.urls or (rollout.ray.address and rollout.engine == "vllm")
    if not executable and not runs_elsewhere:
        return (
            f"there is no program {config.executable!r}. "
            f"Install it with {install_command('vllm')}, or set rollout.vllm.executable"
        )
    switch = rope_switch(source.config)
    if switch and longest > switch:
        return (
            f"this model's position encoding (LongRoPE) changes past {switch} tokens, and vLLM would change it for "
            f"shorter sequences too. A prompt and its response can take {longest} here: to stay within {switch}, "
            "lower rollout.max_completion_length or data.max_prompt_length"
        )
    return None


def model_obstacle(architecture: Architecture, precision: Precision, on_gpu: bool, has_images: bool) -> str | None:
    """Why a server of ours would fail on this model, or compute it differently, if there is a reason."""
    if architecture.has_gated_delta and (precision == "fp32" or (precision == "fp16" and not on_gpu)):
        return f"it does not run gated-delta layers in {precision} on this device. Set `precision` to bf16"
    if has_images and architecture.has_bidirectional_images and not on_gpu:
        return "on a CPU its attention is always causal, and this model's is not within an image"
    return None
