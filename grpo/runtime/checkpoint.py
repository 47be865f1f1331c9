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
from grpo.runtime.files import discard, written_aside

FORMAT_VERSION = 2  # 1 held no unfinished groups, and is read as it is


def check_format(path: Path, found: int, supported: int) -> None:
    if found > supported:
        raise UserError(f"{path} has format {found}, and this grpo reads up to {supported}. Upgrade grpo.")


class Checkpoints:
    """The `step-N` folders under `root`. A state is a tree of dicts, lists, JSON values, tensors and arrays."""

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
        tensors: dict[str, torch.Tensor] = {}
        document = {"format_version": FORMAT_VERSION, "state": _split(state, "", tensors)}
        with written_aside(self.path(step)) as draft:
            draft.mkdir()
            save_file(tensors, draft / "tensors.safetensors")
            (draft / "state.json").write_text(json.dumps(document), encoding="utf-8")
        for old in self.steps()[:-keep] if keep else []:
            discard(self.path(old))

    def load(self, step: int) -> dict[str, Any]:
        folder = self.path(step)
        try:
            document = json.loads((folder / "state.json").read_bytes())
            check_format(folder, document["format_version"], FORMAT_VERSION)
            return _join(document["state"], load_file(folder / "tensors.safetensors"))
        except (OSError, json.JSONDecodeError, UnicodeDecodeError, KeyError, SafetensorError) as error:
            raise UserError(f"{folder} is damaged ({brief(error)}). Move it away to use the one before.") from None


def _split(value: Any, name: str, tensors: dict[str, torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        tensors[name] = value.detach().contiguous()
        return {"$tensor": name}
    if isinstance(value, np.ndarray):
        tensors[name] = torch.from_numpy(value.copy())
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
