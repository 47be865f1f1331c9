"""What a run says as it starts: what it trains and how, and which of the user's settings cannot take effect."""

from collections.abc import Iterator, Mapping
from typing import Any

from grpo.rollout.config import VllmConfig
from grpo.runtime.numbers import counted
from grpo.trainer.config import RunConfig
from grpo.trainer.launcher import launcher_precision


def summary(facts: Mapping[str, Any], model: str) -> str:
    device = facts["device"]
    if device == "cpu":
        device += f" with {counted(facts['cpu_threads'], 'thread')}"
    path = "fast path" if facts["fast_path"] else "plain path"
    return (
        f"Training {'an adapter on' if facts['adapter'] else 'all weights of'} {model or 'the model'} "
        f"({_ranks(facts)}, {device}, {facts['precision']}, {_engine(facts)}, {path}) "
        f"on {facts['train_prompts'] or 'a stream of'} prompts, with {facts['eval_prompts']} held out. "
        f"Rewards: {', '.join(facts['rewards'])}."
    )


def overridden_settings(config: RunConfig, facts: Mapping[str, Any]) -> Iterator[str]:
    launched_with = launcher_precision()
    if launched_with not in ("no", facts["precision"]):
        yield f"The launcher's mixed_precision = {launched_with} has no effect: precision is {facts['precision']}."
    if config.rollout.max_staleness not in ("auto", facts["max_staleness"]):
        yield (
            f"rollout.max_staleness = {config.rollout.max_staleness} has no effect: the local engine takes turns with "
            "the learner, so every batch is on-policy. vLLM and Ray workers can run ahead."
        )
    if facts["engine"] != "vllm" and config.rollout.vllm != VllmConfig():
        yield "The settings under rollout.vllm have no effect, since this run uses the local engine."
    if config.cpu_threads not in (None, facts["cpu_threads"]):
        yield "cpu_threads has no effect, since this run computes on a GPU."
    if (config.eval_steps or config.eval_strategy == "epoch") and not facts["eval_prompts"]:
        yield "eval_steps has no effect, since there is no held-out set."


def _ranks(facts: Mapping[str, Any]) -> str:
    ranks = counted(facts["world_size"], "rank")
    if facts["zero_stage"]:
        return f"{ranks} under ZeRO-{facts['zero_stage']}"
    return f"{ranks} under DDP" if facts["world_size"] > 1 else ranks


def _engine(facts: Mapping[str, Any]) -> str:
    engine = "vLLM engine" if facts["engine"] == "vllm" else "local engine"
    if facts["ray_workers"]:
        engine += f" on {facts['ray_workers']} Ray workers"
    if facts["delivery"]:
        engine += f", {facts['delivery']} delivery, staleness up to {facts['max_staleness']}"
    return engine
