"""A message of an agent's conversation, in a form that stays equal however a client writes it out again."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from grpo.records import Message
from grpo.rollout.agents.template import assistant_message
from grpo.rollout.agents.tool_calls import ToolCall


@dataclass(frozen=True)
class ImageUrl:
    """An image in a message, as a `data:` URL that has not been decoded."""

    url: str


@dataclass(frozen=True, eq=False)
class ChatMessage:
    """One message. Only a message with images has several parts."""

    role: str
    parts: tuple[str | ImageUrl, ...]
    calls: tuple[ToolCall, ...] = ()  # an assistant's
    answers: ToolCall | None = None  # the call whose result it is, if it is a tool's

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def images(self) -> list[ImageUrl]:
        return [part for part in self.parts if isinstance(part, ImageUrl)]

    @cached_property
    def key(self) -> tuple[Any, ...]:
        """Equal for messages that say the same. Clients trim a reply, and change its calls' ids and spacing."""
        if self.role != "assistant":
            return self.role, self.parts, self.answers and (self.answers.name, self.answers.id)
        calls = [(call.name, json.dumps(call.arguments, sort_keys=True)) for call in self.calls]
        return self.role, self.text.strip(), *calls

    def as_message(self, quote: Callable[[Any], Any] = lambda value: value) -> Message:
        """As templates and rewards take it, with `quote` applied to all that the agent wrote."""
        if self.role == "assistant":
            return assistant_message(quote(self.text), [ToolCall(*map(quote, call)) for call in self.calls])
        message: Message = {"role": self.role}
        if self.answers:
            message |= {"name": quote(self.answers.name), "tool_call_id": quote(self.answers.id)}
        if not self.images:
            return message | {"content": quote(self.text)}
        parts = [{"type": "text", "text": quote(part)} if isinstance(part, str) else _IMAGE for part in self.parts]
        return message | {"content": [dict(part) for part in parts]}


_IMAGE = {"type": "image"}
