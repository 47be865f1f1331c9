"""`Trainer`: a run from Python, which is also what the commands call."""

import math
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import TrainerState
from transformers.trainer_utils import TrainOutput

from grpo.data.saved_splits import write_split
from grpo.models.card import write_model_card
from grpo.models.checkpoints import check_same_model
from grpo.models.saving import save_pretrained
from grpo.models.weights import whole_shape
from grpo.rewards.config import RewardConfig
from grpo.runtime.checkpoint import Checkpoint
from grpo.runtime.config import check_keys_given, validate
from grpo.runtime.console import say
from grpo.runtime.disk import DiskUse, checkpoints_added
from grpo.runtime.errors import UserError
from grpo.runtime.files import follow_umask, written_aside
from grpo.runtime.progress import times_due
from grpo.runtime.run_folder import RunFolder
from grpo.runtime.tracking import tracking
from grpo.trainer import hub
from grpo.trainer.assembly import Assembly, Given
from grpo.trainer.callbacks import Callbacks
from grpo.trainer.config import RunConfig
from grpo.trainer.loop import Loop
from grpo.trainer.resuming import check_edits, checkpoint_to_resume
from grpo.trainer.reward_shape import keep_shape
from grpo.trainer.rollouts import measure, running_rollouts


class Trainer:
    """A GRPO run. It checks the settings, data and rewards, and then loads the model.

    Under a launcher every rank makes one and calls its methods. Rewards and callbacks run on rank 0 alone.
    """

    _checks_resume_early = False  # a script may yet pass `resume_from_checkpoint`

    def __init__(self, config: RunConfig, given: Given | None = None, callbacks: Sequence[Any] = ()) -> None:
        given = given or Given()
        model = given.model
        self.args = config = validate(type(config), config.model_dump(warnings=False))
        if model is not None:
            config.model = str(model) if isinstance(model, str | Path) else model.config.name_or_path
        rewards = config.rewards if given.rewards is None else _as_rewards(given.rewards)
        # A config that named only some of the rewards would repeat a different run.
        config.rewards = [] if any(map(callable, rewards)) else rewards
        for settings in (config, *(reward for reward in rewards if isinstance(reward, RewardConfig))):
            check_keys_given(settings)
        self._folder = RunFolder(config.output_dir)
        model = config.model if model is None else model
        given = replace(given, model=model, rewards=rewards)
        self._assembly = assembly = Assembly(config, given, self._check_folder)
        self._ranks, self._layout, self.accelerator = assembly.ranks, assembly.learner.layout, assembly.accelerator
        self.model, self.processing_class = self._layout.policy.model, assembly.tokenizer
        self.hub_model_id = config.hub_model_id or self._folder.path.resolve().name
        self.state = TrainerState(max_steps=config.max_steps, is_world_process_zero=not self._ranks.rank)
        context = {"model": self.model, "processing_class": self.processing_class, "optimizer": self._layout.optimizer}
        self._callbacks = Callbacks(callbacks, config, self.state, **context)
        self._built_from, self._has_trained, self._is_training = config.model_dump(mode="json"), False, False
        self._trained_with: dict[str, Any] = {}  # the settings of the last step
        if not self._ranks.rank:
            self._parts = assembly.parts()
            self._callbacks.fire("on_init_end")

    def train(self, resume_from_checkpoint: bool | str | Path | None = None) -> TrainOutput:
        """Trains up to `max_steps` and writes `final/`.

        On Ctrl-C, SIGTERM or SIGHUP it saves the last whole step and raises KeyboardInterrupt.
        Called again, it goes on.
        `resume_from_checkpoint` is True for the newest in `output_dir`, or the path of one from another run.
        """
        self._is_training = True
        try:
            output, self.state.log_history = self._ranks.lead(
                lambda: (self._train(resume_from_checkpoint), self.state.log_history)
            )
        finally:
            self._is_training = False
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
        commit, private = {"commit_message": commit_message, "revision": revision}, self.args.hub_private_repo
        self.hub_model_id, url = hub.upload(self._folder.final, self.hub_model_id, private, token, **commit)
        return url

    def add_callback(self, callback: Any) -> None:
        self._callbacks.add(callback)

    def _train(self, asked: bool | str | Path | None) -> TrainOutput:
        config, folder, state, began = self.args, self._folder, self.state, time.perf_counter()
        check_edits(self._built_from, config)
        with folder.locked():
            self._restore(asked)
            self._disk_use(state.global_step).check(folder.path)
            if config.push_to_hub:
                hub.check_access(self.hub_model_id, config.hub_private_repo)
            self._has_trained, state.max_steps, first_step = True, config.max_steps, state.global_step
            settings = config.model_dump(mode="json")
            run_id = (state.global_step and folder.facts().get("run_id")) or uuid.uuid4().hex[:12]
            train_with = settings | self._parts.inputs.contents
            changes = folder.note_changes(first_step, self._trained_with if first_step else {}, train_with)
            write_split(folder.path, self._parts.inputs.prompts.split)
            folder.describe(settings, {"run_id": run_id, **self._parts.facts, "changes": changes})
            self._trained_with = train_with
            name = config.run_name or folder.path.name
            with tracking(config.report_to, folder.path, run_id, name, settings, state.log_history) as track:
                Loop(self._parts, folder, self._callbacks, track).run(finish=self._finish)
        say(f"The trained model is in {folder.final}.")
        losses = [row["loss"] for row in state.log_history if row["step"] > first_step and row["loss"] is not None]
        loss, seconds = fmean(losses or [0.0]), time.perf_counter() - began
        speed = (state.global_step - first_step) / seconds
        metrics = {"train_runtime": seconds, "train_steps_per_second": speed, "train_loss": loss, "epoch": state.epoch}
        return TrainOutput(state.global_step, loss, metrics)

    def _disk_use(self, step: int) -> DiskUse:
        """Of training on from `step`."""
        config = self.args
        weights = sum(math.prod(whole_shape(weight)) for weight in self._layout.trained.values())
        bytes_per_weight = 6 if config.optim.optimizer == "adamw_8bit" else 12  # fp32, and Adam's two moments
        saves = times_due(config.save_steps, step, config.max_steps)
        return DiskUse(
            checkpoints=checkpoints_added(saves, config.save_total_limit, len(self._folder.checkpoints.steps())),
            checkpoint_bytes=weights * bytes_per_weight,
            final_bytes=weights * self._layout.policy.compute_dtype.itemsize,
        )

    def _evaluate(self, rows: Any) -> dict[str, Any]:
        check_edits(self._built_from, self.args)
        if not (tasks := self._parts.held_out if rows is None else self._assembly.tasks_of(rows)):
            raise UserError("There is nothing to evaluate on. Give an eval_dataset, or set data.eval_size.")
        with self._folder.locked(), running_rollouts(self._parts, self._folder) as (events, worker):
            events.run(worker.engine.update(self.state.global_step))
            measured = measure(self._parts, events, worker, tasks, self.state)
        self._callbacks.report_evaluation(measured)
        return measured

    def _finish(self) -> None:
        self._save_final()
        self._callbacks.fire("on_train_end")

    def _write(self, save: Callable[[], None]) -> None:
        """Without ZeRO the other ranks have no part in it, and need not call."""
        if self._layout.zero_stage:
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
        save_pretrained(self._layout.model_to_save(), self.processing_class, folder, self.args.model_dump(mode="json"))

    def _write_card(self, folder: Path, **card: Any) -> None:
        write_model_card(folder, self.args.model_dump(mode="json"), self.state.log_history, **card)

    def _check_folder(self) -> Checkpoint | None:
        """Returns the checkpoint to resume, if that is known yet. The data is read with its split."""
        if self.args.resume or self._checks_resume_early:
            return checkpoint_to_resume(self._folder, self.args)
        self._folder.check(resume=True)
        return None

    def _restore(self, asked: bool | str | Path | None) -> None:
        state, trained_to = self.state, self.state.global_step if self._has_trained else None
        if checkpoint := checkpoint_to_resume(self._folder, self.args, asked, trained_to):
            saved = checkpoint.state
            check_same_model(saved.get("model", {}), self.model, self.processing_class)
            inputs = self._parts.inputs
            if inputs.follow(checkpoint):
                self._parts = self._assembly.parts()
            self._parts.scheduler.load_state_dict(inputs.scheduler_state(checkpoint))
            self._parts.learner.load_state_dict(saved["learner"])
            self._parts.episodes.load_state_dict(saved.get("episodes"))
            state.global_step, state.epoch = checkpoint.step, self._parts.source.epoch
            keep_shape(saved, self.args, self.processing_class)
            self._built_from["data"]["chat"] = self.args.data.chat
            self._trained_with = saved["config"] | inputs.contents_of(checkpoint)
            self._folder.checkpoints.go_on_from(checkpoint.step)
            say(f"Resuming from {checkpoint.path}.")
        state.log_history = self._folder.rewind(state.global_step or -1)


class CommandTrainer(Trainer):
    """A command has only its settings, so a folder that holds a run is refused before the weights load."""

    _checks_resume_early = True


def _as_rewards(given: Any) -> list[Any]:
    items = given if isinstance(given, list | tuple) else [given]
    if any(isinstance(item, torch.nn.Module) and hasattr(item, "config") for item in items):
        raise UserError("reward_funcs: give a reward model as its Hub id or folder, not loaded.")
    return [item if callable(item) else validate(RewardConfig, item) for item in items]
