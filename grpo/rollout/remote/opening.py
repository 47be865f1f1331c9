"""Builds the pool of Ray workers."""

import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from grpo.buffer import DetachedReplayBuffer
from grpo.models.hardware import learner_gpus, visible_gpus
from grpo.models.weights import Weights, write_pieces
from grpo.rewards.config import ScoringConfig
from grpo.rewards.functions import Reward
from grpo.rewards.scorer import Tally
from grpo.rollout.config import RolloutConfig
from grpo.rollout.engines.delivery import Delivery
from grpo.rollout.engines.fleet import Fleet
from grpo.rollout.engines.probe import Probe
from grpo.rollout.engines.replica import Facts
from grpo.rollout.engines.vllm.opening import export_model, make_delivery
from grpo.rollout.engines.vllm.plan import VllmPlan, worker_gpus
from grpo.rollout.remote.actor import Setup
from grpo.rollout.remote.handle import RemoteWorker
from grpo.rollout.remote.local import TrainedDelivery
from grpo.rollout.remote.pool import WorkerPool
from grpo.runtime import cluster
from grpo.runtime.errors import UserError, brief

Starter = Callable[[RemoteWorker], Awaitable[Facts]]


def check_workers(rollout: RolloutConfig, rewards: Sequence[Reward], device: torch.device, local_ranks: int) -> None:
    for reward in rewards:
        try:
            cloudpickle.dumps(reward.portable())
        except Exception as error:
            raise UserError(
                f"The reward {reward.name} cannot be sent to a Ray worker; give it as file.py:function. {brief(error)}"
            ) from None
    config = rollout.ray
    if config.address or os.environ.get("RAY_ADDRESS") or cluster.is_connected():
        return  # a cluster may grow
    if config.resources:
        raise UserError("rollout.ray.resources place workers on a cluster of yours. Set rollout.ray.address.")
    if (needed := config.workers * worker_gpus(rollout, device)) > len(spare := _spare_gpus(device, local_ranks)):
        raise UserError(
            f"{config.workers} Ray workers need {needed} GPUs, and the learner leaves {len(spare)}. "
            "Start fewer ranks or workers, or set rollout.ray.address."
        )


@contextmanager
def detached_buffer(rollout: RolloutConfig, device: torch.device, local_ranks: int) -> Iterator[DetachedReplayBuffer]:
    """A connection to Ray that is made here ends here."""
    was_connected, config = cluster.is_connected(), rollout.ray
    ray = cluster.connect(config.address, config.workers * config.cpus, _spare_gpus(device, local_ranks))
    try:
        with closing(DetachedReplayBuffer(1)) as buffer:  # the scheduler's slots bound it
            yield buffer
    finally:
        if not was_connected:
            ray.shutdown()


def make_pool(
    rollout: RolloutConfig,
    plan: VllmPlan | None,
    weights: Weights,
    tokenizer: Any,
    rewards: Sequence[Reward],
    scoring: ScoringConfig,
    buffer: DetachedReplayBuffer,
    compute: Executor,
    scratch: Path,
    logs: Path,
) -> WorkerPool:
    gpus = worker_gpus(rollout, weights.policy.device)
    if plan:
        export_model(plan, weights, tokenizer, scratch / "model")
        start: Starter = partial(_start_server, plan, scratch / "model", gpus)
        delivery: Delivery = make_delivery(plan, weights, compute, scratch, on_cpu=not gpus)
    else:
        (frozen := scratch / "frozen").mkdir()
        write_pieces(weights.pieces(weights.frozen), frozen)
        start = partial(_start_local, rollout, cloudpickle.dumps(weights.empty_policy()), frozen, gpus)
        delivery = TrainedDelivery(weights, scratch)
    setup = Setup(tokenizer, [cloudpickle.dumps(reward.portable()) for reward in rewards], scoring, buffer)
    numbers = range(rollout.ray.workers)
    makers = [partial(RemoteWorker, number, rollout.ray, gpus, setup, logs, start) for number in numbers]
    probe = Probe(weights, len(tokenizer), rollout.temperature, compute)
    fleet = Fleet(makers, rollout.ray, weights, delivery, probe, compute)
    return WorkerPool(fleet, buffer, Tally([reward.name for reward in rewards]))


async def _start_server(plan: VllmPlan, exported: Path, gpus: int, worker: RemoteWorker) -> Facts:
    if not plan.needs_export and Path(plan.model).is_dir():  # a Hub id it downloads for itself
        plan = replace(plan, model=await worker.mirror(Path(plan.model).absolute(), is_version=False))
    return await worker.ask("start_server", plan, await worker.mirror(exported, is_version=False), gpus, is_timed=False)


async def _start_local(rollout: RolloutConfig, hollow: bytes, frozen: Path, gpus: int, worker: RemoteWorker) -> Facts:
    arguments = hollow, await worker.mirror(frozen, is_version=False), rollout.memory_bytes, rollout.ray.cpus, gpus
    return await worker.ask("start_local", *arguments, is_timed=False)


def _spare_gpus(device: torch.device, local_ranks: int) -> list[str]:
    taken = learner_gpus(device, local_ranks)
    return [name for index, name in enumerate(visible_gpus()) if index not in taken]
