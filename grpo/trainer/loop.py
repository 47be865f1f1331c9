"""The training loop: generate, learn, log, evaluate, save."""

import time
from collections.abc import Callable
from typing import Any

from grpo.buffer import GroupBufferEntry
from grpo.curriculum.stream import choice_metrics
from grpo.models.checkpoints import describe_model
from grpo.runtime.console import say
from grpo.runtime.errors import RunError
from grpo.runtime.interrupts import Interrupts
from grpo.runtime.phases import timed, traced
from grpo.runtime.run_folder import RunFolder
from grpo.trainer.assembly import Parts
from grpo.trainer.callbacks import Callbacks
from grpo.trainer.display import Display
from grpo.trainer.logs import batch_metrics, rollout_rows
from grpo.trainer.reward_shape import shape_state
from grpo.trainer.rollouts import measure, running_rollouts, state_for_rewards


class Loop:
    """One call of `train()`. The policy's version is `state.global_step`.

    Interrupts land only while nothing lasting changes: in generation, in evaluation, and in learning before
    the first update. What was under way is then dropped, and the last whole step is saved; so too on an error.
    """

    def __init__(
        self, parts: Parts, folder: RunFolder, callbacks: Callbacks, track: Callable[[dict[str, Any]], None]
    ) -> None:
        self._parts, self._folder, self._callbacks, self._track = parts, folder, callbacks, track
        self._config, self._state = parts.config, callbacks.state
        self._interrupts = Interrupts()
        self._display = Display(self._state.log_history, self._state.global_step, self._config)
        self._scheduler_at_step_end = parts.scheduler.state_dict()
        self._mid_update = False
        self._delivered_early = 0.0  # seconds of the next step's work that an evaluation did for it

    def run(self, finish: Callable[[], None]) -> None:
        with self._interrupts.caught():
            try:
                with running_rollouts(self._parts, self._folder) as (self._events, self._worker), self._display.bar:
                    try:
                        self._train()
                    except BaseException:
                        self._save_what_is_whole()  # before the servers end, which takes seconds
                        raise
            finally:
                self._parts.scheduler.load_state_dict(self._scheduler_at_step_end)
            if not self._parts.learner.layout.are_finite():
                raise RunError("The weights are not finite, so they were not saved. The checkpoints are intact.")
            self._save()
            finish()
        self._display.show_summary()

    def _train(self) -> None:
        state, control, epoch = self._state, self._callbacks.control, -1
        self._callbacks.fire("on_train_begin")
        if state.global_step < self._config.max_steps:
            self._start_engine()
        self._make_up_evaluation()
        while state.global_step < self._config.max_steps and not control.should_training_stop:
            if int(state.epoch or 0) > epoch:
                epoch = int(state.epoch or 0)
                self._callbacks.fire("on_epoch_begin")
            self._log(self._step())
            if int(state.epoch) > epoch:
                self._callbacks.fire("on_epoch_end")
            due = control.should_save or _every(self._config.save_steps, state.global_step)
            if due and not self._parts.learner.is_skipping:
                self._collect_drafts()
                self._save()
        if control.should_training_stop:
            self._collect_drafts()

    def _step(self) -> dict[str, Any]:
        scheduler, learner, version = self._parts.scheduler, self._parts.learner, self._state.global_step
        early, self._delivered_early = self._delivered_early, 0.0
        began, steps_left, times = time.perf_counter() - early, self._config.max_steps - version, dict[str, float]()
        self._callbacks.fire("on_step_begin")
        trace = self._folder.path / "profiles" / f"step-{version + 1}.json.gz"
        with self._interrupts.allowed(), traced(trace if version + 1 in self._config.profile_steps else None):
            with timed("time/rollout", learner.policy.device, times):
                batch = scheduler.next_batch(self._worker, version, state_for_rewards(self._state), steps_left)
                groups = self._events.run(batch)
            with timed("time/learn", learner.policy.device, times):
                learned = learner.step(groups, version, before_update=self._begin_update)
        times["time/rollout"] += early
        self._state.global_step = version + 1
        row = self._record(groups, learned | times)
        self._mid_update = False
        seconds, tokens = time.perf_counter() - began, sum(len(one.ids) for g in groups for one in g.responses)
        return row | {"step_time": seconds, "tokens_per_second": tokens / seconds}

    def _start_engine(self) -> None:
        engine, facts = self._worker.engine, self._folder.facts()
        with self._interrupts.allowed():
            self._events.run(engine.update(self._state.global_step))
        self._folder.write_facts(facts | {"versions": facts["versions"] | engine.library_versions})

    def _record(self, groups: list[GroupBufferEntry], learned: dict[str, float]) -> dict[str, Any]:
        """Logs the step's responses and choices. Returns its metrics."""
        step, (figures, logged) = self._state.global_step, self._events.call(self._take_stock)
        outcomes = self._parts.scheduler.outcomes
        self._folder.write_rollouts(step, rollout_rows(groups, step, self._config.max_logged_tokens))
        self._folder.append_choices(step, outcomes)
        if self._config.num_completions_to_print and (step in (1, self._config.max_steps) or _every(10, step)):
            self._display.show_samples(groups, self._config.num_completions_to_print)
        row = {"step": step, "epoch": self._state.epoch, **batch_metrics(groups, step - 1), **choice_metrics(outcomes)}
        row |= learned | figures
        return row | {name: value for name, value in logged.items() if name not in row}

    def _take_stock(self) -> tuple[dict[str, float], dict[str, float]]:
        """On the event loop, where groups go on finishing, so that the state and the figures are of one moment."""
        scheduler, worker = self._parts.scheduler, self._worker
        self._scheduler_at_step_end, self._state.epoch = scheduler.state_dict(), self._parts.source.epoch
        return scheduler.take_metrics() | worker.engine.take_metrics(), worker.tally.take_metrics()

    def _collect_drafts(self) -> None:
        """Has the engine give back what it has written, for a checkpoint. It then goes on."""
        with self._interrupts.allowed():
            self._events.run(self._worker.engine.interrupt())
        self._scheduler_at_step_end = self._events.call(self._parts.scheduler.state_dict)

    def _begin_update(self) -> None:
        self._interrupts.hold()
        self._mid_update = True

    def _log(self, row: dict[str, Any]) -> None:
        """Writes the row even if its evaluation is interrupted."""
        try:
            self._callbacks.fire("on_step_end")
            if self._evaluation_is_due():
                row |= self._evaluate()
        finally:
            self._folder.append_metrics(row)
            self._state.log_history.append(row)
        self._announce(row)

    def _make_up_evaluation(self) -> None:
        """The one before training, or one that an interrupt cut short."""
        history = self._state.log_history
        row = history[-1] if history else {"step": self._state.global_step}
        if self._evaluation_is_due() and "eval/reward" not in row:
            say(f"Evaluating on {len(self._parts.held_out)} held-out prompts...", "dim")
            history[-1:] = [row | self._evaluate()]
            self._folder.write_metrics(history)
            self._announce(history[-1])

    def _announce(self, row: dict[str, Any]) -> None:
        self._track(row)
        self._display.show_step(row)
        self._callbacks.fire("on_log", logs=row)

    def _evaluation_is_due(self) -> bool:
        step, control = self._state.global_step, self._callbacks.control
        asked = control.should_evaluate or control.should_training_stop or _every(self._config.eval_steps, step)
        return bool(self._parts.held_out) and (asked or step in (0, self._config.max_steps))

    def _evaluate(self) -> dict[str, Any]:
        parts, worker = self._parts, self._worker
        with self._interrupts.allowed():
            began = time.perf_counter()
            self._events.run(worker.engine.update(self._state.global_step))
            self._delivered_early = time.perf_counter() - began if self._state.global_step else 0.0
            measured = measure(parts, self._events, worker, parts.held_out, self._state)
            seconds = time.perf_counter() - began - self._delivered_early
        self._callbacks.report_evaluation(measured)
        return {f"eval/{name}": value for name, value in measured.items()} | {"time/evaluation": seconds}

    def _save_what_is_whole(self) -> None:
        step, layout = self._state.global_step, self._parts.learner.layout
        has_lost_shards = layout.zero_stage and self._parts.ranks.is_broken
        if step and not self._mid_update and not has_lost_shards and layout.are_finite():
            say(f"Stopping: saving step {step}.")
            self._save()
            say("Saved. Go on with --resume true, or in Python with train().")

    def _save(self) -> None:
        step, checkpoints = self._state.global_step, self._folder.checkpoints
        if step and step not in checkpoints.steps():
            state = {
                "config": self._config.model_dump(mode="json"),
                "precision": self._parts.facts["precision"],
                "model": describe_model(self._parts.learner.policy.model, self._parts.tokenizer),
                "learner": self._parts.learner.state_dict(),
                "inputs": self._parts.inputs.state_dict(),
                "scheduler": self._scheduler_at_step_end,
                "episodes": self._parts.episodes.state_dict(),
                **shape_state(self._config),
            }
            checkpoints.save(
                step, state, keep=None if self._parts.learner.is_skipping else self._config.save_total_limit
            )
            self._callbacks.fire("on_save")


def _every(interval: int, step: int) -> bool:
    return interval > 0 and step % interval == 0
