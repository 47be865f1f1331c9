"""Steps per hour by staleness: the real scheduler, worker and buffer, on simulated devices and a simulated clock."""

import argparse
import asyncio
import heapq
import selectors
from dataclasses import dataclass, replace
from itertools import count
from statistics import fmean
from types import SimpleNamespace

import numpy as np

from grpo.curriculum.sources import ShuffledTasks
from grpo.records import Task
from grpo.rewards.scorer import RolloutMetrics
from grpo.rollout.agents.single_turn import SingleTurnAgent
from grpo.rollout.engines.interface import Generation, Request, SamplingParams
from grpo.rollout.scheduler import Scheduler
from grpo.rollout.worker import RolloutWorker

PROMPTS_PER_STEP = 32
GROUP_SIZE = 8
PROMPT_LENGTH = 256
MEDIAN_LENGTH = 600
LONGEST = 8192
TOKENS_AT_A_TIME = 8  # the simulation's resolution
NO_TEXT = SimpleNamespace(decode=lambda *_, **__: "")  # a tokenizer


@dataclass(frozen=True)
class Device:
    """Seconds. Writing a token for each of n sequences takes `per_round` + n x `per_token`."""

    per_round: float
    per_token: float
    per_prefilled_token: float = 2e-5
    delivery: float = 2.0
    sequences: int = 512


DEVICES = {"latency-bound": Device(8e-3, 4e-5), "throughput-bound": Device(2e-3, 2.5e-4)}


class SimulatedClock(asyncio.SelectorEventLoop):
    """Where the loop would sleep, the clock jumps."""

    def __init__(self) -> None:
        self.now = 0.0
        selector = selectors.SelectSelector()
        selector.select = self._jump
        super().__init__(selector)

    def time(self) -> float:
        return self.now

    def _jump(self, timeout: float | None) -> list:
        assert timeout is not None, "everything is waiting, and nothing will happen"
        self.now += timeout
        return []


class SimulatedEngine:
    """Like the vLLM engine: oldest group first, drained for each delivery, after which every context is read again."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._version = 0
        self._is_open = False
        self._waiting = []
        self._running = []
        self._arrivals = count()
        self._cached_groups = set()
        self._round = 0
        self._pump = None

    async def generate(self, request: Request) -> Generation:
        reply = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (request.group, next(self._arrivals), request, reply))
        self._wake()
        return await reply

    async def update(self, version: int) -> None:
        self._is_open = False
        if self._pump:
            await self._pump
        while self._running:
            self._give_back()
        await asyncio.sleep(self._device.delivery)
        self._version = version
        self._is_open = True
        self._cached_groups = set()
        self._wake()

    async def release(self) -> None:
        """The learner has a device of its own."""

    def _wake(self) -> None:
        if self._is_open and (self._pump is None or self._pump.done()):
            self._pump = asyncio.create_task(self._decode())

    async def _decode(self) -> None:
        device = self._device
        while self._is_open and (self._waiting or self._running):
            prefilled = 0
            while self._waiting and len(self._running) < device.sequences:
                group, arrival, request, reply = heapq.heappop(self._waiting)
                prefilled += len(request.generated)
                if group not in self._cached_groups:
                    prefilled += PROMPT_LENGTH
                self._cached_groups.add(group)
                last_round = self._round + length_of(request) - len(request.generated)
                heapq.heappush(self._running, (last_round, arrival, self._round, reply))
            decoding = TOKENS_AT_A_TIME * (device.per_round + len(self._running) * device.per_token)
            await asyncio.sleep(prefilled * device.per_prefilled_token + decoding)
            self._round += TOKENS_AT_A_TIME
            while self._running and self._running[0][0] <= self._round:
                self._give_back()

    def _give_back(self) -> None:
        last_round, _, first_round, reply = heapq.heappop(self._running)
        ids = np.zeros(min(last_round, self._round) - first_round, np.int32)
        reason = "stop" if last_round <= self._round else "abort"
        reply.set_result(Generation(ids, ids.astype(np.float32), ids + self._version, reason))


def length_of(request: Request) -> int:
    """Log-normal with a sigma of 1, half of whose variance belongs to the prompt."""
    of_prompt, own = (np.random.default_rng(seed).normal() for seed in (request.prompt_ids[0], request.seed))
    return int(np.clip(MEDIAN_LENGTH * np.exp((of_prompt + own) / np.sqrt(2)), 1, LONGEST))


async def score(task: Task, trajectories: list, *_: object) -> list:
    return [replace(trajectory, reward=float(index)) for index, trajectory in enumerate(trajectories)]


async def run(device: Device, staleness: int, steps: int, seconds_per_trained_token: float) -> SimpleNamespace:
    tasks = [Task(number, "", np.array([number], np.int32), {}) for number in range(steps * PROMPTS_PER_STEP)]
    scheduler = Scheduler(
        ShuffledTasks(tasks, 0),
        SamplingParams(LONGEST),
        group_size=GROUP_SIZE,
        batch_size=PROMPTS_PER_STEP,
        seed=0,
        max_staleness=staleness,
    )
    scorer = SimpleNamespace(score=score, metrics=RolloutMetrics([]))
    worker = RolloutWorker(SimulatedEngine(device), SingleTurnAgent(NO_TEXT), scorer)
    tokens = 0
    lags = []
    for version in range(steps):
        groups = await scheduler.next_batch(worker, version, None, steps - version)
        trained = sum(trajectory.sampled_tokens for group in groups for trajectory in group.trajectories)
        lags += [version - group.policy_version for group in groups]
        tokens += trained
        await asyncio.sleep(trained * seconds_per_trained_token)
    seconds = asyncio.get_running_loop().time()
    stale = scheduler.buffer.counts()["dropped/stale"]
    return SimpleNamespace(seconds=seconds, tokens=tokens, lags=lags, stale=stale)


def simulate(*arguments: object) -> SimpleNamespace:
    with asyncio.Runner(loop_factory=SimulatedClock) as runner:
        return runner.run(run(*arguments))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    print("device            staleness  steps/hour  ratio  mean lag  most lag  dropped as stale")
    for name, device in DEVICES.items():
        # Training is made to take as long, over the run, as on-policy generation does.
        untrained = simulate(device, 0, steps, 0.0)
        seconds_per_token = (untrained.seconds - steps * device.delivery) / untrained.tokens
        results = [simulate(device, staleness, steps, seconds_per_token) for staleness in (0, 1, 2)]
        for staleness, result in enumerate(results):
            assert result.tokens == untrained.tokens or result.stale, "the runs did not do the same work"
            print(
                f"{name:18}{staleness:9}{3600 * steps / result.seconds:12.1f}{results[0].seconds / result.seconds:7.2f}"
                f"{fmean(result.lags):10.2f}{max(result.lags):10}{result.stale:18}"
            )


if __name__ == "__main__":
    main()
