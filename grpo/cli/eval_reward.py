"""`grpo eval-reward`."""

from collections.abc import Sequence

from grpo.cli.flags import parse_flags
from grpo.cli.libraries import load_libraries
from grpo.evaluation.config import EvalRewardConfig
from grpo.runtime.config import merge, read_yaml, validate


def read_config(argv: Sequence[str]) -> EvalRewardConfig:
    file, flags = parse_flags(EvalRewardConfig, "grpo eval-reward", argv)
    settings = read_yaml(file) if file else {}
    # Flags win, and these are two ways to name the one reward.
    if "model" in flags:
        settings = merge(settings, {"rewards": [], "classifier": {"model": None}})
    elif "rewards" in flags:
        settings = merge(settings, {"model": None, "classifier": None})
    return validate(EvalRewardConfig, merge(settings, flags))


def eval_reward(argv: Sequence[str]) -> None:
    config = read_config(argv)
    load_libraries()

    from grpo.evaluation.rewards import evaluate_reward

    evaluate_reward(config)
