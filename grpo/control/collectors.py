"""Ray actors that step environments while the learner updates, and fill the detached buffer."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from grpo.buffer import DetachedReplayBuffer
from grpo.control.config import RunnerConfig
from grpo.control.envs import Envs, Layout, Step
from grpo.control.policy import Policy
from grpo.control.sac import SAC
from grpo.curriculum.stream import Outcome
from grpo.models.hardware import visible_gpus
from grpo.runtime import cluster
from grpo.runtime.console import say, warn
from grpo.runtime.errors import RunError, UserError, brief
from grpo.runtime.extras import require
from grpo.runtime.interrupts import signals_deferred
from grpo.runtime.seeds import derive_seed

_SECONDS_BETWEEN_REPORTS = 30

Report = tuple[list[tuple[str, Tensor]], list[Outcome]]  # of one step: what the environment logged, and its outcomes


class Collectors:
    """In a round, each collector takes `length` steps with one version of the policy.

    A round is handed out as the learner starts on the one before. So no step is more than 2 x `length` - 1 versions
    old when it is stored, none is dropped, and the ratio of updates to steps is what it is with no collectors.
    """

    def __init__(self, make_env: Callable[[int], Any], config: RunnerConfig, curriculum_seed: int) -> None:
        settings = config.collectors
        if not callable(make_env):
            raise UserError("With collectors.count set, env must be a function from a collector's number to a VecEnv.")
        require("control", "tensordict")
        self._varies = bool(config.curriculum.parameters)
        self._length = max(1, (settings.max_staleness + 1) // 2)
        self._depth = 2 if settings.max_staleness else 1
        self._seed, self._rounds = int(torch.randint(2**62, ())), 0
        self._under_way: deque[list[Any]] = deque()
        self._arrived: list[deque[Any]] = [deque() for _ in range(settings.count)]
        self._ready: deque[Step] = deque()
        self._curricula: list[dict[str, Any]] = []  # as last saved or loaded
        with ExitStack() as stack:
            was_connected, gpus = cluster.is_connected(), visible_gpus() if settings.gpus else []
            self._ray = ray = cluster.connect(settings.address, settings.count * settings.cpus, gpus)
            if not was_connected:
                stack.callback(ray.shutdown)
            actor = ray.remote(_Collector).options(num_cpus=settings.cpus, num_gpus=settings.gpus)
            self._actors = [actor.remote(number) for number in range(settings.count)]
            for one in self._actors:
                stack.callback(ray.kill, one)
            layout, *others = self._on_each("start", make_env, config, curriculum_seed)
            if odd := next((other for other in others if other != layout), None):
                raise UserError(f"The collectors' environments must be alike, but have {layout} and {odd}.")
            self.layout = replace(layout, num_envs=layout.num_envs * settings.count)
            self._buffer = stack.enter_context(
                closing(DetachedReplayBuffer(self._length, self._depth * settings.count))
            )
            self._cleanup = stack.pop_all()

    def begin(self, at_random_lengths: bool = False) -> None:
        self._on_each("begin", at_random_lengths)

    def collect(self, learner: SAC, version: int) -> Step:
        if not self._ready:
            with signals_deferred():
                while len(self._under_way) < self._depth:
                    self._hand_out(learner, version)
            reports = self._results(self._under_way[0])
            with signals_deferred():
                self._under_way.popleft()
                self._receive(reports)
        return self._ready.popleft()

    def curriculum_states(self) -> list[dict[str, Any]]:
        """Waits for the rounds under way. The loss of a collector does not keep the learner from being saved."""
        if not self._varies:
            return []
        try:
            self._curricula = [state for states in self._on_each("curriculum_states") for state in states]
        except RunError:
            warn("A collector is gone, so the curriculum is saved as it was at the last checkpoint.")
        return self._curricula

    def load_curriculum(self, states: Sequence[Mapping[str, Any]], _number: int) -> None:
        self._on_each("load_curriculum", states)
        self._curricula = [dict(state) for state in states]

    def discard(self) -> None:
        """Forgets what was collected ahead, when the learner has become another."""
        while self._under_way:
            self._results(self._under_way.popleft())
        self._buffer.clear()
        for held in (self._ready, *self._arrived):
            held.clear()

    def close(self) -> None:
        self._cleanup.close()

    def _hand_out(self, learner: SAC, version: int) -> None:
        self._rounds += 1
        policy, seed = learner.get_inference_policy("cpu"), derive_seed(self._seed, version, self._rounds)
        order = (policy, learner.is_warming_up, version, seed, self._length, self._buffer)
        self._under_way.append([actor.collect.remote(*order) for actor in self._actors])

    def _receive(self, reports: list[list[Report]]) -> None:
        while not all(self._arrived):  # a quick collector's next round may lie before a slow one's
            steps = self._buffer.sample()
            self._arrived[int(steps.pop("collector")[0])].append(steps)
        parts = [arrived.popleft() for arrived in self._arrived]
        versions = torch.stack([part.pop("version") for part in parts]).amin(0).tolist()
        columns = {name: torch.cat([part[name] for part in parts], 1) for name in parts[0].to_dict()}
        for index, version in enumerate(versions):
            transitions = {name: column[index] for name, column in columns.items()}
            logged = [entry for of_one in reports for entry in of_one[index][0]]
            outcomes = [outcome for of_one in reports for outcome in of_one[index][1]]
            self._ready.append(Step(transitions, version, logged, outcomes))

    def _on_each(self, method: str, *arguments: Any) -> list[Any]:
        return self._results([getattr(actor, method).remote(*arguments) for actor in self._actors])

    def _results(self, calls: Sequence[Any]) -> list[Any]:
        errors = self._ray.exceptions
        while True:
            try:
                return self._ray.get(calls, timeout=_SECONDS_BETWEEN_REPORTS)
            except errors.GetTimeoutError:
                say(f"Waiting for the collectors. Ray has these free: {self._ray.available_resources()}")
            except errors.RayTaskError as error:
                raise (error.cause if isinstance(error.cause, UserError) else error) from None
            except errors.RayActorError as error:
                raise RunError(f"A collector is gone. Resume from the last checkpoint. {brief(error)}") from None


class _Collector:
    def __init__(self, number: int) -> None:
        self._number = number

    def start(self, make_env: Callable[[int], Any], config: RunnerConfig, seed: int) -> Layout:
        torch.set_num_threads(config.collectors.cpus)
        env = make_env(self._number)
        self._device = torch.device(getattr(env, "device", "cpu"))
        self._envs = Envs(env, config, self._device, derive_seed(seed, self._number))
        return self._envs.layout

    def begin(self, at_random_lengths: bool) -> None:
        self._envs.begin(at_random_lengths)

    def curriculum_states(self) -> list[dict[str, Any]]:
        return self._envs.curriculum_states()

    def load_curriculum(self, states: Sequence[Mapping[str, Any]]) -> None:
        self._envs.load_curriculum(states, self._number)

    def collect(
        self, policy: Policy, is_uniform: bool, version: int, seed: int, length: int, buffer: DetachedReplayBuffer
    ) -> list[Report]:
        """Appends [length, environments, ...] to the buffer."""
        from tensordict import TensorDict

        generator = torch.Generator(self._device).manual_seed(derive_seed(seed, self._number))
        act = partial(policy.to(self._device).explore, generator=generator, is_uniform=is_uniform)
        steps = [self._envs.step(act, version) for _ in range(length)]
        rows = [{"usable": torch.ones_like(step.transitions["dones"])} | step.transitions for step in steps]
        columns = {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
        stamps = {"version": torch.full([length], version), "collector": torch.full([length], self._number)}
        buffer.append(TensorDict(columns | stamps, [length]))
        return [([(name, values.cpu()) for name, values in step.logged], step.outcomes) for step in steps]
