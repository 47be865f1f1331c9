"""Builds a run's parts from its config. Whatever can be checked without the weights is checked before they load."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from accelerate import Accelerator

from grpo.buffer import GroupAwareReplayBuffer
from grpo.buffer.advantages import group_advantages
from grpo.curriculum.sources import ShuffledTasks
from grpo.data.prompts import make_tasks, prompt_limit
from grpo.data.tables import open_tables
from grpo.models.hardware import best_precision, set_cpu_threads
from grpo.models.loading import inspect_model, load_model, new_adapter, stop_token_ids
from grpo.models.parity import choose_path
from grpo.models.policy import Policy
from grpo.rewards.functions import KEYWORDS, Reward, resolve_rewards
from grpo.rewards.scorer import Scorer
from grpo.rollout.engine import Engine, Sampling
from grpo.rollout.local.engine import LocalEngine
from grpo.rollout.scheduler import Scheduler
from grpo.rollout.vllm.assembly import make_engine, scratch_folder
from grpo.rollout.vllm.inspection import check_attached
from grpo.rollout.vllm.plan import Plan, plan_servers
from grpo.rollout.worker import RolloutWorker
from grpo.runtime.console import say, warn
from grpo.runtime.errors import UserError
from grpo.runtime.event_loop import BackgroundLoop
from grpo.runtime.records import Task
from grpo.runtime.run_folder import RunFolder
from grpo.runtime.seeds import derive_seed
from grpo.runtime.tracking import check_installed
from grpo.trainer.config import FULL_LEARNING_RATE, LORA_LEARNING_RATE, GRPOConfig
from grpo.trainer.learner import Learner

_LIBRARIES = ("grpo", "torch", "transformers", "accelerate", "peft", "datasets")


@dataclass(frozen=True)
class Parts:
    config: GRPOConfig
    tokenizer: Any
    rewards: list[Reward]
    source: ShuffledTasks
    scheduler: Scheduler
    learner: Learner
    held_out: list[Task]
    eval_sampling: Sampling
    vllm: Plan | None
    facts: dict[str, Any]  # for run.json

    @contextmanager
    def rollouts(self, folder: RunFolder) -> Iterator[tuple[BackgroundLoop, RolloutWorker]]:
        """The threads and processes of a run. The loop stops first, so nothing reaches the buffer afterwards."""
        policy, plan = self.learner.policy, self.vllm
        with (
            scratch_folder(plan, folder.path) if plan else nullcontext(folder.path) as scratch,
            closing(Scorer(self.rewards, self.config.scoring)) as scorer,
            BackgroundLoop() as loop,
        ):
            if plan:
                spoken_for = self.learner.optimizer_bytes_to_come
                engine: Engine = make_engine(plan, policy, self.tokenizer, loop, scratch, folder.logs, spoken_for)
            else:
                memory = int((self.config.rollout.memory_gb or 0) * 2**30)
                engine = LocalEngine(policy, self.tokenizer, loop, memory or None)
            yield loop, RolloutWorker(engine, scorer, self.tokenizer)


def assemble(
    config: GRPOConfig,
    model: Any,
    reward_funcs: list[Any],
    train_rows: Any,
    eval_rows: Any,
    tokenizer: Any,
    peft_config: Any,
    source_state: dict[str, Any] | None,
) -> Parts:
    """Fills in the learning rate of `config`, which depends on whether an adapter is trained."""
    if (world_size := int(os.environ.get("WORLD_SIZE", 1))) > 1:
        raise UserError(f"grpo trains in one process, not {world_size}. Use accelerate launch --num_processes 1.")
    if model is None:
        raise UserError("There is no model to train. Set `model` to a Hub id or a folder.")
    check_installed(config.report_to)
    rewards = resolve_rewards(reward_funcs, config.reward_weights)
    wanted = [name for reward in rewards for name in reward.parameters if name not in KEYWORDS]
    tables = [table for table in open_tables(config.data, wanted, train_rows, eval_rows) if table]
    for table in tables:
        for reward in rewards:
            reward.check([column for column in table.columns if column != "prompt"], table.name)
    source = inspect_model(model, tokenizer)
    adapter = new_adapter(source, config.lora, peft_config)
    limit = prompt_limit(config.data, source.context_length, config.rollout.max_completion_length)
    tasks, *rest = (make_tasks(table, config.data, source.tokenizer, limit) for table in tables)
    held_out = rest[0] if rest else []
    shuffled = ShuffledTasks(tasks, config.seed, config.data.shuffle_dataset)
    if source_state:
        shuffled.load_state_dict(source_state)

    accelerator = Accelerator(mixed_precision="no", cpu=not torch.cuda.is_available())  # the policy casts for itself
    if accelerator.device.type == "cpu":
        set_cpu_threads(config.cpu_threads)
    precision = best_precision(accelerator.device) if config.precision == "auto" else config.precision
    longest = max(len(task.prompt_ids) for task in (*tasks, *held_out)) + config.rollout.max_completion_length
    vllm = plan_servers(config.rollout, source, adapter or source.adapter, accelerator.device, precision, longest)
    if vllm:
        with BackgroundLoop() as loop:
            loop.run(check_attached(vllm))
    staleness = vllm.max_staleness if vllm else 0  # the local engine cannot run beside the learner, so lag buys nothing
    torch.manual_seed(derive_seed(config.seed, "weights"))
    policy = Policy(load_model(source, adapter, precision).to(accelerator.device), precision)
    if reason := choose_path(policy, longest):
        warn(f"This model takes the plain path, which is exact and slower: {reason}.")
    is_adapter = bool(adapter or source.adapter)
    if config.optim.learning_rate is None:
        config.optim.learning_rate = LORA_LEARNING_RATE if is_adapter else FULL_LEARNING_RATE

    sampling = _sampling(config, stop_token_ids(policy.model, source.tokenizer))
    eval_temperature = config.rollout.eval_temperature
    facts = {
        "versions": {name: version(name) for name in _LIBRARIES},
        "engine": "vllm" if vllm else "local",
        "delivery": vllm.delivery if vllm else None,
        "max_staleness": staleness,
        "precision": precision,
        "world_size": 1,
        "zero_stage": 0,
        "device": accelerator.device.type,
        "cpu_threads": torch.get_num_threads(),
        "fast_path": policy.fast,
        "adapter": is_adapter,
        "rewards": {reward.name: reward.weight for reward in rewards},
        "train_prompts": len(tasks),
        "eval_prompts": len(held_out),
        "prompts_too_long": sum(len(table.rows) for table in tables) - len(tasks) - len(held_out),
    }
    engine = f"vLLM engine, {vllm.delivery} delivery, staleness up to {staleness}" if vllm else "local engine"
    say(
        f"Training {'an adapter on' if is_adapter else 'all weights of'} {source.base or 'the model'} "
        f"({facts['device']}, {precision}, {engine}, {'fast' if policy.fast else 'plain'} path) "
        f"on {len(tasks)} prompts, with {len(held_out)} held out. "
        f"Rewards: {', '.join(reward.name for reward in rewards)}."
    )
    return Parts(
        config=config,
        tokenizer=source.tokenizer,
        rewards=rewards,
        source=shuffled,
        scheduler=Scheduler(
            shuffled, _buffer(config, staleness), sampling, config.rollout.prompts_per_step, config.seed, staleness
        ),
        learner=Learner(policy, config, accelerator),
        held_out=held_out,
        eval_sampling=sampling if eval_temperature is None else replace(sampling, temperature=eval_temperature),
        vllm=vllm,
        facts=facts,
    )


def _sampling(config: GRPOConfig, model_stop_ids: set[int]) -> Sampling:
    rollout = config.rollout
    return Sampling(
        max_tokens=rollout.max_completion_length,
        temperature=rollout.temperature,
        top_p=rollout.top_p,
        top_k=rollout.top_k,
        stop_token_ids=frozenset([*model_stop_ids, *rollout.stop_token_ids]),
        stop_strings=tuple(rollout.stop_strings),
    )


def _buffer(config: GRPOConfig, max_staleness: int) -> GroupAwareReplayBuffer:
    loss = config.loss
    return GroupAwareReplayBuffer(
        config.rollout.group_size,
        max_groups=sys.maxsize,  # the scheduler's slots bound it, and a checkpoint may come from a run with more
        max_staleness=max_staleness,
        expire_after=None,  # an engine finishes every group or ends the run, however long that takes
        advantage_fn=partial(group_advantages, scale=loss.scale_rewards == "group", std=loss.reward_std),
    )
