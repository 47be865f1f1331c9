"""What a launcher has started, and whether that is what the user meant."""

import atexit
import os
import sys
from contextlib import suppress

import psutil
import torch
import torch.distributed as dist

from grpo.runtime.detach import launcher_pid
from grpo.runtime.errors import UserError
from grpo.runtime.ranks import Ranks


def join_plain_ranks(device: torch.device) -> tuple[Ranks, torch.device]:
    """Joins the ranks without Accelerate, for a learner that averages its own gradients. Returns its device too."""
    world_size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if not dist.is_initialized() and "LOCAL_RANK" not in os.environ:
        check_that_one_process_was_meant(world_size)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise UserError(f"device is {device}, and torch finds no GPU.")
    if world_size == 1:
        return Ranks(), device
    if device.type == "cuda":
        check_gpu_count()
        if device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    keep_on_loopback(nccl_too=True)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(_leave_process_group)
    return Ranks(is_distributed=True), device


def _leave_process_group() -> None:
    if dist.is_initialized():  # the user's script may have destroyed it
        dist.destroy_process_group()


def check_gpu_count() -> None:
    """Refuses more ranks on this machine than it has GPUs."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    gpus = torch.cuda.device_count()
    if 0 < gpus < ranks:
        raise UserError(f"{ranks} ranks were started on {gpus} GPUs. Lower --num_processes.")


def keep_on_loopback(nccl_too: bool) -> None:
    """Has the ranks talk over loopback, if they are all on this machine."""
    if os.environ.get("LOCAL_WORLD_SIZE", "1") == os.environ.get("WORLD_SIZE", "1"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        if nccl_too:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def check_that_one_process_was_meant(world_size: int, sharding: str | None = None) -> None:
    """Refuses to run as one plain process where several, or the library `sharding`, were asked for.

    With `--cpu` or MULTI_CPU the launcher starts one, whatever it was asked for, and only its arguments tell.
    """
    command: list[str] = []
    if is_on("ACCELERATE_USE_CPU"):
        with suppress(psutil.Error):
            command = psutil.Process(launcher_pid).cmdline()
    if "launch" in command:
        from accelerate import DistributedType
        from accelerate.commands.config.config_args import default_config_file, load_config_from_file
        from accelerate.commands.launch import launch_command_parser

        given, _ = launch_command_parser().parse_known_args(command[command.index("launch") + 1 :])
        has_file = given.config_file or (os.path.isfile(default_config_file) and not given.cpu)  # noqa: PTH113
        file = load_config_from_file(given.config_file) if has_file else None
        world_size = max(world_size, given.num_processes or getattr(file, "num_processes", 1))
        libraries: dict[object, str] = {DistributedType.DEEPSPEED: "DeepSpeed", DistributedType.FSDP: "FSDP"}
        sharding = sharding or libraries.get(getattr(file, "distributed_type", None))
    if world_size > 1 or sharding:
        wanted = f"{sharding} was" if sharding else f"{world_size} processes were"
        raise UserError(
            f"{wanted} asked for, and this is one plain process. "
            "Use accelerate launch with a file from launch/ (cpu_*.yaml on a CPU), and without --cpu."
        )


def is_on(variable: str) -> bool:
    """Whether an environment variable is set to true."""
    return os.environ.get(variable, "").lower() in ("1", "true")
