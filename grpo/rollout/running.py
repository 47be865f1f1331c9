"""An open engine, which gives way to the local one if vLLM was only a default and fails at its first start."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

import torch

from grpo.rollout.opening import ExportFailed
from grpo.rollout.plan import EnginePlan
from grpo.rollout.worker import Rollouts
from grpo.runtime.console import warn
from grpo.runtime.errors import RankFailed, RunError, UserError
from grpo.runtime.event_loop import BackgroundLoop

Opener = Callable[[EnginePlan], AbstractContextManager[tuple[BackgroundLoop, Rollouts]]]


class RunningRollouts:
    """A rollout worker and its event loop. They and `plan` may be others after the first `update`, and never later."""

    def __init__(self, plan: EnginePlan, opener: Opener) -> None:
        self.plan = plan
        self._opener = opener
        self._stack = ExitStack()
        self._has_served = False
        try:
            self._open()
            return
        except ExportFailed as error:
            self._give_way(error)
        self._open()

    def update(self, version: int) -> None:
        """Has the engine sample from the present weights. The first call starts it."""
        try:
            self.loop.run(self.worker.engine.update(version))
            self._has_served = True
            return
        except (RunError, UserError, torch.OutOfMemoryError) as error:
            self._give_way(error)
        # Outside the handler, whose traceback holds the failed delivery's tensors.
        self.close()
        self._open()
        self.update(version)

    def close(self) -> None:
        self._stack.close()

    def _open(self) -> None:
        self.loop, self.worker = self._stack.enter_context(self._opener(self.plan))

    def _give_way(self, error: Exception) -> None:
        """Changes the plan to the local engine, or raises the error if that may not take over."""
        fallback = self.plan.fallback
        if self._has_served or not fallback or isinstance(error, RankFailed):
            raise error
        warn(f"{error}\nUsing the local engine, since vLLM did not start. To stop instead, set rollout.engine to vllm.")
        self.plan = fallback
