"""Starts the threads and processes that generate and score, and ends them afterwards."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from grpo.models.offload import Offload, Tenant
from grpo.models.weights import Weights
from grpo.rewards.config import ScoringConfig
from grpo.rewards.functions import Reward
from grpo.rewards.scorer import Scorer
from grpo.rollout.agents.interface import AgentContext
from grpo.rollout.agents.plan import AgentPlan
from grpo.rollout.engines.delivery import scratch_folder
from grpo.rollout.engines.interface import Engine
from grpo.rollout.engines.local.decoding import Decoding
from grpo.rollout.engines.local.distributed import DistributedDecoding
from grpo.rollout.engines.local.engine import LocalEngine
from grpo.rollout.engines.vllm.opening import make_engine
from grpo.rollout.plan import EnginePlan
from grpo.rollout.worker import Rollouts, RolloutWorker
from grpo.runtime.errors import RunError, brief
from grpo.runtime.event_loop import BackgroundLoop


@dataclass(frozen=True)
class SampledPolicy:
    """What an engine samples from."""

    weights: Weights
    tokenizer: Any
    stop_ids: Collection[int]
    decoding: DistributedDecoding | None = None  # if the local engine is to share its work out among ranks
    tenant: Tenant | None = None  # makes room for a server on its GPU. Default: one that moves the policy alone


class ExportFailed(RunError):
    """What a server starts from could not be written."""


RunningEngine = tuple[BackgroundLoop, Engine]


@contextmanager
def _open_local(plan: EnginePlan, policy: SampledPolicy, folder: Path) -> Iterator[RunningEngine]:
    with BackgroundLoop() as loop:
        if policy.decoding:
            yield loop, LocalEngine(policy.decoding.emptied(), loop)
            policy.decoding.forget()  # it outlives this engine, and would keep its caches
        else:
            yield loop, LocalEngine(Decoding(policy.weights.policy, policy.tokenizer, plan.config.memory_bytes), loop)


@contextmanager
def _open_vllm(plan: EnginePlan, policy: SampledPolicy, folder: Path) -> Iterator[RunningEngine]:
    assert plan.vllm
    tenant = policy.tenant or Offload(policy.weights.policy)
    with (
        closing(tenant) if plan.shares_gpu else nullcontext(),  # last, once the servers have ended
        scratch_folder(plan.vllm.config.weights_dir, folder) as scratch,
        BackgroundLoop() as loop,
    ):
        try:
            engine = make_engine(plan.vllm, policy.weights, policy.tokenizer, loop, scratch, folder / "logs", tenant)
        except (OSError, SafetensorError, torch.OutOfMemoryError) as error:
            raise ExportFailed(f"The model for vLLM could not be written in {scratch}. {brief(error)}") from None
        yield loop, engine


# By the names that `rollout.engine` takes.
ENGINES = {"local": _open_local, "vllm": _open_vllm}


def open_engine(plan: EnginePlan, policy: SampledPolicy, folder: Path) -> AbstractContextManager[RunningEngine]:
    """The engine, and the event loop that it must be used on.

    It generates only after its first `update`. `folder` takes its logs and the weights in transit.
    """
    if plan.config.ray.workers:
        raise ValueError("Each Ray worker has an engine of its own. Plan this one with rollout.ray.workers = 0.")
    return ENGINES[plan.name](plan, policy, folder)


@contextmanager
def open_rollouts(
    plan: EnginePlan,
    policy: SampledPolicy,
    episodes: AgentPlan,
    rewards: Sequence[Reward],
    scoring: ScoringConfig,
    folder: Path,
) -> Iterator[tuple[BackgroundLoop, Rollouts]]:
    """A rollout worker in this process or a pool of them on Ray, and the event loop that it must be used on.

    `folder` takes logs and the weights in transit. The loop stops first, so nothing reaches the buffer afterwards,
    and no episode or reward is still running when the agent and the scorer close.
    """
    make_agent = episodes.agent_factory()
    context = AgentContext(
        policy.tokenizer, policy.stop_ids, engine_is_local=plan.name == "local", processes=scoring.workers
    )
    if plan.config.ray.workers:
        from grpo.rollout.remote.opening import open_pool

        with open_pool(plan, policy.weights, make_agent, context, rewards, scoring, folder) as (loop, pool):
            yield loop, pool
        return
    with (
        closing(make_agent(context)) as agent,
        closing(Scorer(rewards, scoring)) as scorer,
        open_engine(plan, policy, folder) as (loop, engine),
    ):
        yield loop, RolloutWorker(engine, agent, scorer)
