"""What a run says of itself as it starts, on the console and in `run.json`."""

from collections.abc import Mapping
from typing import Any

import torch

from grpo.learner.launch import launcher_precision
from grpo.learner.learner import Learner
from grpo.learner.sharding.interface import Sharding
from grpo.models.hardware import Precision
from grpo.models.mixing.hybrids import kernel_packages
from grpo.rollout.config import VllmConfig
from grpo.rollout.plan import EnginePlan
from grpo.runtime.console import say, warn
from grpo.runtime.numbers import counted
from grpo.runtime.ranks import Ranks
from grpo.runtime.versions import versions
from grpo.trainer.config import RunConfig, TrainingConfig
from grpo.trainer.plan import RunPlan

_LIBRARIES = ("torch", "transformers", "accelerate", "peft", "datasets")


def learner_facts(learner: Learner, ranks: Ranks, precision: Precision, is_adapter: bool) -> dict[str, Any]:
    """How the learner really runs, whatever was asked for."""
    sharding = learner.sharding
    return {
        "versions": versions(*_LIBRARIES, *sharding.libraries),
        "precision": precision,
        "world_size": ranks.count,
        "zero_stage": sharding.zero_stage,
        "sharding": sharding.name if ranks.count > 1 or not sharding.is_replicated else None,
        "device": sharding.policy.device.type,
        "cpu_threads": torch.get_num_threads(),
        "fast_path": sharding.policy.fast,
        "kernels": sharding.policy.kernels.names,
        "adapter": is_adapter,
    }


def run_facts(plan: RunPlan, learner: Learner, ranks: Ranks) -> dict[str, Any]:
    """How a GRPO run really runs."""
    return learner_facts(learner, ranks, plan.precision, plan.is_adapter) | {
        **engine_facts(plan.engine),
        "rewards": {reward.name: reward.weight for reward in plan.rewards},
        "teacher": plan.config.model_dump(mode="json")["loss"]["teacher"],  # with any key in its URL masked
        **plan.inputs.facts(),
    }


def engine_facts(engine: EnginePlan) -> dict[str, Any]:
    return {
        "engine": engine.name,
        "delivery": engine.delivery,
        "ray_workers": engine.config.ray.workers,
        "max_staleness": engine.max_staleness,
    }


def announce_start(plan: RunPlan, learner: Learner, ranks: Ranks) -> None:
    """Says what GRPO trains and how, and which of the user's settings cannot take effect."""
    facts = run_facts(plan, learner, ranks)
    training = describe_training(facts, plan.model.base, learner.sharding, _engine(facts))
    teacher = f" Teacher: {facts['teacher']}." if facts["teacher"] else ""
    say(
        f"{training} on {facts['train_prompts'] or 'a stream of'} prompts, with {facts['eval_prompts']} held out. "
        f"Rewards: {', '.join(facts['rewards']) or 'none'}.{teacher}"
    )
    warn_of_learner(plan.config, facts, learner, has_held_out=bool(facts["eval_prompts"]))
    _warn_of_rollouts(plan.config, facts)


def describe_training(facts: Mapping[str, Any], model: str, sharding: Sharding, engine: str | None = None) -> str:
    """The start of a sentence on what is trained, and where."""
    device = facts["device"]
    if device == "cpu":
        device += f" with {counted(facts['cpu_threads'], 'thread')}"
    path = "fast path" if facts["fast_path"] else "plain path"
    details = filter(None, [_ranks(facts["world_size"], sharding), device, facts["precision"], engine, path])
    weights = "an adapter on" if facts["adapter"] else "all weights of"
    return f"Training {weights} {model or 'the model'} ({', '.join(details)})"


def warn_of_learner(config: TrainingConfig, facts: Mapping[str, Any], learner: Learner, has_held_out: bool) -> None:
    """Names the settings of any training command that cannot take effect, and the kernels that are missing."""
    launched_with = launcher_precision()
    if launched_with not in ("no", facts["precision"]):
        warn(f"The launcher's mixed_precision = {launched_with} has no effect: precision is {facts['precision']}.")
    if config.cpu_threads not in (None, facts["cpu_threads"]):
        warn("cpu_threads has no effect, since this run computes on a GPU.")
    if config.eval_steps and not has_held_out:
        warn("eval_steps has no effect, since there is no held-out set.")
    packages = kernel_packages(learner.sharding.policy.mixing_layers.recurrent)
    missing = [name for name, is_installed in packages.items() if not is_installed]
    if missing and facts["device"] == "cuda":
        warn(f"This hybrid's recurrent layers run in plain PyTorch. For their kernels: pip install {' '.join(missing)}")


def _warn_of_rollouts(config: RunConfig, facts: Mapping[str, Any]) -> None:
    if config.rollout.max_staleness not in ("auto", facts["max_staleness"]):
        warn(
            f"rollout.max_staleness = {config.rollout.max_staleness} has no effect: the local engine takes turns with "
            "the learner, so every batch is on-policy. vLLM and Ray workers can run ahead."
        )
    if facts["engine"] != "vllm" and config.rollout.vllm != VllmConfig():
        warn("The settings under rollout.vllm have no effect, since this run uses the local engine.")


def _ranks(count: int, sharding: Sharding) -> str:
    if count == 1 and sharding.is_replicated:
        return "1 rank"
    return f"{counted(count, 'rank')} under {sharding.name}"


def _engine(facts: Mapping[str, Any]) -> str:
    engine = "vLLM engine" if facts["engine"] == "vllm" else f"{facts['engine']} engine"
    if facts["ray_workers"]:
        engine += f" on {facts['ray_workers']} Ray workers"
    if facts["delivery"]:
        engine += f", {facts['delivery']} delivery, staleness up to {facts['max_staleness']}"
    return engine
