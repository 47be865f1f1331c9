"""`grpo train`, and so `accelerate launch recipes/grpo.py`."""

from collections.abc import Sequence
from pathlib import Path

from grpo.cli.flags import parse_flags
from grpo.cli.libraries import hide_progress_bars
from grpo.runtime.config import flatten, merge, read_yaml, validate
from grpo.runtime.processes import is_launched, stop_with_parent
from grpo.trainer.config import IN_PLACE_OF_STEPS, GRPOConfig

QUICKSTART = Path(__file__).with_name("quickstart.yaml")


def read_config(argv: Sequence[str]) -> GRPOConfig:
    file, flags = parse_flags(GRPOConfig, "grpo train", argv)
    if file is None and not {"model", "data.path", "data.mixture", "curriculum.generator"} & flatten(flags).keys():
        file = QUICKSTART
    # A flag wins over the file, so what the file states in its place gives way.
    settings = merge(
        read_yaml(file) if file else {}, dict(IN_PLACE_OF_STEPS[name] for name in IN_PLACE_OF_STEPS if name in flags)
    )
    if "optim.warmup_steps" in flatten(flags):
        settings = merge(settings, {"optim": {"warmup_ratio": None}})
    return validate(GRPOConfig, merge(settings, flags))


def train(argv: Sequence[str]) -> None:
    config = read_config(argv)
    if is_launched():
        stop_with_parent()
    hide_progress_bars()

    from grpo.trainer.trainer import CommandTrainer

    CommandTrainer(args=config).train()
