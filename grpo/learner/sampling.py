"""Samples from a learner's present weights, through the engine that its settings name."""

import asyncio
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

from grpo.data.chat_template import set_chat_template
from grpo.data.config import DataConfig
from grpo.data.prompts import make_tasks
from grpo.data.tables import checked_table
from grpo.learner.config import LearnerSettings
from grpo.learner.launch import Launch
from grpo.learner.loading import LoadedPolicy
from grpo.learner.occupancy import estimate_learner
from grpo.learner.offload import RanksOffload
from grpo.learner.samples import checked_ids
from grpo.models.stops import stop_token_ids
from grpo.records import Task, Trajectory
from grpo.rollout.agents.single_turn import SingleTurnAgent
from grpo.rollout.encoders import encoder_of
from grpo.rollout.engines.interface import SamplingParams
from grpo.rollout.engines.local.distributed import DistributedDecoding
from grpo.rollout.engines.vllm.plan import Demand
from grpo.rollout.opening import SampledPolicy, open_engine
from grpo.rollout.plan import EnginePlan, check_servers, choose_engine
from grpo.rollout.running import RunningRollouts
from grpo.rollout.worker import RolloutWorker
from grpo.runtime.errors import UserError
from grpo.runtime.event_loop import BackgroundLoop
from grpo.runtime.seeds import derive_seed

_MAX_RESPONSES = 1_000_000
_LEAST_PROMPT_ROOM = 1024  # in tokens, since a server must start again for a prompt that it has no room for


class LearnerEngine:
    """Starts an engine when `Learner.sample` first needs one, and keeps it. Every rank makes one; rank 0 calls it."""

    def __init__(self, loaded: LoadedPolicy, config: LearnerSettings, launch: Launch) -> None:
        ranks = launch.ranks
        sharding = loaded.sharding
        tokenizer = loaded.source.tokenizer
        decoding = None
        if ranks.count > 1 or sharding.is_sharded:
            decoding = DistributedDecoding(sharding, tokenizer, config.rollout.memory_bytes, ranks)
        stop_ids = stop_token_ids(sharding.policy.model, tokenizer) | set(config.rollout.stop_token_ids)
        self._placement = sharding.placement(launch)
        offload = RanksOffload(sharding, self._placement.can_move, ranks)
        self.policy = SampledPolicy(sharding, tokenizer, stop_ids, decoding, offload)  # what any engine samples from
        self.responses_sampled = 0  # so that each has a seed of its own
        self._loaded = loaded
        self._config = config
        self._encoder = encoder_of(loaded.source)
        self._local_ranks = ranks.local_count
        self._running = ExitStack()
        self._room = 0  # the longest sequence that the running engine was planned for
        self._takes_images = False  # whether it was planned for images
        if ranks.count == 1:  # among ranks, ending it needs the others, and servers end with the process anyway
            weakref.finalize(self, self._running.close)

    @property
    def sampling(self) -> SamplingParams:
        """As `config.rollout` has it."""
        return SamplingParams.configured(self._config.rollout, set(self.policy.stop_ids))

    @property
    def _data(self) -> DataConfig:
        data = self._config.data
        return data if isinstance(data, DataConfig) else DataConfig()

    def sample(self, prompts: Sequence[Any], n: int, version: int) -> list[list[Trajectory]]:
        if self._loaded.source.is_classifier:
            raise UserError("This learner's model is a sequence classifier, which writes no text.")
        if isinstance(prompts, str | dict):
            raise UserError("Give sample() a list of prompts, even if there is only one.")
        prompts = list(prompts)
        if not isinstance(n, Integral) or n < 1 or n * len(prompts) > _MAX_RESPONSES:
            raise UserError(f"n is {n!r}. It must be 1 or more, for at most {_MAX_RESPONSES:,} responses in a call.")
        tasks = self._tasks(prompts)
        if not tasks:
            return []
        try:
            self._make_room(max(len(task.prompt_ids) for task in tasks), any(task.images for task in tasks))
            self._rollouts.update(version)
            return self._rollouts.loop.run(self._generate(tasks, int(n)))
        except BaseException:  # requests may be left in flight
            self.close()
            raise

    def close(self) -> None:
        self._room = 0
        self._running.close()

    async def _generate(self, tasks: list[Task], n: int) -> list[list[Trajectory]]:
        sampling = self.sampling
        worker = self._rollouts.worker
        groups = []
        for task in tasks:
            numbers = range(self.responses_sampled, self.responses_sampled + n)
            self.responses_sampled += n
            seeds = [derive_seed(self._config.seed, "sample", number) for number in numbers]
            groups.append(worker.run(task, sampling, seeds, None))
        trajectories = await asyncio.gather(*groups)
        await worker.engine.release()
        return trajectories

    def _make_room(self, prompt_length: int, has_images: bool) -> None:
        """Starts an engine for such prompts, unless the running one can take them."""
        rollout = self._config.rollout
        if has_images and not self._takes_images:  # a server that was started for text has no vision tower
            self._takes_images = True
        elif prompt_length + rollout.max_completion_length <= self._room:
            return
        if rollout.ray.workers:
            raise UserError("Learner.sample does not use Ray workers. Set rollout.ray.workers to 0.")
        self.close()
        loaded = self._loaded
        prompt_room = max(2 * prompt_length, self._data.max_prompt_length or _LEAST_PROMPT_ROOM)
        room = prompt_room + rollout.max_completion_length
        room = min(room, loaded.limits.max_length or room)
        device = loaded.sharding.policy.device
        learner = partial(
            estimate_learner, loaded.source, loaded.adapter, loaded.precision, self._config.optim, self._placement, room
        )
        plan = choose_engine(
            rollout,
            loaded.source,
            loaded.adapter,
            device,
            loaded.precision,
            room,
            self._local_ranks,
            self._takes_images,
            Demand(learner),
        )
        check_servers(plan)
        self._rollouts = self._running.enter_context(closing(RunningRollouts(plan, partial(_open_worker, self.policy))))
        self._room = room

    def _tasks(self, prompts: list[Any]) -> list[Task]:
        """Text and messages become ids as a run's data does."""
        data = self._data
        limits = self._loaded.limits
        new_tokens = self._config.rollout.max_completion_length
        if any(map(_is_text, prompts)):
            set_chat_template(self.policy.tokenizer, data)
        tasks = []
        for index, prompt in enumerate(prompts):
            task = self._text_task(index, prompt) if _is_text(prompt) else self._ids_task(index, prompt)
            if limits.max_length and len(task.prompt_ids) + new_tokens > limits.max_length:
                raise UserError(
                    f"Prompt {index} has {len(task.prompt_ids)} tokens. With rollout.max_completion_length = "
                    f"{new_tokens}, that is more than the {limits.max_length} that this learner's model can read."
                )
            tasks.append(task)
        return tasks

    def _text_task(self, index: int, prompt: Any) -> Task:
        if not prompt or (isinstance(prompt, str) and prompt.isspace()):
            raise UserError(f"Prompt {index} is empty.")
        data = self._data
        row = prompt if isinstance(prompt, dict) else {data.prompt_column: prompt}
        table = checked_table("the prompts", [(f"prompt {index}", row)], data, wanted=())
        return make_tasks(table, data, self.policy.tokenizer, limit=None, encoder=self._encoder)[0]

    def _ids_task(self, index: int, prompt: Any) -> Task:
        try:
            ids = checked_ids(prompt, self._loaded.limits)
        except UserError as error:
            raise UserError(f"Prompt {index}: {error}") from None
        return Task(index, self.policy.tokenizer.decode(ids.tolist()), ids.copy(), columns={})


@contextmanager
def _open_worker(policy: SampledPolicy, plan: EnginePlan) -> Iterator[tuple[BackgroundLoop, RolloutWorker]]:
    with (
        tempfile.TemporaryDirectory(prefix="grpo-") as folder,
        open_engine(plan, policy, Path(folder)) as (loop, engine),
    ):
        yield loop, RolloutWorker(engine, SingleTurnAgent(policy.tokenizer))


def _is_text(prompt: Any) -> bool:
    """A string, a list of messages, or a row of data."""
    if isinstance(prompt, list | tuple):
        return any(isinstance(item, dict) for item in prompt)
    return isinstance(prompt, str | dict)
