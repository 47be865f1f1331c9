"""Lends environments out, one borrower at a time."""

import asyncio
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, Self

from grpo.envs.openra import RustEnvHandle
from grpo.envs.process import ProcessEnv
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError, brief
from grpo.runtime.event_loop import in_daemon_thread

Factory = Callable[[str, int], Any]


@dataclass(eq=False)
class _Slot:
    """The place of one environment in a pool."""

    env: Any = None  # None: its next borrower makes one
    generation: int = 0  # how many times the scenario had changed when that was made
    unused_seed: int | None = None  # the one that it was made with, until it is first released
    is_written_off: bool = False  # another has taken its place


class EnvPool:
    """A thread-safe pool of `size` environments, each made by `env_factory(scenario_path, seed)`.

    With `processes`, each lives in a process of its own, and a call that takes over `call_timeout` seconds kills it.

    A slot is either free or one borrower's, and only whoever holds it makes or closes its environment. So each is
    closed once and never in use, and there are never more than `size`. No environment is called under the lock.
    """

    def __init__(
        self,
        size: int = 4,
        scenario_path: str = "",
        seed_generator: Iterable[int] | None = None,
        env_factory: Factory | None = None,
        *,
        processes: bool = False,
        call_timeout: float | None = None,
    ) -> None:
        if size < 1:
            raise UserError(f"A pool's size must be at least 1, not {size}.")
        if call_timeout is not None and not processes:
            raise UserError("call_timeout needs processes=True: a thread cannot be stopped.")
        self._size = size
        self._needs_scenario = env_factory is None
        self._factory: Factory = env_factory or RustEnvHandle
        if processes:
            self._factory = partial(ProcessEnv, self._factory, timeout=call_timeout)
        self._scenario = self._checked(scenario_path)
        self._generation = 0  # how many times the scenario has changed
        self._has_default_seeds = seed_generator is None
        self._seeds = count() if seed_generator is None else iter(seed_generator)
        self._lock = threading.Lock()
        self._is_shut_down = False
        self._free = deque(_Slot() for _ in range(size))
        self._lent: dict[int, _Slot] = {}
        self._waiting: dict[Future[_Slot], None] = {}  # in order of arrival
        try:
            self._make_all(side_by_side=processes)
        except BaseException:
            self.shutdown()
            raise

    @property
    def size(self) -> int:
        return self._size

    @property
    def available(self) -> int:
        return len(self._free)

    @property
    def scenario_path(self) -> str:
        return self._scenario

    def grow(self) -> None:
        """Makes one more environment, on this thread. If that fails, its place stays for a borrower to try again."""
        slot = _Slot()
        try:
            with self._lock:
                self._size += 1
                scenario = self._scenario
                slot.generation = self._generation
                slot.unused_seed = self._next_seed()
            slot.env = self._factory(scenario, slot.unused_seed)
        finally:
            self._give_back(slot)

    def acquire(self, timeout: float | None = 30.0) -> Any:
        """An environment of the present scenario, not reset. Raises `queue.Empty` if none comes free in time."""
        turn = self._queue_up()
        try:
            slot = turn.result(timeout)
        except BaseException as error:
            raise self._leave_queue(turn, error, timeout) from None
        return self._lend(slot)

    def release(self, env: Any, broken: bool = False) -> None:
        """One that is `broken` is closed, and replaced when it is next needed."""
        with self._lock:
            slot = self._lent.pop(id(env), None)
        if slot is None:
            raise UserError("This environment is not on loan from the pool. Was it released twice?")
        slot.unused_seed = None
        if broken or (isinstance(env, ProcessEnv) and not env.is_alive):
            _empty(slot)
        self._give_back(slot)

    def lease(self, seed: int | None = None, timeout: float | None = 30.0, **options: Any) -> "Lease":
        """For `with` or `async with`: acquires one, resets it with `seed` or the next one, and releases it."""
        return Lease(self, seed, timeout, options)

    def update_scenario(self, path: str) -> None:
        """Those on loan keep theirs until they are released."""
        with self._lock:
            self._scenario = self._checked(path)
            self._generation += 1
            if self._has_default_seeds:
                self._seeds = count()
            idle = self._free
            self._free = deque()
        for slot in idle:
            self._give_back(slot)

    def shutdown(self) -> None:
        """Closes the idle environments now, and each of the others when it is released."""
        with self._lock:
            self._is_shut_down = True
            idle = self._free
            self._free = deque()
            while turn := self._next_in_queue():
                turn.set_exception(RuntimeError("The pool is shut down."))
        for slot in idle:
            _empty(slot)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _checked(self, scenario: str) -> str:
        if self._needs_scenario and not scenario:
            raise UserError("The OpenRA simulator needs a scenario_path. For another environment, give an env_factory.")
        return scenario

    def _make_all(self, side_by_side: bool) -> None:
        def make(slot: _Slot, seed: int) -> None:
            slot.env = self._factory(self._scenario, seed)
            slot.unused_seed = seed

        seeds = [self._next_seed() for _ in self._free]
        if side_by_side:
            with ThreadPoolExecutor(self._size) as threads:
                list(threads.map(make, self._free, seeds))
        else:
            for slot, seed in zip(self._free, seeds, strict=True):
                make(slot, seed)

    def _next_seed(self) -> int:
        """Call it under the lock, since a generator cannot be shared by threads."""
        seed = next(self._seeds, None)
        if seed is None:
            raise UserError("The pool's seed_generator has run out of seeds.")
        return seed

    def _queue_up(self) -> Future[_Slot]:
        """A borrower's place in line, which gives a slot when one is free."""
        turn: Future[_Slot] = Future()
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError("The pool is shut down.")
            if self._free:
                turn.set_result(self._free.popleft())
            else:
                self._waiting[turn] = None
        return turn

    def _leave_queue(self, turn: Future[_Slot], cause: BaseException, timeout: float | None) -> BaseException:
        """Returns what to raise. The slot may have come in the very moment that its borrower gave up."""
        with self._lock:
            self._waiting.pop(turn, None)
        if not turn.cancel() and not turn.exception():
            self._give_back(turn.result())
        if isinstance(cause, TimeoutError):
            return queue.Empty(f"None of the pool's {self._size} environments came free in {timeout} s.")
        return cause

    def _next_in_queue(self) -> Future[_Slot] | None:
        while turn := next(iter(self._waiting), None):
            del self._waiting[turn]
            if turn.set_running_or_notify_cancel():
                return turn
        return None

    def _lend(self, slot: _Slot) -> Any:
        """The slot's environment, made anew if it has none of the present scenario."""
        try:
            while True:  # the scenario may change, or the pool shut down, while one is made
                with self._lock:
                    if self._is_shut_down:
                        raise RuntimeError("The pool is shut down.")
                    if slot.env is not None and slot.generation == self._generation:
                        self._lent[id(slot.env)] = slot
                        return slot.env
                    scenario = self._scenario
                    generation = self._generation
                    seed = self._next_seed()
                _empty(slot)
                slot.env = self._factory(scenario, seed)
                slot.generation = generation
                slot.unused_seed = seed
        except BaseException:
            self._give_back(slot)
            raise

    def _give_back(self, slot: _Slot) -> None:
        """Passes a slot to the next in line, or frees it. An environment that is no longer wanted is closed first."""
        while True:
            with self._lock:
                if slot.is_written_off:
                    break
                if slot.env is None or (slot.generation == self._generation and not self._is_shut_down):
                    turn = self._next_in_queue()
                    if turn:
                        turn.set_result(slot)
                    elif not self._is_shut_down:
                        self._free.append(slot)
                    return
            _empty(slot)
        _empty(slot)

    def _write_off(self, slot: _Slot) -> None:
        with self._lock:
            was_written_off = slot.is_written_off
            slot.is_written_off = True
        if not was_written_off:
            self._give_back(_Slot())

    def _seed_for(self, env: Any) -> int:
        """No seed is skipped: one that made an environment also starts its first episode."""
        with self._lock:
            unused = self._lent[id(env)].unused_seed
            return self._next_seed() if unused is None else unused


class Lease:
    """The loan of one environment, for a `with` or `async with` block.

    Inside the block it has `env`, the `seed` that it was reset with, and the `observation` that the reset gave.

    If the block or the reset raises, the environment counts as broken. With `async with`, every call runs in a
    thread, one after another, so a cancelled block gives the environment back only once it is idle.
    """

    def __init__(self, pool: EnvPool, seed: int | None, timeout: float | None, options: dict[str, Any]) -> None:
        self.seed = seed
        self._pool = pool
        self._timeout = timeout
        self._options = options
        self._slot: _Slot | None = None
        self._last_call: Future[Any] | None = None
        self.env: Any = None
        self.observation: Any = None

    def __enter__(self) -> Self:
        self._begin(self._pool.acquire(self._timeout))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        env = self.env
        self.env = None
        if env is not None:
            self._pool.release(env, broken=kind is not None)

    async def __aenter__(self) -> Self:
        turn = self._pool._queue_up()
        try:
            async with asyncio.timeout(self._timeout):
                slot = await asyncio.wrap_future(turn)
        except BaseException as error:
            raise self._pool._leave_queue(turn, error, self._timeout) from None
        self._slot = slot
        try:
            await self._run(lambda: self._begin(self._pool._lend(slot)))
        except BaseException as error:
            await self.__aexit__(type(error))
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        is_idle = not self._last_call or self._last_call.done()  # else a call was abandoned, and may hang
        released = self._run(partial(self.__exit__, kind))
        if is_idle:
            await released

    async def step(self, *arguments: Any, **keywords: Any) -> Any:
        """`env.step`, off the event loop. For `async with`."""
        return await self._run(partial(self.env.step, *arguments, **keywords))

    def _write_off(self) -> None:
        """For a call that hangs in its thread. The pool fills its place, and closes it if the call ever ends."""
        if self._slot:
            self._pool._write_off(self._slot)

    def _run(self, call: Callable[[], Any]) -> asyncio.Future[Any]:
        self._last_call = in_daemon_thread(call, after=self._last_call)
        return asyncio.wrap_future(self._last_call)

    def _begin(self, env: Any) -> None:
        self.env = env
        try:
            if self.seed is None:
                self.seed = self._pool._seed_for(env)
            self.observation = env.reset(seed=self.seed, **self._options)
        except BaseException as error:
            self.__exit__(type(error))
            raise


def _empty(slot: _Slot) -> None:
    """Closes the slot's environment, if it has one."""
    env = slot.env
    slot.env = None
    try:
        if env is not None:
            env.close()
    except Exception as error:  # the rest must still be closed, and the slot refilled
        warn(f"An environment failed to close. {brief(error)}")
