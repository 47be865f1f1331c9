"""A checkpoint is whole or absent: tensors in safetensors, the rest in JSON, nothing pickled."""

import hashlib
import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from grpo.runtime.console import warn
from grpo.runtime.errors import UserError, brief
from grpo.runtime.files import check_format, clear_leftovers, discard, written_aside

# The owner of each part of a state reads its earlier layouts. Format 4 held no bytes, and so no images.
# Format 3 also had another layout for the scheduler's groups.
# Format 2 also had no `inputs`, `episodes` or `rewards_get_messages`, and masked no keys.
FORMAT_VERSION = 5
_OLDEST_FORMAT = 2

_BYTES_PER_FILE = 2**30
_CHECKSUMS = "checksums.json"  # a user who edits a checkpoint deletes it


class Damaged(UserError):
    """A checkpoint is not as it was written."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has been read."""

    step: int
    path: Path
    state: dict[str, Any]


class Checkpoints:
    """The `step-N` folders under `root`. A state is a tree of dicts, lists, JSON values, bytes, tensors and arrays.

    A function stands for the tensor that it gives, so that one too large for memory can be gathered as it is written.
    """

    def __init__(self, root: Path, before_save: Callable[[], None] = lambda: None) -> None:
        self.root = root
        self._before_save = before_save
        self._newest: Checkpoint | None = None
        self._times_when_read: dict[int, int] = {}  # each step's time of modification, when `_newest` was found

    def path(self, step: int) -> Path:
        return self.root / f"step-{step}"

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first."""
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.root.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def covers(self, step: int) -> bool:
        """Whether a run could already go on from `step`. Step 0 needs no checkpoint."""
        return step == 0 or step in self.steps()

    def save(self, step: int, state: dict[str, Any], keep: int | None = None) -> None:
        """Writes a checkpoint. Those past the newest `keep` are deleted only once it is whole."""
        self._before_save()
        clear_leftovers(self.root, "step-*")
        write_checkpoint(self.path(step), state)
        if keep:
            self.prune(keep)

    def prune(self, keep: int, spared: Collection[int] = ()) -> None:
        """Deletes all but the newest `keep` checkpoints, and those of the `spared` steps."""
        for old in self.steps()[:-keep]:
            if old not in spared:
                discard(self.path(old))

    def load(self, step: int, verify: bool = True) -> dict[str, Any]:
        return read_checkpoint(self.path(step), verify)

    def newest_whole(self) -> Checkpoint:
        """The newest checkpoint that is not damaged. There must be a checkpoint.

        A resume asks before the weights load and again after, and it is read only once.
        """
        times = {step: self.path(step).stat().st_mtime_ns for step in self.steps()}
        if not self._newest or times != self._times_when_read:
            self._newest = self._find_newest_whole()
            self._times_when_read = times
        return self._newest

    def go_on_from(self, step: int) -> None:
        """Renames the checkpoints after `step`, which are damaged.

        Left in place, they would stand for the next saves and get whole ones pruned.
        """
        self._newest = None
        clear_leftovers(self.root, "step-*")
        for later in self.steps():
            if later > step:
                _set_aside(self.path(later))

    def _find_newest_whole(self) -> Checkpoint:
        faults = []
        for step in reversed(self.steps()):
            try:
                found = Checkpoint(step, self.path(step), self.load(step))
            except Damaged as fault:
                faults.append(str(fault))
                continue
            if faults:
                warn(f"{' '.join(faults)} The newest whole checkpoint is {found.path.name}.")
            return found
        raise UserError(f"{' '.join(faults)} No checkpoint is whole. Restore one, or choose another output_dir.")


def write_checkpoint(folder: Path, state: dict[str, Any]) -> None:
    """Writes a state as a whole checkpoint or not at all. It replaces a checkpoint that is there, and nothing else."""
    if folder.exists() and not _holds_only_a_checkpoint(folder):
        raise UserError(f"{folder} holds something other than a checkpoint, which would be lost. Choose another path.")
    with written_aside(folder) as draft:
        draft.mkdir()
        tensors = _TensorFiles(draft)
        document = {"format_version": FORMAT_VERSION, "state": _split(state, "", tensors)}
        tensors.flush()
        (draft / "state.json").write_text(json.dumps(document), encoding="utf-8")
        checksums = {path.name: _checksum(path) for path in sorted(draft.iterdir())}
        (draft / _CHECKSUMS).write_text(json.dumps(checksums), encoding="utf-8")


def read_checkpoint(folder: Path, verify: bool = True) -> dict[str, Any]:
    """The state in a checkpoint's folder. Its tensors are mapped, and read here only to `verify` their checksums."""
    try:
        if verify and (folder / _CHECKSUMS).exists():
            for name, checksum in json.loads((folder / _CHECKSUMS).read_bytes()).items():
                if _checksum(folder / name) != checksum:
                    raise ValueError(f"{name} has changed since it was written")
        document = json.loads((folder / "state.json").read_bytes())
        check_format(folder, document["format_version"], FORMAT_VERSION)
        if document["format_version"] < _OLDEST_FORMAT:
            raise UserError(f"{folder} has format {document['format_version']}, which no release of grpo wrote.")
        tensors: dict[str, torch.Tensor] = {}
        for path in folder.glob("tensors*.safetensors"):
            tensors |= load_file(path)
        return _join(document["state"], tensors)
    except UserError:
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        raise Damaged(f"{folder} is damaged ({brief(error)}).") from None
    except OSError as error:  # it may be whole, and readable later or by somebody else
        raise UserError(f"Cannot read {folder}. {brief(error)}") from None


def _holds_only_a_checkpoint(folder: Path) -> bool:
    """True of an empty folder too."""
    ours = ("state.json", _CHECKSUMS, "tensors*.safetensors")
    return folder.is_dir() and all(any(map(path.match, ours)) for path in folder.iterdir())


def _set_aside(damaged: Path) -> None:
    target = damaged.with_name(f"damaged-{damaged.name}")
    numbers = count(1)
    while target.exists():
        target = damaged.with_name(f"damaged-{damaged.name}-{next(numbers)}")
    damaged.rename(target)
    warn(f"Moved {damaged} to {target.name}.")


def _checksum(path: Path) -> str:
    """A file's xxHash. A cryptographic hash would be slower than a disk."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


class _TensorFiles:
    """Writes tensors in files of about a gigabyte, so that the host never holds a copy of them all."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files_written = 0
        self._held: dict[str, torch.Tensor] = {}
        self._bytes = 0
        self._names_of_bytes: dict[bytes, str] = {}

    def add(self, name: str, tensor: torch.Tensor) -> None:
        if self._bytes > _BYTES_PER_FILE:
            self.flush()
        self._held[name] = tensor.detach().cpu().contiguous()
        self._bytes += tensor.nbytes

    def add_bytes(self, name: str, data: bytes) -> str:
        """Returns the name that they are stored under. Equal bytes, such as a group's image, are stored once."""
        if data not in self._names_of_bytes:
            self._names_of_bytes[data] = name
            self.add(name, torch.from_numpy(np.frombuffer(data, np.uint8).copy()))
        return self._names_of_bytes[data]

    def flush(self) -> None:
        suffix = f"-{self._files_written}" if self._files_written else ""
        save_file(self._held, self._folder / f"tensors{suffix}.safetensors")
        self._files_written += 1
        self._held = {}
        self._bytes = 0


def _split(value: Any, name: str, tensors: _TensorFiles) -> Any:
    """The JSON form of a state. Tensors, arrays and bytes go to `tensors`, and leave their names in their places."""
    if isinstance(value, torch.Tensor) or callable(value):
        tensors.add(name, value() if callable(value) else value)
        return {"$tensor": name}
    if isinstance(value, np.ndarray):
        tensors.add(name, torch.from_numpy(value.copy()))
        return {"$array": name}
    if isinstance(value, bytes):
        return {"$bytes": tensors.add_bytes(name, value)}
    if isinstance(value, dict):
        return {key: _split(item, f"{name}/{key}", tensors) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_split(item, f"{name}/{index}", tensors) for index, item in enumerate(value)]
    return value


def _join(value: Any, tensors: dict[str, Any]) -> Any:
    """The inverse of `_split`."""
    match value:
        case {"$tensor": name}:
            return tensors[name]
        case {"$array": name}:
            return tensors[name].numpy()
        case {"$bytes": name}:
            if isinstance(tensors[name], torch.Tensor):  # from here on, every place that names it shares one object
                tensors[name] = tensors[name].numpy().tobytes()
            return tensors[name]
        case dict():
            return {key: _join(item, tensors) for key, item in value.items()}
        case list():
            return [_join(item, tensors) for item in value]
    return value
