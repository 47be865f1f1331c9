"""`grpo eval`."""

from collections.abc import Sequence
from typing import Any

from grpo.cli.flags import parse_flags
from grpo.cli.libraries import hide_progress_bars
from grpo.evaluation.config import EvalConfig, SamplingConfig
from grpo.runtime.config import flatten, merge, read_yaml, settings_of, validate
from grpo.trainer.config import GRPOConfig


def read_config(argv: Sequence[str]) -> EvalConfig:
    file, flags = parse_flags(EvalConfig, "grpo eval", argv)
    return validate(EvalConfig, merge(_without_training(read_yaml(file)) if file else {}, flags))


def eval(argv: Sequence[str]) -> None:
    config = read_config(argv)
    hide_progress_bars()

    from grpo.evaluation.policies import evaluate_policy

    evaluate_policy(config)


def _without_training(settings: dict[str, Any]) -> dict[str, Any]:
    """A training run's settings give its model, data, rewards and sampling, and never its folder."""
    if not flatten(settings).keys() & (dict(settings_of(GRPOConfig)).keys() - dict(settings_of(EvalConfig)).keys()):
        return settings
    run = validate(GRPOConfig, settings)
    kept = run.model_dump(include=EvalConfig.model_fields.keys() - {"output_dir", "resume"})
    kept["rollout"] = run.rollout.model_dump(include=set(SamplingConfig.model_fields))
    if run.rollout.eval_temperature is not None:
        kept["rollout"]["temperature"] = run.rollout.eval_temperature
    return kept
