"""Turns what a tool or an environment returns into the ids and the images that the policy reads."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from grpo.data.encoders import Encoder
from grpo.data.rows import BadRow
from grpo.models.quoting import BREAK
from grpo.records import Image, Message, Task
from grpo.rollout.agents.images import ImageFile, Part, Parts, holds_image, parts_and_files
from grpo.rollout.agents.sessions import EnvironmentCrashed, Opening
from grpo.rollout.agents.template import Template
from grpo.runtime.errors import UserError


class Replies(NamedTuple):
    """What comes between two turns of the policy's."""

    messages: list[Message]  # with a mark for each image
    ids: list[int]
    images: tuple[Image, ...]  # placed among those ids


class ObservationEncoder:
    """Encodes observations for one policy. An image that cannot be used is raised as `EnvironmentCrashed`."""

    def __init__(self, encoder: Encoder, max_pixels: int) -> None:
        self._encoder = encoder
        self._max_pixels = max_pixels

    async def opening(self, template: Template, task: Task, observation: Any, gap: str) -> Opening:
        """A task's prompt, with an environment's first observation after `gap` in its last turn."""
        if not observation:
            return Opening(task.prompt, task.prompt_ids, task.images)
        assert not isinstance(task.prompt, str)
        content, files = await self._content(observation, giver="The environment")
        quoted = _joined(self._encoder.quote(task.prompt), gap, template.quote(content))
        own_files = [ImageFile(image.data) for image in task.images]
        ids, images = self._encode(template, template.render(quoted), [*own_files, *files])
        return Opening(_joined(task.prompt, gap, content), np.array(ids, np.int32), images)

    async def replies(self, template: Template, replies: Sequence[Message], last_id: int) -> Replies:
        """All from the end of the policy's turn, whose last token is `last_id`, to the start of its next."""
        messages = []
        files = []
        for reply in replies:
            giver = f"The tool {reply['name']}" if reply["role"] == "tool" else "The environment"
            content, own_files = await self._content(reply["content"], giver)
            messages.append(reply | {"content": content})
            files += own_files
        if not files:
            return Replies(messages, template.between_turns(messages, last_id), ())
        text = BREAK + template.text_between_turns(messages)  # or the processor would add a second BOS
        ids, images = self._encode(template, text, files)
        skipped = template.already_written(ids, last_id)
        moved = tuple(replace(image, places=image.places - skipped) for image in images)
        return Replies(list(map(_plain, messages)), ids[skipped:], moved)

    async def _content(self, value: Any, giver: str) -> tuple[Any, list[ImageFile]]:
        """A message's content for the value, and the files of its images."""
        if not holds_image(value):
            return value, []
        if self._encoder.why_blind:
            raise UserError(
                f"{giver} gave an image, and the model cannot see: {self._encoder.why_blind}. "
                "If it has a vision tower, set episodes.images to true."
            )
        try:
            return await asyncio.to_thread(parts_and_files, value, giver, self._max_pixels)
        except BadRow as error:
            raise EnvironmentCrashed(f"it gave an image that cannot be used: {error}") from None

    def _encode(self, template: Template, text: str, files: Sequence[ImageFile]) -> tuple[list[int], tuple[Image, ...]]:
        if not files:
            return template.encode(text), ()
        try:
            ids, images = self._encoder.encode(text, files)
        except UserError as error:  # the processor refuses an image's shape
            raise EnvironmentCrashed(f"it gave an image that cannot be used. {error}") from None
        except ValueError as error:
            raise UserError(f"The policy cannot be shown what a tool or the environment gave: {error}.") from None
        return ids.tolist(), images


def _plain(message: Message) -> Message:
    """Without `Parts`, since a checkpoint holds only Python's own types."""
    content = message["content"]
    return message | {"content": list(content)} if isinstance(content, Parts) else message


def _joined(prompt: Sequence[Message], gap: str, content: str | list[Part]) -> list[Message]:
    """The prompt with `content` at the end of its last turn. Texts that meet become one part."""
    *earlier, last = prompt
    if isinstance(last["content"], str) and isinstance(content, str):
        return [*earlier, last | {"content": f"{last['content']}{gap}{content}"}]
    parts = list(_as_parts(last["content"]))
    for part in [*_as_parts(gap), *_as_parts(content)]:
        if parts and parts[-1]["type"] == part["type"] == "text":
            parts[-1] = parts[-1] | {"text": parts[-1]["text"] + part["text"]}
        else:
            parts.append(part)
    return [*earlier, last | {"content": parts}]


def _as_parts(content: str | list[Part]) -> list[Part]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []
