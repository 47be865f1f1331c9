"""The life of a training run, whatever it trains: its lock, resume, logs, checkpoints, signals and errors.

A loop on it reads:

    with Run(state, folder) as run:
        if checkpoint := checkpoint_to_resume(folder, resume):
            state.load(checkpoint)
            run.resume_from(checkpoint)
        run.start(config, facts, disk_use)
        with run.training():
            while state.step < max_steps:
                with run.interruptible():
                    batch = collect()
                with run.updating():
                    row = learn(batch)
                with run.logging(row), run.interruptible():
                    row |= evaluate()
                run.save()
        write_final_model()
"""

import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol, Self

from grpo.runtime.checkpoint import Checkpoint, read_checkpoint
from grpo.runtime.console import say, warn
from grpo.runtime.disk import DiskUse
from grpo.runtime.errors import RunError, UserError, brief
from grpo.runtime.interrupts import Interrupts
from grpo.runtime.run_folder import RunFolder
from grpo.runtime.tracking import tracking

Row = dict[str, Any]  # the metrics of one step, with its number under "step"
StartSave = Callable[[int, dict[str, Any], int | None], Future[None]]  # takes what `CheckpointStore.save` does


class TrainingState(Protocol):
    """What a run saves: the weights, and all else that it needs to go on."""

    @property
    def step(self) -> int:
        """The number of steps that are done."""

    @property
    def checkpoints_to_keep(self) -> int | None:
        """How many of the newest checkpoints a save leaves. None keeps all."""

    def is_reachable(self) -> bool:
        """False once a rank that held a part of it is lost."""

    def is_finite(self) -> bool:
        """Whether the weights hold no NaN or infinity."""

    def state_dict(self) -> dict[str, Any]:
        """The state at the end of `step`."""


class CheckpointStore(Protocol):
    """Where checkpoints go: a run folder's `checkpoints/`, or the `model_N.pt` files of the SAC runner."""

    def covers(self, step: int) -> bool:
        """Whether a run could already go on from `step`."""

    def save(self, step: int, state: dict[str, Any], keep: int | None = None) -> None:
        """Writes a whole checkpoint, and then deletes all but the newest `keep`."""


class RunSettings(Protocol):
    """What a run reads of a command's config."""

    @property
    def report_to(self) -> Sequence[str]: ...

    @property
    def run_name(self) -> str | None: ...

    def model_dump(self, *, mode: str) -> dict[str, Any]: ...


class Run:
    """One stretch of training, on rank 0. While it is entered, it holds the folder's lock and catches stop signals.

    It keeps these promises:

    - A signal raises `Interrupted` inside `interruptible()`. Elsewhere it waits for the next such block, or for the
      end of the run, so it is never lost and never cuts an update or a save short.
    - However `training()` ends, the last whole step is saved, unless an update was left half done.
    - Weights that are not finite are never saved, and so never get a good checkpoint pruned.
    - The logs hold each step once, and never lag a checkpoint.
    - At most one checkpoint is being written. `training()` does not end before it does, and reports its failure.

    Args:
        state: What is saved.
        folder: Where the logs go. With None, nothing is written.
        checkpoints: Where checkpoints go, if not to the folder's `checkpoints/`.
        start_save: Begins a save in the background, for `save(wait=False)`.
        on_save: Called after each checkpoint is written, on the main thread.
        how_to_resume: What the user is told after a run has stopped early and saved.
    """

    def __init__(
        self,
        state: TrainingState,
        folder: RunFolder | None,
        *,
        checkpoints: CheckpointStore | None = None,
        start_save: StartSave | None = None,
        on_save: Callable[[], None] = lambda: None,
        how_to_resume: str = "Go on with --resume true.",
    ) -> None:
        self.history: list[Row] = []  # the rows of metrics.jsonl
        self._state = state
        self._folder = folder
        self._checkpoints = checkpoints
        if folder and not checkpoints:
            self._checkpoints = folder.checkpoints
        self._start_save = start_save
        self._saving: Future[None] | None = None
        self._on_save = on_save
        self._how_to_resume = how_to_resume
        self._interrupts = Interrupts()
        self._is_mid_update = False
        self._trackers = ExitStack()
        self._send_to_trackers: Callable[[Row], None] = lambda row: None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if self._folder:
                stack.enter_context(self._folder.locked())
            # Trackers close once signals are no longer caught, so that Ctrl-C can end a stuck upload.
            stack.enter_context(self._trackers)
            stack.enter_context(self._interrupts.caught())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def resume_from(self, checkpoint: Checkpoint) -> None:
        """Makes a checkpoint that the state has loaded the newest, by setting later, damaged ones aside."""
        assert self._folder
        self._folder.checkpoints.go_on_from(checkpoint.step)
        say(f"Resuming from {checkpoint.path}.")

    def start(
        self,
        config: RunSettings,
        facts: Mapping[str, Any],
        disk_use: DiskUse,
        *,
        trained_with: Mapping[str, Any] | None = None,
        inputs: Mapping[str, Any] | None = None,
    ) -> None:
        """Checks the disk, drops the logs of later steps, writes `run.json` and `config.yaml`, and starts the trackers.

        Args:
            config: The settings.
            facts: What ran, for `run.json`.
            disk_use: What the rest of the run will write.
            trained_with: The settings and inputs of the last step. Those that differ now are announced and recorded.
            inputs: Names for the data and code, whose changes are recorded as a setting's are.
        """
        folder = self._folder
        assert folder
        step = self._state.step
        settings = config.model_dump(mode="json")
        disk_use.check(folder.path)

        if step:
            self.history = folder.rewind(step)
            run_id = folder.facts().get("run_id") or new_run_id()  # another run's checkpoint starts a new run
            changes = folder.note_changes(step, trained_with or {}, {**settings, **(inputs or {})})
        else:
            self.history = folder.rewind(-1)  # the evaluation before training is run again too
            run_id = new_run_id()
            changes = []
        folder.describe(settings, {"run_id": run_id, **facts, "changes": changes})
        name = config.run_name or folder.path.name
        self.track(tracking(config.report_to, folder.path, run_id, name, settings, self.history))

    def track(self, trackers: AbstractContextManager[Callable[[Row], None]]) -> None:
        """Starts trackers, which get each row until the run ends. `start` does so for those of `report_to`."""
        with self.interruptible():  # wandb may wait for a login
            self._send_to_trackers = self._trackers.enter_context(trackers)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Surrounds the loop, and saves when it ends: at the last step, at a signal or at an error.

        Enter it after whatever is slow to end, such as servers, since a job scheduler follows its signal with a kill.
        """
        try:
            yield
            self._finish_save()
        except BaseException:
            self._save_last_whole_step()
            raise
        self.save()

    def interruptible(self) -> AbstractContextManager[None]:
        """Surrounds work that changes nothing lasting, and that a signal may therefore abandon."""
        return self._interrupts.allowed()

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Surrounds the work that takes the state from one whole step to the next. If it fails, nothing is saved."""
        self.begin_update()
        yield
        self._is_mid_update = False

    def begin_update(self) -> None:
        """Starts the next `updating()` block early, from inside `interruptible()`: just before a weight changes."""
        self._interrupts.hold()
        self._is_mid_update = True

    @contextmanager
    def logging(self, row: Row) -> Iterator[None]:
        """Logs `row` when the block ends, with what the block has added to it, such as an evaluation.

        If the block is cut short the row is still written, and a resume can complete it with `amend_log`.
        A save that has failed in the background is raised here, where the step is whole and can be saved instead.
        """
        try:
            yield
        finally:
            self.history.append(row)
            if self._folder:
                self._folder.append_metrics(row)
        self._send_to_trackers(row)
        if self._saving and self._saving.done():
            self._finish_save()

    def log(self, row: Row) -> None:
        """Writes a row to `metrics.jsonl` and sends it to the trackers."""
        with self.logging(row):
            pass

    def has_logged(self, prefix: str) -> bool:
        """Whether the present step has a row with a metric whose name starts so."""
        return any(name.startswith(prefix) for name in self._present_row())

    def amend_log(self, metrics: Row) -> Row:
        """Adds metrics to the present step's row, which need not exist yet. Returns the whole row."""
        row = self._present_row()
        if not row:
            row = {"step": self._state.step, **metrics}
            self.log(row)
            return row
        row = row | metrics
        self.history[-1] = row
        if self._folder:
            self._folder.write_metrics(self.history)
        self._send_to_trackers(row)
        return row

    def save(self, wait: bool = True) -> None:
        """Writes a checkpoint of the present step, unless there is one. Without `wait`, training goes on meanwhile."""
        self._finish_save()
        self.check_finite()
        self._write_checkpoint(wait)

    def check_finite(self) -> None:
        """Refuses weights that must not be saved."""
        if not self._state.is_finite():
            raise RunError("The weights are not finite, so they were not saved. The checkpoints are intact.")

    def _save_last_whole_step(self) -> None:
        state = self._state
        if self._saving and not self._saving.done():
            say("Stopping: finishing the checkpoint that is being written.")
        try:
            self._finish_save()
        except Exception as error:  # what ended the run is raised, and a save may yet succeed
            warn(f"The last save failed. {brief(error)}")
        if not self._checkpoints or not state.step or self._is_mid_update:
            return
        if state.is_reachable() and state.is_finite():
            say(f"Stopping: saving step {state.step}.")
            self._write_checkpoint(wait=True)
            say(f"Saved. {self._how_to_resume}")

    def _write_checkpoint(self, wait: bool) -> None:
        state = self._state
        if not self._checkpoints or self._checkpoints.covers(state.step):
            return
        if self._start_save and not wait:
            self._saving = self._start_save(state.step, state.state_dict(), state.checkpoints_to_keep)
        else:
            self._checkpoints.save(state.step, state.state_dict(), keep=state.checkpoints_to_keep)
            self._on_save()

    def _finish_save(self) -> None:
        """Waits for the checkpoint that is being written, if there is one, and raises its error."""
        saving = self._saving
        self._saving = None
        if saving:
            saving.result()
            self._on_save()

    def _present_row(self) -> Row:
        if self.history and self.history[-1]["step"] == self._state.step:
            return self.history[-1]
        return {}


def new_run_id() -> str:
    """The name by which a tracker knows a run across its resumes."""
    return uuid.uuid4().hex[:12]


def checkpoint_to_resume(
    folder: RunFolder, resume: bool, asked: bool | str | Path | None = None, trained_to: int | None = None
) -> Checkpoint | None:
    """The checkpoint that a run goes on from, if any. Refuses whatever would overwrite a trained step.

    It writes nothing, so call it before the weights load, and again inside the `Run`, which holds the lock.

    Args:
        folder: The run's folder.
        resume: The setting: go on from the newest whole checkpoint, or start if there is none.
        asked: `resume_from_checkpoint`: True for the newest, which must exist, or the path of one from another run.
        trained_to: The step in memory, if this process has trained before. Only a later checkpoint replaces it.
    """
    folder.check(resume=resume or bool(asked) or trained_to is not None)
    step_in_memory = trained_to or 0
    if asked and asked is not True:
        path = _named_checkpoint(folder, asked)
        step = int(path.name.removeprefix("step-"))
        if step <= step_in_memory:
            return None
        return Checkpoint(step, path, read_checkpoint(path, checksums=folder.checkpoints.checksums))
    steps = folder.checkpoints.steps()
    if asked and not steps:
        raise UserError(
            f"resume_from_checkpoint: {folder.path} has no checkpoint. Set `resume` to start if it has none."
        )
    return folder.checkpoints.newest_whole() if steps and steps[-1] > step_in_memory else None


def _named_checkpoint(folder: RunFolder, asked: str | Path) -> Path:
    """The path that the user gave, which must be the folder's own newest checkpoint, or start a new folder."""
    path = Path(asked).expanduser().resolve()
    if not path.is_dir() or not re.fullmatch(r"step-\d+", path.name):
        raise UserError(f"resume_from_checkpoint: {asked} is not one of grpo's checkpoints, RUN/checkpoints/step-N.")
    steps = folder.checkpoints.steps()
    if not steps:
        folder.check(resume=False)
    elif path != folder.checkpoints.path(steps[-1]).resolve():
        raise UserError(f"{folder.path} is at step-{steps[-1]}. To go on from {asked}, set another output_dir.")
    return path
