"""Hands out prompts and brings back each step's batch."""

import asyncio
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from grpo.buffer.groups import GroupBuffer
from grpo.buffer.ledger import is_scored
from grpo.curriculum.sources import TaskSource
from grpo.curriculum.stream import Outcome
from grpo.records import Group, Task, Trajectory
from grpo.rollout.config import RolloutConfig
from grpo.rollout.engines.interface import NOTHING, Generation, SamplingParams
from grpo.rollout.filtering import NOTHING_FILTERED, GroupFilter
from grpo.rollout.scheduler_state import STATE_VERSION, upgraded
from grpo.rollout.worker import Rollouts
from grpo.runtime.errors import RunError
from grpo.runtime.seeds import derive_seed

MAX_UNSCORED_GROUPS_IN_A_ROW = 64


@dataclass(frozen=True)
class _UnfinishedGroup:
    task: Task
    drafts: list[Generation]  # the worker keeps them up to date, in place


class Scheduler:
    """Starts groups on a worker, no further ahead than the learner can use, and collects them into batches.

    A group holds a slot from when its prompt is handed out until it is trained on or dropped. Beside the batch being
    trained on there are `max_staleness` batches of slots. The newest are handed out once the learner has its batch:
    any sooner, they would slow the long responses that it is waiting for.

    On-policy, groups are filtered and free slots filled in rounds, never as groups happen to finish. So which
    responses are decoded together does not depend on timing, and a run repeats bit for bit.

    While a run is going, use it from the event loop's thread only.
    """

    def __init__(
        self,
        source: TaskSource,
        sampling: SamplingParams,
        *,
        group_size: int,
        batch_size: int,
        seed: int,
        max_staleness: int = 0,
        group_filter: GroupFilter | None = None,
    ) -> None:
        self.source = source
        self.buffer = GroupBuffer(group_size, max_staleness)
        self.outcomes: list[Outcome] = []  # what a curriculum has to log of the last step's groups
        self._sampling = sampling
        self._batch_size = batch_size
        self._seed = seed
        self._max_staleness = max_staleness
        self._filter = group_filter
        self._unfinished: dict[int, _UnfinishedGroup] = {}
        self._idle_seconds = 0.0
        self._idle_counted_until = 0.0
        self._forget_running_groups()

    async def next_batch(
        self, worker: Rollouts, version: int, trainer_state: Any, steps_left: int = sys.maxsize
    ) -> list[Group]:
        """The scored groups for the step that trains on `version` of the weights. They have no advantages yet.

        When it returns, the learner may change its weights, and the groups of later steps go on being generated.
        """
        if not self._running:  # evaluation and saving are not idleness
            self._idle_counted_until = asyncio.get_running_loop().time()
        await worker.engine.update(version)
        self._worker = worker
        self._version = version
        self._trainer_state = trainer_state

        self._slots = self._batch_size * min(max(self._max_staleness, 1), steps_left)
        for group_id in self._unfinished:  # those of a checkpoint are not running yet
            self._launch(group_id)
        while not (batch := self._take_batch()):
            self._fill_slots()
            self._group_ended.clear()
            await self._group_ended.wait()
        self.outcomes = self._report_to_source(batch)

        self._slots = self._batch_size * min(self._max_staleness, steps_left - 1)
        self._fill_slots()
        await worker.engine.release()
        return batch

    def take_metrics(self) -> dict[str, float]:
        """The time with no group running since the last call, and the counts of groups by fate."""
        self._count_idle_time()
        metrics = {"time/sampler_idle": self._idle_seconds}
        self._idle_seconds = 0.0
        metrics |= {f"groups/{fate}": count for fate, count in self.buffer.counts().items()}
        if self._filter:
            metrics |= self._filter.metrics
        return metrics

    def state_dict(self) -> dict[str, Any]:
        """A response in flight is there as far as the engine has given it back: interrupt it first for the rest."""
        unfinished = [
            {
                "group_id": group_id,
                "prompt_id": group.task.prompt_id,
                "prompt_ids": group.task.prompt_ids,
                "image_digests": [image.digest for image in group.task.images],
                "drafts": [vars(draft) for draft in group.drafts],
            }
            for group_id, group in self._unfinished.items()
        ]
        state = {
            "format_version": STATE_VERSION,
            "source": self.source.state_dict(),
            "buffer": self.buffer.state_dict(),
            "unfinished": unfinished,
        }
        if self._filter:
            state["filter"] = self._filter.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Unfinished groups go on at the next `next_batch`: from their drafts, unless their prompt has changed."""
        state = upgraded(state)
        self.source.load_state_dict(state["source"])
        self.buffer.load_state_dict(state["buffer"])
        if self._filter:
            self._filter.load_state_dict(state.get("filter", NOTHING_FILTERED))  # the saved run may have had no filter
        self._forget_running_groups()
        self._unfinished = {}
        for saved in state["unfinished"]:
            task = self.source.get(saved["prompt_id"])
            is_same_prompt = _is_same_prompt(task, saved)
            drafts = [Generation(**draft) if is_same_prompt else NOTHING for draft in saved["drafts"]]
            self._unfinished[saved["group_id"]] = _UnfinishedGroup(task, drafts)

    def _forget_running_groups(self) -> None:
        self._running: dict[int, asyncio.Task[None]] = {}
        self._group_ended = asyncio.Event()
        self._failure: Exception | None = None
        self._unscored: list[Group] = []  # dropped for want of rewards since the last batch
        self._unscored_in_a_row = 0

    def _take_batch(self) -> list[Group]:
        """The next batch if it is ready, and otherwise nothing."""
        if self._failure:
            raise self._failure
        if self._filter and self._filter.waiting:
            return []
        try:
            return self.buffer.sample_batch(self._batch_size, self._version, timeout=0)
        except TimeoutError:
            return []

    def _report_to_source(self, batch: Sequence[Group]) -> list[Outcome]:
        """Tells the task source how the step's groups did. Returns what a curriculum has to log of them."""
        outcomes = self._filter.end_step() if self._filter else []
        unscored = sorted(self._unscored, key=lambda group: group.group_id)
        self._unscored = []
        observed = [self.source.observe(group.prompt_id, []) for group in unscored]
        for group in batch:
            rewards = [reward for reward in group.rewards if reward is not None]
            observed.append(self.source.observe(group.prompt_id, rewards))
        return outcomes + [outcome for outcome in observed if outcome]

    def _fill_slots(self) -> None:
        if self._running and not self._max_staleness:
            return  # on-policy, a round ends before the next begins
        for _ in range(self._slots - len(self.buffer)):
            task = self.source.next()
            group_id = self.buffer.start_group(task.prompt_id, self._version)
            self._unfinished[group_id] = _UnfinishedGroup(task, [NOTHING] * self.buffer.group_size)
            self._launch(group_id)

    def _launch(self, group_id: int) -> None:
        if group_id not in self._running:
            self._count_idle_time()
            self._running[group_id] = asyncio.create_task(self._run_group(group_id))

    async def _run_group(self, group_id: int) -> None:
        task = self._unfinished[group_id].task
        drafts = self._unfinished[group_id].drafts
        seeds = [derive_seed(self._seed, "train", group_id, index) for index in range(self.buffer.group_size)]
        try:
            trajectories = await self._worker.run(task, self._sampling, seeds, self._trainer_state, drafts)
            version = _oldest_version(trajectories, default=self._version)
            self._finish(Group(group_id, task.prompt_id, version, tuple(trajectories), task.prompt, task.images))
        except Exception as error:
            self._failure = self._failure or error
        self._group_ended.set()

    def _finish(self, group: Group) -> None:
        """Moves a group to the buffer. Nothing here awaits, so a checkpoint has it either as unfinished or there."""
        self._count_idle_time()
        del self._unfinished[group.group_id]
        del self._running[group.group_id]
        self.buffer.add_group(group)
        if is_scored(group.rewards):
            self._unscored_in_a_row = 0
            if self._filter:
                self._filter.waiting.append(group)
        else:
            self._note_unscored(group)
        if self._filter and (self._max_staleness or not self._running):
            self._filter.judge_waiting(self.buffer, self.source)
        if not self._failure:
            self._fill_slots()

    def _note_unscored(self, group: Group) -> None:
        self._unscored.append(group)
        self._unscored_in_a_row += 1
        limit = max(MAX_UNSCORED_GROUPS_IN_A_ROW, self._batch_size * (self._max_staleness + 1))
        if self._unscored_in_a_row >= limit:
            raise RunError(
                f"{self._unscored_in_a_row} groups in a row had fewer than two rewards: the rest were None or failed."
            )

    def _count_idle_time(self) -> None:
        now = asyncio.get_running_loop().time()
        if not self._running:
            self._idle_seconds += now - self._idle_counted_until
        self._idle_counted_until = now


def _is_same_prompt(task: Task, saved: dict[str, Any]) -> bool:
    """Whether an unfinished group's drafts were written for this task. Two pictures may have the same ids."""
    has_same_images = [image.digest for image in task.images] == saved["image_digests"]
    return has_same_images and np.array_equal(task.prompt_ids, saved["prompt_ids"])


def _oldest_version(trajectories: Sequence[Trajectory], default: int) -> int:
    """The oldest version that wrote a token. There may be no token, since an environment can fail before the first."""
    sequences = [sequence for trajectory in trajectories for sequence in trajectory.sequences]
    return min((int(sequence.versions.min()) for sequence in sequences if len(sequence.ids)), default=default)


def make_scheduler(
    source: TaskSource,
    config: RolloutConfig,
    sampling: SamplingParams,
    seed: int,
    max_staleness: int,
    keeps: Callable[[Sequence[Trajectory]], bool] | None = None,
) -> Scheduler:
    """The scheduler that `config` describes. `keeps` is the group filter, if there is one."""
    max_resamples = 4 * config.prompts_per_step if config.max_resamples is None else config.max_resamples
    return Scheduler(
        source,
        sampling,
        group_size=config.group_size,
        batch_size=config.prompts_per_step,
        seed=seed,
        max_staleness=max_staleness,
        group_filter=GroupFilter(keeps, max_resamples) if keeps else None,
    )
