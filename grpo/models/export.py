"""A policy's weights under the names of its checkpoint, which other programs load and transformers may have changed."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from grpo.models.policy import Policy

Shapes = dict[str, tuple[int, ...]]


def weight_pieces(policy: Policy) -> Iterator[dict[str, Tensor]]:
    """The weights without any adapter, a layer at a time, so that the whole model is never copied.

    A tied head is there under its own name: a program that keeps its own copy would otherwise leave it stale.
    """
    pieces: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, weight in _base_weights(policy).items():
        layer = re.match(r".*?\.\d+\.", name)
        pieces[layer[0] if layer else name][name] = weight
    for piece in pieces.values():
        yield _as_in_checkpoint(policy, piece)


def weight_outline(policy: Policy) -> dict[str, Tensor]:
    """What `weight_pieces` must add up to, as tensors without data."""
    return _as_in_checkpoint(policy, {name: weight.to("meta") for name, weight in _base_weights(policy).items()})


def write_weights(policy: Policy, folder: Path) -> None:
    for number, piece in enumerate(weight_pieces(policy)):
        copies = {name: weight.to("cpu", copy=True).contiguous() for name, weight in piece.items()}
        save_file(copies, folder / f"model-{number:05d}.safetensors")


def written_shapes(folder: Path) -> Shapes:
    shapes: Shapes = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            names = file.keys()
            shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in names}
    return shapes


def _base_weights(policy: Policy) -> dict[str, Tensor]:
    weights = policy.language_model.state_dict()
    return {name.replace(".base_layer.", "."): weight for name, weight in weights.items() if ".lora_" not in name}


def _as_in_checkpoint(policy: Policy, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Matrices are rounded as the learner's passes round them. Vectors are small, and some models need theirs exact."""
    rounded = {
        name: weight.to(policy.compute_dtype) if weight.ndim > 1 and weight.dtype == torch.float32 else weight
        for name, weight in weights.items()
    }
    return revert_weight_conversion(policy.language_model, rounded)
