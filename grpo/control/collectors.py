"""Ray actors that step environments while the learner updates, and fill the detached buffer."""

import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpo.buffer import DetachedReplayBuffer
from grpo.control.envs import EnvSpec, EnvStep, LocalEnvs
from grpo.control.policy import SACPolicy
from grpo.control.runner_config import RunnerConfig
from grpo.control.sac import SAC
from grpo.curriculum.stream import Outcome
from grpo.models.hardware import visible_gpus
from grpo.runtime import cluster
from grpo.runtime.console import say, warn
from grpo.runtime.errors import UserError, brief
from grpo.runtime.extras import require
from grpo.runtime.interrupts import signals_deferred
from grpo.runtime.seeds import derive_seed
from grpo.runtime.supervisor import Supervisor

_SECONDS_BETWEEN_REPORTS = 30


class _Order(NamedTuple):
    """What each collector is to do in one round."""

    policy: SACPolicy
    is_uniform: bool  # whether actions are still drawn uniformly
    version: int
    seed: int
    length: int


class _Report(NamedTuple):
    """What a collector returns of a round. Its transitions go to the buffer."""

    logged: list[list[tuple[str, Tensor]]]  # for each step
    outcomes: list[list[Outcome]]  # for each step
    is_first: bool  # of this process, whose episodes do not follow from those of the one that it replaced


class _Call(NamedTuple):
    """An order that was sent to one collector."""

    ticket: int  # marks its transitions in the buffer, where a lost collector may have left some for the same round
    report: Any  # Ray's reference to a `_Report`


@dataclass
class _Round:
    """An order, and its call to each collector."""

    order: _Order
    calls: list[_Call]


class _CollectorLost(Exception):
    """A collector's process is gone. Its message is the cause."""


class Collectors:
    """A `StepSource` on Ray. In a round, each collector takes `length` steps with one version of the policy.

    A round is handed out as the learner starts on the one before. So no step is more than 2 x `length` - 1 versions
    old when it is stored, none is dropped, and the ratio of updates to steps is what it is with no collectors.
    That holds across the loss of a collector, whose replacement is sent the rounds that it had not finished.
    """

    def __init__(self, make_env: Callable[[int], Any], config: RunnerConfig, curriculum_seed: int) -> None:
        settings = config.collectors
        if not callable(make_env):
            raise UserError("With collectors.count set, env must be a function from a collector's number to a VecEnv.")
        require("control", "tensordict")
        self._make_env = make_env
        self._config = config
        self._curriculum_seed = curriculum_seed
        self._numbers = range(settings.count)
        self._supervisor = Supervisor(settings.count, settings.max_restarts)
        self._length = max(1, (settings.max_staleness + 1) // 2)
        self._most_under_way = 2 if settings.max_staleness else 1
        self._seed = int(torch.randint(2**62, ()))
        self._rounds_handed_out = 0
        self._tickets = itertools.count()
        self._under_way: deque[_Round] = deque()
        self._arrived: dict[int, Any] = {}  # transitions taken from the buffer, by ticket
        self._ready: deque[EnvStep] = deque()
        # A replacement starts from these.
        self._curricula: list[dict[str, Any]] = []  # as last saved or loaded
        self._at_random_lengths = False

        with ExitStack() as stack:
            was_connected = cluster.is_connected()
            gpus = visible_gpus() if settings.gpus else []
            self._ray = cluster.connect(settings.address, settings.count * settings.cpus, gpus)
            if not was_connected:
                stack.callback(self._ray.shutdown)
            self._actor_class = self._ray.remote(_Collector).options(num_cpus=settings.cpus, num_gpus=settings.gpus)
            self._actors = [self._actor_class.remote(number) for number in self._numbers]
            self._setup_calls: list[list[Any]] = [[] for _ in self._numbers]  # of a replacement, until they are checked
            stack.callback(self._kill_actors)
            self.spec = self._start_all()
            self._buffer = stack.enter_context(closing(DetachedReplayBuffer(self._length)))
            self._cleanup = stack.pop_all()

    def begin(self, at_random_lengths: bool) -> None:
        self._at_random_lengths = at_random_lengths
        self._call_each("begin", at_random_lengths)

    def collect(self, learner: SAC, version: int) -> EnvStep:
        """The next step of every environment. A signal may land in the wait for it, and leaves the rounds in order."""
        if not self._ready:
            with signals_deferred():
                while len(self._under_way) < self._most_under_way:
                    self._hand_out(learner, version)
            calls = self._under_way[0].calls
            reports = [self._until_answered(number, lambda number: calls[number].report) for number in self._numbers]
            with signals_deferred():
                self._receive(calls, reports)
                self._under_way.popleft()
        return self._ready.popleft()

    def check(self) -> None:
        """Each collector checks its own steps, before it hands them over."""

    def metrics(self) -> dict[str, float]:
        return {"collectors/restarts": self._supervisor.restarts}

    def curriculum_states(self) -> list[dict[str, Any]]:
        """Waits for the rounds under way. It replaces no collector, since a run that is stopping must save at once."""
        if not self._config.curriculum.parameters:
            return []
        is_replacing = any(self._setup_calls)  # a replacement may be slow to start, or have failed to
        if not is_replacing:
            calls = [actor.curriculum_states.remote() for actor in self._actors]
            with suppress(_CollectorLost):
                self._curricula = [state for number in self._numbers for state in self._answer(number, calls[number])]
                return self._curricula
        warn("A collector is gone, so the curriculum is saved as it was at the last checkpoint.")
        return self._curricula

    def load_curriculum(self, states: Sequence[Mapping[str, Any]], number: int) -> None:
        self._call_each("load_curriculum", states)
        self._curricula = [dict(state) for state in states]

    def discard(self) -> None:
        while self._under_way:
            for number, call in enumerate(self._under_way.popleft().calls):
                with suppress(_CollectorLost):  # the next call finds it so too, and replaces it
                    self._answer(number, call.report)
        self._buffer.clear()
        self._arrived.clear()
        self._ready.clear()

    def close(self) -> None:
        self._cleanup.close()

    def _start_all(self) -> EnvSpec:
        """Has the collectors make their environments. Returns the spec of all of them together."""
        calls = [self._start(number) for number in self._numbers]
        specs = []
        for number in self._numbers:
            specs.append(self._until_answered(number, lambda number: calls[number]))
            self._supervisor.note_ready(number)
        for spec in specs:
            if spec != specs[0]:
                raise UserError(f"The collectors' environments must be alike, but have {specs[0]} and {spec}.")
        return replace(specs[0], num_envs=specs[0].num_envs * len(specs))

    def _start(self, number: int) -> Any:
        return self._actors[number].start.remote(self._make_env, self._config, self._curriculum_seed)

    def _kill_actors(self) -> None:
        for actor in self._actors:
            self._ray.kill(actor)

    def _hand_out(self, learner: SAC, version: int) -> None:
        """Starts a round with the learner's present policy."""
        self._rounds_handed_out += 1
        order = _Order(
            policy=learner.get_inference_policy("cpu"),
            is_uniform=learner.is_warming_up,
            version=version,
            seed=derive_seed(self._seed, version, self._rounds_handed_out),
            length=self._length,
        )
        self._under_way.append(_Round(order, [self._send(number, order) for number in self._numbers]))

    def _send(self, number: int, order: _Order) -> _Call:
        ticket = next(self._tickets)
        return _Call(ticket, self._actors[number].collect.remote(order, ticket, self._buffer))

    def _receive(self, calls: Sequence[_Call], reports: Sequence[_Report]) -> None:
        """Joins the collectors' parts of a finished round into steps of all the environments."""
        parts = [self._take_transitions(call.ticket) for call in calls]
        versions = torch.stack([part.pop("version") for part in parts]).amin(0).tolist()
        columns = {name: torch.cat([part[name] for part in parts], 1) for name in parts[0].to_dict()}
        envs_each = self.spec.num_envs // len(reports)
        new_envs = [env for env in range(self.spec.num_envs) if reports[env // envs_each].is_first]
        for index, version in enumerate(versions):
            step = EnvStep(
                transitions={name: column[index] for name, column in columns.items()},
                version=version,
                logged=[entry for report in reports for entry in report.logged[index]],
                outcomes=[outcome for report in reports for outcome in report.outcomes[index]],
                new_envs=new_envs if index == 0 else [],
            )
            self._ready.append(step)
        for number in self._numbers:
            self._supervisor.note_useful_work(number)

    def _take_transitions(self, ticket: int) -> Any:
        """The transitions of a finished call. Those of a quick collector's next round may lie before them."""
        while ticket not in self._arrived:
            transitions = self._buffer.sample()
            found = int(transitions.pop("ticket")[0])
            if any(found == call.ticket for under_way in self._under_way for call in under_way.calls):
                self._arrived[found] = transitions
        return self._arrived.pop(ticket)

    def _call_each(self, method: str, *arguments: Any) -> None:
        for number in self._numbers:
            self._until_answered(number, lambda number: getattr(self._actors[number], method).remote(*arguments))

    def _until_answered(self, number: int, call_to: Callable[[int], Any]) -> Any:
        """The answer to `call_to(number)`, which is asked for again after each replacement of that collector."""
        while True:
            try:
                return self._answer(number, call_to(number))
            except _CollectorLost as loss:
                cause = str(loss)
            with signals_deferred():
                self._supervisor.note_loss(number, f"Collector {number}", cause)
                self._replace(number)

    def _replace(self, number: int) -> None:
        """Starts another collector in a lost one's place, and sends it the unfinished rounds. Waits for nothing."""
        self._ray.kill(self._actors[number])
        actor = self._actor_class.remote(number)
        self._actors[number] = actor
        self._setup_calls[number] = [
            self._start(number),
            actor.load_curriculum.remote(self._curricula),
            actor.begin.remote(self._at_random_lengths),
        ]
        for under_way in self._under_way:
            try:
                self._ray.get(under_way.calls[number].report, timeout=0)
            except self._ray.exceptions.RayError:
                self._arrived.pop(under_way.calls[number].ticket, None)
                under_way.calls[number] = self._send(number, under_way.order)

    def _answer(self, number: int, call: Any) -> Any:
        """Waits for a call. A replacement's setup goes first, since an error there is the cause of any later one."""
        setup_calls = self._setup_calls[number]
        while setup_calls:
            self._get(setup_calls[0])
            del setup_calls[0]
        return self._get(call)

    def _get(self, call: Any) -> Any:
        """`ray.get`, which raises the environment's own error, or `_CollectorLost`."""
        errors = self._ray.exceptions
        while True:
            try:
                return self._ray.get(call, timeout=_SECONDS_BETWEEN_REPORTS)
            except errors.GetTimeoutError:
                say(f"Waiting for the collectors. Ray has these free: {self._ray.available_resources()}")
            except errors.RayTaskError as error:
                raise (error.cause if isinstance(error.cause, UserError) else error) from None
            except errors.RayError as error:
                raise _CollectorLost(f"its process is gone ({brief(error)})") from None


class _Collector:
    """The Ray actor, which runs its calls in the order that they were made."""

    def __init__(self, number: int) -> None:
        self._number = number
        self._has_collected = False

    def start(self, make_env: Callable[[int], Any], config: RunnerConfig, curriculum_seed: int) -> EnvSpec:
        torch.set_num_threads(config.collectors.cpus)
        env = make_env(self._number)
        self._device = torch.device(getattr(env, "device", "cpu"))
        self._envs = LocalEnvs(env, config, self._device, derive_seed(curriculum_seed, self._number))
        return self._envs.spec

    def begin(self, at_random_lengths: bool) -> None:
        self._envs.begin(at_random_lengths)

    def curriculum_states(self) -> list[dict[str, Any]]:
        return self._envs.curriculum_states()

    def load_curriculum(self, states: Sequence[Mapping[str, Any]]) -> None:
        self._envs.load_curriculum(states, self._number)

    def collect(self, order: _Order, ticket: int, buffer: DetachedReplayBuffer) -> _Report:
        """Takes a round's steps, and appends them to the buffer as [length, environments, ...]."""
        from tensordict import TensorDict

        generator = torch.Generator(self._device).manual_seed(derive_seed(order.seed, self._number))
        act = partial(order.policy.to(self._device).explore, generator=generator, is_uniform=order.is_uniform)
        steps = [self._envs.step(act, order.version) for _ in range(order.length)]
        self._envs.check()

        columns = {name: torch.stack([step.transitions[name] for step in steps]) for name in steps[0].transitions}
        columns["version"] = torch.full([order.length], order.version)
        columns["ticket"] = torch.full([order.length], ticket)
        buffer.append(TensorDict(columns, [order.length]))

        report = _Report(
            logged=[[(name, values.cpu()) for name, values in step.logged] for step in steps],
            outcomes=[step.outcomes for step in steps],
            is_first=not self._has_collected,
        )
        self._has_collected = True
        return report
