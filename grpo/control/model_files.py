"""The runner's checkpoints: small files named `model_N.pt`, as rsl_rl's are, and one `replay_buffer.pt` for them all.

The buffer is replaced whole, and before the model file is written. So after a kill at any moment it is at least as new
as the newest model file. SAC learns off-policy, so an older model file can go on with it too.
"""

import io
import pickle
import zipfile
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

import torch

from grpo.control.training import SACTraining, replays_of, with_replays
from grpo.runtime.errors import UserError, brief
from grpo.runtime.files import check_format, clear_leftovers, written_aside
from grpo.runtime.run_folder import RunFolder

REPLAY_FILE = "replay_buffer.pt"  # Isaac Lab takes whatever matches `model_.*.pt` for a checkpoint
REPLAY_FORMAT_VERSION = 1


class ModelFiles:
    """A `CheckpointStore` for one call of `learn`. The N of a file's name is the iteration.

    Args:
        folder: The runner's `log_dir`.
        training: What is saved.
        labels: What each file holds beside the state.
        written: The files that this runner has written, oldest first, which is kept up to date. No other is deleted.
    """

    def __init__(
        self, folder: RunFolder, training: SACTraining, labels: Mapping[str, Any], written: list[Path]
    ) -> None:
        self._folder = folder
        self._training = training
        self._labels = labels
        self._written = written
        self._last_saved_step: int | None = None

    def covers(self, step: int) -> bool:
        """A file from before this call does not count, since the user may have changed the learner meanwhile."""
        return step == self._last_saved_step

    def save(self, step: int, state: dict[str, Any], keep: int | None = None) -> None:
        self._training.log_choices(self._folder)
        self._folder.flush_logs()
        buffers = {
            "format_version": REPLAY_FORMAT_VERSION,
            "run_id": self._labels["run_id"],
            "iter": state["iter"],
            "replays": replays_of(state),
        }
        write_model_file(self._folder.path / REPLAY_FILE, buffers)
        path = self._folder.path / f"model_{state['iter']}.pt"
        write_model_file(path, {**with_replays(state, []), **self._labels})
        self._last_saved_step = step

        if path in self._written:
            self._written.remove(path)
        self._written.append(path)
        while keep and len(self._written) > keep:
            self._written.pop(0).unlink(missing_ok=True)

    def clear_leftovers(self) -> None:
        """Deletes what a kill left of a save."""
        for names in ("model_*.pt", REPLAY_FILE):
            clear_leftovers(self._folder.path, names)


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
    return _read(path, {"format_version", "run_id", "obs_groups"}, is_mapped=False)


def read_replay_file(folder: Path, run_id: str) -> dict[str, Any] | None:
    """That run's newest buffers, under `replays`, with their `iter`. None if the folder does not have them."""
    path = folder / REPLAY_FILE
    if not path.exists():
        return None
    try:
        # Mapped, since each rank needs only its own.
        buffers = _read(path, {"format_version", "run_id"}, is_mapped=True)
    except UserError as error:
        raise UserError(f"{error} To go on without the replay buffer, delete that file.") from None
    check_format(path, buffers["format_version"], REPLAY_FORMAT_VERSION)
    return buffers if buffers["run_id"] == run_id else None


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
