"""What a user's agent function is called with: those that it names of the endpoint's values and the row's."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from copy import deepcopy
from typing import Any

from grpo.records import Image, Message, Prompt, Task
from grpo.rewards.images import columns_with_images, opened
from grpo.runtime.errors import UserError

GIVEN_TO_ALL = ("prompt", "base_url", "api_key", "model")


class Arguments:
    """The keywords that a function takes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        self._names = [one.name for one in named]
        self._needed = [one.name for one in named if one.default is one.empty]
        self._takes_all = any(one.kind == one.VAR_KEYWORD for one in parameters)
        if any(one.kind == one.POSITIONAL_ONLY for one in named):
            raise UserError("The agent is called with keywords, so none of its parameters may come before a `/`.")
        for name in ("base_url", "api_key"):
            if name not in self._names and not self._takes_all:
                raise UserError(f"The agent must take `{name}`, and make its client with that in each episode.")

    @property
    def columns(self) -> list[str]:
        """The data columns that it has parameters for."""
        return [name for name in self._names if name not in GIVEN_TO_ALL]

    @property
    def wants_prompt(self) -> bool:
        return self._takes_all or "prompt" in self._names

    def check(self, columns: Collection[str], table: str) -> None:
        for name in self._needed:
            if name not in (*GIVEN_TO_ALL, *columns):
                raise UserError(
                    f"The agent needs {name!r}, which {table} does not have. Its columns are: {', '.join(columns)}. "
                    f"An agent is also given {', '.join(GIVEN_TO_ALL)}."
                )

    def of(self, task: Task, endpoint: Mapping[str, str]) -> dict[str, Any]:
        """The keywords of one episode. They are copies, since an agent may well append to its `prompt`."""
        offered = {**columns_with_images(task.columns, task.images), "prompt": _prompt(task), **endpoint}
        return {
            name: opened(deepcopy(value)) for name, value in offered.items() if self._takes_all or name in self._names
        }


def _prompt(task: Task) -> Prompt:
    """The row's string, unless that would leave out a system prompt, examples or images. Else OpenAI's messages."""
    if isinstance(task.prompt, str):
        return task.prompt
    if task.string_prompt is not None and len(task.prompt) == 1 and not task.images:
        return task.string_prompt
    images = iter(task.images)
    return [_with_image_urls(message, images) for message in task.prompt]


def _with_image_urls(message: Message, images: Iterator[Image]) -> Message:
    if not isinstance(message["content"], list) or message["role"] == "tool":
        return message
    parts = [_image_part(next(images)) if part["type"] == "image" else part for part in message["content"]]
    return message | {"content": parts}


def _image_part(image: Image) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": image.url}}
