"""`grpo train`, and so `accelerate launch recipes/grpo.py`."""

from collections.abc import Sequence
from pathlib import Path

from grpo.cli.flags import parse_flags
from grpo.cli.libraries import hide_progress_bars
from grpo.runtime.config import flatten, merge, read_yaml, validate
from grpo.runtime.processes import is_launched, stop_with_parent
from grpo.trainer.config import GRPOConfig

QUICKSTART = Path(__file__).with_name("quickstart.yaml")


def read_config(argv: Sequence[str]) -> GRPOConfig:
    file, flags = parse_flags(GRPOConfig, "grpo train", argv)
    if file is None and not {"model", "data.path", "data.mixture", "curriculum.generator"} & flatten(flags).keys():
        file = QUICKSTART
    return validate(GRPOConfig, merge(read_yaml(file) if file else {}, flags))


def train(argv: Sequence[str]) -> None:
    config = read_config(argv)
    if is_launched():
        stop_with_parent()
    hide_progress_bars()

    from grpo.trainer.trainer import CommandTrainer

    CommandTrainer(args=config).train()
