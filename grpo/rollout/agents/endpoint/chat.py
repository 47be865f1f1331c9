"""Turns an agent's messages into the ids that the policy reads, and the policy's ids into a message."""

import base64
import inspect
import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from grpo.data.chat_template import role_left_out
from grpo.data.config import DataConfig
from grpo.data.encoders import Encoder
from grpo.models.packing import shared_length
from grpo.models.quoting import BREAK, Quoter
from grpo.models.special_tokens import special_tokens, tag_ids
from grpo.records import Image, Message
from grpo.rollout.agents.endpoint.history import Call, Context
from grpo.rollout.agents.endpoint.messages import ChatMessage, ImageUrl
from grpo.rollout.agents.endpoint.requests import ChatRequest
from grpo.rollout.agents.endpoint.responses import ApiError
from grpo.rollout.agents.images import ImageFile
from grpo.rollout.agents.template import Template
from grpo.rollout.agents.tool_calls import ToolCall
from grpo.runtime.errors import UserError, brief

_TEMPLATES_KEPT = 256
_QUOTES_KEPT = 256
_ANY_TOOL = {
    "type": "function",
    "function": {
        "name": "look",
        "description": "Looks.",
        "parameters": {"type": "object", "properties": {"text": {"type": "string", "description": "For what."}}},
    },
}


class Chat:
    """The policy's chat format, for all of a worker's episodes. What it cannot encode, it refuses with `ApiError`.

    An agent's text stays text, even where it spells a control token.
    """

    def __init__(self, tokenizer: Any, stop_ids: Collection[int], encoder: Encoder, data: DataConfig) -> None:
        self._tokenizer = tokenizer
        self._stop_ids = stop_ids
        self._encoder = encoder
        self._data = data
        self._quoter = Quoter(tokenizer)
        self._plain = Template(tokenizer, stop_ids, variables=data.chat_template_kwargs)
        self._hidden_ids = special_tokens(tokenizer).keys() - tag_ids(tokenizer)
        # Special tokens may mark a thought's channel, as in gpt-oss, and only a reader of tool calls knows those.
        self._channel_reader = None
        with suppress(UserError):
            self._channel_reader = Template(tokenizer, stop_ids, [_ANY_TOOL], data.chat_template_kwargs)
        self._template_of = lru_cache(_TEMPLATES_KEPT)(self._make_template)
        self._quote_system = lru_cache(_QUOTES_KEPT)(self._quoter.quote)

    def template(self, request: ChatRequest) -> Template:
        """The template with the request's tools and variables."""
        return self._template_of(request.setting)

    def context(self, request: ChatRequest, parent: Call | None, matched: int) -> Context:
        """The ids of a request, whose first `matched` messages are those of `parent` and its reply."""
        self._check_images(request.messages)
        try:
            return (parent and self._continued(request, parent, matched)) or self._rendered(request)
        except ApiError:
            raise
        except Exception as error:  # a template can raise anything, and so can a processor
            raise ApiError(f"The model cannot be given these messages. {_cause(error)}", param="messages") from None

    def shown_ids(self, request: ChatRequest, ids: list[int]) -> list[int]:
        """A reply's ids up to the request's stop string, which the agent does not get, and so the policy's next
        turn must not read. A token that the string begins in gives way to those of its first part.
        """
        if not request.stop_strings:
            return ids
        words = self.template(request).words
        text = words(ids)
        places = [text.index(stop) for stop in request.stop_strings if stop in text]
        if not places:
            return ids
        text = text[: min(places)]
        kept = next(length for length in reversed(range(len(ids))) if text.startswith(words(ids[:length])))
        rest = text.removeprefix(words(ids[:kept]))
        return ids[:kept] + (self._quoter.encode(BREAK + self._quoter.quote(rest)) if rest else [])

    def read(self, request: ChatRequest, ids: list[int]) -> tuple[str, list[ToolCall]]:
        """The words and the calls of a reply. One with a call that cannot be read is all words."""
        template = self.template(request)
        if request.reads_calls:
            with suppress(ValueError, RecursionError):
                words, calls = template.read_calls(ids, follows_result=request.messages[-1].role == "tool")
                json.dumps(calls)
                return words, calls
        body = template.without_end(ids)
        text = template.words(body)
        if self._channel_reader and not self._hidden_ids.isdisjoint(body):
            with suppress(ValueError):
                words, calls = self._channel_reader.read_calls(ids)
                return text if calls else words, []
        return text, []

    def completion_prefix(self, context: Context) -> str:
        """The tag that the template opened for the reply to this context, if any."""
        return self._plain.completion_prefix(context.ids)

    def _make_template(self, setting: str) -> Template:
        tools, variables = json.loads(setting)
        for name in variables.keys() & {*inspect.signature(self._tokenizer.apply_chat_template).parameters, "messages"}:
            raise ApiError(f"chat_template_kwargs: {name} is not a template's variable.", param="chat_template_kwargs")
        variables = self._data.chat_template_kwargs | self._quoter.quote(variables)
        try:
            return Template(self._tokenizer, self._stop_ids, self._quoter.quote(tools), variables)
        except UserError as error:
            raise ApiError(str(error), "unsupported_value", param="tools") from None

    def _rendered(self, request: ChatRequest) -> Context:
        """The context of messages that no stored call begins."""
        render = self.template(request).render
        messages = self._quoted(request.messages)
        text = render(messages)
        left_out = role_left_out(messages, text, render)
        if left_out:
            raise ApiError(f"The chat template leaves out the message whose role is {left_out!r}.", param="messages")
        ids, images = self._encode(text, request.messages)
        return Context(np.array(ids, np.int32), tuple(images))

    def _continued(self, request: ChatRequest, parent: Call, matched: int) -> Context | None:
        """The parent's stored ids, and then the rest. None if the template puts a later message before those ids."""
        assert parent.message_ids is not None
        template = self.template(request)
        following = request.messages[matched:]
        quoted = self._quoted(following)
        opening = request.messages[0]
        system = [opening.as_message(self._quote_system)] if opening.role == "system" and not opening.images else []
        has_results = bool(following) and following[0].role == "tool"
        calls = request.messages[matched - 1].calls if has_results else ()
        text = template.text_after_turn(calls, quoted, system)
        if any(one["role"] == "system" and str(one["content"]).strip() not in text for one in quoted):
            return None

        ids, images = self._encode(text, following, is_continuation=True)
        skipped = template.already_written(ids, last_id=parent.message_ids[-1]) if parent.message_ids else 0
        offset = len(parent.context.ids) + len(parent.message_ids) - skipped
        return Context(
            ids=np.concatenate([parent.context.ids, np.array(parent.message_ids + ids[skipped:], np.int32)]),
            images=(*parent.context.images, *(replace(image, places=image.places + offset) for image in images)),
            parent=parent,
            shared=len(parent.context.ids) + shared_length(parent.reply.ids, np.array(parent.message_ids)),
        )

    def _quoted(self, messages: Sequence[ChatMessage]) -> list[Message]:
        return [message.as_message(self._quoter.quote) for message in messages]

    def _encode(
        self, text: str, messages: Sequence[ChatMessage], is_continuation: bool = False
    ) -> tuple[list[int], Sequence[Image]]:
        """The ids and the images of `text`, which is these messages rendered."""
        pictures = [self._picture(image) for message in messages for image in message.images]
        if not pictures:
            return self._quoter.encode(text), ()
        ids, images = self._encoder.encode(BREAK + text if is_continuation else text, pictures)  # with no second BOS
        return ids.tolist(), images

    def _check_images(self, messages: Sequence[ChatMessage]) -> None:
        count = sum(len(message.images) for message in messages)
        if count and self._encoder.why_blind:
            raise ApiError(f"The model cannot see images: {self._encoder.why_blind}.", param="messages")
        if count > self._data.max_images:
            raise ApiError(f"It has {count} images, and data.max_images = {self._data.max_images}.", param="messages")

    def _picture(self, image: ImageUrl) -> ImageFile:
        try:
            file = base64.b64decode(image.url.partition(",")[2])
            return ImageFile.checked(file, self._data.max_image_pixels)
        except Exception as error:
            raise ApiError(f"An image cannot be used: {error}.", "invalid_image", param="messages") from None


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, UserError) else brief(error)
