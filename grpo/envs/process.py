"""An environment in a process of its own: it steps beside the others, and its crash is not ours."""

import pickle
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from grpo.runtime.errors import UserError, brief
from grpo.runtime.workers import Worker

_SECONDS_TO_START = 600
_SECONDS_TO_CLOSE = 10


class ProcessEnv:
    """Stands for an environment that lives in another process.

    Calls raise `ChildProcessError` if the process has died, and `TimeoutError` after killing one that is too slow.
    What the environment raises comes back as a `RuntimeError` with its traceback.
    """

    def __init__(
        self, factory: Callable[[str, int], Any], scenario_path: str, seed: int, timeout: float | None
    ) -> None:
        try:
            recipe = cloudpickle.dumps((factory, scenario_path, seed))
        except Exception as error:
            raise UserError(f"env_factory cannot be sent to another process. {brief(error)}") from None
        self._timeout = timeout
        self._worker = Worker(__name__, "serve")
        try:
            self._ask(recipe, _SECONDS_TO_START)
        except BaseException:
            self._worker.child.kill()
            raise

    @property
    def is_alive(self) -> bool:
        return self._worker.child.exit_status() is None

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        return self.call("reset", *arguments, **keywords)

    def step(self, *arguments: Any, **keywords: Any) -> Any:
        return self.call("step", *arguments, **keywords)

    def call(self, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        """Any other method of the environment."""
        return self._ask(cloudpickle.dumps((method, arguments, keywords)), self._timeout)

    def close(self) -> None:
        try:
            with suppress(ChildProcessError):
                self._ask(pickle.dumps(("close", (), {})), self._timeout or _SECONDS_TO_CLOSE)
        finally:
            self._worker.child.kill()

    def _ask(self, request: bytes, timeout: float | None) -> Any:
        result, failure = pickle.loads(self._worker.ask(request, timeout))
        if failure:
            raise RuntimeError(f"The environment raised, in its own process:\n{failure}")
        return result


def serve(connection: Connection) -> None:
    """The program of that process. The first request makes the environment, and each later one calls a method."""
    env = None
    while True:
        request = connection.recv()
        try:
            if env is None:
                factory, scenario_path, seed = pickle.loads(request)
                env = factory(scenario_path, seed)
                result = None
            else:
                method, arguments, keywords = pickle.loads(request)
                result = getattr(env, method)(*arguments, **keywords)
            reply = cloudpickle.dumps((result, None))
        except Exception:
            reply = pickle.dumps((None, traceback.format_exc().rstrip()))
        sys.stdout.flush()
        connection.send(reply)
