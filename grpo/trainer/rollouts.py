"""The loop's handle on generation, which goes on in the background for one call of `train()` or `evaluate()`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from grpo.evaluation.held_out import sample_held_out
from grpo.records import Group, Task, Trajectory
from grpo.rollout.opening import open_rollouts
from grpo.rollout.running import RunningRollouts
from grpo.rollout.worker import Rollouts
from grpo.runtime.event_loop import BackgroundLoop
from grpo.trainer.logs import trajectory_metrics
from grpo.trainer.state import GRPOState


class RolloutFigures(NamedTuple):
    """What generation and scoring measured during one step."""

    metrics: dict[str, float]  # the scheduler's and the engine's
    logged: dict[str, float]  # the agent's and the rewards', whose names a user may have chosen


class RolloutClient:
    """Gets batches and evaluations from the rollout worker. Each call waits for the event loop."""

    def __init__(self, state: GRPOState, running: RunningRollouts) -> None:
        self._state = state
        self._running = running

    @property
    def _loop(self) -> BackgroundLoop:
        return self._running.loop

    @property
    def _worker(self) -> Rollouts:
        return self._running.worker

    @property
    def library_versions(self) -> dict[str, str]:
        """Of what the engine runs in other processes. They are known once it has had weights."""
        return self._worker.engine.library_versions

    def deliver_weights(self) -> float:
        """Has the engine sample from the present weights, and starts it the first time. Returns the seconds taken."""
        began = time.perf_counter()
        self._running.update(self._state.step)
        self._state.use_engine(self._running.plan)
        return time.perf_counter() - began

    def return_gpu(self) -> None:
        """Puts the servers on the learner's GPU to sleep, and brings the learner back, for callbacks and saves."""
        if self._running.plan.shares_gpu:
            self._loop.run(self._worker.engine.release())

    def next_batch(self) -> list[Group]:
        """Delivers the present weights, and waits for a step's groups. Later steps' may go on being generated."""
        state = self._state
        steps_left = state.config.max_steps - state.step
        batch = state.scheduler.next_batch(self._worker, state.step, _for_rewards(state.progress), steps_left)
        return self._loop.run(batch)

    def snapshot_step(self) -> RolloutFigures:
        """Takes the snapshot of the scheduler that a checkpoint of this step will hold, and the step's figures."""
        state = self._state
        worker = self._worker

        def at_one_moment() -> RolloutFigures:
            state.scheduler_at_step_end = state.scheduler.state_dict()
            state.progress.epoch = state.plan.inputs.source.epoch
            metrics = state.scheduler.take_metrics() | worker.engine.take_metrics()
            return RolloutFigures(metrics, logged=worker.metrics.take_metrics())

        return self._loop.call(at_one_moment)

    def snapshot_drafts(self) -> None:
        """Adds what the engine has written of unfinished responses to the snapshot. The engine then goes on."""
        self._loop.run(self._worker.engine.interrupt())
        self._state.scheduler_at_step_end = self._loop.call(self._state.scheduler.state_dict)

    def evaluate(self, tasks: Sequence[Task]) -> dict[str, Any]:
        """The metrics of held-out tasks. The engine must have the present weights."""
        config = self._state.config
        sampling = self._state.learner.engine.sampling
        if config.rollout.eval_temperature is not None:
            sampling = replace(sampling, temperature=config.rollout.eval_temperature)
        size = config.rollout.num_generations_eval
        progress = _for_rewards(self._state.progress)
        trajectories = self._loop.run(sample_held_out(self._worker, tasks, sampling, size, config.seed, progress))
        metrics = self._worker.metrics.take_metrics("eval") | trajectory_metrics(trajectories)
        if self._state.algorithm.teacher:
            metrics["teacher/kl"] = self._distance_to_teacher(trajectories)
        return metrics

    def _distance_to_teacher(self, trajectories: Sequence[Trajectory]) -> float | None:
        """Its passes need the memory that the engine gives up for a step. The engine is then as it was."""
        self._loop.run(self._worker.engine.release())
        distance = self._state.algorithm.distance_to_teacher(trajectories)
        self.deliver_weights()
        return distance


@contextmanager
def running_rollouts(state: GRPOState, folder: Path) -> Iterator[RolloutClient]:
    """Starts the engine and the rewards' workers. Afterwards the scheduler is as it was at the end of the last step."""
    plan = state.plan
    policy = state.learner.engine.policy
    opener = partial(
        open_rollouts,
        policy=policy,
        episodes=plan.episodes,
        rewards=plan.rewards,
        scoring=state.config.scoring,
        folder=folder,
    )
    try:
        with closing(RunningRollouts(plan.engine, opener)) as running:
            yield RolloutClient(state, running)
    finally:
        state.scheduler.load_state_dict(state.scheduler_at_step_end)


class _Progress(SimpleNamespace):
    """Its history grows, so calls in this process share it, and another process is sent only the last row."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Progress":
        return _Progress(**vars(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return SimpleNamespace, (), {**vars(self), "log_history": self.log_history[-1:]}


def _for_rewards(progress: Any) -> SimpleNamespace:
    """What rewards get as `trainer_state`. It is not transformers' class, which would make each worker import torch."""
    return _Progress(**{**vars(progress), "log_history": list(progress.log_history)})
