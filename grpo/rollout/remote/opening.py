"""Checks that Ray workers can run, and opens the pool of them."""

import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import cloudpickle
import torch

from grpo.buffer import DetachedReplayBuffer
from grpo.models.hardware import learner_gpus, visible_gpus
from grpo.models.weights import Weights, write_pieces
from grpo.rewards.config import ScoringConfig
from grpo.rewards.functions import Reward
from grpo.rewards.scorer import RolloutMetrics
from grpo.rollout.agents.interface import AgentContext, AgentFactory
from grpo.rollout.agents.plan import AgentPlan
from grpo.rollout.config import RolloutConfig
from grpo.rollout.engines.delivery import Delivery, scratch_folder
from grpo.rollout.engines.fleet import Fleet
from grpo.rollout.engines.probe import Probe
from grpo.rollout.engines.replica import Facts
from grpo.rollout.engines.vllm.gpus import worker_gpus
from grpo.rollout.engines.vllm.plan import VllmPlan
from grpo.rollout.engines.vllm.sending import export_model, make_delivery
from grpo.rollout.plan import EnginePlan
from grpo.rollout.remote.actor import Setup
from grpo.rollout.remote.handle import RemoteWorker
from grpo.rollout.remote.local import TrainedDelivery, send_own_code_by_value
from grpo.rollout.remote.pool import WorkerPool
from grpo.runtime import cluster
from grpo.runtime.errors import UserError, brief
from grpo.runtime.event_loop import BackgroundLoop


def check_workers(
    rollout: RolloutConfig, rewards: Sequence[Reward], episodes: AgentPlan, device: torch.device, local_ranks: int
) -> None:
    """Refuses user code that cannot be sent to a worker, and workers that a Ray of our own could never place."""
    user_code = {f"The reward {reward.name}": reward.portable() for reward in rewards} | episodes.user_code
    for name, code in user_code.items():
        try:
            cloudpickle.dumps(code)
        except Exception as error:
            raise UserError(
                f"{name} cannot be sent to a Ray worker; give it as file.py:function. {brief(error)}"
            ) from None
    episodes.check_runs_on_ray(rewards)
    config = rollout.ray
    if config.address or os.environ.get("RAY_ADDRESS") or cluster.is_connected():
        return  # a cluster may grow
    if config.resources:
        raise UserError("rollout.ray.resources place workers on a cluster of yours. Set rollout.ray.address.")
    needed = config.workers * worker_gpus(rollout, device)
    spare = len(_spare_gpus(device, local_ranks))
    if needed > spare:
        raise UserError(
            f"{config.workers} Ray workers need {needed} GPUs, and the learner leaves {spare}. "
            "Start fewer ranks or workers, or set rollout.ray.address."
        )


@contextmanager
def open_pool(
    plan: EnginePlan,
    weights: Weights,
    make_agent: AgentFactory,
    context: AgentContext,
    rewards: Sequence[Reward],
    scoring: ScoringConfig,
    folder: Path,
) -> Iterator[tuple[BackgroundLoop, WorkerPool]]:
    """The pool, and the event loop that it must be used on. Its workers start at the engine's first `update`."""
    send_own_code_by_value()
    with (
        scratch_folder(plan.config.vllm.weights_dir, folder) as scratch,
        _connected(plan, weights.policy.device),
        closing(DetachedReplayBuffer(1)) as buffer,  # the scheduler's slots bound it
        BackgroundLoop() as loop,
    ):
        setup = Setup(
            agent_factory=cloudpickle.dumps(make_agent),
            agent_context=replace(context, has_calling_thread=False),
            rewards=[cloudpickle.dumps(reward.portable()) for reward in rewards],
            scoring=scoring,
            buffer=buffer,
        )
        fleet = _make_fleet(plan, weights, setup, loop, scratch, logs=folder / "logs")
        yield loop, WorkerPool(fleet, buffer, RolloutMetrics([reward.name for reward in rewards]))


@contextmanager
def _connected(plan: EnginePlan, device: torch.device) -> Iterator[None]:
    """Connects to Ray. A connection that is made here ends here."""
    config = plan.config.ray
    was_connected = cluster.is_connected()
    ray = cluster.connect(config.address, config.workers * config.cpus, _spare_gpus(device, plan.local_ranks))
    try:
        yield
    finally:
        if not was_connected:
            ray.shutdown()


def _make_fleet(
    plan: EnginePlan, weights: Weights, setup: Setup, compute: Executor, scratch: Path, logs: Path
) -> Fleet:
    rollout = plan.config
    tokenizer = setup.agent_context.tokenizer
    gpus = worker_gpus(rollout, weights.policy.device)
    start_engine: Callable[[RemoteWorker], Awaitable[Facts]]
    delivery: Delivery
    if plan.vllm:
        export_model(plan.vllm, weights, tokenizer, scratch / "model")
        start_engine = partial(_start_server, plan.vllm, scratch / "model", gpus)
        delivery = make_delivery(plan.vllm, weights, compute, scratch, on_cpu=not gpus)
    else:
        frozen = scratch / "frozen"
        frozen.mkdir()
        write_pieces(weights.pieces(weights.frozen), frozen)
        start_engine = partial(_start_local, rollout, cloudpickle.dumps(weights.empty_policy()), frozen, gpus)
        delivery = TrainedDelivery(weights, scratch)
    makers = [
        partial(RemoteWorker, number, rollout.ray, gpus, setup, logs, start_engine)
        for number in range(rollout.ray.workers)
    ]
    processor = plan.vllm.processor if plan.vllm else None
    probe = Probe(weights, len(tokenizer), rollout.temperature, compute, processor)
    return Fleet(makers, rollout.ray, weights, delivery, probe, compute)


async def _start_server(plan: VllmPlan, exported: Path, gpus: int, worker: RemoteWorker) -> Facts:
    if not plan.needs_export and Path(plan.model).is_dir():  # a Hub id it downloads for itself
        plan = replace(plan, model=await worker.mirror(Path(plan.model).absolute(), is_version=False))
    their_export = await worker.mirror(exported, is_version=False)
    return await worker.ask("start_server", plan, their_export, gpus, is_timed=False)


async def _start_local(rollout: RolloutConfig, policy: bytes, frozen: Path, gpus: int, worker: RemoteWorker) -> Facts:
    return await worker.ask(
        "start_local",
        policy=policy,
        frozen=await worker.mirror(frozen, is_version=False),
        memory=rollout.memory_bytes,
        threads=rollout.ray.cpus,
        gpus=gpus,
        is_timed=False,
    )


def _spare_gpus(device: torch.device, local_ranks: int) -> list[str]:
    taken = learner_gpus(device, local_ranks)
    return [name for index, name in enumerate(visible_gpus()) if index not in taken]
