"""`grpo eval-reward`: measures a reward on preferences, or on groups of responses."""

from collections.abc import Sequence

from grpo.cli.flags import parse_flags, settings_in
from grpo.cli.libraries import load_libraries
from grpo.evaluation.config import EvalRewardConfig
from grpo.runtime.config import merge, validate


def read_config(argv: Sequence[str]) -> EvalRewardConfig:
    """The settings of the `--config` file, with the flags over them."""
    file, flags = parse_flags(EvalRewardConfig, "grpo eval-reward", argv)
    settings = settings_in(file)
    # `model` and `rewards` are two ways to name the reward, so a flag for one clears the other in the file.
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
