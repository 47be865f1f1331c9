"""The `Vision` of models whose text model reads an image's embeddings in the place of its placeholder tokens."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray
from torch import Tensor

from grpo.models.vision.encoder import ImageEncoder
from grpo.models.vision.interface import Bidirectional
from grpo.models.vision.processor import Processor
from grpo.records import Ids, Image, Sample

_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")  # what processors call the mask of the placeholders


class PlaceholderVision:
    """An image's tokens take one position each, as text does. That is so in SmolVLM, Gemma, Mistral 3 and LLaVA."""

    def __init__(self, model: Any, processor: Processor) -> None:
        self.processor = processor
        self.encoder = ImageEncoder(model, processor)
        self._model = model
        self.bidirectional = _bidirectional(model.config)

    def positions(self, ids: Ids, images: Sequence[Image]) -> NDArray[np.int64]:
        return np.arange(len(ids))[None]

    def text_inputs(self, ids: Tensor, images: Sequence[Image]) -> dict[str, Any]:
        text_model = self._model.get_decoder()
        places = torch.as_tensor(_places(images), device=ids.device)
        # A placeholder may have no embedding of its own, and Gemma 4 gives it the pad token's in each layer.
        ids = ids.index_fill(1, places, getattr(text_model.config, "pad_token_id", None) or 0)
        embeddings = self._model.get_input_embeddings()(ids)
        inputs: dict[str, Any] = {"inputs_embeds": embeddings}
        if getattr(text_model, "hidden_size_per_layer_input", None):
            inputs["per_layer_inputs"] = text_model.get_per_layer_inputs(ids, None)
        if not images:
            return inputs

        distinct = {image.digest: image for image in images}
        encoded = {digest: self.encoder.features(image, embeddings.dtype) for digest, image in distinct.items()}
        features = torch.cat([encoded[image.digest] for image in images], dim=1)
        inputs["inputs_embeds"] = embeddings.index_copy(1, places, features[:1])
        if len(features) > 1:
            inputs["visual_pos_masks"] = torch.zeros_like(ids, dtype=torch.bool).index_fill(1, places, True)
            inputs["deepstack_visual_embeds"] = list(features[1:])
        return inputs

    def model_inputs(self, ids: Ids, images: Sequence[Image]) -> dict[str, Tensor]:
        if not images:
            return {}
        inputs = self.encoder.on_device(self.encoder.pixels(images))
        for name in _TOKEN_TYPES:
            if name in inputs:
                inputs[name] = _token_types(ids, images).to(inputs[name].device)
        return inputs

    def probe(self) -> list[Sample]:
        """Two responses to one prompt, that prompt with another picture, and a prompt with two pictures."""
        wide = _noise(width=96, height=64, seed=0)
        other = _noise(width=96, height=64, seed=1)
        tall = _noise(width=64, height=96, seed=2)
        marker = self.processor.marker
        return [
            self._sample(f"Look: {marker} What is it?", [wide], "A cat."),
            self._sample(f"Look: {marker} What is it?", [wide], "A small dog."),
            self._sample(f"Look: {marker} What is it?", [other], "A cat."),
            self._sample(f"Look: {marker} and {marker} Alike?", [wide, tall], "Not at all."),
        ]

    def copy_tower(self, device: torch.device) -> None:
        self.encoder.copy_tower(device)

    def _sample(self, prompt: str, pictures: list[bytes], response: str) -> Sample:
        prompt_ids, images = self.processor.encode(prompt, pictures)
        response_ids = self.processor.tokenizer.encode(response, add_special_tokens=False)
        ids = np.concatenate([prompt_ids, response_ids]).astype(np.int32)
        return Sample(ids=ids, loss_mask=np.arange(len(ids)) >= len(prompt_ids), images=images)


class GridVision(PlaceholderVision):
    """An image's tokens have positions on its grid, in time, height and width. That is Qwen-VL's M-RoPE."""

    def positions(self, ids: Ids, images: Sequence[Image]) -> NDArray[np.int64]:
        if not images:
            return np.tile(np.arange(len(ids)), (3, 1))
        grids = [self.processor.grid(image) for image in images]
        positions, _ = self._model.base_model.get_rope_index(
            input_ids=torch.tensor(ids, dtype=torch.long)[None],
            mm_token_type_ids=_token_types(ids, images),
            image_grid_thw=torch.cat([grid for grid in grids if grid is not None]),
        )
        return positions[:, 0].numpy()


def _bidirectional(config: Any) -> Bidirectional:
    if config.model_type == "gemma3":
        return "all"
    is_for_images = getattr(config.get_text_config(), "use_bidirectional_attention", None) == "vision"
    return "sliding" if is_for_images else "none"


def _places(images: Sequence[Image]) -> NDArray[np.int64]:
    return np.concatenate([np.zeros(0, np.int64), *(image.places for image in images)])


def _token_types(ids: Ids, images: Sequence[Image]) -> Tensor:
    """[1, T]: 1 at an image's placeholder, and 0 at text."""
    types = torch.zeros(1, len(ids), dtype=torch.long)
    types[0, _places(images)] = 1
    return types


def _noise(width: int, height: int, seed: int) -> bytes:
    """A PNG file of coloured blocks."""
    colours = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    file = io.BytesIO()
    PIL.Image.fromarray(colours).resize((width, height), PIL.Image.Resampling.NEAREST).save(file, "PNG")
    return file.getvalue()
