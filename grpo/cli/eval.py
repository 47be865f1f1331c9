"""`grpo eval`: measures a policy's mean reward and pass@k."""

from collections.abc import Sequence, Set
from pathlib import Path
from typing import Any

from grpo.cli.flags import parse_flags, settings_in
from grpo.cli.libraries import load_libraries
from grpo.compat.config import GRPOConfig
from grpo.evaluation.config import EvalConfig, SamplingConfig
from grpo.runtime.config import flatten, merge, settings_of, validate
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError

_HELD_OUT_SETTINGS = ("eval_path", "eval_split", "eval_size")


def read_config(argv: Sequence[str]) -> EvalConfig:
    """The settings of the `--config` file, which may be a training run's, with the flags over them."""
    file, flags = parse_flags(EvalConfig, "grpo eval", argv)
    settings = settings_in(file)
    if file and _is_for_training(settings):
        if "batch_size" in settings and "rollout" not in settings:
            raise UserError(
                f"{file} is for `grpo sft` or `grpo train-reward`, and has no rewards to measure with. Give the run "
                "as --model, with --data.path and --rewards. For a reward model, use `grpo eval-reward`."
            )
        run = validate(GRPOConfig, settings)
        if run.loss.teacher and not (run.rewards or run.episodes.may_score_itself or "rewards" in flags):
            raise UserError("That run learned from its teacher alone. Name what to measure in --rewards.")
        settings = _of_training_run(run, file)
        _choose_rows(settings["data"], flag_names=flags.get("data", {}).keys())
    return validate(EvalConfig, merge(settings, flags))


def eval(argv: Sequence[str]) -> None:
    config = read_config(argv)
    load_libraries()

    from grpo.evaluation.policies import evaluate_policy

    evaluate_policy(config)


def _is_for_training(settings: dict[str, Any]) -> bool:
    only_in_training = dict(settings_of(GRPOConfig)).keys() - dict(settings_of(EvalConfig)).keys()
    return not only_in_training.isdisjoint(flatten(settings))


def _of_training_run(run: GRPOConfig, file: Path) -> dict[str, Any]:
    """The settings that evaluate a run's trained policy with the run's own rewards, sampling and data."""
    settings = run.model_dump(include=EvalConfig.model_fields.keys() - {"output_dir", "resume"})
    is_in_the_run = file.name == "config.yaml" and (file.parent / "run.json").exists()  # which may have been moved
    folder = str(file.parent) if is_in_the_run else run.output_dir
    settings["model"] = folder
    if (Path(folder).expanduser() / "run.json").exists():
        settings["run"] = folder
    settings["rollout"] = run.rollout.model_dump(include=set(SamplingConfig.model_fields))
    if run.rollout.eval_temperature is not None:
        settings["rollout"]["temperature"] = run.rollout.eval_temperature
    return settings


def _choose_rows(data: dict[str, Any], flag_names: Set[str]) -> None:
    """Edits a run's `data` so that a flag which names other rows gets all of those, and not a held-out part."""
    names_a_source = not flag_names.isdisjoint(("path", "mixture"))
    if names_a_source:
        for key in ("path", "mixture", "subset"):
            del data[key]
    if names_a_source or "split" in flag_names:
        for key in (*_HELD_OUT_SETTINGS, "split"):
            del data[key]
        for source in data.get("mixture", []):
            del source["split"]
    elif flag_names.isdisjoint(("eval_path", "eval_split")) and not any(data[key] for key in _HELD_OUT_SETTINGS):
        warn("That run held no rows out, so these are the prompts that it trained on. Name others in data.path.")
