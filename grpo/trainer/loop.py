"""The training loop: collect, learn, log, evaluate, save."""

from typing import Any

from grpo.runtime.run import Run
from grpo.trainer.learning_state import LearningState
from grpo.trainer.method import Method
from grpo.trainer.monitor import Monitor


def train_loop(state: LearningState, method: Method[Any], monitor: Monitor, run: Run) -> None:
    """Trains up to `max_steps`, or until a callback stops it.

    A signal lands only in collection, in evaluation, and in learning before the first update. What was under way is
    then dropped, and `run` saves the last whole step. So too after an error.
    """
    monitor.begin_training()
    if monitor.evaluation_is_due() and not run.has_logged("eval/"):  # before training, or one that was cut short
        monitor.announce(run.amend_log(monitor.evaluate()))

    while state.step < state.config.max_steps and not monitor.should_stop:
        monitor.begin_step()
        with run.interruptible(), monitor.profiled():
            with monitor.timed(method.collection_metric):
                batch = method.collect()
            with monitor.timed("time/learn"):
                learned = method.learn(batch, before_update=run.begin_update)

        with run.updating():
            state.progress.global_step += 1
            row = monitor.step_row(method.record(batch, learned), method.count_tokens(batch))

        with run.logging(row):
            monitor.end_step()
            if monitor.evaluation_is_due():
                row |= monitor.evaluate()
        monitor.announce_step(row)

        if monitor.save_is_due():
            with run.interruptible():
                method.before_save()
            run.save(wait=monitor.save_must_be_whole())
