"""`SupervisedTrainer`: trains a model on a fixed data set, by an `Objective`."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from grpo.data.saved_splits import write_split
from grpo.learner.launch import Launch, join_ranks
from grpo.learner.learner import Learner
from grpo.runtime.checkpoint import Checkpoint
from grpo.runtime.config import check_keys_given
from grpo.runtime.console import say
from grpo.runtime.numbers import counted
from grpo.runtime.run import Run
from grpo.runtime.run_folder import RunFolder
from grpo.trainer.announcements import describe_training, learner_facts, warn_of_learner
from grpo.trainer.base import BaseTrainer
from grpo.trainer.resuming import find_checkpoint
from grpo.trainer.supervised.config import SupervisedConfig
from grpo.trainer.supervised.display import SupervisedDisplay
from grpo.trainer.supervised.method import SupervisedMethod
from grpo.trainer.supervised.objective import Objective
from grpo.trainer.supervised.plan import resolve
from grpo.trainer.supervised.state import SupervisedState


class _Decided(NamedTuple):
    """What the other ranks need of rank 0's plan."""

    config: SupervisedConfig
    longest: int
    resumed_adapter: dict[str, Any] | None


class SupervisedTrainer(BaseTrainer[SupervisedConfig, SupervisedState]):
    """A run of `grpo sft` or `grpo train-reward`. It checks the settings and the data, and then loads the model."""

    def __init__(self, config: SupervisedConfig, objective: type[Objective], callbacks: Sequence[Any] = ()) -> None:
        config = config.checked_copy()
        check_keys_given(config)
        launch = join_ranks(config)
        folder = RunFolder(config.output_dir, objective.algorithm)
        folder.share_with(launch.ranks)
        decided = launch.ranks.lead(partial(self._make_plan, config, objective, launch, folder))
        config = decided.config
        source = objective(config).model if launch.ranks.rank else self._plan.objective.model
        learner = Learner(
            source, config, max_length=decided.longest, launch=launch, resumed_adapter=decided.resumed_adapter
        )
        super().__init__(config, source, learner, launch, folder, callbacks)

    def _make_plan(
        self, config: SupervisedConfig, objective: type[Objective], launch: Launch, folder: RunFolder
    ) -> _Decided:
        self._plan = resolve(config, objective, launch, find_checkpoint(folder, config))
        return _Decided(self._plan.config, self._plan.data.longest, self._plan.resumed_adapter)

    def _make_state(self) -> SupervisedState:
        facts = self._facts()
        training = describe_training(facts, self._source.base, self._learner.sharding)
        examples = counted(facts["train_examples"], "example")
        say(f"{training} on {examples}, with {facts['eval_examples']} held out.")
        warn_of_learner(self.args, facts, self._learner, has_held_out=bool(facts["eval_examples"]))
        return SupervisedState(self._plan, self._learner, self._ranks, self.state)

    def _facts(self) -> dict[str, Any]:
        plan = self._plan
        return learner_facts(self._learner, self._ranks, plan.precision, plan.is_adapter) | {
            "train_examples": len(plan.data.training),
            "eval_examples": sum(map(len, plan.data.held_out.values())),
            "examples_too_long": plan.data.too_long,
        }

    def _contents(self) -> Mapping[str, str]:
        return self._plan.data.contents

    def _load(self, checkpoint: Checkpoint) -> Mapping[str, str]:
        self._state.load(checkpoint)
        return checkpoint.state["supervised"]["contents"]

    def _start(self, run: Run) -> None:
        write_split(self._folder.path, self._plan.data.split())
        super()._start(run)

    def _running(self, run: Run) -> AbstractContextManager[tuple[SupervisedMethod, SupervisedDisplay]]:
        return nullcontext((SupervisedMethod(self._state), SupervisedDisplay(run.history, self._state.step, self.args)))
