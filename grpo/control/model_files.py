"""The runner's checkpoints: small files named `model_N.pt`, as rsl_rl's are, and one replay file for those of a run.

Each model file names its replay file, which is deleted only once no file in the folder names it. The replay file is
replaced whole, and a large one not at every save. So it may be newer or older than a model file. SAC learns off-policy,
and can go on with either.
"""

import io
import pickle
import re
import time
import zipfile
from collections.abc import Mapping, Set
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from grpo.control.training import SACTraining, replays_of, with_replays
from grpo.runtime.errors import UserError, brief
from grpo.runtime.files import check_format, clear_leftovers, written_aside
from grpo.runtime.run import Run, new_run_id
from grpo.runtime.run_folder import RunFolder

REPLAY_FORMAT_VERSION = 1

# Isaac Lab takes whatever matches `model_.*.pt` for a checkpoint.
_REPLAY_NAME = re.compile(r"replay_buffer_[\da-f]{12}\.pt")
_SMALL_REPLAY_BYTES = 10_000_000  # a smaller buffer is written at every save
_REPLAY_TIME_SHARE = 0.05  # of a run, for writing a larger one


class ModelFiles:
    """A `CheckpointStore` for one call of `learn`. The N of a file's name is the iteration.

    Args:
        folder: The runner's `log_dir`.
        training: What is saved.
        labels: What each file holds beside the state, with the name of its `replay_file`.
        written: The files that this runner has written, oldest first, which is kept up to date. No other is deleted.
    """

    def __init__(
        self, folder: RunFolder, training: SACTraining, labels: Mapping[str, Any], written: list[Path]
    ) -> None:
        self._folder = folder
        self._training = training
        self._labels = labels
        self._written = written
        self.replay_path: Path = folder.path / labels["replay_file"]
        self._last_whole_step: int | None = None  # the last that was saved with the buffers
        self._replay_due_at = time.monotonic()

    def covers(self, step: int) -> bool:
        """A file from before this call does not count, since the user may have changed the learner meanwhile."""
        return step == self._last_whole_step

    def save(self, step: int, state: dict[str, Any], keep: int | None = None) -> None:
        """Writes the buffers before the model file, so that a kill leaves no model file without them."""
        self._flush_logs()
        buffers = {"format_version": REPLAY_FORMAT_VERSION, "iter": state["iter"], "replays": replays_of(state)}
        write_model_file(self.replay_path, buffers)
        self._save_model(state, keep)
        self._last_whole_step = step

    def save_at_interval(self, run: Run) -> None:
        """Saves, but leaves out large buffers until training has gone on for long enough since they were written."""
        training = self._training
        began = time.monotonic()
        if began >= self._replay_due_at or training.learner.replay_bytes(0) < _SMALL_REPLAY_BYTES:
            run.save()
            self._replay_due_at = began + (time.monotonic() - began) / _REPLAY_TIME_SHARE
        else:
            run.check_finite()
            self._flush_logs()
            self._save_model(training.state_dict(with_replay=False), training.checkpoints_to_keep)

    def clear_leftovers(self) -> None:
        """Deletes what a kill left of a save."""
        for names in ("model_*.pt", "replay_buffer_*.pt"):
            clear_leftovers(self._folder.path, names)

    def _flush_logs(self) -> None:
        self._training.log_choices(self._folder)
        self._folder.flush_logs()

    def _save_model(self, state: dict[str, Any], keep: int | None) -> None:
        path = self._folder.path / f"model_{state['iter']}.pt"
        write_model_file(path, {**with_replays(state, []), **self._labels})

        if path in self._written:
            self._written.remove(path)
        self._written.append(path)
        while keep and len(self._written) > keep:
            self._written.pop(0).unlink(missing_ok=True)
        with suppress(OSError):  # a file that cannot be read now may still need its buffer
            self._delete_unused_replays()

    def _delete_unused_replays(self) -> None:
        """Deletes the replay files of other runs whose model files are all gone. A renamed one still counts."""
        paths = set(self._folder.path.glob("*.pt"))
        replays = {path for path in paths if _REPLAY_NAME.fullmatch(path.name)}
        unused = {path.name for path in replays - {self.replay_path}}
        for path in paths - replays:
            if unused:
                unused.discard(_replay_named_in(path))
        for name in unused:
            (self._folder.path / name).unlink()


def new_replay_name() -> str:
    return f"replay_buffer_{new_run_id()}.pt"


def write_model_file(path: Path, state: dict[str, Any]) -> None:
    with written_aside(path) as draft, draft.open("wb") as file:
        torch.save(state, file)


def check_loadable(infos: Any) -> None:
    """Refuses a user's `infos` that would make the file that holds them unreadable."""
    written = io.BytesIO()
    torch.save(infos, written)
    written.seek(0)
    try:
        torch.load(written, weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(
            "infos may hold only tensors, Python's numbers and text, and lists and dicts of them."
        ) from None


def read_model_file(path: Path) -> dict[str, Any]:
    """The state in one of the runner's files. No code in the file is run."""
    state = _read(path, {"format_version", "run_id", "obs_groups"}, is_mapped=False)
    if "replay_file" in state and not _REPLAY_NAME.fullmatch(str(state["replay_file"])):
        raise UserError(f"{path} is damaged: {state['replay_file']!r:.80} is not the name of a replay file.")
    return state


def read_replay_file(path: Path) -> dict[str, Any]:
    """Each rank's buffer, under `replays`, with their `iter`."""
    try:
        # Mapped, since each rank needs only its own.
        buffers = _read(path, {"format_version", "iter", "replays"}, is_mapped=True)
    except UserError as error:
        raise UserError(f"{error} To go on without the replay buffer, delete that file.") from None
    check_format(path, buffers["format_version"], REPLAY_FORMAT_VERSION)
    return buffers


def _replay_named_in(path: Path) -> str:
    """The name of a model file's replay file, or an empty one for any other file. It reads no tensors."""
    try:
        return str(torch.load(path, map_location="cpu", weights_only=True, mmap=True)["replay_file"])
    except OSError:
        raise
    except Exception:  # a file that is not ours can raise any
        return ""


def _read(path: Path, keys: Set[str], is_mapped: bool) -> dict[str, Any]:
    """The dict in a file, which must have these keys."""
    try:
        _verify_checksums(path)
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=is_mapped)
    except pickle.UnpicklingError:
        raise UserError(f"{path} is damaged, or holds objects that are not safe to load.") from None
    except Exception as error:  # a damaged archive can raise any
        raise UserError(f"Cannot read {path}. {brief(error)}") from None
    if not isinstance(state, dict) or not keys <= state.keys():
        raise UserError(f"{path} is not a checkpoint: it was not written by grpo's OffPolicyRunner as one.")
    return state


def _verify_checksums(path: Path) -> None:
    """Torch writes a checksum for each part of its archive, unless told not to, and never checks them."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        has_checksums = any(part.CRC for part in archive.infolist())
        damaged = archive.testzip() if has_checksums else None
    if damaged:
        raise ValueError(f"{damaged} in it is damaged")
