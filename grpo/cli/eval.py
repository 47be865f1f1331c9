"""`grpo eval`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from grpo.cli.flags import parse_flags
from grpo.cli.libraries import load_libraries
from grpo.compat.config import GRPOConfig
from grpo.evaluation.config import EvalConfig, SamplingConfig
from grpo.runtime.config import flatten, merge, read_yaml, settings_of, validate
from grpo.runtime.console import warn


def read_config(argv: Sequence[str]) -> EvalConfig:
    file, flags = parse_flags(EvalConfig, "grpo eval", argv)
    settings = read_yaml(file) if file else {}
    if file and flatten(settings).keys() & (
        dict(settings_of(GRPOConfig)).keys() - dict(settings_of(EvalConfig)).keys()
    ):
        settings = _of_training_run(validate(GRPOConfig, settings), file, flags.get("data", {}))
    return validate(EvalConfig, merge(settings, flags))


def eval(argv: Sequence[str]) -> None:
    config = read_config(argv)
    load_libraries()

    from grpo.evaluation.policies import evaluate_policy

    evaluate_policy(config)


def _of_training_run(run: GRPOConfig, file: Path, data_flags: dict[str, Any]) -> dict[str, Any]:
    """Its trained policy, rewards, sampling and held-out rows. A flag that names other rows gets all of those."""
    kept = run.model_dump(include=EvalConfig.model_fields.keys() - {"output_dir", "resume"})
    is_in_the_run = file.name == "config.yaml" and (file.parent / "run.json").exists()  # which may have been moved
    kept["model"] = folder = str(file.parent) if is_in_the_run else run.output_dir
    if (Path(folder).expanduser() / "run.json").exists():
        kept["run"] = folder
    kept["rollout"] = run.rollout.model_dump(include=set(SamplingConfig.model_fields))
    if run.rollout.eval_temperature is not None:
        kept["rollout"]["temperature"] = run.rollout.eval_temperature
    if data_flags.keys() & {"path", "mixture", "split"}:
        source = ("path", "mixture", "subset") if data_flags.keys() & {"path", "mixture"} else ()
        for key in ("eval_path", "eval_split", "eval_size", "split", *source):
            del kept["data"][key]
        for one in kept["data"].get("mixture", []):
            del one["split"]
    elif not data_flags.keys() & {"eval_path", "eval_split"} and not any(
        kept["data"][f"eval_{key}"] for key in ("path", "split", "size")
    ):
        warn("That run held no rows out, so these are the prompts that it trained on. Name others in data.path.")
    return kept
