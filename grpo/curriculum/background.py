"""The active sampler for SAC. Its Gaussian process is fitted in another process, while the environments go on.

A thread would not do: a fit holds Python's lock for most of its time, and seeds torch's global generator.
"""

import threading
import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from grpo.curriculum.behavior import Attempt, Behavior, Sampler
from grpo.curriculum.config import ControlCurriculumConfig
from grpo.curriculum.space import Points
from grpo.runtime.errors import RunError
from grpo.runtime.seeds import derive_seed
from grpo.runtime.workers import Worker

_POOLS = 16  # in a round of many environments


class BackgroundBehavior(Behavior):
    """A `Behavior` whose active sampler proposes the batch that was last fitted.

    A fit is taken up exactly `fit_steps` steps after it began, so the tasks do not depend on how long it took.

    With many environments a round is about one episode of each. Episodes on nearby tasks are pooled into one result,
    so that the same `capacity`, and so the same cost of a fit, covers any number of them.
    """

    def __init__(self, settings: ControlCurriculumConfig, num_envs: int, seed: int) -> None:
        pools = min(max(settings.num_batch, _POOLS), settings.active_learning.capacity // 2)
        self._episodes_per_pool = num_envs // pools
        if self._episodes_per_pool > 1:
            settings = settings.model_copy(update={"num_batch": pools, "num_repeat": 1})
        super().__init__(settings, seed)
        self._fit_steps = settings.fit_steps
        self._unpooled: list[Attempt] = []
        self._batch: _Batch | None = None
        self._fit: Future[Points] | None = None  # the one under way
        self._steps_left = 0  # until it is taken up
        self._is_just_loaded = False  # from a load until the next step
        self._rounds_fitted = 0
        self._fitter = _Fitter()
        weakref.finalize(self, self._fitter.close)

    def record_attempts(self, attempts: list[Attempt]) -> bool:
        if self._episodes_per_pool <= 1:
            return super().record_attempts(attempts)
        pools = self._settings.num_batch
        self._unpooled += attempts
        if len(self._unpooled) < pools * self._episodes_per_pool:
            return False
        means = pooled(np.array(self._unpooled), pools)
        self._unpooled = []
        return super().record_attempts(means)

    def count_step(self) -> None:
        self._steps_left -= 1
        if self._is_just_loaded or self._steps_left <= 0:
            self._finish_fit()
            self._begin_fit()
        self._is_just_loaded = False

    def close(self) -> None:
        self._fitter.close()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Begins a fit of the saved results, which the next step waits for."""
        super().load_state_dict(state)
        self._unpooled = []
        self._batch = None
        self._fit = None
        self._rounds_fitted = 0
        self._begin_fit()
        self._is_just_loaded = True

    def _fit_sampler(self) -> Sampler | None:
        """Before the first step since a load it waits, so that the first episodes are not uniform."""
        if self._is_just_loaded:
            self._finish_fit()
        return self._batch

    def _begin_fit(self) -> None:
        """Hands the worker the results, if a round has ended since it last had them."""
        if self._is_warmed_up() and self._rounds > self._rounds_fitted:
            settings = self._settings.model_copy(update={"exploration": 0})
            request = (settings, derive_seed(self._seed, "fit"), self.state_dict())
            self._fit = self._fitter.submit(request)
            self._steps_left = self._fit_steps
            self._rounds_fitted = self._rounds

    def _finish_fit(self) -> None:
        if self._fit is None:
            return
        try:
            self._batch = _Batch(self._fit.result())
        except ChildProcessError as error:
            raise RunError(f"The active sampler could not fit its model: {error}.") from None
        self._fit = None
        self._sampler = None


class _Fitter:
    """The process that fits. A daemon thread waits for each answer, since an executor's would hold up Python's exit."""

    def __init__(self) -> None:
        self._worker = Worker(__name__, "serve")
        self._turn = threading.Lock()  # a load begins a fit while another may be under way

    def submit(self, request: Any) -> Future[Points]:
        answer: Future[Points] = Future()
        threading.Thread(target=self._ask, args=(request, answer), name="curriculum", daemon=True).start()
        return answer

    def close(self) -> None:
        self._worker.child.kill()

    def _ask(self, request: Any, answer: Future[Points]) -> None:
        try:
            with self._turn:
                answer.set_result(self._worker.ask(request, timeout=None))
        except Exception as error:
            answer.set_exception(error)


class _Batch:
    """A `Sampler` that gives the tasks of one batch equally often, in a random order."""

    def __init__(self, points: Points) -> None:
        self._points = points

    def propose(self, count: int, generator: np.random.Generator) -> Points:
        return np.resize(generator.permutation(self._points), (count, self._points.shape[1]))


def pooled(attempts: np.ndarray, count: int) -> list[Attempt]:
    """The means of `count` equal groups of nearby attempts, found by halving them along their widest parameter."""
    if count == 1:
        return [attempts.mean(0).tolist()]
    widest = attempts[:, :-1].var(0).argmax()
    ordered = attempts[attempts[:, widest].argsort(kind="stable")]
    lower_count = count // 2
    lower, upper = np.split(ordered, [len(attempts) * lower_count // count])
    return pooled(lower, lower_count) + pooled(upper, count - lower_count)


def serve(connection: Connection) -> None:
    """The worker's program. It answers a behaviour's settings, seed and state with a batch of tasks."""
    import_module("grpo.curriculum.active")  # now, during the warm-up: it takes longer than a fit
    while True:
        settings, seed, state = connection.recv()
        behavior = Behavior(settings, seed)
        behavior.load_state_dict(state)
        connection.send(behavior.propose_points(settings.num_batch))
