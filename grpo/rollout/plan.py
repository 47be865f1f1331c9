"""Decides, before any weights load, which engine generates, where it runs, and how far ahead of the learner."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from grpo.models.hardware import Precision
from grpo.models.source import ModelSource
from grpo.models.vision.processor import Processor
from grpo.rewards.functions import Reward
from grpo.rollout.agents.plan import AgentPlan
from grpo.rollout.config import RolloutConfig
from grpo.rollout.engines.vllm.inspection import check_attached
from grpo.rollout.engines.vllm.plan import Demand, VllmPlan, plan_servers
from grpo.runtime.errors import UserError
from grpo.runtime.event_loop import BackgroundLoop
from grpo.runtime.extras import require


@dataclass(frozen=True)
class EnginePlan:
    """Which engine generates, and how."""

    name: str  # a value of `rollout.engine`, never `auto`
    config: RolloutConfig
    vllm: VllmPlan | None  # if that is the engine
    max_staleness: int
    local_ranks: int  # the learner's on this machine, whose GPUs are taken
    processor: Processor | None = None  # if prompts have images

    @property
    def delivery(self) -> str | None:
        """How new weights reach the engine; None if it shares the learner's."""
        if self.vllm:
            return self.vllm.delivery
        return "files" if self.config.ray.workers else None

    @property
    def shares_gpu(self) -> bool:
        """Whether servers take turns with the learner on its GPUs."""
        return bool(self.vllm and self.vllm.shares_gpu)

    @property
    def fallback(self) -> "EnginePlan | None":
        """The plan for the local engine, if `auto` chose vLLM and this process starts the servers."""
        if self.config.engine != "auto" or not (self.vllm and self.vllm.gpus):
            return None
        return replace(self, name="local", vllm=None, max_staleness=0)

    @property
    def truncates_logprobs(self) -> bool:
        """Whether the engine's log-probs are taken after top-k and top-p."""
        return bool(self.vllm and self.vllm.truncation)


def choose_engine(
    config: RolloutConfig,
    source: ModelSource,
    adapter: Any,
    device: torch.device,
    precision: Precision,
    longest: int,
    local_ranks: int = 1,
    has_images: bool = False,
    demand: Demand | None = None,
) -> EnginePlan:
    """Makes the plan, asking no server.

    `adapter` is the PEFT config of what is trained, if any, and `longest` the most tokens in a sequence.
    `has_images` says whether any prompt may have one.
    """
    stop = max(config.stop_token_ids, default=0)
    if stop >= source.rows:
        raise UserError(f"rollout.stop_token_ids: the model has no token {stop}. Its last is {source.rows - 1}.")
    name: str = config.engine
    processor = source.processor if has_images else None
    vllm = None
    if name in ("auto", "vllm"):
        vllm = plan_servers(config, source, adapter, device, precision, longest, local_ranks, processor, demand)
        name = "vllm" if vllm else "local"
    return EnginePlan(name, config, vllm, _max_staleness(config, vllm), local_ranks, processor)


def check_servers(plan: EnginePlan) -> None:
    """Refuses a vLLM server of the user's that could not serve the plan."""
    if plan.vllm:
        with BackgroundLoop() as loop:
            loop.run(check_attached(plan.vllm))


def check_workers(
    config: RolloutConfig, rewards: Sequence[Reward], episodes: AgentPlan, device: torch.device, local_ranks: int
) -> None:
    """Refuses what Ray workers could not run, if there are to be any."""
    if not config.ray.workers:
        return
    require("ray", user="rollout.ray")
    from grpo.rollout.remote import opening

    opening.check_workers(config, rewards, episodes, device, local_ranks)


def _max_staleness(config: RolloutConfig, vllm: VllmPlan | None) -> int:
    if vllm:
        return vllm.max_staleness
    if not config.ray.workers:
        return 0  # the local engine takes turns with the learner, so lag buys nothing
    return 2 if config.max_staleness == "auto" else config.max_staleness
