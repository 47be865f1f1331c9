"""A checkpoint is whole or absent: tensors in safetensors, the rest in JSON, nothing pickled.

Its folder holds:

- `part-RANK-N.safetensors`: what that rank had of the learner's masters and of Adam's state.
- `tensors*.safetensors`: every other tensor.
- `state.json`: the format version, the rest of the state, and under `parts` the file and place of each part.
- `checksums.json`: the checksum of each of those files.
"""

import json
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from grpo.runtime.console import warn
from grpo.runtime.errors import UserError, brief
from grpo.runtime.files import check_format, clear_leftovers, discard, written_aside
from grpo.runtime.interrupts import signals_deferred
from grpo.runtime.parts import BYTES_PER_FILE, Parted, PartWriter, Writing, in_background
from grpo.runtime.shared_files import own_checksums
from grpo.runtime.tensor_files import StoredSpan, StoredTensor, StoredTensors, map_tensors

# The owner of each part of a state reads its earlier layouts. Format 5 held the learner's tensors whole, with the rest.
# Format 4 also held no bytes, and so no images.
# Format 3 also had another layout for the scheduler's groups.
# Format 2 also had no `inputs`, `episodes` or `rewards_get_messages`, and masked no keys.
FORMAT_VERSION = 6
_OLDEST_FORMAT = 2

_CHECKSUMS = "checksums.json"  # a user who edits a checkpoint deletes it

Checksums = Callable[[Sequence[Path]], dict[str, str]]  # reads files, and gives each one's checksum by its name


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

    A `Parted` stands for a tensor that the ranks write.
    """

    def __init__(self, root: Path, before_save: Callable[[], None] = lambda: None) -> None:
        self.root = root
        self.checksums: Checksums = own_checksums  # what verifies a checkpoint that is read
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
        self._prepare()
        write_checkpoint(self.path(step), state)
        if keep:
            self.prune(keep)

    def start_save(self, step: int, state: dict[str, Any], once_whole: Callable[[], None]) -> Future[None]:
        """As `start_checkpoint`. No other save may begin until this one is done."""
        self._prepare()
        return start_checkpoint(self.path(step), state, once_whole)

    def prune(self, keep: int, spared: Collection[int] = ()) -> None:
        """Deletes all but the newest `keep` checkpoints, and those of the `spared` steps."""
        for old in self.steps()[:-keep]:
            if old not in spared:
                discard(self.path(old))

    def load(self, step: int, verify: bool = True) -> dict[str, Any]:
        return read_checkpoint(self.path(step), verify, self.checksums)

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

    def _prepare(self) -> None:
        self._before_save()
        clear_leftovers(self.root, "step-*")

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
    _Draft(folder, state, stage=False).finish()


def start_checkpoint(folder: Path, state: dict[str, Any], once_whole: Callable[[], None]) -> Future[None]:
    """As `write_checkpoint`, but returns as soon as the state is free to change. The future holds any later error.

    `once_whole` is called in the background.
    """
    draft = _Draft(folder, state, stage=True)

    def finish() -> None:
        draft.finish()
        once_whole()

    return in_background(finish)


def read_checkpoint(folder: Path, verify: bool = True, checksums: Checksums = own_checksums) -> dict[str, Any]:
    """The state in a checkpoint's folder. Its tensors are mapped, and read here only to `verify` their checksums.

    The learner's `weights`, and each weight's state in its `optimizer`, are `StoredTensors`.
    """
    try:
        if verify and (folder / _CHECKSUMS).exists():
            written = json.loads((folder / _CHECKSUMS).read_bytes())
            found = checksums([folder / name for name in written])
            for name, checksum in written.items():
                if found[name] != checksum:
                    raise ValueError(f"{name} has changed since it was written")
        document = json.loads((folder / "state.json").read_bytes())
        check_format(folder, document["format_version"], FORMAT_VERSION)
        if document["format_version"] < _OLDEST_FORMAT:
            raise UserError(f"{folder} has format {document['format_version']}, which no release of grpo wrote.")
        return _Reader(folder, document.get("parts", {})).state(document["state"])
    except UserError:
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        raise Damaged(f"{folder} is damaged ({brief(error)}).") from None
    except OSError as error:  # it may be whole, and readable later or by somebody else
        raise UserError(f"Cannot read {folder}. {brief(error)}") from None


def _holds_only_a_checkpoint(folder: Path) -> bool:
    """True of an empty folder too."""
    ours = ("state.json", _CHECKSUMS, "tensors*.safetensors", "part-*.safetensors")
    return folder.is_dir() and all(any(map(path.match, ours)) for path in folder.iterdir())


def _set_aside(damaged: Path) -> None:
    target = damaged.with_name(f"damaged-{damaged.name}")
    numbers = count(1)
    while target.exists():
        target = damaged.with_name(f"damaged-{damaged.name}-{next(numbers)}")
    damaged.rename(target)
    warn(f"Moved {damaged} to {target.name}.")


class _Draft:
    """A checkpoint under its hidden name. Once one is made, it depends on nothing in the state any more."""

    def __init__(self, folder: Path, state: dict[str, Any], stage: bool) -> None:
        if folder.exists() and not _holds_only_a_checkpoint(folder):
            raise UserError(
                f"{folder} holds something other than a checkpoint, which would be lost. Choose another path."
            )
        with ExitStack() as stack:
            self._folder = stack.enter_context(written_aside(folder))
            self._folder.mkdir()
            tensors = _TensorFiles(self._folder)
            self._state = _split(state, "", tensors)
            tensors.flush()
            self._writing: Writing | None = None
            if tensors.part_writer:
                with signals_deferred():  # or the tensors could change, or the folder go, under the ranks that write
                    self._writing = tensors.part_writer.start(self._folder, stage)
                    if not self._writing.is_staged:
                        wait([self._writing.checksums])
            self._written_aside = stack.pop_all()

    def finish(self) -> None:
        """Waits for the ranks, and gives the checkpoint its name. If any rank has failed, the draft is deleted."""
        with self._written_aside:
            checksums = self._writing.checksums.result() if self._writing else {}
            parts = self._writing.index if self._writing else {}
            document = {"format_version": FORMAT_VERSION, "state": self._state, "parts": parts}
            (self._folder / "state.json").write_text(json.dumps(document), encoding="utf-8")
            checksums |= own_checksums([*sorted(self._folder.glob("tensors*")), self._folder / "state.json"])
            (self._folder / _CHECKSUMS).write_text(json.dumps(checksums), encoding="utf-8")


class _TensorFiles:
    """Writes tensors in files of about a gigabyte, so that the host never holds a copy of them all."""

    def __init__(self, folder: Path) -> None:
        self.part_writer: PartWriter | None = None  # of the tensors that the ranks write, if there are any
        self._folder = folder
        self._files_written = 0
        self._held: dict[str, torch.Tensor] = {}
        self._bytes = 0
        self._names_of_bytes: dict[bytes, str] = {}

    def add(self, name: str, tensor: torch.Tensor) -> None:
        if self._bytes > BYTES_PER_FILE:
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
    if isinstance(value, Parted):
        tensors.part_writer = value.writer
        return {"$parts": value.name}
    if isinstance(value, torch.Tensor):
        tensors.add(name, value)
        return {"$tensor": name}
    if isinstance(value, np.ndarray):
        tensors.add(name, torch.from_numpy(value.copy()))
        return {"$array": name}
    if isinstance(value, bytes):
        return {"$bytes": tensors.add_bytes(name, value)}
    if isinstance(value, Mapping):
        return {key: _split(item, f"{name}/{key}", tensors) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_split(item, f"{name}/{index}", tensors) for index, item in enumerate(value)]
    return value


class _Reader:
    """The mapped tensors of a checkpoint. `index` is the `parts` of its state.json."""

    def __init__(self, folder: Path, index: dict[str, Any]) -> None:
        self._index = index
        whole = [path.name for path in folder.glob("tensors*.safetensors")]
        in_parts = {file for entry in index.values() for file, _ in entry["parts"]}
        self._paths = {path.name: path.absolute() for path in folder.iterdir()}
        self._tensors: dict[str, dict[str, torch.Tensor]] = {}
        self._offsets: dict[str, dict[str, int]] = {}
        for file in (*whole, *in_parts):
            self._tensors[file], self._offsets[file] = map_tensors(self._paths[file])
        self._file_of = {name: file for file in whole for name in self._tensors[file]}

    def state(self, tree: dict[str, Any]) -> dict[str, Any]:
        learner = tree.get("learner", {})
        if "weights" in learner:
            learner["weights"] = self._stored(learner["weights"])
            learner["optimizer"] = {name: self._stored(moments) for name, moments in learner["optimizer"].items()}
        return _join(tree, {name: self._tensors[file][name] for name, file in self._file_of.items()})

    def _stored(self, nodes: dict[str, dict[str, str]]) -> StoredTensors:
        places = {}
        mapped = {}
        for key, node in nodes.items():
            if "$parts" in node:
                name = node["$parts"]
                places[key], mapped[key] = self._locate(name, **self._index[name])
            else:
                name = node["$tensor"]
                file = self._file_of[name]
                places[key], mapped[key] = self._locate(name, self._tensors[file][name].shape, [(file, 0)])
        return StoredTensors(places, mapped)

    def _locate(
        self, name: str, shape: Sequence[int], parts: Sequence[tuple[str, int]]
    ) -> tuple[StoredTensor, list[torch.Tensor]]:
        spans = []
        mapped = []
        end = 0
        for file, start in sorted(parts, key=lambda part: part[1]):
            if start != end:
                raise ValueError(f"the parts of {name} do not meet")
            mapped.append(self._tensors[file][name])
            end += mapped[-1].numel()
            spans.append(StoredSpan(range(start, end), self._paths[file], self._offsets[file][name]))
        if end != math.prod(shape):
            raise ValueError(f"a part of {name} is missing")
        return StoredTensor(tuple(shape), mapped[0].dtype, tuple(spans)), mapped


def _join(value: Any, tensors: dict[str, Any]) -> Any:
    """The inverse of `_split`."""
    match value:
        case {"$tensor": name}:
            return tensors[name]
        case {"$array": name}:  # its owner may keep it, and a file that is still mapped cannot be pruned on NFS
            return tensors[name].numpy().copy()
        case {"$bytes": name}:
            if isinstance(tensors[name], torch.Tensor):  # from here on, every place that names it shares one object
                tensors[name] = tensors[name].numpy().tobytes()
            return tensors[name]
        case dict():
            return {key: _join(item, tensors) for key, item in value.items()}
        case list():
            return [_join(item, tensors) for item in value]
    return value
