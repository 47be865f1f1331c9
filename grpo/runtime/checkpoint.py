"""A checkpoint is whole or absent: tensors in safetensors, the rest in JSON, nothing pickled."""

import hashlib
import json
import re
from collections.abc import Callable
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

# Earlier formats are read as they are. 2 had no `inputs`, `episodes` or `rewards_get_messages`, and masked no keys.
# 1 also held no unfinished groups, and one file of tensors.
FORMAT_VERSION = 3

_BYTES_PER_FILE = 2**30
_CHECKSUMS = "checksums.json"  # the first releases wrote none


class Damaged(UserError):
    """A checkpoint is not as it was written."""


@dataclass(frozen=True)
class Checkpoint:
    step: int
    path: Path
    state: dict[str, Any]


class Checkpoints:
    """The `step-N` folders under `root`. A state is a tree of dicts, lists, JSON values, tensors and arrays.

    A function stands for the tensor that it gives, so that one too large for memory can be gathered as it is written.
    """

    def __init__(self, root: Path, before_save: Callable[[], None] = lambda: None) -> None:
        self.root, self._before_save = root, before_save
        self._newest: tuple[dict[int, int], Checkpoint] | None = None

    def path(self, step: int) -> Path:
        return self.root / f"step-{step}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.root.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def covers(self, step: int) -> bool:
        """Whether a run could already go on from `step`. Step 0 needs no checkpoint."""
        return step == 0 or step in self.steps()

    def save(self, step: int, state: dict[str, Any], keep: int | None = None) -> None:
        """Older checkpoints past the newest `keep` go only once this one is whole."""
        self._before_save()
        clear_leftovers(self.root, "step-*")
        with written_aside(self.path(step)) as draft:
            draft.mkdir()
            tensors = _TensorFiles(draft)
            document = {"format_version": FORMAT_VERSION, "state": _split(state, "", tensors)}
            tensors.flush()
            (draft / "state.json").write_text(json.dumps(document), encoding="utf-8")
            checksums = {path.name: _checksum(path) for path in sorted(draft.iterdir())}
            (draft / _CHECKSUMS).write_text(json.dumps(checksums), encoding="utf-8")
        for old in self.steps()[:-keep] if keep else []:
            discard(self.path(old))

    def load(self, step: int, verify: bool = True) -> dict[str, Any]:
        return read_checkpoint(self.path(step), verify)

    def newest_whole(self) -> Checkpoint:
        """There must be a checkpoint. A resume asks before the weights load and again after, and it is read once."""
        listing = {step: self.path(step).stat().st_mtime_ns for step in self.steps()}
        if not self._newest or self._newest[0] != listing:
            self._newest = listing, self._find_newest_whole()
        return self._newest[1]

    def go_on_from(self, step: int) -> None:
        """Later ones are damaged. Left in place, they would stand for the next saves and get whole ones pruned."""
        self._newest = None
        clear_leftovers(self.root, "step-*")
        for path in [self.path(later) for later in self.steps() if later > step]:
            names = (path.with_name(f"damaged-{path.name}{f'-{number}' if number else ''}") for number in count())
            warn(f"Moved {path} to {path.rename(next(name for name in names if not name.exists())).name}.")

    def _find_newest_whole(self) -> Checkpoint:
        faults = list[str]()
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


def read_checkpoint(folder: Path, verify: bool = True) -> dict[str, Any]:
    """Only to `verify` them are the tensors read; else they are mapped."""
    try:
        if verify and (folder / _CHECKSUMS).exists():
            for name, checksum in json.loads((folder / _CHECKSUMS).read_bytes()).items():
                if _checksum(folder / name) != checksum:
                    raise ValueError(f"{name} has changed since it was written")
        document = json.loads((folder / "state.json").read_bytes())
        check_format(folder, document["format_version"], FORMAT_VERSION)
        files = map(load_file, folder.glob("tensors*.safetensors"))
        return _join(document["state"], {name: tensor for file in files for name, tensor in file.items()})
    except UserError:
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        raise Damaged(f"{folder} is damaged ({brief(error)}).") from None
    except OSError as error:  # it may be whole, and readable later or by somebody else
        raise UserError(f"Cannot read {folder}. {brief(error)}") from None


def _checksum(path: Path) -> str:
    """Not a cryptographic hash, which is slower than a disk."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


class _TensorFiles:
    def __init__(self, folder: Path) -> None:
        self._folder, self._files, self._bytes = folder, 0, 0
        self._held: dict[str, torch.Tensor] = {}

    def add(self, name: str, tensor: torch.Tensor) -> None:
        if self._bytes > _BYTES_PER_FILE:
            self.flush()
        self._held[name] = tensor.detach().cpu().contiguous()
        self._bytes += tensor.nbytes

    def flush(self) -> None:
        save_file(self._held, self._folder / f"tensors{f'-{self._files}' if self._files else ''}.safetensors")
        self._held, self._bytes, self._files = {}, 0, self._files + 1


def _split(value: Any, name: str, tensors: _TensorFiles) -> Any:
    if isinstance(value, torch.Tensor) or callable(value):
        tensors.add(name, value() if callable(value) else value)
        return {"$tensor": name}
    if isinstance(value, np.ndarray):
        tensors.add(name, torch.from_numpy(value.copy()))
        return {"$array": name}
    if isinstance(value, dict):
        return {key: _split(item, f"{name}/{key}", tensors) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_split(item, f"{name}/{index}", tensors) for index, item in enumerate(value)]
    return value


def _join(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    match value:
        case {"$tensor": name}:
            return tensors[name]
        case {"$array": name}:
            return tensors[name].numpy()
        case dict():
            return {key: _join(item, tensors) for key, item in value.items()}
        case list():
            return [_join(item, tensors) for item in value]
    return value
