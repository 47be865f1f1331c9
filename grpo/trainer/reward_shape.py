"""Keeps what a run's reward functions get, strings or messages, the same across a resume."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from grpo.records import Response, Task
from grpo.rewards.scorer import Tally
from grpo.rollout.engines.interface import Engine, Generation, Sampling
from grpo.rollout.worker import Rollouts
from grpo.runtime.console import say
from grpo.trainer.config import RunConfig


def shape_state(config: RunConfig) -> dict[str, bool]:
    """For a checkpoint."""
    return {"rewards_get_messages": config.data.chat is True}


def keep_shape(saved: dict[str, Any], config: RunConfig, tokenizer: Any) -> None:
    """Makes `data.chat: auto` true if the saved run's rewards got messages, as under `auto` they once did."""
    saved_data = saved["config"]["data"]
    got_messages = saved.get("rewards_get_messages", saved_data["chat"] is not False)
    if got_messages and config.data.chat == "auto" and tokenizer.chat_template:
        config.data.chat = True
        saved_data["chat"] = True  # so that it is not logged as a change
        say("This run's rewards have had messages, so it goes on with data.chat true.")


class WithMessages:
    """`Rollouts` whose rewards get messages, even for tasks that were made before `keep_shape` decided so."""

    def __init__(self, rollouts: Rollouts) -> None:
        self._rollouts = rollouts
        self.engine: Engine = rollouts.engine
        self.tally: Tally = rollouts.tally

    async def run(
        self,
        task: Task,
        sampling: Sampling,
        seeds: Sequence[int],
        trainer_state: Any,
        drafts: list[Generation] | None = None,
        split: str = "train",
    ) -> list[Response]:
        task = replace(task, string_prompt=None)
        return await self._rollouts.run(task, sampling, seeds, trainer_state, drafts, split)
