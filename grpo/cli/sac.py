"""`grpo sac`, and so `accelerate launch -m grpo sac`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from grpo.cli.flags import parse_flags
from grpo.control.config import GymConfig
from grpo.runtime.config import merge, read_yaml, validate
from grpo.runtime.console import say_loading
from grpo.runtime.detach import detach_from_launcher
from grpo.runtime.errors import UserError
from grpo.runtime.processes import is_launched


def read_config(argv: Sequence[str]) -> GymConfig:
    file, flags = parse_flags(GymConfig, "grpo sac", argv)
    config = validate(GymConfig, merge(read_yaml(file) if file else {}, flags))
    if not config.env:
        raise UserError("Name a Gymnasium task, as in: grpo sac --env Pendulum-v1 --total_steps 5000")
    return config


def sac(argv: Sequence[str]) -> None:
    config = read_config(argv)
    if is_launched():
        detach_from_launcher()
    if ":" in config.env:
        sys.path.append(str(Path.cwd()))  # the module that registers it
    say_loading("PyTorch and the environment")

    from grpo.control.gym_run import train

    train(config)
