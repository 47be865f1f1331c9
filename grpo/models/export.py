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


class Export:
    """The weights without any adapter. A tied head is left out, as in a checkpoint, unless `with_tied_head`."""

    def __init__(self, policy: Policy, with_tied_head: bool = False) -> None:
        self._model, self._dtype, self._with_tied_head = policy.language_model, policy.compute_dtype, with_tied_head

    def pieces(self) -> Iterator[dict[str, Tensor]]:
        """A layer at a time, so that the whole model is never copied."""
        pieces: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, weight in self._weights().items():
            layer = re.match(r".*?\.\d+\.", name)
            pieces[layer[0] if layer else name][name] = weight
        return map(self._as_in_checkpoint, pieces.values())

    def outline(self) -> dict[str, Tensor]:
        """What the pieces must add up to, as tensors without data."""
        return self._as_in_checkpoint({name: weight.to("meta") for name, weight in self._weights().items()})

    def write(self, folder: Path) -> None:
        for number, piece in enumerate(self.pieces()):
            copies = {name: weight.to("cpu", copy=True).contiguous() for name, weight in piece.items()}
            save_file(copies, folder / f"model-{number:05d}.safetensors")

    def _weights(self) -> dict[str, Tensor]:
        weights, head = self._model.state_dict(), self._model.get_output_embeddings()
        if head.weight is self._model.get_input_embeddings().weight and not self._with_tied_head:
            path = next(name for name, module in self._model.named_modules() if module is head)
            weights.pop(f"{path}.weight", None)
        return {name.replace(".base_layer.", "."): weight for name, weight in weights.items() if ".lora_" not in name}

    def _as_in_checkpoint(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Matrices are rounded as the learner's passes round them. Vectors are small, and some must stay exact."""
        rounded = {
            name: weight.to(self._dtype) if weight.ndim > 1 and weight.dtype == torch.float32 else weight
            for name, weight in weights.items()
        }
        return revert_weight_conversion(self._model, rounded)


def written_shapes(folder: Path) -> Shapes:
    shapes: Shapes = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            names = file.keys()
            shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in names}
    return shapes
