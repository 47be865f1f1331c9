"""Hands out prompts and brings back each step's batch."""

import asyncio
from typing import Any

from grpo.buffer import GroupAwareReplayBuffer, GroupBufferEntry
from grpo.curriculum.sources import TaskSource
from grpo.rollout.engine import Sampling
from grpo.rollout.worker import RolloutWorker
from grpo.runtime.errors import RunError
from grpo.runtime.records import Task
from grpo.runtime.seeds import derive_seed

MAX_DROPS_IN_A_ROW = 64


class Scheduler:
    """A group holds one of `slots` from when its prompt is handed out until it is trained on or dropped.

    Free slots are filled in rounds, never as groups happen to finish. So which prompts make a batch, and
    which responses are decoded together, do not depend on timing, and a run repeats bit for bit.
    """

    def __init__(
        self, source: TaskSource, buffer: GroupAwareReplayBuffer, sampling: Sampling, slots: int, seed: int
    ) -> None:
        self.source, self.buffer = source, buffer
        self._sampling, self._slots, self._seed = sampling, slots, seed

    async def next_batch(self, worker: RolloutWorker, version: int, trainer_state: Any) -> list[GroupBufferEntry]:
        await worker.engine.update(version)
        fruitless = 0
        while free := self._slots - (held := len(self.buffer)):
            tasks = [self.source.next() for _ in range(free)]
            await asyncio.gather(*(self._fill(task, worker, version, trainer_state) for task in tasks))
            fruitless = fruitless + free if len(self.buffer) == held else 0
            if fruitless >= MAX_DROPS_IN_A_ROW:
                raise RunError(f"{fruitless} groups in a row had fewer than two rewards: the rest were None or failed.")
        batch = self.buffer.sample_batch(self._slots, version, timeout=0)
        for group in batch:
            self.source.observe(group.prompt_id, group.rewards)
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {"source": self.source.state_dict(), "buffer": self.buffer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.source.load_state_dict(state["source"])
        self.buffer.load_state_dict(state["buffer"])

    async def _fill(self, task: Task, worker: RolloutWorker, version: int, trainer_state: Any) -> None:
        group_id = self.buffer.start_group(task.prompt_id, version)
        seeds = [derive_seed(self._seed, "train", group_id, index) for index in range(self.buffer.group_size)]
        for response in await worker.run(task, self._sampling, seeds, trainer_state):
            self.buffer.add_response(
                task.prompt_id, response, response.logprobs, response.reward, response.versions, group_id=group_id
            )
