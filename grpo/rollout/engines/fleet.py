"""An engine made of replicas, which it keeps alive and on the learner's version of the weights."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Executor
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple

from grpo.models.offload import Room, Tenant
from grpo.models.weights import Weights
from grpo.rollout.config import FleetConfig
from grpo.rollout.engines.delivery import LABEL_PREFIX, Delivery, living, on_each
from grpo.rollout.engines.interface import NOTHING, Generation, Request
from grpo.rollout.engines.probe import Probe
from grpo.rollout.engines.replica import Lost, Replica
from grpo.rollout.engines.router import Router
from grpo.runtime.console import say
from grpo.runtime.errors import RunError, UserError
from grpo.runtime.supervisor import Supervisor

_SECONDS_TO_LEAVE = 6  # for a replica that is ending to let go of what the delivery gave it


class Turns(NamedTuple):
    """How replicas take turns with the learner on its GPUs."""

    learner: Tenant
    room: Room


class Fleet:
    """An `Engine`. A replica gets requests only while it holds checked weights, and is drained before they change.

    So each reply is of one version, and the caller goes on with it under the next. A lost replica's requests
    return empty, and are sent again the same way. Weights are read only between `update` and `release`.
    The replicas end when the event loop cancels its tasks.

    Args:
        makers: For each replica, a function that makes it, and later its replacements.
        config: Limits on requests, time and restarts.
        weights: The learner's.
        delivery: Takes the weights to a replica.
        probe: Checks that they have arrived.
        compute: Runs whatever touches the learner's tensors.
        turns: If they share the learner's GPUs. It moves off before any wakes, and comes back once all sleep.
    """

    def __init__(
        self,
        makers: Sequence[Callable[[], Replica]],
        config: FleetConfig,
        weights: Weights,
        delivery: Delivery,
        probe: Probe,
        compute: Executor,
        turns: Turns | None = None,
    ) -> None:
        self.library_versions: dict[str, str] = {}
        self.replicas: list[Replica] = []  # those that have started and not yet ended
        self.router = Router(self.replicas, config.max_requests)
        self._makers = makers
        self._config = config
        self._weights = weights
        self._delivery = delivery
        self._probe = probe
        self._compute = compute
        self._turns = turns
        self._has_gpu = False  # whether the learner has made room
        self._supervisor = Supervisor(len(makers), config.max_restarts)
        self._keepers: list[asyncio.Task[None]] = []  # a `_keep_alive` for each maker
        self._first_starts_are_over = False
        self._version = -1
        self._id = uuid.uuid4().hex[:8]  # tells our weights from those that another run left on a server
        self._staged_label = ""
        self._may_read_weights = False
        self._lock = asyncio.Lock()  # held while replicas are drained, sent weights or put to sleep
        self._changed = asyncio.Event()  # wakes `_until`
        self._failure: Exception | None = None
        self._metrics: dict[str, float] = {}

    async def generate(self, request: Request) -> Generation:
        with suppress(Lost):
            async with self.router.place(request.group) as replica:
                return await replica.generate(request)
        return NOTHING

    async def interrupt(self) -> None:
        """Has every request return what it has written so far."""
        async with self._lock:
            serving = [replica for replica in self.replicas if replica.is_open]
            await on_each(serving, lambda replica: replica.drain())
            await self._open(serving)

    async def update(self, version: int) -> None:
        """Delivers the learner's weights as `version`, and returns once a replica serves them.

        The first call starts the replicas, and waits for all of them.
        """
        if not self._keepers:
            self._keepers = [asyncio.create_task(self._keep_alive(number)) for number in range(len(self._makers))]
            asyncio.gather(*self._keepers, return_exceptions=True).add_done_callback(lambda _: self._delivery.close())
        async with self._lock:
            self._version = version
            self._may_read_weights = True
            self._changed.set()
            await self._deliver()
        await self._until(
            lambda: self._supervisor.all_have_started and any(replica.is_open for replica in self.replicas)
        )

    async def release(self) -> None:
        """Gives the weights back to the learner, and a shared GPU too."""
        async with self._lock:
            self._may_read_weights = False
            if self._turns:
                await on_each(self.replicas, lambda replica: replica.sleep())
        if self._turns:
            await self._until(lambda: all(replica.is_asleep for replica in self.replicas))  # or has been ended
            await self._move_learner(self._turns.learner.come_back)
            self._has_gpu = False

    def add_metrics(self, counts: dict[str, float]) -> None:
        for name, count in counts.items():
            self._metrics[name] = self._metrics.get(name, 0) + count

    def take_metrics(self) -> dict[str, float]:
        """The metrics since the last call, and the restarts so far."""
        metrics = self._metrics
        self._metrics = {}
        section = self._config.key.removeprefix("rollout.")
        return metrics | {f"{section}/restarts": self._supervisor.restarts}

    async def _deliver(self) -> None:
        """Brings every living replica to the present version. The caller holds the lock."""
        behind = [
            replica for replica in living(self.replicas) if not replica.is_open or replica.version != self._version
        ]
        if not behind:
            return
        began = time.perf_counter()
        label = f"{LABEL_PREFIX}{self._id}-{self._version}"
        await asyncio.wrap_future(self._compute.submit(self._stage, label))
        await self._take_gpu()
        self.router.forget_homes()
        await on_each(behind, lambda replica: replica.drain())
        await on_each(behind, lambda replica: replica.pause())
        await self._delivery.deliver(living(behind), label)
        await self._take_gpu()  # what the delivery left in torch's cache is where a server's own cache wakes
        await on_each(behind, lambda replica: self._resume_and_check(replica, label))
        await self._open(behind)
        self.add_metrics({"time/delivery": time.perf_counter() - began})

    async def _take_gpu(self) -> None:
        """Has the learner make room on a shared GPU, or if it has, give back what it has cached since."""
        if not self._turns:
            return
        learner, room = self._turns
        await self._move_learner(learner.free_cache if self._has_gpu else partial(learner.make_room, room))
        self._has_gpu = True

    async def _move_learner(self, move: Callable[[], None]) -> None:
        began = time.perf_counter()
        await asyncio.wrap_future(self._compute.submit(move))
        self.add_metrics({"time/offload": time.perf_counter() - began})

    def _stage(self, label: str) -> None:
        """Readies the weights for sending, once for each version."""
        if label != self._staged_label:
            if not self._weights.are_finite():  # otherwise the replicas would be blamed, and restarted
                raise RunError(
                    "The learner's weights are not finite, so they were not sent. The checkpoints are intact."
                )
            self._delivery.stage(label)
            self._staged_label = label

    async def _resume_and_check(self, replica: Replica, label: str) -> None:
        """For one that got all the weights. Any other stays paused, since half-loaded weights kill a vLLM server."""
        await replica.resume(label, self._version)
        replica.version = self._version
        if not replica.deliveries:
            await self._delivery.check(replica, label)
        gap = await self._probe.check(replica, self._delivery.likely_fault)
        self._metrics["sampling/probe_gap"] = max(gap, self._metrics.get("sampling/probe_gap", 0))
        replica.deliveries += 1

    async def _open(self, replicas: Sequence[Replica]) -> None:
        """Opens them to requests all at once, or the first would take every one."""
        await on_each(replicas, lambda replica: replica.open())
        for replica in replicas:
            replica.is_open = not replica.lost.done()
        self.router.dispatch()
        self._changed.set()

    async def _keep_alive(self, number: int) -> None:
        """Runs one replica after another in this place. An error here fails the whole fleet."""
        try:
            while True:
                replica = self._makers[number]()
                replica.lost.add_done_callback(lambda _: self._changed.set())
                try:
                    cause = await self._serve(replica, number)
                finally:
                    post_mortem = await self._end(replica)
                if replica.deliveries > 1:  # it served one version to its end
                    self._supervisor.note_useful_work(number)
                start_error = UserError if cause.endswith("status 2") else RunError  # how vLLM rejects its arguments
                self._supervisor.note_loss(number, replica.name, cause, post_mortem, start_error)
        except Exception as error:
            self._failure = self._failure or error
            self.router.fail(self._failure)
            self._changed.set()

    async def _serve(self, replica: Replica, number: int) -> str:
        """Starts a replica, gives it the weights and watches it until it is lost. Returns the cause."""
        watch = None
        try:
            if self._turns:
                async with self._learner_waiting(replica):
                    await self._take_gpu()
                    await self._start(replica)
                    await replica.sleep()  # so that the first delivery too has the room of its cache
            else:
                await self._start(replica)
            watch = asyncio.create_task(replica.watch())
            await self._until(lambda: self._first_starts_are_over or replica.lost.done())  # to share one delivery
            async with self._learner_waiting(replica):
                await self._deliver()
            if replica.deliveries:
                say(f"{replica.name} is ready, with version {replica.version} of the weights.")
                self._supervisor.note_ready(number)
                self._changed.set()
            return await asyncio.shield(replica.lost)
        except Lost as error:
            return str(error)
        finally:
            if watch:
                watch.cancel()

    async def _start(self, replica: Replica) -> None:
        replica.facts = await replica.start()
        self.library_versions |= replica.facts.library_versions
        self.replicas.append(replica)
        self._first_starts_are_over |= len(self.replicas) == len(self._makers)
        self._changed.set()

    async def _end(self, replica: Replica) -> str:
        """Ends a replica's process. Returns its post-mortem."""
        try:
            with suppress(Lost, RunError, TimeoutError):
                if replica in self.replicas:
                    await asyncio.wait_for(self._delivery.leave(replica), _SECONDS_TO_LEAVE)
        finally:
            post_mortem = await replica.end()
        if replica in self.replicas:
            self.replicas.remove(replica)
        self._changed.set()
        return post_mortem

    @asynccontextmanager
    async def _learner_waiting(self, replica: Replica) -> AsyncIterator[None]:
        """A block in which the learner's weights are those of `_version`, and it does not use its GPU."""
        while True:
            await self._until(lambda: self._may_read_weights or replica.lost.done())
            if replica.lost.done():
                raise Lost(replica.lost.result())
            async with self._lock:
                if self._may_read_weights:
                    yield
                    return

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Waits for the condition, or raises the fleet's failure."""
        while not self._failure and not condition():
            self._changed.clear()
            await self._changed.wait()
        if self._failure:
            raise self._failure
