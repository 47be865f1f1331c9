"""What surrounds each step of the loop: its timing, logs, evaluations, callbacks and display."""

import time
from contextlib import AbstractContextManager
from typing import Any

from grpo.runtime.phases import timed, traced
from grpo.runtime.run import Row, Run
from grpo.runtime.run_folder import RunFolder
from grpo.trainer.best import BestCheckpoints
from grpo.trainer.callbacks import Callbacks
from grpo.trainer.display import Display
from grpo.trainer.learning_state import LearningState
from grpo.trainer.method import Method, logged_names


class Monitor:
    """Watches one call of `train()`, and says when to evaluate, save and stop. It changes no weight."""

    def __init__(
        self,
        state: LearningState,
        method: Method[Any],
        run: Run,
        folder: RunFolder,
        checkpoints: BestCheckpoints,
        callbacks: Callbacks,
        display: Display,
    ) -> None:
        self._state = state
        self._config = state.config
        self._method = method
        self._run = run
        self._folder = folder
        self._checkpoints = checkpoints
        self._callbacks = callbacks
        self._display = display
        self._epoch = -1  # the last one that callbacks were told had begun
        self._step_began = 0.0
        self._times: dict[str, float] = {}
        self._done_early = 0.0  # seconds of the next step's work that an evaluation did for it

    @property
    def should_stop(self) -> bool:
        return bool(self._callbacks.control.should_training_stop)

    def evaluation_is_due(self) -> bool:
        step = self._state.step
        if not self._method.held_out:
            return False
        if self._callbacks.control.should_evaluate or self.should_stop:
            return True
        return step in (0, self._config.max_steps) or _every(self._config.eval_steps, step)

    def save_is_due(self) -> bool:
        """A skipped update may mean that the weights have diverged, so a save waits for a good one."""
        if self.should_stop:
            return True
        is_asked = self._callbacks.control.should_save or _every(self._config.save_interval, self._state.step)
        return (is_asked and not self._state.is_skipping) or self._checkpoints.claim_present_step()

    def save_must_be_whole(self) -> bool:
        """Whether nothing is gained by saving in the background: the run ends, or a callback expects the files."""
        return self.should_stop or self._state.step >= self._config.max_steps or self._callbacks.listens_to("on_save")

    def begin_training(self) -> None:
        self._callbacks.fire("on_train_begin")
        if self._state.step < self._config.max_steps:
            with self._run.interruptible():
                versions = self._method.start()
            facts = self._folder.facts()
            self._folder.write_facts(facts | {"versions": {**facts["versions"], **versions}})

    def begin_step(self) -> None:
        epoch = int(self._state.progress.epoch or 0)
        if epoch > self._epoch:
            self._epoch = epoch
            self._callbacks.fire("on_epoch_begin")
        self._step_began = time.perf_counter()
        self._times = {}
        self._callbacks.fire("on_step_begin")

    def profiled(self) -> AbstractContextManager[None]:
        """Writes a trace of the block, if this step is one of `profile_steps`."""
        step = self._state.step + 1
        trace = self._folder.path / "profiles" / f"step-{step}.json.gz"
        return traced(trace if step in self._config.profile_steps else None)

    def timed(self, metric: str) -> AbstractContextManager[None]:
        return timed(metric, self._state.learner.sharding.policy.device, self._times)

    def step_row(self, metrics: Row, tokens: int) -> Row:
        """The row to log for the step that has just ended: the method's metrics, with the step's place and times."""
        self._times[self._method.collection_metric] += self._done_early
        seconds = time.perf_counter() - self._step_began + self._done_early
        self._done_early = 0.0
        row = {"step": self._state.step, "epoch": self._state.progress.epoch}
        row |= {name: value for name, value in metrics.items() if name not in row}
        return row | self._times | {"step_time": seconds, "tokens_per_second": tokens / seconds}

    def end_step(self) -> None:
        self._callbacks.fire("on_step_end")

    def evaluate(self) -> Row:
        """The held-out sets' metrics, under `eval/`."""
        if not self._step_began:  # no step line is there yet to show that the run is alive
            self._display.show_first_evaluation(sum(map(len, self._method.held_out.values())))
        with self._run.interruptible():
            self._done_early = self._method.before_evaluation()
            began = time.perf_counter()
            evaluation = self._method.evaluate()
            seconds = time.perf_counter() - began
        self._callbacks.check_measured(evaluation)
        self._callbacks.report_evaluation(evaluation)
        return logged_names(evaluation) | {"time/evaluation": seconds}

    def announce(self, row: Row) -> None:
        """Shows a row that has been logged to the user and to the callbacks."""
        self._display.show_step(row)
        self._callbacks.fire("on_log", logs=row)

    def announce_step(self, row: Row) -> None:
        """As `announce`, for a step, which may have ended an epoch."""
        self.announce(row)
        if int(self._state.progress.epoch) > self._epoch:
            self._callbacks.fire("on_epoch_end")


def _every(interval: int, step: int) -> bool:
    return interval > 0 and step % interval == 0
