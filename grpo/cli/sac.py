"""`grpo sac`: trains SAC on a Gymnasium task. `accelerate launch -m grpo sac` runs it on several ranks."""

import sys
from collections.abc import Sequence
from pathlib import Path

from grpo.cli.flags import parse_flags, settings_in
from grpo.control.config import GymConfig
from grpo.runtime.config import merge, validate
from grpo.runtime.console import say_loading
from grpo.runtime.detach import detach_from_launcher
from grpo.runtime.errors import UserError
from grpo.runtime.processes import is_launched


def read_config(argv: Sequence[str]) -> GymConfig:
    """The settings of the `--config` file, with the flags over them."""
    file, flags = parse_flags(GymConfig, "grpo sac", argv)
    config = validate(GymConfig, merge(settings_in(file), flags))
    if not config.env:
        raise UserError("Name a Gymnasium task, as in: grpo sac --env Pendulum-v1 --total_steps 5000")
    return config


def sac(argv: Sequence[str]) -> None:
    config = read_config(argv)
    if is_launched():
        detach_from_launcher()
    if ":" in config.env:  # `module:Task`, whose module may be in the working folder
        sys.path.append(str(Path.cwd()))
    say_loading("PyTorch and the environment")

    from grpo.control.gym_run import train

    train(config)
