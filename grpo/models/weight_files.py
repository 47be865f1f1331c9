"""Writes a whole model's weights as transformers would, with one layer in memory at a time."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from grpo.models.weights import Named, Weights, whole_shape
from grpo.runtime.errors import RunError
from grpo.runtime.files import written_aside
from grpo.runtime.tensor_files import in_files, write_tensors

BYTES_PER_SHARD = 50 * 10**9  # transformers' default
_ONE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def write_weight_files(model: Any, weights: Weights, folder: Path) -> None:
    """Writes the policy's weights under the names of the model's own files. The parameters of `model` may be empty."""
    layout, live = _entries(model, weights)
    groups = _groups(model, layout)
    as_saved: Named = {}
    for group in groups:
        as_saved |= revert_weight_conversion(model, {name: layout[name] for name in group})
    if _shapes(as_saved) != _shapes(revert_weight_conversion(model, dict(layout))):
        raise RunError(
            f"{type(model).__name__} joins weights of several layers in its files, so it cannot be written a layer at "
            "a time. Use `grpo export` on a checkpoint."
        )

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for group in groups:
            yield from revert_weight_conversion(model, weights.gather({name: live[name] for name in group})).items()

    shards = in_files(as_saved, BYTES_PER_SHARD)
    names = [f"model-{number:05d}-of-{len(shards):05d}.safetensors" for number in range(1, len(shards) + 1)]
    files = dict(zip(names if len(shards) > 1 else [_ONE_FILE], shards, strict=True))
    values = tensors()
    for name, shard in files.items():
        with written_aside(folder / name) as draft:  # the file that it replaces may be mapped
            write_tensors(draft, shard, islice(values, len(shard)))
    if len(files) > 1:
        _write_index(files, folder)
    (folder / (_ONE_FILE if len(files) > 1 else _INDEX)).unlink(missing_ok=True)  # an earlier save's


def _entries(model: Any, weights: Weights) -> tuple[Named, Named]:
    """The state dict less its tied and ignored entries: as `meta` tensors, and as what `weights` can gather."""
    policy_weights = weights.trained | weights.frozen
    names = {id(weight): name for name, weight in model.named_parameters("model")}
    layout = {}
    live = {}
    for name, entry in model.state_dict(keep_vars=True).items():
        if name not in (model._keys_to_ignore_on_save or ()):
            live[name] = policy_weights[names[id(entry)]] if id(entry) in names else entry
            layout[name] = torch.empty(whole_shape(live[name]), dtype=entry.dtype, device="meta")
    return remove_tied_weights_from_state_dict(layout, model), live


def _groups(model: Any, layout: Named) -> list[list[str]]:
    """The names that are converted together: a layer's, each embedding table's, and all the others."""
    head = model.get_output_embeddings()
    modules = model.named_modules()
    large = [f"{path}." for path, module in modules if module is head or isinstance(module, torch.nn.Embedding)]
    groups = defaultdict(list)
    for name in layout:
        layer = re.match(r".*?\.\d+\.", name)
        groups[layer[0] if layer else next(filter(name.startswith, large), "")].append(name)
    return list(groups.values())


def _shapes(tensors: Named) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _write_index(files: Mapping[str, Named], folder: Path) -> None:
    tensors = [tensor for shard in files.values() for tensor in shard.values()]
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors)},
        "weight_map": {name: file for file, shard in files.items() for name in shard},
    }
    (folder / _INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", encoding="utf-8")
