"""What surrounds each step of the loop: its timing, logs, evaluations, callbacks and display."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from grpo.curriculum.stream import choice_metrics
from grpo.records import Group
from grpo.runtime.console import say
from grpo.runtime.phases import timed, traced
from grpo.runtime.run import Row, Run
from grpo.runtime.run_folder import RunFolder
from grpo.trainer.callbacks import Callbacks
from grpo.trainer.display import Display
from grpo.trainer.logs import batch_metrics, rollout_images, rollout_rows
from grpo.trainer.rollouts import RolloutClient, RolloutFigures
from grpo.trainer.state import GRPOState

_STEPS_BETWEEN_SAMPLES = 10


class Monitor:
    """Watches one call of `train()`, and says when to evaluate, save and stop. It changes no weight."""

    def __init__(
        self,
        state: GRPOState,
        rollouts: RolloutClient,
        run: Run,
        folder: RunFolder,
        callbacks: Callbacks,
        display: Display,
    ) -> None:
        self._state = state
        self._config = state.config
        self._rollouts = rollouts
        self._run = run
        self._folder = folder
        self._callbacks = callbacks
        self._display = display
        self._epoch = -1  # the last one that callbacks were told had begun
        self._step_began = 0.0
        self._times: dict[str, float] = {}
        self._early_delivery = 0.0  # seconds of the next step's work that an evaluation did for it

    @property
    def should_stop(self) -> bool:
        return bool(self._callbacks.control.should_training_stop)

    def evaluation_is_due(self) -> bool:
        step = self._state.step
        if not self._state.plan.inputs.held_out:
            return False
        if self._callbacks.control.should_evaluate or self.should_stop:
            return True
        return step in (0, self._config.max_steps) or _every(self._config.eval_steps, step)

    def save_is_due(self) -> bool:
        """A skipped update may mean that the weights have diverged, so a save waits for a good one."""
        if self.should_stop:
            return True
        is_asked = self._callbacks.control.should_save or _every(self._config.save_steps, self._state.step)
        return is_asked and not self._state.algorithm.is_skipping

    def begin_training(self) -> None:
        """Also starts the engine, so that no step's time includes that."""
        self._callbacks.fire("on_train_begin")
        if self._state.step < self._config.max_steps:
            with self._run.interruptible():
                self._rollouts.deliver_weights()
            facts = self._folder.facts()
            self._folder.write_facts(facts | {"versions": facts["versions"] | self._rollouts.library_versions})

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

    def record_step(self, groups: Sequence[Group], learned: dict[str, float], generated: RolloutFigures) -> Row:
        """Writes the step's responses and the curriculum's choices. Returns its metrics."""
        config = self._config
        step = self._state.step
        outcomes = self._state.scheduler.outcomes
        self._folder.write_thumbnails(rollout_images(groups, config.max_logged_tokens))
        self._folder.write_rollouts(step, rollout_rows(groups, step, config.max_logged_tokens))
        self._folder.append_choices(step, outcomes)
        if config.num_completions_to_print and (step in (1, config.max_steps) or _every(_STEPS_BETWEEN_SAMPLES, step)):
            self._display.show_samples(groups, config.num_completions_to_print)

        self._times["time/rollout"] += self._early_delivery
        seconds = time.perf_counter() - self._step_began + self._early_delivery
        self._early_delivery = 0.0
        tokens = sum(len(trajectory.completion_ids) for group in groups for trajectory in group.trajectories)
        row = {"step": step, "epoch": self._state.progress.epoch}
        row |= batch_metrics(groups, version=step - 1) | choice_metrics(outcomes)
        row |= learned | self._times | generated.metrics
        row |= {name: value for name, value in generated.logged.items() if name not in row}
        return row | {"step_time": seconds, "tokens_per_second": tokens / seconds}

    def end_step(self) -> None:
        self._callbacks.fire("on_step_end")

    def evaluate(self) -> dict[str, Any]:
        """The held-out set's metrics, under `eval/`."""
        held_out = self._state.plan.inputs.held_out
        if not self._step_began:  # no step line is there yet to show that the run is alive
            say(f"Evaluating on {len(held_out)} held-out prompts...", "dim")
        with self._run.interruptible():
            self._early_delivery = self._rollouts.deliver_weights() if self._state.step else 0.0
            began = time.perf_counter()
            measured = self._rollouts.evaluate(held_out)
            seconds = time.perf_counter() - began
        self._callbacks.report_evaluation(measured)
        return {f"eval/{name}": value for name, value in measured.items()} | {"time/evaluation": seconds}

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
