"""Hands out prompts and brings back each step's batch."""

import asyncio
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from grpo.buffer import GroupAwareReplayBuffer, GroupBufferEntry
from grpo.curriculum.sources import TaskSource
from grpo.curriculum.stream import Outcome
from grpo.records import Task
from grpo.rollout.config import RolloutConfig
from grpo.rollout.engines.interface import NOTHING, Generation, Sampling
from grpo.rollout.filtering import GroupFilter
from grpo.rollout.worker import Rollouts
from grpo.runtime.errors import RunError
from grpo.runtime.seeds import derive_seed

MAX_DROPS_IN_A_ROW = 64


@dataclass(frozen=True)
class _Unfinished:
    task: Task
    drafts: list[Generation]  # the worker extends them in place


class Scheduler:
    """A group holds a slot from when its prompt is handed out until it is trained on or dropped.

    Beside the batch being trained on there are `max_staleness` batches of slots, so generation runs ahead of
    the learner and never further than it can use. The newest are handed out once the learner has its batch:
    any sooner, they would slow the long responses that it is waiting for.

    On-policy, groups are filtered and free slots filled in rounds, never as groups happen to finish. So which
    responses are decoded together does not depend on timing, and a run repeats bit for bit.

    While a run is going, use it from the event loop's thread only.
    """

    def __init__(
        self,
        source: TaskSource,
        buffer: GroupAwareReplayBuffer,
        sampling: Sampling,
        batch_size: int,
        seed: int,
        max_staleness: int = 0,
        set_advantages: Callable[[Sequence[GroupBufferEntry]], None] = lambda batch: None,
        group_filter: GroupFilter | None = None,
    ) -> None:
        self.source, self.buffer, self._set_advantages = source, buffer, set_advantages
        self._sampling, self._batch_size, self._seed, self._max_staleness = sampling, batch_size, seed, max_staleness
        self._filter = group_filter
        self._unfinished: dict[int, _Unfinished] = {}
        self._unscored: dict[int, int] = {}  # the prompt of each group dropped for that since the last batch
        self.outcomes: list[Outcome] = []  # what a curriculum has to log of the last step's groups
        self._idle_seconds = self._counted_until = 0.0
        self._forget_work_under_way()

    async def next_batch(
        self, worker: Rollouts, version: int, trainer_state: Any, steps_left: int = sys.maxsize
    ) -> list[GroupBufferEntry]:
        """When it returns, the learner may change its weights, and the groups of later steps go on being generated."""
        if not self._running:  # evaluation and saving are not idleness
            self._counted_until = asyncio.get_running_loop().time()
        await worker.engine.update(version)
        self._worker, self._version, self._trainer_state = worker, version, trainer_state
        self._slots = self._batch_size * min(max(self._max_staleness, 1), steps_left)
        for group_id in self._unfinished:  # those of a checkpoint
            self._launch(group_id)
        while not (batch := self._take_batch()):
            self._fill_slots()
            self._group_ended.clear()
            await self._group_ended.wait()
        self._set_advantages(batch)
        scores = ((group.prompt_id, [reward for reward in group.rewards if reward is not None]) for group in batch)
        unscored, self._unscored = [(self._unscored[key], list[float]()) for key in sorted(self._unscored)], {}
        self.outcomes = self._filter.end_step() if self._filter else []
        self.outcomes += [outcome for scored in (*unscored, *scores) if (outcome := self.source.observe(*scored))]
        self._slots = self._batch_size * min(self._max_staleness, steps_left - 1)
        self._fill_slots()
        await worker.engine.release()
        return batch

    def take_metrics(self) -> dict[str, float]:
        self._count_idle_time()
        idle, self._idle_seconds = self._idle_seconds, 0.0
        counts = {f"groups/{fate}": count for fate, count in self.buffer.counts().items()}
        return {"time/sampler_idle": idle, **counts, **(self._filter.metrics if self._filter else {})}

    def state_dict(self) -> dict[str, Any]:
        """A response in flight is there as far as the engine has given it back: interrupt it first for the rest."""
        unfinished = [
            {
                "group_id": group_id,
                "prompt_id": group.task.prompt_id,
                "prompt_ids": group.task.prompt_ids,
                "drafts": [vars(draft) for draft in group.drafts],
            }
            for group_id, group in self._unfinished.items()
        ]
        state = {"source": self.source.state_dict(), "buffer": self.buffer.state_dict(), "unfinished": unfinished}
        return state | ({"filter": self._filter.state_dict()} if self._filter else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.source.load_state_dict(state["source"])
        self.buffer.load_state_dict(state["buffer"])
        if self._filter:
            self._filter.load_state_dict(state.get("filter", {}))
        self._forget_work_under_way()
        self._unfinished = {}
        for saved in state.get("unfinished", []):  # format 1 has none
            task = self.source.get(saved["prompt_id"])
            same_prompt = np.array_equal(task.prompt_ids, saved["prompt_ids"])
            drafts = [Generation(**draft) if same_prompt else NOTHING for draft in saved["drafts"]]
            self._unfinished[saved["group_id"]] = _Unfinished(task, drafts)

    def _forget_work_under_way(self) -> None:
        self._running: dict[int, asyncio.Task[None]] = {}
        self._group_ended = asyncio.Event()
        self._failure: Exception | None = None
        self._drops_in_a_row = 0
        self._unscored = {}

    def _take_batch(self) -> list[GroupBufferEntry]:
        if self._failure:
            raise self._failure
        if self._filter and self._filter.waiting:
            return []
        try:
            return self.buffer.sample_batch(self._batch_size, self._version, timeout=0)
        except TimeoutError:
            return []

    def _fill_slots(self) -> None:
        if self._running and not self._max_staleness:
            return
        for _ in range(self._slots - len(self.buffer)):
            task = self.source.next()
            group_id = self.buffer.start_group(task.prompt_id, self._version)
            self._unfinished[group_id] = _Unfinished(task, [NOTHING] * self.buffer.group_size)
            self._launch(group_id)

    def _launch(self, group_id: int) -> None:
        if group_id not in self._running:
            self._count_idle_time()
            self._running[group_id] = asyncio.create_task(self._run(group_id))

    async def _run(self, group_id: int) -> None:
        group = self._unfinished[group_id]
        seeds = [derive_seed(self._seed, "train", group_id, index) for index in range(self.buffer.group_size)]
        try:
            responses = await self._worker.run(group.task, self._sampling, seeds, self._trainer_state, group.drafts)
            # No await from here on, so a checkpoint has the group either as unfinished or in the buffer.
            self._count_idle_time()
            del self._unfinished[group_id], self._running[group_id]
            for one in responses:
                versions = one.versions if len(one.ids) else self._version  # an environment may fail before any token
                self.buffer.add_response(
                    group.task.prompt_id, one, one.logprobs, one.reward, versions, group_id=group_id
                )
            is_scored = sum(one.reward is not None for one in responses) > 1
            if not is_scored:
                self._unscored[group_id] = group.task.prompt_id
            self._drops_in_a_row = drops = 0 if is_scored else self._drops_in_a_row + 1
            if drops >= max(MAX_DROPS_IN_A_ROW, self._batch_size * (self._max_staleness + 1)):
                raise RunError(f"{drops} groups in a row had fewer than two rewards: the rest were None or failed.")
            if self._filter:
                if is_scored:
                    self._filter.waiting[group_id] = group.task.prompt_id, responses
                if self._max_staleness or not self._running:
                    self._filter.judge_waiting(self.buffer, self.source)
            if not self._failure:
                self._fill_slots()
        except Exception as error:
            self._failure = self._failure or error
        self._group_ended.set()

    def _count_idle_time(self) -> None:
        now = asyncio.get_running_loop().time()
        if not self._running:
            self._idle_seconds += now - self._counted_until
        self._counted_until = now


def make_scheduler(
    source: TaskSource,
    config: RolloutConfig,
    sampling: Sampling,
    seed: int,
    max_staleness: int,
    keeps: Callable[[Sequence[Any]], bool] | None = None,
    set_advantages: Callable[[Sequence[GroupBufferEntry]], None] = lambda batch: None,
) -> Scheduler:
    """`keeps` is the group filter, if there is one: it gets a finished group's trajectories."""
    buffer = GroupAwareReplayBuffer(
        config.group_size,
        max_groups=sys.maxsize,  # the scheduler's slots bound it, and a checkpoint may come from a run with more
        max_staleness=max_staleness,
        expire_after=None,  # an engine finishes every group or ends the run, however long that takes
    )
    size = config.prompts_per_step
    bound = 4 * size if config.max_resamples is None else config.max_resamples
    group_filter = GroupFilter(keeps, bound) if keeps else None
    return Scheduler(source, buffer, sampling, size, seed, max_staleness, set_advantages, group_filter)
