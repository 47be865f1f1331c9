"""Builds a run's parts from its config. Whatever can be checked without the weights is checked before they load."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator, DistributedType

from grpo.curriculum.sources import TaskSource
from grpo.data.prompts import prompt_limit
from grpo.data.tables import Table
from grpo.learner.config import FULL_LEARNING_RATE, LORA_LEARNING_RATE
from grpo.models.hardware import Precision, best_precision, set_cpu_threads
from grpo.models.loading import ModelSource, inspect_model, load_model, new_adapter, stop_token_ids
from grpo.models.parity import choose_path
from grpo.models.policy import Policy
from grpo.records import Task
from grpo.rewards.functions import Reward, resolve_rewards
from grpo.rollout.agents.plan import Episodes
from grpo.rollout.engines.interface import Sampling
from grpo.rollout.engines.local.distributed import DistributedDecoding
from grpo.rollout.plan import EnginePlan, check_workers, plan_engine
from grpo.rollout.scheduler import Scheduler
from grpo.runtime.checkpoint import Checkpoint
from grpo.runtime.console import say, say_loading, warn
from grpo.runtime.errors import UserError
from grpo.runtime.ranks import Ranks
from grpo.runtime.seeds import derive_seed
from grpo.runtime.tracking import check_installed
from grpo.runtime.versions import versions
from grpo.trainer.algorithm import Algorithm
from grpo.trainer.announcements import overridden_settings, summary
from grpo.trainer.config import RunConfig
from grpo.trainer.inputs import Inputs
from grpo.trainer.launcher import asked_precision, join_ranks
from grpo.trainer.layout import Layout
from grpo.trainer.learner import Learner
from grpo.trainer.schedule import resolve_schedule

_LIBRARIES = ("torch", "transformers", "accelerate", "peft", "datasets")


@dataclass(frozen=True)
class Given:
    """What the trainer was called with."""

    model: Any = None
    rewards: Any = None
    train_rows: Any = None
    eval_rows: Any = None
    tokenizer: Any = None
    peft_config: Any = None
    tools: Any = None
    env_factory: Any = None


@dataclass(frozen=True)
class Parts:
    """The leader's. The other ranks have only a learner, and never read the data or the run folder."""

    config: RunConfig
    ranks: Ranks
    tokenizer: Any
    rewards: list[Reward]
    episodes: Episodes
    inputs: Inputs
    source: TaskSource
    scheduler: Scheduler
    learner: Learner
    held_out: list[Task]
    eval_sampling: Sampling
    engine: EnginePlan
    spread: DistributedDecoding | None
    facts: dict[str, Any]  # for run.json


class Assembly:
    """Every rank makes one. It fills in the learning rate of `config`, which depends on whether an adapter is trained.

    `check_folder` runs on the leader, and returns the checkpoint that a resume goes on from.
    """

    def __init__(self, config: RunConfig, given: Given, check_folder: Callable[[], Checkpoint | None]) -> None:
        self._config, self._given = config, given
        self.accelerator, self.ranks = join_ranks(config)
        self._device, ranks = self.accelerator.device, self.ranks
        if self._device.type == "cpu" or self.accelerator.distributed_type == DistributedType.DEEPSPEED:  # for offload
            set_cpu_threads(config.cpu_threads, ranks.local_count)
        self._precision, longest, config.max_steps = ranks.lead(partial(self._check, check_folder))
        with ranks.in_step():
            if ranks.rank:
                self._inspect_model()
            self.learner = self._make_learner(longest)
        self.tokenizer, layout = self._source.tokenizer, self.learner.layout
        is_spread = ranks.count > 1 or layout.is_sharded
        self._spread = (
            DistributedDecoding(layout, self.tokenizer, config.rollout.memory_bytes, ranks) if is_spread else None
        )

    def parts(self) -> Parts:
        config, policy, rollout = self._config, self.learner.policy, self._config.rollout
        staleness = self._engine.max_staleness
        sampling = Sampling.configured(rollout, stop_token_ids(policy.model, self.tokenizer))
        temperature = rollout.eval_temperature
        facts = self._facts(staleness)
        say(summary(facts, self._source.base))
        for notice in overridden_settings(config, facts):
            warn(notice)
        return Parts(
            config=config,
            ranks=self.ranks,
            tokenizer=self.tokenizer,
            rewards=self._rewards,
            episodes=self._episodes,
            inputs=self.inputs,
            source=self.inputs.source,
            scheduler=self._algorithm.scheduler(self.inputs.source, sampling, staleness),
            learner=self.learner,
            held_out=self.inputs.held_out,
            eval_sampling=sampling if temperature is None else replace(sampling, temperature=temperature),
            engine=self._engine,
            spread=self._spread,
            facts=facts,
        )

    def tasks_of(self, rows: Any) -> list[Task]:
        table = self.inputs.table_of(rows)
        self._check_columns(table)
        return self._make_tasks(table)

    def _check_columns(self, table: Table) -> None:
        for reward in self._rewards:
            reward.check([*table.columns, *self._episodes.columns_added], table.name, table.prompt_column)

    def _check(self, check_folder: Callable[[], Checkpoint | None]) -> tuple[Precision, int, int]:
        """Returns what the other ranks need of it: the precision, the longest sequence, and `max_steps`."""
        config, given, device, local_ranks = self._config, self._given, self._device, self.ranks.local_count
        checkpoint = check_folder()
        if given.model is None:
            raise UserError("There is no model to train. Set `model` to a Hub id or a folder.")
        check_installed(config.report_to)
        precision = asked_precision(config)
        self._precision = best_precision(device) if precision == "auto" else precision
        _choose_layout(self.accelerator, config, self._precision).check(config)
        say_loading("the rewards")
        self._rewards = rewards = resolve_rewards(given.rewards, config.reward_weights, precision)
        self._algorithm = Algorithm(config, rewards)
        self._episodes = episodes = Episodes(config.episodes, given.env_factory, given.tools)
        check_workers(config.rollout, rewards, episodes, device, local_ranks)
        say_loading("the data")
        self.inputs = inputs = Inputs(config, rewards, episodes, given.train_rows, given.eval_rows, checkpoint)
        for table in inputs.prompts.tables:
            self._check_columns(table)
        say_loading("the tokenizer, and tokenizing the prompts")
        source = self._inspect_model()
        limit = prompt_limit(config.data, source.context_length, config.rollout.max_completion_length)
        make_tasks = partial(episodes.make_tasks, data=config.data, tokenizer=source.tokenizer, limit=limit)
        self._make_tasks = make_tasks
        inputs.tokenize(make_tasks)
        longest = max(len(task.prompt_ids) for task in (*inputs.tasks, *inputs.held_out))
        resolve_schedule(config, None if inputs.prompts.is_endless else len(inputs.tasks))
        if inputs.prompts.is_endless and limit:  # its later prompts may be longer than any so far
            longest = limit
        longest += config.rollout.max_completion_length
        adapter = self._new_adapter or source.adapter
        self._engine = plan_engine(config.rollout, source, adapter, device, self._precision, longest, local_ranks)
        self._vllm = self._engine.vllm
        return self._precision, longest, config.max_steps

    def _inspect_model(self) -> ModelSource:
        self._source = inspect_model(self._given.model, self._given.tokenizer, self._config.loading)
        self._new_adapter = new_adapter(self._source, self._config.lora, self._given.peft_config)
        self._is_adapter = bool(self._new_adapter or self._source.adapter)
        if self._config.optim.learning_rate is None:
            self._config.optim.learning_rate = LORA_LEARNING_RATE if self._is_adapter else FULL_LEARNING_RATE
        return self._source

    def _make_learner(self, longest: int) -> Learner:
        config, ranks = self._config, self.ranks
        kind = _choose_layout(self.accelerator, config, self._precision)
        torch.manual_seed(derive_seed(config.seed, "weights"))
        say_loading(f"the weights of {self._source.base or 'the model'}, and checking the fast path")
        model = load_model(self._source, self._new_adapter, self._precision, kind is Layout or not ranks.rank)
        may_use_reference = config.loss.beta or ":" in config.loss.type
        trained = (weight for weight in model.parameters() if weight.requires_grad and may_use_reference)
        starting_sums = [weight.sum(dtype=torch.float64).item() for weight in trained]
        ranks.all_gather(None)  # however long the others take to load
        layout = kind(policy := Policy(model, self._precision), config, self.accelerator, ranks)
        reason = next(filter(None, ranks.all_gather(choose_path(policy, longest))), None)
        policy.fast = not reason
        if reason and not ranks.rank:
            warn(f"This model takes the plain path, which is exact and slower: {reason}.")
        vllm = None if ranks.rank else self._vllm  # only the leader has planned the servers
        truncation = ranks.all_gather(vllm.truncation if vllm else None)[0]
        return Learner(layout, config, ranks, starting_sums, truncation)

    def _facts(self, staleness: int) -> dict[str, Any]:
        stage, workers = self.learner.layout.zero_stage, self._config.rollout.ray.workers
        return {
            "versions": versions(*_LIBRARIES, *["deepspeed"] * bool(stage)),
            "engine": "vllm" if self._vllm else "local",
            "delivery": self._vllm.delivery if self._vllm else "files" if workers else None,
            "ray_workers": workers,
            "max_staleness": staleness,
            "precision": self._precision,
            "world_size": self.ranks.count,
            "zero_stage": stage,
            "device": self._device.type,
            "cpu_threads": torch.get_num_threads(),
            "fast_path": self.learner.policy.fast,
            "kernels": self.learner.policy.kernels.names,
            "adapter": self._is_adapter,
            "rewards": {reward.name: reward.weight for reward in self._rewards},
            **self.inputs.facts(),
        }


def _choose_layout(accelerator: Accelerator, config: RunConfig, precision: Precision) -> type[Layout]:
    if accelerator.distributed_type != DistributedType.DEEPSPEED:
        return Layout
    from grpo.trainer.zero import Zero, Zero3, configure

    return Zero3 if configure(accelerator, config, precision) == 3 else Zero
