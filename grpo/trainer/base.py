"""`BaseTrainer`: the life of a run that trains a language model, from its resume to its `final/`."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Generic, TypeVar

from transformers import TrainerState
from transformers.trainer_utils import TrainOutput

from grpo.learner.launch import Launch
from grpo.learner.learner import Learner
from grpo.models.card import write_model_card
from grpo.models.saving import save_pretrained
from grpo.models.source import ModelSource
from grpo.runtime.checkpoint import Checkpoint, Damaged
from grpo.runtime.console import say, warn
from grpo.runtime.errors import RunError, UserError
from grpo.runtime.files import follow_umask, written_aside
from grpo.runtime.run import Run
from grpo.runtime.run_folder import RunFolder
from grpo.trainer import hub
from grpo.trainer.best import BestCheckpoints, Score, Scores, scores_differently
from grpo.trainer.callbacks import Callbacks
from grpo.trainer.config import TrainingConfig
from grpo.trainer.display import Display
from grpo.trainer.learning_state import LearningState
from grpo.trainer.loop import train_loop
from grpo.trainer.method import Method
from grpo.trainer.monitor import Monitor
from grpo.trainer.resuming import check_edits, find_checkpoint

_HOW_TO_RESUME = "Go on with --resume true, or in Python with train()."

Config = TypeVar("Config", bound=TrainingConfig)
State = TypeVar("State", bound=LearningState)


class BaseTrainer(ABC, Generic[Config, State]):
    """Trains a learner by a subclass's `Method`, and saves it. The subclass plans the run, and then loads the learner.

    Under a launcher every rank makes one and calls its methods. Callbacks run on rank 0 alone.
    """

    def __init__(
        self,
        config: Config,
        source: ModelSource,
        learner: Learner,
        launch: Launch,
        folder: RunFolder,
        callbacks: Sequence[Any] = (),
        processing_class: Any = None,
    ) -> None:
        """`config` counts in steps by now. `processing_class` stands in for the learner's tokenizer."""
        self.args = config
        self.accelerator = launch.accelerator
        self.model = learner.model
        self.processing_class = processing_class or learner.tokenizer
        self.hub_model_id = config.hub_model_id or folder.path.resolve().name
        self.state = TrainerState(max_steps=config.max_steps, is_world_process_zero=launch.ranks.rank == 0)
        self._source = source
        self._learner = learner
        self._ranks = launch.ranks
        self._folder = folder
        self._scores = Scores(config, self.state)
        self._callbacks = Callbacks(
            callbacks,
            config,
            self.state,
            self._scores,
            model=self.model,
            processing_class=self.processing_class,
            optimizer=learner.sharding.optimizer,
        )
        self._built_from = config.model_dump(mode="json")
        self._trained_with: dict[str, Any] = {}  # the settings and inputs of the last step
        self._has_trained = False
        self._is_training = False
        self._loaded_best: Score | None = None  # the earlier step that the weights have gone back to, if they have
        self._ranks.lead(self._open)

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

    @abstractmethod
    def _make_state(self) -> State:
        """Opens the plan on the learner, and says what will be trained."""

    @abstractmethod
    def _facts(self) -> dict[str, Any]:
        """What really runs, for `run.json`."""

    @abstractmethod
    def _contents(self) -> Mapping[str, str]:
        """Describes what the settings only name, such as the data. A resume reports changes."""

    @abstractmethod
    def _load(self, checkpoint: Checkpoint) -> Mapping[str, str]:
        """Takes a checkpoint's state. Returns the `_contents` that it was made with."""

    @abstractmethod
    def _running(self, run: Run) -> AbstractContextManager[tuple[Method[Any], Display]]:
        """Surrounds the loop, and gives it what it runs and what shows that."""

    def _open(self) -> None:
        self._state = self._make_state()
        self._callbacks.fire("on_init_end")

    def _train(self, asked: bool | str | Path | None) -> tuple[TrainOutput, list[dict[str, Any]]]:
        began = time.perf_counter()
        check_edits(self._built_from, self.args)
        folder = self._folder
        checkpoints = BestCheckpoints(folder.checkpoints, self.args, self.state, self._scores)
        run = Run(
            self._state,
            folder,
            checkpoints=checkpoints,
            start_save=checkpoints.start_save,
            on_save=partial(self._callbacks.fire, "on_save"),
            how_to_resume=_HOW_TO_RESUME,
        )
        with run:
            self._resume(run, asked)
            if self.args.push_to_hub:
                with run.interruptible():
                    hub.check_access(self.hub_model_id, self.args.hub_private_repo)
            self._start(run)
            first_step = self._state.step
            with self._running(run) as (method, display), display.bar, run.training():
                monitor = Monitor(self._state, method, run, folder, checkpoints, self._callbacks, display)
                train_loop(self._state, method, monitor, run)
            best = self._go_back_to_best(checkpoints) if self.args.load_best_model_at_end else None
            self._save_final()
            if best:
                folder.write_facts(folder.facts() | {"best": best._asdict()})
            self._callbacks.fire("on_train_end")
        display.show_summary(best.step if best else self._state.step)
        which = f"best model, with {best.metric} {best.value:.4g} at step {best.step}," if best else "trained model"
        say(f"The {which} is in {folder.final}.")
        return self._output(first_step, time.perf_counter() - began), run.history

    def _resume(self, run: Run, asked: bool | str | Path | None) -> None:
        trained_to = self._state.step if self._has_trained else None
        if self._loaded_best:  # training goes on from the last step, which only its checkpoint still has
            trained_to = 0
        checkpoint = find_checkpoint(self._folder, self.args, asked, trained_to)
        if not checkpoint:
            return
        contents = self._load(checkpoint)
        self._loaded_best = None
        self._trained_with = {**checkpoint.state["config"], **contents}
        run.resume_from(checkpoint)

    def _start(self, run: Run) -> None:
        config = self.args
        disk_use = self._state.disk_use(self._state.step, len(self._folder.checkpoints.steps()))
        training_with = {**config.model_dump(mode="json"), **self._contents()}
        restarts = self._score_restarts(training_with)
        facts = self._facts() | ({"scores_restart_after": restarts} if restarts else {})
        run.start(config, facts, disk_use, trained_with=self._trained_with, inputs=self._contents())
        if self._state.step in restarts and (config.keeps_best or self._callbacks.early_stoppers):
            say(f"Held-out scores are now measured otherwise, so those up to step {self._state.step} do not compete.")
        self._has_trained = True
        self._trained_with = training_with
        self._scores.restarts = restarts
        self.state.max_steps = config.max_steps
        self.state.log_history = run.history

    def _score_restarts(self, training_with: Mapping[str, Any]) -> list[int]:
        """The steps after which a resume, this one included, has changed how held-out scores are measured."""
        step = self._state.step
        restarts = [earlier for earlier in self._folder.facts().get("scores_restart_after", []) if earlier < step]
        was_evaluated = any("time/evaluation" in row for row in self._folder.read_metrics())
        if step and was_evaluated and scores_differently(self.args, self._trained_with, training_with):
            restarts.append(step)
        return restarts

    def _go_back_to_best(self, checkpoints: BestCheckpoints) -> Score:
        """Gives the learner the weights of the best step that has a checkpoint."""
        best = checkpoints.best()
        if not best:
            raise RunError(
                f"No evaluation gave {self.args.metric_for_best_model} a value, so no step is the best. To make the "
                "last one final/, resume with load_best_model_at_end false."
            )
        ever = self._scores.best_beside(best)
        if ever.value != best.value:
            which = f"Step {ever.step}, which has no checkpoint," if ever.step else "The model before training"
            warn(f"{which} did better than step {best.step}: its {ever.metric} was {ever.value:.4g}.")
        path = self._folder.checkpoints.path(best.step)
        self.state.best_model_checkpoint = str(path)
        if best.step != self._state.step:
            try:
                self._learner.load(path)
            except Damaged as error:
                raise UserError(f"{error} It was the best. To take the next best, move it away and resume.") from None
            self._loaded_best = best
        return best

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
        sharding = self._learner.sharding
        settings = self.args.model_dump(mode="json")
        tokenizer = self._learner.tokenizer
        save_pretrained(sharding.model_to_save(), tokenizer, folder, settings, self._source.processor, sharding)

    def _write_card(self, folder: Path, **card: Any) -> None:
        step = self._loaded_best.step if self._loaded_best else self.state.global_step
        rows = [row for row in self.state.log_history if row["step"] <= step]
        write_model_card(folder, self.args.model_dump(mode="json"), rows, **card)
