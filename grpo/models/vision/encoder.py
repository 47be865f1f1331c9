"""Runs the vision tower, and keeps what need not be computed again."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grpo.models.vision.cache import TensorCache, Tensors
from grpo.models.vision.processor import Processor
from grpo.models.vision.tower import tower_weights
from grpo.records import Image
from grpo.runtime.errors import UserError

# Both caches are in host memory, so they take nothing from a GPU's budget.
_FEATURE_BYTES = 2**31
_PIXEL_BYTES = 2**30


class ImageEncoder:
    """Gives an image's features: [layers, placeholders, hidden].

    The first layer takes the placeholders' place in the embeddings. Qwen3-VL has more, which its first text layers add
    to their output. A frozen tower's features serve the sampler, the learner and the reference alike. A trained tower
    runs in every pass, so there it is the pixels that are kept.
    """

    def __init__(self, model: Any, processor: Processor) -> None:
        self._processor = processor
        self._backbone = model.base_model if hasattr(model.base_model, "get_image_features") else model
        self._weights = tower_weights(model)
        self._features = TensorCache(_FEATURE_BYTES)
        self._pixels = TensorCache(_PIXEL_BYTES)

    def features(self, image: Image, dtype: torch.dtype) -> Tensor:
        """On the model's device, in the `dtype` of this pass's embeddings. A check runs any model in fp32."""
        if any(weight.requires_grad for weight in self._weights):
            return self._encode(image, self.pixels([image])).to(dtype)
        key = (image.digest, dtype)
        kept = self._features.get(key)
        if kept is not None:
            return kept["features"].to(self._weights[0].device)
        pixels = self._pixels.get((image.digest,)) or self._processor.pixels([image])
        with torch.no_grad():
            features = self._encode(image, pixels).to(dtype)
        self._features.add(key, {"features": features.cpu()})
        return features

    def pixels(self, images: Sequence[Image]) -> Tensors:
        """The processor's tensors for one sequence's images, on the host."""
        key = tuple(image.digest for image in images)
        pixels = self._pixels.get(key)
        if pixels is None:
            pixels = self._processor.pixels(images)
            self._pixels.add(key, pixels)
        return pixels

    def on_device(self, pixels: Tensors) -> Tensors:
        """The tensors where the tower is, with `pixel_values` in its precision."""
        moved = {name: tensor.to(self._weights[0].device) for name, tensor in pixels.items()}
        if moved["pixel_values"].is_floating_point():
            moved["pixel_values"] = moved["pixel_values"].to(self._backbone.dtype)
        return moved

    def copy_tower(self, device: torch.device) -> None:
        """Goes on with a copy of the backbone that has no text model."""
        left_out = {id(self._backbone.get_decoder()): None}
        self._backbone = copy.deepcopy(self._backbone, left_out).to(device)
        self._weights = list(self._backbone.parameters())

    def _encode(self, image: Image, pixels: Tensors) -> Tensor:
        get_features = self._backbone.get_image_features
        accepted = inspect.signature(get_features).parameters
        arguments = {name: tensor for name, tensor in self.on_device(pixels).items() if name in accepted}
        output = get_features(**arguments, return_dict=True)
        layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or [])]
        features = torch.stack([_as_rows(layer) for layer in layers])
        if features.shape[1] != len(image.places):
            raise UserError(
                f"An image has {len(image.places)} placeholders, and the vision tower gives it {features.shape[1]} "
                "embeddings. Its ids must come from the model's processor, with the same settings."
            )
        return features


def _as_rows(features: Tensor | Sequence[Tensor]) -> Tensor:
    """[placeholders, hidden], from a tensor or from a list with one for each tile."""
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in features])
