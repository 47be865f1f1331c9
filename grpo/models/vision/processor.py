"""Turns messages with pictures into token ids, and pictures into pixels, with the model's own processor."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from grpo.models.chat import ChatRenderer
from grpo.records import Ids, Image, Message
from grpo.runtime.errors import UserError, brief

Size = tuple[int, int]  # width and height, in pixels


_SIZES_KEPT = 2**16
# How a picture is cut up depends on its size alone, so its tokens are counted without the work on its pixels.
_WITHOUT_PIXEL_WORK = {"do_rescale": False, "do_normalize": False, "resample": PIL.Image.Resampling.NEAREST}


@dataclass(frozen=True)
class _Layout:
    """What the processor makes of any picture of one size."""

    expansion: str
    grid: Tensor | None


class Processor:
    """A transformers processor for images and text. It shares the policy's tokenizer, and that one's chat template.

    Attributes:
        placeholder_id: The token that stands in the ids for each of an image's embeddings.
        marker: What the chat template writes for an image, and `encode` expands.
        arguments: The processor's settings that differ from the base model's, for a server that loads those.
    """

    def __init__(self, wrapped: Any, placeholder_id: int, arguments: Mapping[str, Any] | None = None) -> None:
        self.wrapped = wrapped
        self.placeholder_id = placeholder_id
        self.marker = str(wrapped.image_token)
        self.arguments = dict(arguments or {})
        self._layouts: dict[Size, _Layout] = {}
        self._chat = ChatRenderer(wrapped.tokenizer)

    @property
    def tokenizer(self) -> Any:
        return self.wrapped.tokenizer

    def render(self, messages: Sequence[Message], **template_arguments: Any) -> str:
        """The chat template's text, with a marker for each `{"type": "image"}` part."""
        return self._chat.render(messages, **template_arguments)

    def encode(self, text: str, pictures: Sequence[bytes]) -> tuple[Ids, tuple[Image, ...]]:
        """The ids of a rendered prompt, each marker expanded for its picture, and where each picture is among them.

        Only the pictures' headers are read, and the processor runs once for each new size.
        """
        markers = text.count(self.marker)
        if markers != len(pictures):
            raise UserError(
                f"The prompt has {len(pictures)} images, and {self.marker!r}, which marks one, {markers} times."
            )
        sizes = [_size(picture) for picture in pictures]
        starts_itself = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        if not sizes or self._expands_each_alone:
            ids = self.tokenizer.encode(self._expand(text, sizes), add_special_tokens=not starts_itself)
        else:
            ids = self._on_blanks(text, sizes, add_special_tokens=not starts_itself)["input_ids"][0].tolist()
        ids = np.asarray(ids, np.int32)
        if not sizes:
            return ids, ()

        placeholder = self.tokenizer.convert_ids_to_tokens(self.placeholder_id)
        counts = [self.expansion(size).count(placeholder) for size in sizes]
        places = np.flatnonzero(ids == self.placeholder_id)
        if len(places) != sum(counts):
            raise UserError(
                f"The prompt has {len(places)} {placeholder!r} tokens, and its images account for {sum(counts)}. "
                "Take that token out of its text."
            )
        return ids, tuple(map(Image, pictures, np.split(places, np.cumsum(counts)[:-1])))

    def expansion(self, size: Size) -> str:
        """The text that takes a marker's place, for a picture of this size."""
        return self._layout(size).expansion

    def grid(self, image: Image) -> Tensor | None:
        """[1, 3]: the image's patches in time, height and width, if the processor gives those, as Qwen-VL's does."""
        return self._layout(_size(image.data)).grid

    def pixels(self, images: Sequence[Image]) -> dict[str, Tensor]:
        """What the processor makes of one sequence's images, on the host: `pixel_values`, and what describes them."""
        pictures = [PIL.Image.open(io.BytesIO(image.data)).convert("RGB") for image in images]
        with torch.inference_mode(False):  # a backward pass may need what the sampler asked for
            inputs = self.wrapped(images=[pictures], text=[self.marker * len(images)], return_tensors="pt")
        return {name: value for name, value in inputs.items() if name not in ("input_ids", "attention_mask")}

    def save(self, folder: Path) -> None:
        """Writes the processor, with its tokenizer and its settings."""
        self.wrapped.chat_template = self.tokenizer.chat_template
        self.wrapped.save_pretrained(folder)

    @cached_property
    def _expands_each_alone(self) -> bool:
        """Whether a marker's expansion is the same wherever it stands. Some processors number the images."""
        text = f"One\n{self.marker} and {self.marker}\ntwo"
        sizes = [(96, 64), (64, 128)]
        joined = self.tokenizer.encode(self._expand(text, sizes), add_special_tokens=False)
        return joined == self._on_blanks(text, sizes)["input_ids"][0].tolist()

    def _expand(self, text: str, sizes: Sequence[Size]) -> str:
        first, *rest = text.split(self.marker)
        return first + "".join(self.expansion(size) + after for size, after in zip(sizes, rest, strict=True))

    def _layout(self, size: Size) -> _Layout:
        layout = self._layouts.get(size)
        if layout is None:
            inputs = self._on_blanks(self.marker, [size])
            expansion = self.tokenizer.decode(inputs["input_ids"][0], clean_up_tokenization_spaces=False)
            layout = _Layout(expansion, inputs.get("image_grid_thw"))
            if len(self._layouts) == _SIZES_KEPT:
                self._layouts.clear()
            self._layouts[size] = layout
        return layout

    def _on_blanks(self, text: str, sizes: Sequence[Size], add_special_tokens: bool = False) -> Mapping[str, Tensor]:
        """The processor's own tensors for `text`, with blank pictures of these sizes."""
        blanks = [PIL.Image.new("RGB", size) for size in sizes]
        try:
            return self.wrapped(
                images=[blanks],
                text=[text],
                add_special_tokens=add_special_tokens,
                images_kwargs=_WITHOUT_PIXEL_WORK,
                return_tensors="pt",
            )
        except (ValueError, ZeroDivisionError) as error:
            shown = ", ".join(f"{width} x {height}" for width, height in sizes)
            raise UserError(f"The model's processor cannot take an image of {shown} pixels. {brief(error)}") from None


def _size(picture: bytes) -> Size:
    return PIL.Image.open(io.BytesIO(picture)).size
