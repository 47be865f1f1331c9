"""Renders messages with a tokenizer's chat template, in the form that the template reads."""

from collections.abc import Sequence
from typing import Any

from grpo.records import Message

_WORD = "grpo7probe"  # one that no template holds, trims or escapes


class ChatRenderer:
    """A tokenizer's chat template, as it is at each call. Some read lists of parts alone, and would drop a string."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._takes_strings: dict[str, bool] = {}  # by template

    def render(self, messages: Sequence[Message], **template_arguments: Any) -> str:
        if not self._template_takes_strings(template_arguments):
            messages = [_with_parts(message) for message in messages]
        return self._apply(messages, template_arguments)

    def _template_takes_strings(self, arguments: dict[str, Any]) -> bool:
        template = str(self._tokenizer.chat_template)
        if template not in self._takes_strings:
            as_a_question = arguments | {"add_generation_prompt": True, "continue_final_message": False}
            try:
                text = self._apply([{"role": "user", "content": _WORD}], as_a_question)
            except Exception:  # a template can raise anything, and will again if the parts do not suit it
                text = ""
            self._takes_strings[template] = _WORD in text
        return self._takes_strings[template]

    def _apply(self, messages: Sequence[Message], arguments: dict[str, Any]) -> str:
        return self._tokenizer.apply_chat_template(list(messages), **arguments | {"tokenize": False})


def _with_parts(message: Message) -> Message:
    content = message.get("content")
    if not isinstance(content, str):
        return message
    return message | {"content": [{"type": "text", "text": content}]}
