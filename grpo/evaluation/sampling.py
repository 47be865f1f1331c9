"""Samples a policy on either engine, and saves every response."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from transformers import TrainerState

from grpo.data.config import DataConfig
from grpo.data.json_files import read_json
from grpo.data.prompts import prompt_limit
from grpo.data.rows import Row
from grpo.data.tables import Table
from grpo.evaluation.config import Evaluation
from grpo.evaluation.display import progress
from grpo.evaluation.folder import EvaluationFolder, digest
from grpo.evaluation.held_out import sample_group
from grpo.models.checkpoints import StoredPolicy
from grpo.models.hardware import best_precision
from grpo.models.loading import stop_token_ids
from grpo.models.parity import choose_path
from grpo.models.weights import Weights
from grpo.records import Response, Task
from grpo.rewards.functions import Reward
from grpo.rewards.scorer import Scorer
from grpo.rollout.agents.plan import Episodes
from grpo.rollout.engines.delivery import scratch_folder
from grpo.rollout.engines.interface import Engine, Sampling
from grpo.rollout.engines.local.decoding import Decoding
from grpo.rollout.engines.local.engine import LocalEngine
from grpo.rollout.engines.vllm.inspection import check_attached
from grpo.rollout.engines.vllm.opening import make_engine
from grpo.rollout.engines.vllm.plan import plan_servers
from grpo.rollout.worker import Rollouts
from grpo.runtime.console import say
from grpo.runtime.event_loop import BackgroundLoop

# What rewards get as `trainer_state`: the end of a run, for those that follow a schedule.
STATE = SimpleNamespace(**vars(TrainerState(global_step=1, max_steps=1)))

_RESPONSES_IN_FLIGHT = 2048


class Subject:
    """A policy and its prompts, checked before any weights load."""

    def __init__(self, name: str, config: Evaluation, data: DataConfig, table: Table, episodes: Episodes) -> None:
        self._stored, self._config, rollout = StoredPolicy(name), config, config.rollout
        self.name, source = self._stored.name, self._stored.source
        self._data, self._episodes = table.name, episodes
        limit = prompt_limit(data, source.context_length, rollout.max_completion_length)
        self.tasks = episodes.make_tasks(table, data, source.tokenizer, limit)
        self._longest = max(len(task.prompt_ids) for task in self.tasks) + rollout.max_completion_length
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.precision = best_precision(self._device) if config.precision == "auto" else config.precision
        adapter = self._stored.adapter
        self._plan = plan_servers(
            rollout.as_in_training(), source, adapter, self._device, self.precision, self._longest
        )
        self.engine = "vllm" if self._plan else "local"

    def digest_of_template(self) -> str:
        """A setting may only name its file."""
        return digest([self._stored.source.tokenizer.chat_template])

    def give_messages(self) -> None:
        """Has reward functions get messages wherever the chat template applies, as they did in the first releases."""
        self.tasks = [replace(task, string_prompt=None) for task in self.tasks]

    def sample(self, rewards: Sequence[Reward], folder: EvaluationFolder, log: str) -> None:
        """Goes on from what `log` holds."""
        if folder.lacks("string_prompt"):
            self.give_messages()
        done = folder.units_done(
            log, lambda row: bool(rewards) and row["reward"] is None, size := self._config.rollout.group_size
        )
        if done == len(self.tasks):
            return
        work = f"{len(self.tasks) - done} prompts of {self._data} x {size}"
        say(f"Sampling {self.name} ({self.engine} engine, {self.precision}): {work}.")
        with (
            folder.appending(log) as append,
            self._running(rewards, folder.path) as (loop, worker, sampling),
            progress(done, len(self.tasks)) as advance,
        ):

            def save(task: Task, responses: list[Response]) -> None:
                append(_row(task, response) for response in responses)
                worker.tally.pop("eval")  # or it would grow
                advance()

            loop.run(self._sample(worker, sampling, self.tasks[done:], save))

    async def _sample(
        self, worker: Rollouts, sampling: Sampling, tasks: list[Task], save: Callable[[Task, list[Response]], None]
    ) -> None:
        size, seed = self._config.rollout.group_size, self._config.seed
        started: deque[tuple[Task, asyncio.Task[list[Response]]]] = deque()
        await worker.engine.update(0)
        try:
            for task in tasks:
                started.append((task, asyncio.create_task(sample_group(worker, task, sampling, size, seed, STATE))))
                while started and (len(started) * size > _RESPONSES_IN_FLIGHT or task is tasks[-1]):
                    oldest, group = started.popleft()
                    save(oldest, await group)
        finally:
            for _, group in started:
                group.cancel()

    @contextmanager
    def _running(self, rewards: Sequence[Reward], folder: Path) -> Iterator[tuple[BackgroundLoop, Rollouts, Sampling]]:
        rollout, tokenizer, plan = self._config.rollout, self._stored.source.tokenizer, self._plan
        with ExitStack() as stack:
            scratch = stack.enter_context(scratch_folder(rollout.vllm.weights_dir, folder))
            worlds = stack.enter_context(ExitStack())
            scorer = stack.enter_context(closing(Scorer(rewards, self._config.scoring)))
            loop = stack.enter_context(BackgroundLoop())
            if plan:
                loop.run(check_attached(plan))
            choose_path(policy := self._stored.load(self.precision).to(self._device), self._longest, trains=False)
            if plan:
                engine: Engine = make_engine(plan, Weights(policy), tokenizer, loop, scratch, folder / "logs")
            else:
                engine = LocalEngine(Decoding(policy, tokenizer, rollout.memory_bytes), loop)
            sampling = Sampling.configured(rollout, stop_token_ids(policy.model, tokenizer))
            worker = worlds.enter_context(self._episodes.worker(engine, scorer, tokenizer, sampling.stop_token_ids))
            yield loop, worker, sampling


def read_groups(path: Path) -> Iterator[list[Row]]:
    """Of `responses.jsonl`, or of a file in a run's `rollouts/`."""
    rows = (row for _, row in read_json(path))
    return (list(group) for _, group in groupby(rows, lambda row: row.get("group_id", row.get("prompt_id"))))


def _row(task: Task, response: Response) -> dict[str, Any]:
    """With the names that `rollouts/` uses."""
    return {
        "prompt_id": task.prompt_id,
        "prompt": response.prompt,
        "string_prompt": response.string_prompt,
        "completion": response.text,
        "reward": response.reward,
        "finish_reason": response.finish_reason,
        "rewards": response.scores,
        "extras": response.extras,
        "completion_ids": response.ids.tolist(),
    }
