"""A step of GRPO: groups from the rollout worker, their advantages, and an update."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from grpo.curriculum.stream import choice_metrics
from grpo.records import Group, Task
from grpo.runtime.run_folder import RunFolder
from grpo.trainer.announcements import engine_facts
from grpo.trainer.grpo_display import GRPODisplay
from grpo.trainer.logs import batch_metrics, rollout_images, rollout_rows
from grpo.trainer.method import Evaluation
from grpo.trainer.rollouts import RolloutClient
from grpo.trainer.state import GRPOState


class GRPOMethod:
    """The `Method` of `grpo train`."""

    collection_metric = "time/rollout"

    def __init__(self, state: GRPOState, rollouts: RolloutClient, folder: RunFolder, display: GRPODisplay) -> None:
        self._state = state
        self._rollouts = rollouts
        self._folder = folder
        self._display = display

    @property
    def held_out(self) -> Mapping[str, Sequence[Task]]:
        return self._state.plan.inputs.held_out_sets

    def start(self) -> Mapping[str, str]:
        self._rollouts.deliver_weights()
        self._rollouts.return_gpu()
        self._folder.write_facts(self._folder.facts() | engine_facts(self._state.plan.engine))  # it may have given way
        return self._rollouts.library_versions

    def collect(self) -> list[Group]:
        groups = self._rollouts.next_batch()
        return self._state.plan.estimate_advantages(groups)

    def learn(self, groups: list[Group], before_update: Callable[[], None]) -> dict[str, float]:
        return self._state.algorithm.learn(groups, version=self._state.step, before_update=before_update)

    def record(self, groups: list[Group], learned: dict[str, float]) -> dict[str, Any]:
        """Writes the step's responses and the curriculum's choices."""
        generated = self._rollouts.snapshot_step()
        step = self._state.step
        max_tokens = self._state.config.max_logged_tokens
        outcomes = self._state.scheduler.outcomes
        self._folder.write_thumbnails(rollout_images(groups, max_tokens))
        self._folder.write_rollouts(step, rollout_rows(groups, step, max_tokens))
        self._folder.append_choices(step, outcomes)
        self._display.show_samples(groups, step)

        metrics = batch_metrics(groups, version=step - 1) | choice_metrics(outcomes) | learned | generated.metrics
        return metrics | {name: value for name, value in generated.logged.items() if name not in metrics}

    def count_tokens(self, groups: list[Group]) -> int:
        return sum(len(trajectory.completion_ids) for group in groups for trajectory in group.trajectories)

    def before_evaluation(self) -> float:
        if self._state.plan.engine.shares_gpu:  # the next step delivers again
            self._rollouts.deliver_weights()
            return 0.0
        return self._rollouts.deliver_weights() if self._state.step else 0.0

    def evaluate(self) -> Evaluation:
        evaluation = {name: self._rollouts.evaluate(tasks) for name, tasks in self.held_out.items()}
        self._rollouts.return_gpu()
        return evaluation

    def before_save(self) -> None:
        self._rollouts.snapshot_drafts()
