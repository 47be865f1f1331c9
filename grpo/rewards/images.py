"""A row's images in the arguments of a reward.

A task's prompt has only a mark for each image, and its columns only their digests. Those are filled with `Image`
records, which reach another process as their files' bytes. A function gets PIL images, opened just before its call.
"""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import PIL.Image

from grpo.data.messages import image_parts
from grpo.records import Image, Message, Prompt
from grpo.rewards.text import as_text


def prompt_with_images(prompt: Prompt, images: Sequence[Any]) -> Prompt:
    """A prompt whose image parts each hold the next of `images`, under `image`, as in TRL. The rest have none."""
    if not images or isinstance(prompt, str):
        return prompt
    remaining = iter(images)

    def with_next(part: Any) -> Any:
        image = next(remaining, None) if _is_image(part) else None
        return part if image is None else part | {"image": image}

    def filled(turn: Message) -> Message:
        parts = [with_next(part) for part in _parts(turn)]
        return turn | {"content": parts} if parts else turn

    return [filled(turn) for turn in prompt]


def prompt_without_images(prompt: Prompt) -> Prompt:
    """A prompt or a completion in which each message that had images has only its text, as a string."""
    if isinstance(prompt, str):
        return prompt
    return [turn | {"content": as_text([turn])} if image_parts([turn]) else turn for turn in prompt]


def columns_with_images(columns: Mapping[str, Any], images: Sequence[Image]) -> Mapping[str, Any]:
    """A row's columns, with each of `images` where a cell, or a cell's list, has its digest."""
    if not images:
        return columns
    by_digest = {image.digest: image for image in images}

    def found(value: Any) -> Any:
        return by_digest.get(value, value) if isinstance(value, str) else value

    return {name: list(map(found, cell)) if type(cell) is list else found(cell) for name, cell in columns.items()}


def opened(cell: Any) -> Any:
    """An `Image` as a PIL image, and a list of them as a list. Anything else stays. Decoding waits for a use."""
    if isinstance(cell, Image):
        return PIL.Image.open(io.BytesIO(cell.data))
    if isinstance(cell, list) and cell and isinstance(cell[0], Image):
        return [opened(item) for item in cell]
    return cell


def keywords_opened(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """A call's keywords, in which each response has PIL images of its own, to draw on if it likes."""
    converted = dict(keywords)
    for name, cells in keywords.items():
        if name == "prompts":
            converted[name] = [_prompt_opened(prompt) for prompt in cells]
        elif isinstance(cells, list):
            converted[name] = [opened(cell) for cell in cells]
    return converted


def marked_text(content: Any) -> str:
    """A message's content for a person to read, with `[image]` for each image part."""
    turn = {"content": content}
    if not image_parts([turn]):
        return str(content)
    return " ".join("[image]" if _is_image(part) else as_text([{"content": [part]}]) for part in content)


def _prompt_opened(prompt: Prompt) -> Prompt:
    images = [opened(part.get("image")) for part in image_parts(prompt)]
    return prompt_with_images(prompt, images) if any(images) else prompt


def _parts(turn: Message) -> list[Any]:
    content = turn.get("content")
    return content if isinstance(content, list) else []


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "image"
