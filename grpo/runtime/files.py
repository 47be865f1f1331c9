"""Reading users' text files, and writing ours whole or not at all."""

import errno
import json
import math
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from grpo.runtime.errors import DiskFull, UserError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens a user's UTF-8 file. What goes wrong in reading it becomes a `UserError`."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 30) : error.end + 10].decode(errors="replace")
        raise UserError(f"{path} is not UTF-8 text, at {near!r}. Save it with the UTF-8 encoding.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


@contextmanager
def needing_room(path: Path | str) -> Iterator[None]:
    """Turns each library's way of reporting a full disk into `DiskFull`."""
    try:
        yield
    except DiskFull:
        raise
    except Exception as error:
        number = _lack_of_room(error) or _lack_of_room(error.__context__)  # torch raises its own over it
        if not number:
            raise
        written = str(getattr(error, "filename", None) or path)
        where = re.sub(r"\.([^/]+)\.partial\b", r"\1", written)  # the target, not its draft
        full = DiskFull(f"No room to write {where}: {os.strerror(number)}. What was saved before is intact.")
        full.errno = number
        raise full from error


def _lack_of_room(error: BaseException | None) -> int | None:
    """The error's number, if it means that a write found no room."""
    if isinstance(error, OSError):
        return error.errno if error.errno in _NO_ROOM else None
    # Safetensors and tokenizers, which are written in Rust, give only this text.
    return next((number for number in _NO_ROOM if f"(os error {number})" in str(error)), None)


@contextmanager
def written_aside(target: Path) -> Iterator[Path]:
    """Gives a hidden path to write a file or folder at, which becomes `target` if the block succeeds."""
    draft = _hidden(target, "partial")
    old = _hidden(target, "old")
    with needing_room(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        _delete(draft)
        try:
            yield draft
            if draft.is_dir():
                follow_umask(draft)
            for path in [*draft.rglob("*"), draft]:
                flush_to_disk(path)
            if target.is_dir():
                if not draft.is_dir():
                    raise UserError(f"{target} is a folder. Give the path of a file to write.")
                _delete(old)
                target.rename(old)
            draft.replace(target)
            flush_to_disk(target.parent)
            _delete(old)
        finally:
            _delete(draft)


def follow_umask(folder: Path) -> None:
    """Gives the weight files in `folder` the permissions of any new file. Safetensors makes them private."""
    probe = folder / ".mode"  # the umask cannot be read without changing it for every thread
    probe.touch()
    mode = stat.S_IMODE(probe.stat().st_mode)
    probe.unlink()
    for path in folder.glob("*.safetensors"):
        with suppress(OSError):  # a mounted bucket has no permissions
            path.chmod(mode)


def discard(folder: Path) -> None:
    """Deletes a folder. It is renamed first, so that a kill cannot leave half of it under its real name."""
    old = _hidden(folder, "old")
    _delete(old)
    folder.rename(old)
    _delete(old)


def clear_leftovers(folder: Path, names: str) -> None:
    """Deletes what a kill left of writing or discarding `names`, a glob pattern."""
    for path in [*folder.glob(f".{names}.partial"), *folder.glob(f".{names}.old")]:
        _delete(path)


def _hidden(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    """Has the system write a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, pieces: Iterable[str]) -> None:
    """Writes a file whole or not at all."""
    with written_aside(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(pieces)


def append_text(path: Path, text: str) -> None:
    """Appends all of the text or none, since a torn line would spoil the next one too."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with needing_room(path), path.open("a", encoding="utf-8") as file:
            file.write(text)
    except DiskFull:
        if path.exists():
            os.truncate(path, size)
        raise


def check_format(path: Path | str, found: int, supported: int) -> None:
    """Refuses a file that a later grpo wrote."""
    if found > supported:
        raise UserError(f"{path} has format {found}, and this grpo reads up to {supported}. Upgrade grpo.")


def json_line(row: Mapping[str, Any]) -> str:
    """A row as one line of a `.jsonl` file."""
    try:
        return json.dumps(row, allow_nan=False, default=str) + "\n"
    except ValueError:
        return json.dumps(_without_nan(row), default=str) + "\n"


def _without_nan(value: Any) -> Any:
    """A copy with None for NaN and infinity, which JSON does not have."""
    if isinstance(value, Mapping):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
