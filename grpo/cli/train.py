"""`grpo train`: trains a language model. `accelerate launch recipes/grpo.py` runs the same command."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import Field

from grpo.cli.flags import parse_flags, settings_in
from grpo.cli.libraries import load_libraries
from grpo.compat.config import GRPOConfig
from grpo.runtime.config import flatten, merge, validate
from grpo.runtime.detach import detach_from_launcher
from grpo.runtime.processes import is_launched
from grpo.trainer.config import IN_PLACE_OF_STEPS

QUICKSTART = Path(__file__).with_name("quickstart.yaml")


class TrainCommand(GRPOConfig):
    """Trains a language model with GRPO."""

    dry_run: bool = Field(default=False, exclude=True)  # the command's, and no part of a run's stored config
    """Takes two steps and saves nothing: shows a prompt and a scored group, and estimates time, memory and disk."""


def read_config(argv: Sequence[str]) -> TrainCommand:
    """The settings of the `--config` file, with the flags over them. With no file, model or data: the quickstart's."""
    file, flags = parse_flags(TrainCommand, "grpo train", argv)
    flag_names = flatten(flags).keys()
    if file is None and flag_names.isdisjoint(("model", "data.path", "data.mixture", "curriculum.generator")):
        file = QUICKSTART
    settings = settings_in(file)
    # A flag in steps also wins over what the file states in its place, such as epochs.
    for name, (alternative, cleared) in IN_PLACE_OF_STEPS.items():
        if name in flag_names:
            settings = merge(settings, {alternative: cleared})
    if "optim.warmup_steps" in flag_names:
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
