"""Samples a policy on either engine, and saves every response."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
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
from grpo.data.sight import check_image_columns, say_what_is_not_shown
from grpo.data.tables import Table
from grpo.evaluation.config import Evaluation
from grpo.evaluation.digests import digest
from grpo.evaluation.display import progress
from grpo.evaluation.folder import EvaluationFolder
from grpo.evaluation.held_out import sample_group
from grpo.models.checkpoints import StoredPolicy
from grpo.models.hardware import best_precision
from grpo.models.parity import choose_path
from grpo.models.stops import stop_token_ids
from grpo.models.weights import Weights
from grpo.records import Task, Trajectory
from grpo.rewards.functions import Reward
from grpo.rollout.agents.plan import AgentPlan
from grpo.rollout.encoders import encoder_of, outline_encoder_of
from grpo.rollout.engines.interface import SamplingParams
from grpo.rollout.engines.vllm.plan import Demand
from grpo.rollout.opening import SampledPolicy, open_rollouts
from grpo.rollout.plan import check_servers, choose_engine
from grpo.rollout.running import RunningRollouts
from grpo.rollout.worker import Rollouts
from grpo.runtime.console import say
from grpo.runtime.response_rows import logged_task
from grpo.runtime.thumbnails import logged_images, write_thumbnails

# What rewards get as `trainer_state`: the end of a run, for those that follow a schedule.
STATE = SimpleNamespace(**vars(TrainerState(global_step=1, max_steps=1)))

_RESPONSES_IN_FLIGHT = 2048


class Subject:
    """A policy to be evaluated, with its prompts and its engine's plan, checked before any weights load."""

    def __init__(self, name: str, config: Evaluation, data: DataConfig, table: Table, episodes: AgentPlan) -> None:
        self._stored = StoredPolicy(name, config.trust_remote_code, config.processor_kwargs)
        self._config = config
        self._data_name = table.name
        self.name = self._stored.name
        source = self._stored.source
        if not table.pictures and not episodes.may_show_images:  # which spares the check of the fast path on images
            source = replace(source, reads_images=False)
            self._stored.source = source
        episodes = episodes.for_model(source)
        self._episodes = episodes
        rollout = config.rollout
        limit = prompt_limit(data, source.context_length, rollout.max_completion_length)
        check_image_columns([table], data)
        if source.processor:
            say_what_is_not_shown([table], data)
        make_tasks = partial(episodes.make_tasks, data=data, tokenizer=source.tokenizer, limit=limit)
        encoder = encoder_of(source)
        self._table = table
        self._make_tasks = partial(make_tasks, encoder=encoder)
        self._pictures = {} if encoder.why_blind else table.pictures  # that the policy is shown, by row
        # A row with images has only an outline here, until it is sampled.
        self.tasks = make_tasks(table, encoder=outline_encoder_of(source, limit))
        longest_prompt = max(len(task.prompt_ids) for task in self.tasks)
        self._longest = episodes.longest_sequence(longest_prompt, rollout.max_completion_length)
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.precision = best_precision(self._device) if config.precision == "auto" else config.precision
        self.has_images = any(task.prompt_id in self._pictures for task in self.tasks)
        self._plan = choose_engine(
            rollout.as_in_training(),
            source,
            self._stored.adapter,
            self._device,
            self.precision,
            self._longest,
            has_images=source.reads_images,
            demand=Demand(other_requests=min(len(self.tasks) * rollout.group_size, _RESPONSES_IN_FLIGHT)),
        )
        self.engine = self._plan.name

    def digest_of_template(self) -> str:
        """A digest of the chat template's text, since a setting may only name its file."""
        return digest([self._stored.source.tokenizer.chat_template])

    def digests_of_images(self) -> dict[str, str]:
        """The input by which a resume tells that the pictures have changed, or how the policy is shown them."""
        digests = [picture.key for task in self.tasks for picture in self._pictures.get(task.prompt_id, ())]
        return {"the images": digest([self._config.processor_kwargs, *digests])} if digests else {}

    def give_messages(self) -> None:
        """Has reward functions get messages wherever the chat template applies, for folders that were begun so."""
        self.tasks = [replace(task, string_prompt=None) for task in self.tasks]

    def sample(self, rewards: Sequence[Reward], folder: EvaluationFolder, log: str) -> None:
        """Appends a row for each response to the folder's file `log`, going on from what that holds."""
        if folder.lacks("string_prompt"):
            self.give_messages()
        group_size = self._config.rollout.group_size
        done = folder.units_done(log, lambda row: bool(rewards) and row["reward"] is None, group_size)
        if done == len(self.tasks):
            return
        work = f"{len(self.tasks) - done} prompts of {self._data_name} x {group_size}"
        say(f"Sampling {self.name} ({self.engine} engine, {self.precision}): {work}.")
        check_servers(self._plan)  # only now, since a finished evaluation needs none
        policy = self._load_policy()
        sampling = SamplingParams.configured(self._config.rollout, set(policy.stop_ids))
        opener = partial(
            open_rollouts,
            policy=policy,
            episodes=self._episodes,
            rewards=rewards,
            scoring=self._config.scoring,
            folder=folder.path,
        )
        with (
            folder.appending(log) as append,
            closing(RunningRollouts(self._plan, opener)) as running,
            progress(done, len(self.tasks)) as advance,
        ):
            running.update(0)
            self.engine = running.plan.name
            worker = running.worker

            def save(task: Task, trajectories: list[Trajectory]) -> None:
                for images in (task.images, *(trajectory.images for trajectory in trajectories)):
                    write_thumbnails(folder.path, images)
                append(_row(task, trajectory) for trajectory in trajectories)
                worker.metrics.pop("eval")  # or it would grow
                advance()

            running.loop.run(self._sample(worker, sampling, self.tasks[done:], save))

    def _whole(self, outline: Task) -> Task:
        """A task with its ids and its images, which are read now."""
        if outline.prompt_id not in self._pictures:
            return outline
        (task,) = self._make_tasks(self._table.subset([outline.prompt_id]))
        return replace(task, string_prompt=outline.string_prompt)

    def _load_policy(self) -> SampledPolicy:
        tokenizer = self._stored.source.tokenizer
        policy = self._stored.load(self.precision).to(self._device)
        choose_path(policy, self._longest, trains=False)
        stop_ids = {*stop_token_ids(policy.model, tokenizer), *self._config.rollout.stop_token_ids}
        return SampledPolicy(Weights(policy), tokenizer, stop_ids)

    async def _sample(
        self,
        worker: Rollouts,
        sampling: SamplingParams,
        tasks: list[Task],
        save: Callable[[Task, list[Trajectory]], None],
    ) -> None:
        """Keeps many groups in flight, and saves them in the order of their tasks."""
        size = self._config.rollout.group_size
        in_flight: deque[tuple[Task, asyncio.Task[list[Trajectory]]]] = deque()

        async def save_oldest() -> None:
            task, group = in_flight.popleft()
            save(task, await group)

        try:
            for task in map(self._whole, tasks):
                group = sample_group(worker, task, sampling, size, self._config.seed, STATE)
                in_flight.append((task, asyncio.create_task(group)))
                while len(in_flight) * size > _RESPONSES_IN_FLIGHT:
                    await save_oldest()
            while in_flight:
                await save_oldest()
        finally:
            for _, unsaved in in_flight:
                unsaved.cancel()


def can_see(name: str, config: Evaluation) -> bool:
    """Whether a policy can be shown images."""
    source = StoredPolicy(name, config.trust_remote_code, config.processor_kwargs).source
    return encoder_of(source).why_blind is None


def read_groups(path: Path) -> Iterator[list[Row]]:
    """The rows of `responses.jsonl`, or of a file in a run's `rollouts/`, a group at a time."""
    rows = (row for _, row in read_json(path))
    return (list(group) for _, group in groupby(rows, lambda row: row.get("group_id", row.get("prompt_id"))))


def _row(task: Task, trajectory: Trajectory) -> dict[str, Any]:
    """A row of `responses.jsonl`, with the names that `rollouts/` uses."""
    extras = trajectory.extras
    if trajectory.messages is not None:
        extras = {"messages": trajectory.messages} | extras
    return {
        "prompt_id": task.prompt_id,
        **logged_task(task.prompt, task.images, trajectory),
        "prompt": trajectory.prompt,
        "string_prompt": trajectory.string_prompt,
        **logged_images(trajectory.images),
        "completion": trajectory.text,
        "reward": trajectory.reward,
        "finish_reason": trajectory.finish_reason,
        "rewards": trajectory.scores,
        "extras": extras,
        "completion_ids": trajectory.completion_ids.tolist(),
    }
