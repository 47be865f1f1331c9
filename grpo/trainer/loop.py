"""The GRPO loop: collect, learn, log, evaluate, save."""

from grpo.runtime.run import Run
from grpo.trainer.monitor import Monitor
from grpo.trainer.rollouts import RolloutClient
from grpo.trainer.state import GRPOState


def train_loop(state: GRPOState, rollouts: RolloutClient, monitor: Monitor, run: Run) -> None:
    """Trains up to `max_steps`, or until a callback stops it.

    A signal lands only in generation, in evaluation, and in learning before the first update. What was under way is
    then dropped, and `run` saves the last whole step. So too after an error.
    """
    monitor.begin_training()
    if monitor.evaluation_is_due() and not run.has_logged("eval/reward"):  # before training, or one that was cut short
        monitor.announce(run.amend_log(monitor.evaluate()))

    while state.step < state.config.max_steps and not monitor.should_stop:
        monitor.begin_step()
        with run.interruptible(), monitor.profiled():
            with monitor.timed("time/rollout"):
                groups = rollouts.next_batch()
                groups = state.plan.estimate_advantages(groups)
            with monitor.timed("time/learn"):
                learned = state.algorithm.learn(groups, version=state.step, before_update=run.begin_update)

        with run.updating():
            state.progress.global_step += 1
            generated = rollouts.snapshot_step()
            row = monitor.record_step(groups, learned, generated)

        with run.logging(row):
            monitor.end_step()
            if monitor.evaluation_is_due():
                row |= monitor.evaluate()
        monitor.announce_step(row)

        if monitor.save_is_due():
            with run.interruptible():
                rollouts.snapshot_drafts()
            run.save()
