"""The Ray actor that hosts a rollout worker. It shares nothing with the trainer but what it is sent."""

import asyncio
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle

from grpo.buffer import DetachedReplayBuffer
from grpo.models.hardware import visible_gpus
from grpo.records import Task
from grpo.rewards.config import ScoringConfig
from grpo.rewards.scorer import Scorer
from grpo.rollout.agents.interface import Agent, AgentContext
from grpo.rollout.engines.delivery import new_version_folder
from grpo.rollout.engines.interface import Generation, SamplingParams
from grpo.rollout.engines.replica import Facts
from grpo.rollout.engines.vllm.opening import managed_host
from grpo.rollout.engines.vllm.plan import VllmPlan, find_program
from grpo.rollout.engines.vllm.server import Server
from grpo.rollout.remote.gate import GatedEngine
from grpo.rollout.remote.local import LocalCopy
from grpo.rollout.worker import RolloutWorker
from grpo.runtime.errors import UserError
from grpo.runtime.private_folder import PrivateFolder
from grpo.runtime.user_code import call_guarded

Listing = dict[str, tuple[int, int]]


@dataclass(frozen=True)
class Setup:
    """What an actor makes its worker from. The user's code is pickled, to be imported on a thread of our choosing."""

    agent_factory: bytes
    agent_context: AgentContext
    rewards: list[bytes]
    scoring: ScoringConfig
    buffer: DetachedReplayBuffer


@dataclass(frozen=True)
class GroupJob:
    """The arguments of one `RolloutWorker.run`, and the number under which its result is handed in."""

    ticket: int
    task: Task
    sampling: SamplingParams
    seeds: Sequence[int]
    trainer_state: Any
    drafts: list[Generation]
    split: str


def list_files(folder: Path) -> Listing:
    """A folder's files with their sizes and times, by which two machines tell that they see the same folder."""
    files = (path for path in sorted(folder.glob("*")) if path.is_file())
    return {path.name: (path.stat().st_size, path.stat().st_mtime_ns) for path in files}


class RolloutActor:
    """Runs groups on its `RolloutWorker`, and lets the trainer reach its sampler and its disk to deliver weights.

    The trainer calls `prepare`, then `start_local` or `start_server`. Around each delivery it calls `drain` and `open`.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._folder = PrivateFolder("grpo-worker-")  # it ends with this process
        self._scratch = self._folder.path
        self._user_thread = ThreadPoolExecutor(1, "grpo-user")
        self._scorer: Scorer | None = None
        self._agent: Agent | None = None
        self._sampler: Any = None
        self._running: dict[asyncio.Task[None], GroupJob] = {}

    async def prepare(self) -> tuple[str, int]:
        """Imports the user's code, and makes the scorer and the agent. Returns this process's address and id."""
        import ray

        self._scorer = await self._on_user_thread(self._make_scorer)
        self._agent = await self._on_user_thread(self._make_agent)
        return ray.util.get_node_ip_address(), os.getpid()

    async def start_local(self, policy: bytes, frozen: str, memory: int | None, threads: int, gpus: int) -> Facts:
        tokenizer = self._setup.agent_context.tokenizer
        self._make_worker(LocalCopy(cloudpickle.loads(policy), tokenizer, memory, threads, gpus))
        return await self._sampler.start(frozen)

    async def start_server(self, plan: VllmPlan, exported: str, gpus: int) -> Facts:
        program = find_program(plan.config.executable)
        if not program:
            raise UserError(f"A Ray worker has no program {plan.config.executable!r}. Set rollout.vllm.executable.")
        plan = replace(plan, executable=program, gpus=[visible_gpus()[:gpus]])
        host = managed_host(plan, 0, Path(exported), self._scratch)
        self._make_worker(Server(host, plan, self._setup.agent_context.tokenizer.decode))
        return await self._sampler.start()

    async def run(self, job: GroupJob) -> dict[str, float]:
        """Runs a group, across any number of deliveries, and hands it in to the buffer. Returns the engine's counts."""
        running = asyncio.create_task(self._run(job))
        self._running[running] = job
        await asyncio.wait([running])
        del self._running[running]
        if not running.cancelled():  # by `end`
            running.result()
        return self._engine.take_metrics()

    async def drain(self) -> tuple[dict[int, list[Generation]], dict[str, float]]:
        """Stops generating until `open`. Returns each running group's drafts by its ticket, and the engine's counts."""
        await self._engine.interrupt()
        return {job.ticket: job.drafts for job in self._running.values()}, self._engine.take_metrics()

    async def open(self, version: int) -> None:
        await self._engine.update(version)

    async def progress(self) -> object:
        """Something that keeps changing unless the sampler is stuck. Groups may all be waiting for the user's code."""
        progress = await self._sampler.progress()  # which raises if its server has died
        return progress if self._engine.requests_in_sampler else time.monotonic()

    async def sampler(self, method: str, /, *arguments: Any, **options: Any) -> Any:
        """Calls a method of the sampler itself, past the gate."""
        if method == "generate":
            return await self._engine.generate_past_gate(*arguments)
        return await getattr(self._sampler, method)(*arguments, **options)

    async def sees(self, folder: str, listing: Listing) -> bool:
        return list_files(Path(folder)) == listing

    async def new_folder(self, label: str | None) -> str:
        """An empty folder for files that the trainer will send: for the weights of the version `label`, if given."""
        if label:
            shutil.rmtree(self._scratch / label, ignore_errors=True)
            return str(new_version_folder(self._scratch, label, keep=1))  # a server may read its adapter again
        return tempfile.mkdtemp(dir=self._scratch)

    async def append(self, path: str, piece: Any) -> None:
        with Path(path).open("ab") as file:
            await asyncio.to_thread(file.write, piece)

    async def end(self) -> str:
        """Stops the groups and closes everything. Returns what its sampler has to tell, such as the end of a log."""
        for running in self._running:
            running.cancel()
        post_mortem = await self._sampler.end() if self._sampler else ""
        await asyncio.gather(*self._running, return_exceptions=True)  # they give back their environments
        if self._scorer:
            self._scorer.close()
        if self._agent:
            await asyncio.to_thread(self._agent.close)
        return post_mortem

    def _make_scorer(self) -> Scorer:
        rewards = [cloudpickle.loads(reward).imported() for reward in self._setup.rewards]
        return Scorer(rewards, self._setup.scoring, self._on_user_thread)

    def _make_agent(self) -> Agent:
        factory = cloudpickle.loads(self._setup.agent_factory)
        return factory(replace(self._setup.agent_context, on_thread=self._on_user_thread))

    def _make_worker(self, sampler: LocalCopy | Server) -> None:
        assert self._agent
        self._sampler = sampler
        self._engine = GatedEngine(sampler)
        self._worker = RolloutWorker(self._engine, self._agent, self._scorer)

    async def _on_user_thread(self, call: Callable[[], Any]) -> Any:
        """Calls on the thread that imported the user's files, to which a connection that one opened may be bound."""
        return await asyncio.wrap_future(self._user_thread.submit(call_guarded, call))

    async def _run(self, job: GroupJob) -> None:
        worker = self._worker
        trajectories = await worker.run(job.task, job.sampling, job.seeds, job.trainer_state, job.drafts, job.split)
        await asyncio.to_thread(self._setup.buffer.append, [(job.ticket, trajectories, worker.metrics.pop(job.split))])
