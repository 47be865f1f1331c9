"""`Trainer`: plans a GRPO run, loads its model, and trains, evaluates and saves it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import ProcessorMixin

from grpo.algorithms.teachers.local import LocalTeacher
from grpo.data.saved_splits import write_split
from grpo.learner.launch import Launch, join_ranks
from grpo.learner.learner import Learner
from grpo.models.inspection import inspect_model
from grpo.models.source import ModelSource
from grpo.rewards.config import RewardConfig
from grpo.rollout.plan import check_servers
from grpo.runtime.checkpoint import Checkpoint
from grpo.runtime.config import check_keys_given, validate
from grpo.runtime.errors import UserError
from grpo.runtime.run import Run
from grpo.runtime.run_folder import RunFolder
from grpo.trainer.announcements import announce_start, run_facts
from grpo.trainer.base import BaseTrainer
from grpo.trainer.best import check_can_compare
from grpo.trainer.config import RunConfig
from grpo.trainer.grpo_display import GRPODisplay
from grpo.trainer.grpo_method import GRPOMethod
from grpo.trainer.method import Evaluation, trl_names
from grpo.trainer.plan import Given, resolve
from grpo.trainer.resuming import check_edits, find_checkpoint, state_to_resume
from grpo.trainer.rollouts import running_rollouts
from grpo.trainer.state import GRPOState


class _Decided(NamedTuple):
    """What the other ranks need of rank 0's plan."""

    max_steps: int
    learning_rate: float | None
    longest: int
    reads_images: bool
    resumed_adapter: dict[str, Any] | None


class Trainer(BaseTrainer[RunConfig, GRPOState]):
    """A GRPO run. It checks the settings, data and rewards, and then loads the model.

    Under a launcher every rank makes one and calls its methods. Rewards and callbacks run on rank 0 alone.
    """

    _checks_resume_early = False  # a script may yet pass `resume_from_checkpoint`

    def __init__(self, config: RunConfig, given: Given | None = None, callbacks: Sequence[Any] = ()) -> None:
        config, given = _merged(config, given or Given())
        launch = join_ranks(config)
        is_leader = launch.ranks.rank == 0
        folder = RunFolder(config.output_dir)
        folder.share_with(launch.ranks)
        decided = launch.ranks.lead(partial(self._make_plan, config, given, launch, folder))
        if is_leader:
            config = self._plan.config
        config.max_steps = decided.max_steps
        config.optim.learning_rate = decided.learning_rate
        source = self._plan.model if is_leader else _source_like_the_leaders(given, config, decided)
        learner = Learner(
            source,
            config,
            tokenizer=given.tokenizer,
            peft_config=given.peft_config,
            max_length=decided.longest,
            launch=launch,
            resumed_adapter=decided.resumed_adapter,
        )
        if config.loss.teacher and not is_leader:
            LocalTeacher(launch.ranks, launch.device)  # the ranks keep it, and rank 0 has it load the model
        processor = None
        if source.processor and isinstance(given.tokenizer, ProcessorMixin):
            processor = source.processor.wrapped
        super().__init__(config, source, learner, launch, folder, callbacks, processor)

    def evaluate(self, eval_dataset: Any = None, metric_key_prefix: str = "eval") -> dict[str, Any]:
        """Samples and scores the held-out sets, or these rows. The names are as TRL's, such as `eval_reward`."""
        if self._is_training:
            raise UserError("evaluate() cannot run inside train(). In a callback, set control.should_evaluate.")
        return trl_names(self._ranks.lead(lambda: self._evaluate(eval_dataset)), metric_key_prefix)

    def _make_plan(self, config: RunConfig, given: Given, launch: Launch, folder: RunFolder) -> _Decided:
        checkpoint = self._early_checkpoint(config, folder)
        earlier = checkpoint.state if checkpoint else state_to_resume(folder, config)
        plan = resolve(config, given, launch, checkpoint, earlier)
        check_can_compare(plan.config, has_held_out=bool(plan.inputs.held_out_sets))
        check_servers(plan.engine)
        self._plan = plan
        return _Decided(
            plan.config.max_steps,
            plan.config.optim.learning_rate,
            plan.longest,
            plan.model.reads_images,
            plan.resumed_adapter,
        )

    def _early_checkpoint(self, config: RunConfig, folder: RunFolder) -> Checkpoint | None:
        """The checkpoint to resume, if that is known yet. The data is then read with its split."""
        if config.resume or self._checks_resume_early:
            return find_checkpoint(folder, config)
        folder.check(resume=True)
        return None

    def _make_state(self) -> GRPOState:
        state = GRPOState(self._plan, self._learner, self._ranks, self.state)
        announce_start(self._plan, self._learner, self._ranks)
        return state

    def _facts(self) -> dict[str, Any]:
        return run_facts(self._state.plan, self._learner, self._ranks)

    def _contents(self) -> Mapping[str, str]:
        return self._plan.inputs.contents

    def _load(self, checkpoint: Checkpoint) -> Mapping[str, str]:
        self._state.load(checkpoint)
        self._built_from["data"] |= self.args.data.model_dump(include={"chat", "image_columns"})  # it may decide those
        return self._plan.inputs.contents_of(checkpoint)

    def _start(self, run: Run) -> None:
        write_split(self._folder.path, self._plan.inputs.prompts.split)
        super()._start(run)

    @contextmanager
    def _running(self, run: Run) -> Iterator[tuple[GRPOMethod, GRPODisplay]]:
        display = GRPODisplay(run.history, self._state.step, self.args)
        with running_rollouts(self._state, self._folder.path) as rollouts:
            yield GRPOMethod(self._state, rollouts, self._folder, display), display

    def _evaluate(self, rows: Any) -> Evaluation:
        check_edits(self._built_from, self.args)
        inputs = self._plan.inputs
        sets = inputs.held_out_sets if rows is None else inputs.sets_of(rows)
        if not any(sets.values()):
            raise UserError("There is nothing to evaluate on. Give an eval_dataset, or set data.eval_size.")
        with self._folder.locked(), running_rollouts(self._state, self._folder.path) as rollouts:
            rollouts.deliver_weights()
            evaluation = {name: rollouts.evaluate(tasks) for name, tasks in sets.items()}
        self._callbacks.report_evaluation(evaluation)
        return evaluation


class CommandTrainer(Trainer):
    """The trainer of a command. That has only its settings, so a folder with a run in it is refused at once."""

    _checks_resume_early = True


def _source_like_the_leaders(given: Given, config: RunConfig, decided: _Decided) -> ModelSource:
    """The model as another rank loads it. Only rank 0 has read the data, and knows whether that has images."""
    source = inspect_model(given.model, given.tokenizer, config.loading)
    return source if decided.reads_images else source.for_text()


def _merged(config: RunConfig, given: Given) -> tuple[RunConfig, Given]:
    """A copy of the settings that names what was given, and what was given with the settings' model and rewards."""
    config = config.checked_copy()
    model = config.model
    if given.model is not None:
        model = given.model
        config.model = str(model) if isinstance(model, str | Path) else model.config.name_or_path
    rewards = config.rewards if given.rewards is None else _as_rewards(given.rewards)
    # A config that named only some of the rewards would repeat a different run.
    config.rewards = [] if any(map(callable, rewards)) else rewards
    for settings in (config, *(reward for reward in rewards if isinstance(reward, RewardConfig))):
        check_keys_given(settings)
    return config, replace(given, model=model, rewards=rewards)


def _as_rewards(given: Any) -> list[Any]:
    items = given if isinstance(given, list | tuple) else [given]
    if any(isinstance(item, torch.nn.Module) and hasattr(item, "config") for item in items):
        raise UserError("reward_funcs: give a reward model as its Hub id or folder, not loaded.")
    return [item if callable(item) else validate(RewardConfig, item) for item in items]
