"""The runner's checkpoints: single files named `model_N.pt`, as rsl_rl's are."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from grpo.control.training import SACTraining
from grpo.runtime.errors import UserError, brief
from grpo.runtime.files import written_aside
from grpo.runtime.run_folder import RunFolder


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
        path = self._folder.path / f"model_{state['iter']}.pt"
        write_model_file(path, {**state, **self._labels})
        self._last_saved_step = step

        if path in self._written:
            self._written.remove(path)
        self._written.append(path)
        while keep and len(self._written) > keep:
            self._written.pop(0).unlink(missing_ok=True)


def write_model_file(path: Path, state: dict[str, Any]) -> None:
    with written_aside(path) as draft, draft.open("wb") as file:
        torch.save(state, file)


def read_model_file(path: Path) -> dict[str, Any]:
    """The state in one of the runner's files. No code in the file is run."""
    try:
        _verify_checksums(path)
        state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(f"{path} is damaged, or holds objects that are not safe to load.") from None
    except Exception as error:  # a damaged archive can raise any
        raise UserError(f"Cannot read {path}. {brief(error)}") from None
    if not isinstance(state, dict) or not {"format_version", "run_id", "obs_groups"} <= state.keys():
        raise UserError(f"{path} was not written by grpo's OffPolicyRunner.")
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
