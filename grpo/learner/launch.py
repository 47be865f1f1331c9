"""Joins the ranks that the launcher started, and refuses a launch that would silently train in another way."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from grpo.learner.config import LearnerSettings
from grpo.learner.fsdp_settings import take_fsdp_settings
from grpo.models.hardware import Precision, best_precision, set_cpu_threads
from grpo.runtime.errors import UserError
from grpo.runtime.extras import require
from grpo.runtime.launch import check_gpu_count, check_that_one_process_was_meant, is_on, keep_on_loopback
from grpo.runtime.ranks import Ranks


@dataclass(frozen=True)
class Launch:
    """This process's place among those that train together. Without a launcher it is the only one."""

    accelerator: Accelerator
    ranks: Ranks
    uses_fsdp: bool = False  # Accelerate's own word for it is lost on a CPU

    @property
    def device(self) -> torch.device:
        return self.accelerator.device

    @property
    def uses_deepspeed(self) -> bool:
        return self.accelerator.distributed_type == DistributedType.DEEPSPEED


def launcher_precision() -> str:
    """The launcher's `--mixed_precision`. It gives "no" when the user has said nothing."""
    return os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()


def asked_precision(config: LearnerSettings) -> Precision | Literal["auto"]:
    """`precision`, or the launcher's where that is `auto`."""
    match config.precision, launcher_precision():
        case "auto", "bf16":
            return "bf16"
        case "auto", "fp16":
            return "fp16"
    return config.precision


def choose_precision(config: LearnerSettings, device: torch.device) -> Precision:
    """The one that was asked for, or else the best that the device has."""
    asked = asked_precision(config)
    return best_precision(device) if asked == "auto" else asked


def join_ranks(config: LearnerSettings) -> Launch:
    """Every rank calls it."""
    launch = _join(config)
    if launch.device.type == "cpu" or launch.uses_deepspeed:  # which may offload Adam to the CPU
        set_cpu_threads(config.cpu_threads, launch.ranks.local_count)
    return launch


def _join(config: LearnerSettings) -> Launch:
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    on_cpu = not torch.cuda.is_available()
    is_a_rank = "LOCAL_RANK" in os.environ
    wants_zero = is_on("ACCELERATE_USE_DEEPSPEED")
    wants_fsdp = is_on("ACCELERATE_USE_FSDP")
    if is_on("ACCELERATE_USE_MEGATRON_LM"):
        raise UserError("grpo shards with FSDP2 or DeepSpeed ZeRO, not Megatron. Use one of the files in launch/.")
    if wants_fsdp:
        take_fsdp_settings()
    if not is_a_rank:
        check_that_one_process_was_meant(world_size, "DeepSpeed" if wants_zero else "FSDP" if wants_fsdp else None)
        return Launch(Accelerator(mixed_precision="no", cpu=on_cpu), Ranks())  # the policy casts for itself
    check_gpu_count()
    keep_on_loopback(nccl_too=not config.rollout.vllm.urls and not config.rollout.ray.address)
    if wants_zero:
        require("deepspeed", user="This launch")
        from grpo.learner.sharding.zero import before_joining

        before_joining()
    group = InitProcessGroupKwargs("gloo" if on_cpu else "nccl", timeout=timedelta(seconds=config.ddp_timeout))
    accelerator = Accelerator(mixed_precision="no", cpu=on_cpu and not wants_zero, kwargs_handlers=[group])
    unset_hf_deepspeed_config()  # or under ZeRO-3, building any model would shard it, and wait for the other ranks
    if accelerator.num_processes != world_size:
        raise UserError(f"WORLD_SIZE is {world_size}, and Accelerate counts {accelerator.num_processes} processes.")
    if wants_zero != (accelerator.distributed_type == DistributedType.DEEPSPEED):
        raise UserError(
            f"The launcher {'asks' if wants_zero else 'does not ask'} for DeepSpeed, and Accelerate chose "
            f"{accelerator.distributed_type.value}. Unset ACCELERATE_USE_CPU, and make no Accelerator of your own."
        )
    if not dist.is_initialized():  # Accelerate makes no group for one rank on a CPU
        dist.init_process_group(group.backend, timeout=group.timeout)
    return Launch(accelerator, Ranks(is_distributed=True), uses_fsdp=wants_fsdp)
