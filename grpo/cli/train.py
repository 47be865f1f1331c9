"""`grpo train`, and so `accelerate launch recipes/grpo.py`."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import Field

from grpo.cli.flags import parse_flags
from grpo.cli.libraries import load_libraries
from grpo.compat.config import GRPOConfig
from grpo.runtime.config import flatten, merge, read_yaml, validate
from grpo.runtime.detach import detach_from_launcher
from grpo.runtime.processes import is_launched
from grpo.trainer.config import IN_PLACE_OF_STEPS

QUICKSTART = Path(__file__).with_name("quickstart.yaml")


class TrainCommand(GRPOConfig):
    """Trains a language model with GRPO."""

    dry_run: bool = Field(default=False, exclude=True)  # the command's, and no part of a run's stored config
    """Takes two steps and saves nothing: shows a prompt and a scored group, and estimates time, memory and disk."""


def read_config(argv: Sequence[str]) -> TrainCommand:
    file, flags = parse_flags(TrainCommand, "grpo train", argv)
    if file is None and not {"model", "data.path", "data.mixture", "curriculum.generator"} & flatten(flags).keys():
        file = QUICKSTART
    # A flag wins over the file, so what the file states in its place gives way.
    settings = merge(
        read_yaml(file) if file else {}, dict(IN_PLACE_OF_STEPS[name] for name in IN_PLACE_OF_STEPS if name in flags)
    )
    if "optim.warmup_steps" in flatten(flags):
        settings = merge(settings, {"optim": {"warmup_ratio": None}})
    return validate(TrainCommand, merge(settings, flags))


def train(argv: Sequence[str]) -> None:
    config = read_config(argv)
    if is_launched():
        detach_from_launcher()
    load_libraries()

    from grpo.trainer.dry_run import DryRun
    from grpo.trainer.trainer import CommandTrainer

    if config.dry_run:
        DryRun(config).rehearse()
    else:
        CommandTrainer(config).train()
