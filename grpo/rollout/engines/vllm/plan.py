"""Decides, before any weights load, whether vLLM runs, on which GPUs, and how weights reach it."""

import os
import re
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from grpo.models.hardware import DTYPES, Precision, learner_gpus, visible_gpus
from grpo.models.quantization import is_bitsandbytes
from grpo.models.rope import rope_switch
from grpo.models.source import ModelSource
from grpo.models.truncation import Truncation
from grpo.models.vision.processor import Processor
from grpo.rollout.config import RolloutConfig, VllmConfig
from grpo.rollout.engines.probe import image_probe_length, probe_length
from grpo.rollout.engines.vllm.adapters import AdapterOutline
from grpo.rollout.engines.vllm.architecture import Architecture, read_architecture
from grpo.rollout.engines.vllm.delivery_plan import DeliveryPlan, check_weights, plan_delivery
from grpo.rollout.engines.vllm.unsuited import Unsuited, refuse
from grpo.runtime.console import say
from grpo.runtime.errors import UserError
from grpo.runtime.extras import install_command

OWN_GPU_SHARE = 0.9
SHARED_GPU_MARGIN = 0.15  # for what stays on the GPU beside the learner's tensors, and for the probe
_LEAST_WORKING_GIB = 3  # a server's activations, graphs and adapters, and a small cache
# vLLM builds these from its common layer of experts, which records its choices. It fails to start if asked of others.
_REPORT_ROUTING = (
    "deepseek_v3",
    "gemma4_text",
    "glm4_moe",
    "gpt_oss",
    "granitemoehybrid",
    "mixtral",
    "olmoe",
    "qwen2_moe",
    "qwen3_5_moe_text",
    "qwen3_moe",
    "qwen3_next",
    "qwen3_vl_moe_text",
)
# So it may with any of these arguments.
_AGAINST_ROUTING = re.compile(
    r"--(no-enable-prefix-caching|pipeline-parallel|\w+-context-parallel|kv-transfer|speculative|moe-backend|config)"
    r"|--(quantization|model-impl)|-(pp|dcp|pcp|sc|q)\b"
)


@dataclass(frozen=True)
class VllmPlan(DeliveryPlan):
    """How a run uses vLLM: the servers to start, their limits, and the way that weights reach them."""

    rollout: RolloutConfig
    model: str  # the base's Hub id or folder
    architecture: Architecture
    executable: str
    gpus: list[list[str]]  # each managed server's, as CUDA_VISIBLE_DEVICES names them; none on a CPU or on Ray
    shares_gpu: bool  # with the learner
    replays_routing: bool
    context: int  # the longest sequence that will be asked for
    rope_switch: int | None  # a server with a longer context would use LongRoPE's long frequencies throughout
    precision: Precision
    processor: Processor | None  # if prompts have images
    trust_remote_code: bool

    @property
    def config(self) -> VllmConfig:
        return self.rollout.vllm

    @property
    def logprobs_mode(self) -> str:
        """vLLM's `--logprobs-mode`. Raw log-probs ignore the temperature; processed ones reflect top-k and top-p."""
        return "raw_logprobs" if self.rollout.temperature == 1 else "processed_logprobs"

    @property
    def truncation(self) -> Truncation | None:
        """The top-k and top-p that the servers' log-probs are taken after, if any. The learner must undo them."""
        rollout = self.rollout
        if self.logprobs_mode == "processed_logprobs" and (rollout.top_k or rollout.top_p < 1):
            return Truncation(rollout.top_k, rollout.top_p)
        return None

    @property
    def max_staleness(self) -> int:
        """`rollout.max_staleness`, in which `auto` is 2 if the servers have hardware of their own, and else 0."""
        if self.rollout.max_staleness != "auto":
            return self.rollout.max_staleness
        has_own_gpus = any(self.gpus) and not self.shares_gpu
        return 2 if self.config.urls or self.rollout.ray.workers or has_own_gpus else 0


def plan_servers(
    rollout: RolloutConfig,
    source: ModelSource,
    adapter: Any,
    device: torch.device,
    precision: Precision,
    longest: int,
    local_ranks: int = 1,
    processor: Processor | None = None,
) -> VllmPlan | None:
    """The plan for vLLM, or None if the local engine is to run.

    Args:
        rollout: The run's settings.
        source: The model.
        adapter: The PEFT config of what is trained, if that is an adapter.
        device: The learner's.
        precision: The learner's.
        longest: The most tokens that a prompt and its response can take.
        local_ranks: How many of the learner's ranks are on this machine.
        processor: The model's, if any prompt may have an image.
    """
    config = rollout.vllm
    on_ray = rollout.ray.workers > 0
    if on_ray and is_bitsandbytes(source.quantization):
        raise UserError("Ray workers cannot sample from a quantised model. Set rollout.ray.workers to 0.")
    on_gpu = worker_gpus(rollout, device) > 0 if on_ray else device.type == "cuda"
    is_optional = rollout.engine == "auto" and not config.urls
    if rollout.engine == "local" or (is_optional and not on_gpu):
        return None

    try:
        return _plan(rollout, source, adapter, device, precision, longest, local_ranks, processor, on_gpu)
    except Unsuited as obstacle:
        if not is_optional:
            raise UserError(f"vLLM cannot be used: {obstacle}. The other choice is --rollout.engine local.") from None
        say(f"Using the local engine, not vLLM: {obstacle}.")
        return None


def _plan(
    rollout: RolloutConfig,
    source: ModelSource,
    adapter: Any,
    device: torch.device,
    precision: Precision,
    longest: int,
    local_ranks: int,
    processor: Processor | None,
    on_gpu: bool,
) -> VllmPlan:
    """The plan for servers that are `on_gpu` or not. Raises `Unsuited` if they could not serve the run."""
    config = rollout.vllm
    executable = find_program(config.executable)
    refuse(_obstacle(rollout, source, executable, longest))
    check_weights(config, source, adapter, precision, on_gpu)
    model = replace(source, model=source.base).outline()  # never the loaded one, which would get the adapter
    architecture = read_architecture(model)
    if not config.urls:
        refuse(_model_obstacle(architecture, precision, on_gpu, has_images=processor is not None))
    outline = AdapterOutline(adapter, model, has_images=processor is not None) if adapter else None

    visible = visible_gpus() if on_gpu else []
    learners = learner_gpus(device, local_ranks) if visible else []
    gpus = [] if config.urls or rollout.ray.workers else assign_gpus(config, visible, learners)
    shares_gpu = any(visible[index] in own for own in gpus for index in learners)
    delivery = plan_delivery(rollout, source, outline, architecture, on_gpu, device.type == "cuda", shares_gpu)
    plan = VllmPlan(
        **vars(delivery),
        rollout=rollout,
        model=source.base,
        architecture=architecture,
        executable=executable or "",
        gpus=gpus,
        shares_gpu=shares_gpu,
        replays_routing=_replays_routing(config, architecture, on_gpu),
        context=max(longest, probe_length(source.config), image_probe_length(processor)),
        rope_switch=rope_switch(source.config),
        precision=precision,
        processor=processor,
        trust_remote_code=source.trust_remote_code,
    )
    refuse(_memory_obstacle(plan, local_ranks))
    if plan.reason_to_merge:
        say(f"vLLM gets all the weights, with the adapter merged in: {plan.reason_to_merge}.")
    return plan


def find_program(name: str) -> str | None:
    """A program's path. It is looked for beside Python first, since the environment may not be activated."""
    search_path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    found = shutil.which(Path(name).expanduser(), path=search_path)
    return str(Path(found).absolute()) if found else None


def worker_gpus(rollout: RolloutConfig, learner: torch.device) -> int:
    """How many GPUs each Ray worker gets."""
    default = rollout.vllm.tensor_parallel_size if learner.type == "cuda" else 0
    return default if rollout.ray.gpus is None else rollout.ray.gpus


def assign_gpus(config: VllmConfig, visible: list[str], learners: list[int]) -> list[list[str]]:
    """Each managed server's GPUs. By default they are those that the learner leaves, and its own if those are too few.

    `learners` are indices into `visible`. On a machine without GPUs, each server gets an empty list.
    """
    size = config.tensor_parallel_size
    if not visible:
        if config.gpus or size > 1:
            raise UserError("rollout.vllm.gpus and tensor_parallel_size need GPUs, and this machine shows none.")
        return [[] for _ in range(config.servers or 1)]
    if len(set(config.gpus)) < len(config.gpus) or any(index >= len(visible) for index in config.gpus):
        raise UserError(f"rollout.vllm.gpus = {config.gpus}: name each once, from 0 to {len(visible) - 1}.")
    others = [index for index in range(len(visible)) if index not in learners]
    least = size * (config.servers or 1)
    offered = config.gpus or (others if len(others) >= least else [*others, *learners])
    servers = config.servers or max(1, len(offered) // size)
    if len(offered) < least or (config.gpus and len(offered) != servers * size):
        where = " in rollout.vllm.gpus" if config.gpus else ""
        raise UserError(
            f"rollout.vllm: {servers} servers x tensor_parallel_size {size} take {servers * size} GPUs, "
            f"and there are {len(offered)}{where}."
        )
    return [[visible[index] for index in offered[first : first + size]] for first in range(0, servers * size, size)]


def _obstacle(rollout: RolloutConfig, source: ModelSource, executable: str | None, longest: int) -> str | None:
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


def _model_obstacle(architecture: Architecture, precision: Precision, on_gpu: bool, has_images: bool) -> str | None:
    """Why a server of ours would fail on this model, or compute it differently, if there is a reason."""
    if architecture.has_gated_delta and (precision == "fp32" or (precision == "fp16" and not on_gpu)):
        return f"it does not run gated-delta layers in {precision} on this device. Set `precision` to bf16"
    if has_images and architecture.has_bidirectional_images and not on_gpu:
        return "on a CPU its attention is always causal, and this model's is not within an image"
    return None


def _memory_obstacle(plan: VllmPlan, local_ranks: int) -> str | None:
    """Why a server cannot fit its share of its GPUs, if so. `extra_args` may quantise or offload the weights."""
    if not any(plan.gpus) or plan.config.extra_args or not torch.cuda.is_available():
        return None
    gpus = visible_gpus()
    smallest = min(torch.cuda.get_device_properties(gpus.index(gpu)).total_memory for own in plan.gpus for gpu in own)
    total = smallest / 2**30
    weights = plan.architecture.parameters * DTYPES[plan.precision].itemsize / 2**30
    if plan.config.gpu_memory_utilization:
        share = plan.config.gpu_memory_utilization * total
    elif plan.shares_gpu:
        share = (1 - SHARED_GPU_MARGIN) * total - weights / local_ranks  # the learner takes that at the least
    else:
        share = OWN_GPU_SHARE * total
    needed = weights / plan.config.tensor_parallel_size + _LEAST_WORKING_GIB
    if needed <= share:
        return None
    return (
        f"a server needs {needed:.0f} GiB of each of its GPUs, and would get {max(share, 0):.0f}. "
        "Give it more GPUs, with rollout.vllm.gpus and tensor_parallel_size"
    )


def _replays_routing(config: VllmConfig, architecture: Architecture, on_gpu: bool) -> bool:
    """Whether the servers' choice of experts is asked for. A server of the user's gives it if it was started to."""
    if not architecture.expert_layers:
        return False
    if config.routing_replay != "auto":
        return config.routing_replay
    if config.urls:
        return True
    is_ruled_out = any(_AGAINST_ROUTING.match(word.replace("_", "-")) for word in config.extra_args)
    has_older_runner = os.environ.get("VLLM_USE_V2_MODEL_RUNNER") == "0"
    return on_gpu and architecture.kind in _REPORT_ROUTING and not (is_ruled_out or has_older_runner)
