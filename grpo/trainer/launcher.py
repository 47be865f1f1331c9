"""Joins the ranks that the launcher started, and refuses a launch that would silently train in another way."""

import os
import sys
from contextlib import suppress
from datetime import timedelta
from importlib.util import find_spec

import psutil
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, DistributedType, InitProcessGroupKwargs
from accelerate.commands.config.config_args import default_config_file, load_config_from_file
from accelerate.commands.launch import launch_command_parser

from grpo.runtime.errors import UserError
from grpo.runtime.ranks import Ranks
from grpo.trainer.config import GRPOConfig


def join_ranks(config: GRPOConfig) -> tuple[Accelerator, Ranks]:
    world_size, on_cpu = int(os.environ.get("WORLD_SIZE", 1)), not torch.cuda.is_available()
    is_a_rank, wants_zero = "LOCAL_RANK" in os.environ, _is_on("ACCELERATE_USE_DEEPSPEED")
    if _is_on("ACCELERATE_USE_FSDP") or _is_on("ACCELERATE_USE_MEGATRON_LM"):
        raise UserError("grpo shards with DeepSpeed ZeRO, not FSDP or Megatron. Use one of the files in launch/.")
    if not is_a_rank:
        _check_that_one_process_was_meant(world_size, wants_zero)
        return Accelerator(mixed_precision="no", cpu=on_cpu), Ranks()  # the policy casts for itself
    if (local := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > torch.cuda.device_count() > 0:
        raise UserError(f"{local} ranks were started on {torch.cuda.device_count()} GPUs. Lower --num_processes.")
    if local == world_size:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        if not config.rollout.vllm.urls and not config.rollout.ray.address:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if wants_zero:
        if find_spec("deepspeed") is None:
            raise UserError("This launch needs DeepSpeed. Run pip install '.[deepspeed]' in grpo's folder.")
        from grpo.trainer.zero import before_joining

        before_joining()
    handlers = [
        InitProcessGroupKwargs("gloo" if on_cpu else "nccl", timeout=timedelta(seconds=config.ddp_timeout)),
        # A vision tower, or an expert that no token reached, gets no gradient.
        DistributedDataParallelKwargs(broadcast_buffers=False, find_unused_parameters=True),
    ]
    accelerator = Accelerator(mixed_precision="no", cpu=on_cpu and not wants_zero, kwargs_handlers=handlers)
    if accelerator.num_processes != world_size:
        raise UserError(f"WORLD_SIZE is {world_size}, and Accelerate counts {accelerator.num_processes} processes.")
    if wants_zero != (accelerator.distributed_type == DistributedType.DEEPSPEED):
        raise UserError(
            f"The launcher {'asks' if wants_zero else 'does not ask'} for DeepSpeed, and Accelerate chose "
            f"{accelerator.distributed_type.value}. Unset ACCELERATE_USE_CPU, and make no Accelerator of your own."
        )
    return accelerator, Ranks(is_distributed=True)


def _check_that_one_process_was_meant(world_size: int, wants_zero: bool) -> None:
    """With `--cpu` or MULTI_CPU the launcher starts one, whatever it was asked for, and only its arguments tell."""
    command: list[str] = []
    with suppress(psutil.Error):
        command = psutil.Process(os.getppid()).cmdline() if _is_on("ACCELERATE_USE_CPU") else []
    if "launch" in command:
        given, _ = launch_command_parser().parse_known_args(command[command.index("launch") + 1 :])
        has_file = given.config_file or (os.path.isfile(default_config_file) and not given.cpu)  # noqa: PTH113
        file = load_config_from_file(given.config_file) if has_file else None
        world_size = max(world_size, given.num_processes or getattr(file, "num_processes", 1))
        wants_zero |= getattr(file, "distributed_type", None) == DistributedType.DEEPSPEED
    if world_size > 1 or wants_zero:
        raise UserError(
            f"{'DeepSpeed was' if wants_zero else f'{world_size} processes were'} asked for, and this is one plain "
            "process. Use accelerate launch with a file from launch/ (cpu_*.yaml on a CPU), and without --cpu."
        )


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true")
