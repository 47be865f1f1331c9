"""A checkpoint is whole or absent: tensors in safetensors, the rest in JSON, nothing pickled."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from grpo.runtime.errors import UserError, brief
from grpo.runtime.files import check_format, discard, written_aside

FORMAT_VERSION = 2  # 1 held no unfinished groups and one file of tensors, and is read as it is

_BYTES_PER_FILE = 2**30


class Checkpoints:
    """The `step-N` folders under `root`. A state is a tree of dicts, lists, JSON values, tensors and arrays.

    A function stands for the tensor that it gives, so that one too large for memory can be gathered as it is written.
    """

    def __init__(self, root: Path) -> None:
        self.root = root

    def path(self, step: int) -> Path:
        return self.root / f"step-{step}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.root.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def save(self, step: int, state: dict[str, Any], keep: int | None = None) -> None:
        """Older checkpoints past the newest `keep` go only once this one is whole."""
        for leftover in self.root.glob(".step-*"):
            discard(leftover)
        with written_aside(self.path(step)) as draft:
            draft.mkdir()
            tensors = _TensorFiles(draft)
            document = {"format_version": FORMAT_VERSION, "state": _split(state, "", tensors)}
            tensors.flush()
            (draft / "state.json").write_text(json.dumps(document), encoding="utf-8")
        for old in self.steps()[:-keep] if keep else []:
            discard(self.path(old))

    def load(self, step: int) -> dict[str, Any]:
        return read_checkpoint(self.path(step))


def read_checkpoint(folder: Path) -> dict[str, Any]:
    try:
        document = json.loads((folder / "state.json").read_bytes())
        check_format(folder, document["format_version"], FORMAT_VERSION)
        files = map(load_file, folder.glob("tensors*.safetensors"))  # mapped, not read
        return _join(document["state"], {name: tensor for file in files for name, tensor in file.items()})
    except (OSError, json.JSONDecodeError, UnicodeDecodeError, KeyError, SafetensorError) as error:
        raise UserError(f"{folder} is damaged ({brief(error)}). Move it away to use the one before.") from None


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
