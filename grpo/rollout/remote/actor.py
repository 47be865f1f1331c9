"""The program of a rollout worker. It shares nothing with the trainer but what it is sent."""

import asyncio
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle

from grpo.buffer import DetachedReplayBuffer
from grpo.models.hardware import visible_gpus
from grpo.models.special_tokens import ResponseDecoder
from grpo.records import Task
from grpo.rewards.config import ScoringConfig
from grpo.rewards.scorer import Scorer
from grpo.rollout.engines.delivery import new_version_folder
from grpo.rollout.engines.interface import Generation, Sampling
from grpo.rollout.engines.replica import Facts
from grpo.rollout.engines.vllm.opening import managed_host
from grpo.rollout.engines.vllm.plan import VllmPlan, find_program
from grpo.rollout.engines.vllm.server import Server
from grpo.rollout.remote.local import LocalCopy
from grpo.rollout.worker import as_response, continuation
from grpo.runtime.errors import UserError

Listing = dict[str, tuple[int, int]]


@dataclass(frozen=True)
class Setup:
    tokenizer: Any
    rewards: list[bytes]
    scoring: ScoringConfig
    buffer: DetachedReplayBuffer


def list_files(folder: Path) -> Listing:
    """Sizes and times, by which two machines tell that they see the same folder."""
    files = (path for path in sorted(folder.glob("*")) if path.is_file())
    return {path.name: (path.stat().st_size, path.stat().st_mtime_ns) for path in files}


class RolloutActor:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._scratch = setup, Path(tempfile.mkdtemp(prefix="grpo-worker-"))
        # The pipe closes however this process ends.
        sweep = ["/bin/sh", "-c", 'read _; rm -rf "$0"', str(self._scratch)]
        self._sweeper = subprocess.Popen(sweep, stdin=subprocess.PIPE, start_new_session=True)
        self._decoder = ResponseDecoder(setup.tokenizer)
        self._sampler: Any = None
        self._scorer: Scorer | None = None
        self._reward_thread = ThreadPoolExecutor(1, "grpo-reward")
        self._written: dict[int, list[Generation]] = {}

    async def prepare(self) -> tuple[str, int]:
        """Returns where it runs."""
        import ray

        self._scorer = await self._on_reward_thread(self._make_scorer)
        return ray.util.get_node_ip_address(), os.getpid()

    def _make_scorer(self) -> Scorer:
        rewards = [cloudpickle.loads(reward).imported() for reward in self._setup.rewards]
        return Scorer(rewards, self._setup.scoring, self._on_reward_thread)

    async def _on_reward_thread(self, call: Callable[[], Any]) -> Any:
        """The thread that imported the rewards, to which a connection that their file opened may be bound."""
        return await asyncio.wrap_future(self._reward_thread.submit(call))

    async def start_local(self, policy: bytes, frozen: str, memory: int | None, threads: int, gpus: int) -> Facts:
        self._sampler = LocalCopy(cloudpickle.loads(policy), self._setup.tokenizer, memory, threads, gpus)
        return await self._sampler.start(frozen)

    async def start_server(self, plan: VllmPlan, exported: str, gpus: int) -> Facts:
        if not (program := find_program(plan.config.executable)):
            raise UserError(f"A Ray worker has no program {plan.config.executable!r}. Set rollout.vllm.executable.")
        plan = replace(plan, executable=program, gpus=[visible_gpus()[:gpus]])
        host = managed_host(plan, 0, Path(exported), self._scratch)
        self._sampler = Server(host, plan, self._setup.tokenizer.decode)
        return await self._sampler.start()

    async def sampler(self, method: str, /, *arguments: Any, **options: Any) -> Any:
        return await getattr(self._sampler, method)(*arguments, **options)

    async def write(
        self, ticket: int, task: Task, sampling: Sampling, seeds: Sequence[int], drafts: list[Generation]
    ) -> tuple[list[Generation] | None, dict[str, float]]:
        """Returns the drafts if it was interrupted, and otherwise keeps them for `score`; and the engine's counts."""

        async def extended(seed: int, draft: Generation) -> Generation:
            if draft.finish_reason != "abort":
                return draft
            return draft.followed_by(await self._sampler.generate(continuation(task, sampling, seed, draft, ticket)))

        drafts = await asyncio.gather(*map(extended, seeds, drafts))
        counts = self._sampler.take_metrics() if isinstance(self._sampler, LocalCopy) else {}
        if any(draft.finish_reason == "abort" for draft in drafts):
            return drafts, counts
        self._written[ticket] = drafts
        return None, counts

    async def score(self, ticket: int, task: Task, trainer_state: Any, split: str) -> None:
        """Hands the group in to the buffer."""
        assert self._scorer
        responses = [as_response(task, draft, self._decoder) for draft in self._written.pop(ticket)]
        scored = await self._scorer.score(task, responses, trainer_state, split)
        await asyncio.to_thread(self._setup.buffer.append, [(ticket, scored, self._scorer.tally.pop(split))])

    async def sees(self, folder: str, listing: Listing) -> bool:
        return list_files(Path(folder)) == listing

    async def new_folder(self, label: str | None) -> str:
        if label:
            shutil.rmtree(self._scratch / label, ignore_errors=True)
            return str(new_version_folder(self._scratch, label, keep=1))  # a server may read its adapter again
        return tempfile.mkdtemp(dir=self._scratch)

    async def append(self, path: str, piece: Any) -> None:
        with Path(path).open("ab") as file:
            await asyncio.to_thread(file.write, piece)

    async def end(self) -> str:
        if self._scorer:
            self._scorer.close()
        return await self._sampler.end() if self._sampler else ""
