"""`grpo train`: trains a language model. `accelerate launch recipes/grpo.py` runs the same command."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import Field

from grpo.cli.flags import parse_flags
from grpo.cli.training import flags_over_file, prepare_process
from grpo.compat.config import GRPOConfig
from grpo.runtime.config import flatten, validate

QUICKSTART = Path(__file__).with_name("quickstart.yaml")


class TrainCommand(GRPOConfig):
    """Trains a language model with GRPO."""

    dry_run: bool = Field(default=False, exclude=True)  # the command's, and no part of a run's stored config
    """Takes two steps and saves nothing: shows a prompt and a scored group, and estimates time, memory and disk."""


def read_config(argv: Sequence[str]) -> TrainCommand:
    """The settings of the `--config` file, with the flags over them. With no file, model or data: the quickstart's."""
    file, flags = parse_flags(TrainCommand, "grpo train", argv)
    if file is None and flatten(flags).keys().isdisjoint(
        ("model", "data.path", "data.mixture", "curriculum.generator")
    ):
        file = QUICKSTART
    return validate(TrainCommand, flags_over_file(flags, file))


def train(argv: Sequence[str]) -> None:
    config = read_config(argv)
    prepare_process()

    from grpo.trainer.dry_run import DryRun
    from grpo.trainer.trainer import CommandTrainer

    if config.dry_run:
        DryRun(config).rehearse()
    else:
        CommandTrainer(config).train()
