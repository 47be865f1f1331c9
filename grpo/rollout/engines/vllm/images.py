"""Puts a prompt's images in the form that vLLM takes with token ids.

It takes one marker for each image, and expands those itself. Our ids are expanded already, so that is undone here.
"""

import io
from collections.abc import Sequence
from typing import Any

import PIL.Image

from grpo.models.vision.processor import Processor
from grpo.records import Image


def with_markers(ids: Sequence[int], images: Sequence[Image], processor: Processor) -> list[int]:
    """The ids, with each image's placeholders and the tokens that frame them replaced by the processor's marker."""
    tokenizer = processor.tokenizer
    marker = tokenizer.encode(processor.marker, add_special_tokens=False)
    marked = list(ids)
    for image in reversed(images):  # so that the places of the earlier ones stay right
        size = PIL.Image.open(io.BytesIO(image.data)).size
        expansion = tokenizer.encode(processor.expansion(size), add_special_tokens=False)
        opening = expansion[: expansion.index(processor.placeholder_id)]
        closing = expansion[len(expansion) - expansion[::-1].index(processor.placeholder_id) :]
        first = int(image.places[0])
        after = int(image.places[-1]) + 1
        start = first - len(opening)
        end = after + len(closing)
        # The tokenizer may have joined the frame's outermost token to the text beside it, as Gemma's does newlines.
        before = tokenizer.decode(marked[start:first]).removesuffix(tokenizer.decode(opening))
        behind = tokenizer.decode(marked[after:end]).removeprefix(tokenizer.decode(closing))
        marked[start:end] = [
            *tokenizer.encode(before, add_special_tokens=False),
            *marker,
            *tokenizer.encode(behind, add_special_tokens=False),
        ]
    return marked


def image_part(image: Image, label: str, with_data: bool) -> dict[str, Any]:
    """An item of a request's `content_parts`. Without data, the server must have it from an earlier request.

    Every cache of the server knows the image by its `uuid`, so none can mistake it for another, or outlive `label`.
    """
    part = {"type": "image_url", "uuid": f"{label}-{image.digest}"}
    if with_data:
        part["url"] = image.url
    return part
