"""Decides, before any weights load, whether vLLM runs, on which GPUs, and how weights reach it."""

import math
import os
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from grpo.models.hardware import Precision, learner_gpus, own_card, shared_card, visible_gpus
from grpo.models.occupancy import Occupancy
from grpo.models.offload import Room
from grpo.models.quantization import is_bitsandbytes
from grpo.models.rope import rope_switch
from grpo.models.sizes import read_sizes
from grpo.models.source import ModelSource
from grpo.models.truncation import Truncation
from grpo.models.vision.processor import Processor
from grpo.rollout.config import RolloutConfig, VllmConfig
from grpo.rollout.engines.probe import image_probe_length, probe_length
from grpo.rollout.engines.vllm.adapters import AdapterOutline
from grpo.rollout.engines.vllm.architecture import Architecture, read_architecture
from grpo.rollout.engines.vllm.delivery_plan import DeliveryPlan, check_weights, plan_delivery
from grpo.rollout.engines.vllm.gpus import assign_gpus, worker_gpus
from grpo.rollout.engines.vllm.memory import OWN_GPU_SHARE, MemoryPlan, Serving, plan_own_gpu, plan_shared_gpu
from grpo.rollout.engines.vllm.obstacles import model_obstacle, run_obstacle
from grpo.rollout.engines.vllm.registry import registry_obstacle
from grpo.rollout.engines.vllm.routing import replays_routing
from grpo.rollout.engines.vllm.unsuited import Unsuited, refuse
from grpo.runtime.console import say, warn
from grpo.runtime.errors import UserError

USUAL_REQUESTS = 256  # at once, for a script, or for the held-out prompts of a training run
_MOST_STATES = 256  # of a hybrid, on a device whose memory is not known
# With these a server's weights or cache take less of a GPU than the memory plan would count.
_SMALLER_SERVER = re.compile(r"--(quantization|[\w-]*offload|kv-cache|[\w-]+-parallel|config)|-(q|tp|pp|dp)\b")


@dataclass(frozen=True)
class Demand:
    """What the caller will ask of an engine, and hold on its own GPU."""

    learner: Callable[[], Occupancy] | None = None  # default: the policy alone, as in an evaluation
    other_requests: int = USUAL_REQUESTS  # the most at once, outside the steps of training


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
    max_sequences: int = USUAL_REQUESTS  # that a server runs at once
    sharing_ranks: tuple[int, ...] = (0,)  # whose GPUs the servers have too, if `shares_gpu`
    memory: MemoryPlan | None = None  # of the GPUs of this machine's servers

    @property
    def config(self) -> VllmConfig:
        return self.rollout.vllm

    @property
    def asked_share(self) -> float | None:
        """The share of a GPU that the user has set. One in `extra_args` wins, as it does on the command line."""
        given = re.findall(r"--gpu[-_]memory[-_]utilization[ =](\d*\.?\d+)", " ".join(self.config.extra_args))
        return float(given[-1]) if given else self.config.gpu_memory_utilization

    @property
    def gpu_share(self) -> float:
        """vLLM's `--gpu-memory-utilization`."""
        return self.asked_share or (self.memory.share if self.memory else OWN_GPU_SHARE)

    @property
    def room(self) -> Room:
        """What the servers ask of a learner whose GPUs they share. With no memory plan it moves all that it can."""
        if not self.memory:
            return Room("layers", ranks=self.sharing_ranks)
        return Room(self.memory.move, self.memory.bytes_to_wake, self.sharing_ranks)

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
    demand: Demand | None = None,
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
        demand: What the servers and the learner's GPU are wanted for.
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
        plan = _plan(rollout, source, adapter, device, precision, longest, local_ranks, processor, on_gpu)
        plan = _with_memory(plan, source, adapter, device, demand or Demand())
    except Unsuited as obstacle:
        if not is_optional:
            raise UserError(f"vLLM cannot be used: {obstacle}. The other choice is --rollout.engine local.") from None
        say(f"Using the local engine, not vLLM: {obstacle}.")
        return None
    if plan.reason_to_merge:
        say(f"vLLM gets all the weights, with the adapter merged in: {plan.reason_to_merge}.")
    if plan.memory and plan.shares_gpu:
        say(plan.memory.summary())
    return plan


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
    refuse(run_obstacle(rollout, source, executable, longest))
    check_weights(config, source, adapter)
    model = replace(source, model=source.base).outline()  # never the loaded one, which would get the adapter
    architecture = read_architecture(model)
    if not config.urls:
        refuse(model_obstacle(architecture, precision, on_gpu, has_images=processor is not None))
    if executable and not (config.urls or rollout.ray.address or config.extra_args or source.trust_remote_code):
        refuse(registry_obstacle(executable, model))
    outline = AdapterOutline(adapter, model, processor is not None, source.new_tokens) if adapter else None

    visible = visible_gpus() if on_gpu else []
    learners = learner_gpus(device, local_ranks) if visible else []
    gpus = [] if config.urls or rollout.ray.workers else assign_gpus(config, visible, learners)
    sharing_ranks = tuple(rank for rank, index in enumerate(learners) if any(visible[index] in own for own in gpus))
    shares_gpu = bool(sharing_ranks)
    delivery = plan_delivery(
        rollout, source, outline, architecture, precision, on_gpu, device.type == "cuda", shares_gpu
    )
    return VllmPlan(
        **vars(delivery),
        rollout=rollout,
        model=source.base,
        architecture=architecture,
        executable=executable or "",
        gpus=gpus,
        shares_gpu=shares_gpu,
        sharing_ranks=sharing_ranks,
        replays_routing=replays_routing(config, architecture, on_gpu),
        context=max(longest, probe_length(source.config), image_probe_length(processor)),
        rope_switch=rope_switch(source.config),
        precision=precision,
        processor=processor,
        trust_remote_code=source.trust_remote_code,
    )


def _with_memory(plan: VllmPlan, source: ModelSource, adapter: Any, device: torch.device, demand: Demand) -> VllmPlan:
    """The plan with its servers' concurrency and memory. Raises `Unsuited` if they do not fit their GPUs."""
    config = plan.config
    sequences = _concurrency(plan, demand)
    plan = replace(plan, max_sequences=min(sequences, _MOST_STATES) if plan.architecture.is_hybrid else sequences)
    if not any(plan.gpus) or not torch.cuda.is_available():
        return plan
    learner = demand.learner() if demand.learner and plan.shares_gpu else None
    sizes = learner.sizes if learner else read_sizes(source, adapter, plan.precision)
    serving = Serving(
        sizes=sizes,
        sequences=sequences,
        longest=plan.context,
        gpus=config.tensor_parallel_size,
        takes_adapter=plan.delivery == "lora",
        has_images=plan.processor is not None,
        share=plan.asked_share,
    )
    try:
        if plan.shares_gpu:
            card = shared_card(device, sharers=len(plan.sharing_ranks))
            memory = plan_shared_gpu(serving, learner or Occupancy(sizes, sizes.policy_bytes), card)
        else:
            memory = plan_own_gpu(serving, own_card([gpu for own in plan.gpus for gpu in own]))
    except Unsuited as misfit:
        is_smaller = any(_SMALLER_SERVER.match(word.replace("_", "-")) for word in config.extra_args)
        if is_smaller and not plan.shares_gpu:
            return plan
        if plan.rollout.engine != "vllm":
            raise
        if not plan.asked_share:
            raise Unsuited(f"{misfit}. To try it anyway, set rollout.vllm.gpu_memory_utilization") from None
        warn(f"By the memory plan vLLM does not fit: {misfit}. It is tried, since its share is set.")
        return plan
    return replace(plan, memory=memory, max_sequences=memory.max_sequences)


def _concurrency(plan: VllmPlan, demand: Demand) -> int:
    """The most sequences that one server is sent at once. A group stays on one server."""
    rollout = plan.rollout
    servers = rollout.ray.workers or len(plan.gpus) or len(plan.config.urls)
    groups = rollout.prompts_per_step * max(plan.max_staleness, 1)
    in_training = math.ceil(groups / servers) * rollout.group_size
    otherwise = math.ceil(demand.other_requests / servers)
    return min(max(in_training, otherwise), plan.config.max_requests)


def find_program(name: str) -> str | None:
    """A program's path. It is looked for beside Python first, since the environment may not be activated."""
    search_path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    found = shutil.which(Path(name).expanduser(), path=search_path)
    return str(Path(found).absolute()) if found else None
