"""`grpo train`, and so `accelerate launch recipes/grpo.py`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from grpo.cli.flags import parse_flags
from grpo.cli.libraries import hide_progress_bars
from grpo.runtime.config import flatten, merge, read_yaml, validate
from grpo.runtime.processes import is_launched, stop_with_parent
from grpo.trainer.config import GRPOConfig

QUICKSTART = Path(__file__).with_name("quickstart.yaml")
# A flag wins over the file, so what the file states in its place must give way.
_GIVES_WAY: dict[str, dict[str, Any]] = {
    "max_steps": {"num_train_epochs": None},
    "save_steps": {"save_strategy": "steps"},
    "eval_steps": {"eval_strategy": "steps"},
    "optim.warmup_steps": {"optim": {"warmup_ratio": None}},
}


def read_config(argv: Sequence[str]) -> GRPOConfig:
    file, flags = parse_flags(GRPOConfig, "grpo train", argv)
    if file is None and not {"model", "data.path", "data.mixture", "curriculum.generator"} & flatten(flags).keys():
        file = QUICKSTART
    settings = read_yaml(file) if file else {}
    for name in flatten(flags).keys() & _GIVES_WAY.keys():
        settings = merge(settings, _GIVES_WAY[name])
    return validate(GRPOConfig, merge(settings, flags))


def train(argv: Sequence[str]) -> None:
    config = read_config(argv)
    if is_launched():
        stop_with_parent()
    hide_progress_bars()

    from grpo.trainer.trainer import CommandTrainer

    CommandTrainer(args=config).train()
