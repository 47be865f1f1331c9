"""`Trainer`: plans a GRPO run, loads its model, and trains, evaluates and saves it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from transformers import ProcessorMixin, TrainerState
from transformers.trainer_utils import TrainOutput

from grpo.data.saved_splits import write_split
from grpo.learner.launch import Launch, join_ranks
from grpo.learner.learner import Learner
from grpo.models.card import write_model_card
from grpo.models.inspection import inspect_model
from grpo.models.saving import save_pretrained
from grpo.models.source import ModelSource
from grpo.rewards.config import RewardConfig
from grpo.rollout.plan import check_servers
from grpo.runtime.checkpoint import Checkpoint
from grpo.runtime.config import check_keys_given, validate
from grpo.runtime.console import say
from grpo.runtime.errors import UserError
from grpo.runtime.files import follow_umask, written_aside
from grpo.runtime.run import Run
from grpo.runtime.run_folder import RunFolder
from grpo.trainer import hub
from grpo.trainer.announcements import announce_start, run_facts
from grpo.trainer.callbacks import Callbacks
from grpo.trainer.config import RunConfig
from grpo.trainer.display import Display
from grpo.trainer.loop import train_loop
from grpo.trainer.monitor import Monitor
from grpo.trainer.plan import Given, resolve
from grpo.trainer.resuming import check_edits, find_checkpoint, state_to_resume
from grpo.trainer.rollouts import running_rollouts
from grpo.trainer.state import GRPOState

_HOW_TO_RESUME = "Go on with --resume true, or in Python with train()."


class _Decided(NamedTuple):
    """What the other ranks need of rank 0's plan."""

    max_steps: int
    learning_rate: float | None
    longest: int
    reads_images: bool
    resumed_adapter: dict[str, Any] | None


class Trainer:
    """A GRPO run. It checks the settings, data and rewards, and then loads the model.

    Under a launcher every rank makes one and calls its methods. Rewards and callbacks run on rank 0 alone.
    """

    _checks_resume_early = False  # a script may yet pass `resume_from_checkpoint`

    def __init__(self, config: RunConfig, given: Given | None = None, callbacks: Sequence[Any] = ()) -> None:
        config, given = _merged(config, given or Given())
        launch = join_ranks(config)
        is_leader = launch.ranks.rank == 0
        self._ranks = launch.ranks
        self._folder = RunFolder(config.output_dir)
        decided = self._ranks.lead(partial(self._make_plan, config, given, launch))
        if is_leader:
            config = self._plan.config
        config.max_steps = decided.max_steps
        config.optim.learning_rate = decided.learning_rate
        self.args = config
        self._source = self._plan.model if is_leader else _source_like_the_leaders(given, config, decided)
        self._learner = Learner(
            self._source,
            config,
            tokenizer=given.tokenizer,
            peft_config=given.peft_config,
            max_length=decided.longest,
            launch=launch,
            resumed_adapter=decided.resumed_adapter,
        )
        self.accelerator = launch.accelerator
        self.model = self._learner.model
        self.processing_class = self._learner.tokenizer
        if self._source.processor and isinstance(given.tokenizer, ProcessorMixin):
            self.processing_class = self._source.processor.wrapped
        self.hub_model_id = config.hub_model_id or self._folder.path.resolve().name
        self.state = TrainerState(max_steps=config.max_steps, is_world_process_zero=is_leader)
        self._callbacks = Callbacks(
            callbacks,
            config,
            self.state,
            model=self.model,
            processing_class=self.processing_class,
            optimizer=self._learner.sharding.optimizer,
        )
        self._built_from = config.model_dump(mode="json")
        self._trained_with: dict[str, Any] = {}  # the settings and inputs of the last step
        self._has_trained = False
        self._is_training = False
        self._ranks.lead(self._open_plan)
        if is_leader:
            self._callbacks.fire("on_init_end")

    def train(self, resume_from_checkpoint: bool | str | Path | None = None) -> TrainOutput:
        """Trains up to `max_steps` and writes `final/`.

        On Ctrl-C, SIGTERM or SIGHUP it saves the last whole step and raises KeyboardInterrupt.
        Called again, it goes on.
        `resume_from_checkpoint` is True for the newest in `output_dir`, or the path of one from another run.
        """
        self._is_training = True
        try:
            output, history = self._ranks.lead(partial(self._train, resume_from_checkpoint))
        finally:
            self._is_training = False
        self.state.log_history = history
        self.state.global_step = output.global_step
        if self.args.push_to_hub:
            self.push_to_hub()
        return output

    def evaluate(self, eval_dataset: Any = None, metric_key_prefix: str = "eval") -> dict[str, Any]:
        """Samples and scores the held-out set, or these rows. The names are as TRL's, such as `eval_reward`."""
        if self._is_training:
            raise UserError("evaluate() cannot run inside train(). In a callback, set control.should_evaluate.")
        measured = self._ranks.lead(lambda: self._evaluate(eval_dataset))
        return {f"{metric_key_prefix}_{name}": value for name, value in measured.items()}

    def save_model(self, path: str | Path | None = None, *, output_dir: str | Path | None = None) -> None:
        """Writes a plain Hugging Face model or PEFT adapter, with its tokenizer, to `path` or else `output_dir`.

        With neither, it goes to the run's `final/` and, as in TRL, to the run folder itself.
        """

        def save() -> None:
            folder = Path(path or output_dir or self._folder.path).expanduser()
            if not (path or output_dir):
                self._save_final()
            elif folder.resolve() in (self._folder.path.resolve(), self._folder.final.resolve()):
                self._check_the_run_is_ours()
            self._save_to(folder)
            follow_umask(folder)

        self._write(save)

    def push_to_hub(
        self,
        commit_message: str = "End of training",
        token: str | None = None,
        revision: str | None = None,
        **card: Any,
    ) -> str | None:
        """Saves and uploads `final/` alone; rank 0 gets the commit's address. `card` is for `create_model_card`."""

        self._write(lambda: self._save_final(**card))
        if self._ranks.rank:
            return None
        self.hub_model_id, url = hub.upload(
            self._folder.final,
            self.hub_model_id,
            self.args.hub_private_repo,
            token,
            commit_message=commit_message,
            revision=revision,
        )
        return url

    def add_callback(self, callback: Any) -> None:
        self._callbacks.add(callback)

    def _make_plan(self, config: RunConfig, given: Given, launch: Launch) -> _Decided:
        checkpoint = self._early_checkpoint(config)
        earlier = checkpoint.state if checkpoint else state_to_resume(self._folder, config)
        plan = resolve(config, given, launch, checkpoint, earlier)
        check_servers(plan.engine)
        self._plan = plan
        return _Decided(
            plan.config.max_steps,
            plan.config.optim.learning_rate,
            plan.longest,
            plan.model.reads_images,
            plan.resumed_adapter,
        )

    def _early_checkpoint(self, config: RunConfig) -> Checkpoint | None:
        """The checkpoint to resume, if that is known yet. The data is then read with its split."""
        if config.resume or self._checks_resume_early:
            return find_checkpoint(self._folder, config)
        self._folder.check(resume=True)
        return None

    def _open_plan(self) -> None:
        self._grpo = GRPOState(self._plan, self._learner, self._ranks, self.state)
        announce_start(self._plan, self._learner, self._ranks)

    def _train(self, asked: bool | str | Path | None) -> tuple[TrainOutput, list[dict[str, Any]]]:
        began = time.perf_counter()
        check_edits(self._built_from, self.args)
        state = self._grpo
        folder = self._folder
        on_save = partial(self._callbacks.fire, "on_save")
        with Run(state, folder, on_save=on_save, how_to_resume=_HOW_TO_RESUME) as run:
            self._resume(run, asked)
            self._start(run)
            first_step = state.step
            display = Display(run.history, state.step, self.args)
            with running_rollouts(state, folder.path) as rollouts, display.bar, run.training():
                monitor = Monitor(state, rollouts, run, folder, self._callbacks, display)
                train_loop(state, rollouts, monitor, run)
            self._save_final()
            self._callbacks.fire("on_train_end")
        display.show_summary()
        say(f"The trained model is in {folder.final}.")
        return self._output(first_step, time.perf_counter() - began), run.history

    def _resume(self, run: Run, asked: bool | str | Path | None) -> None:
        trained_to = self._grpo.step if self._has_trained else None
        checkpoint = find_checkpoint(self._folder, self.args, asked, trained_to)
        if not checkpoint:
            return
        self._grpo.load(checkpoint)
        self._built_from["data"] |= self.args.data.model_dump(include={"chat", "image_columns"})  # it may decide those
        self._trained_with = checkpoint.state["config"] | self._plan.inputs.contents_of(checkpoint)
        run.resume_from(checkpoint)

    def _start(self, run: Run) -> None:
        config = self.args
        inputs = self._plan.inputs
        if config.push_to_hub:
            with run.interruptible():
                hub.check_access(self.hub_model_id, config.hub_private_repo)
        disk_use = self._grpo.disk_use(self._grpo.step, len(self._folder.checkpoints.steps()))
        write_split(self._folder.path, inputs.prompts.split)
        facts = run_facts(self._plan, self._learner, self._ranks)
        run.start(config, facts, disk_use, trained_with=self._trained_with, inputs=inputs.contents)
        self._has_trained = True
        self._trained_with = config.model_dump(mode="json") | inputs.contents
        self.state.max_steps = config.max_steps
        self.state.log_history = run.history

    def _output(self, first_step: int, seconds: float) -> TrainOutput:
        """What `train` returns, under transformers' names."""
        state = self.state
        losses = [row["loss"] for row in state.log_history if row["step"] > first_step and row["loss"] is not None]
        loss = fmean(losses or [0.0])
        metrics = {
            "train_runtime": seconds,
            "train_steps_per_second": (state.global_step - first_step) / seconds,
            "train_loss": loss,
            "epoch": state.epoch,
        }
        return TrainOutput(state.global_step, loss, metrics)

    def _evaluate(self, rows: Any) -> dict[str, Any]:
        check_edits(self._built_from, self.args)
        inputs = self._plan.inputs
        tasks = inputs.held_out if rows is None else inputs.tasks_of(rows)
        if not tasks:
            raise UserError("There is nothing to evaluate on. Give an eval_dataset, or set data.eval_size.")
        with self._folder.locked(), running_rollouts(self._grpo, self._folder.path) as rollouts:
            rollouts.deliver_weights()
            measured = rollouts.evaluate(tasks)
        self._callbacks.report_evaluation(measured)
        return measured

    def _write(self, save: Callable[[], None]) -> None:
        """Where rank 0 has all the weights, the others have no part in saving them, and need not call."""
        if not self._learner.sharding.is_replicated:
            self._ranks.lead(save)
        elif not self._ranks.rank:
            save()

    def _check_the_run_is_ours(self) -> None:
        if not self._has_trained:  # the folder may hold the result of a run that this trainer has not resumed
            self._folder.check(resume=False)

    def _save_final(self, **card: Any) -> None:
        self._check_the_run_is_ours()
        with written_aside(self._folder.final) as draft:
            self._save_to(draft)
            self._write_card(draft, **card)

    def _save_to(self, folder: Path) -> None:
        model = self._learner.sharding.model_to_save()
        save_pretrained(
            model, self._learner.tokenizer, folder, self.args.model_dump(mode="json"), self._source.processor
        )

    def _write_card(self, folder: Path, **card: Any) -> None:
        write_model_card(folder, self.args.model_dump(mode="json"), self.state.log_history, **card)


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
