"""`Encoder`, through which a prompt reaches a model's chat template and processor, and the one for text models."""

from collections.abc import Sequence
from typing import Any, Protocol

from grpo.records import Ids, Image, ImageSource, Message


class Encoder(Protocol):
    """Renders a model's prompts, and encodes those that its tokenizer alone cannot."""

    why_blind: str | None  # why the model is shown no images; None if it is

    def quote(self, value: Any) -> Any:
        """A prompt in which text that spells an image's placeholder will stay text."""

    def is_quoted(self, text: str) -> bool:
        """Whether a rendered prompt has such text."""

    def render(self, messages: list[Message], **template_arguments: Any) -> str:
        """The chat template's text."""

    def encode(self, text: str, pictures: Sequence[ImageSource]) -> tuple[Ids, tuple[Image, ...]]:
        """The ids and the images of a rendered prompt that has pictures or is quoted."""


class TextEncoder:
    """The `Encoder` of a model without a processor. It has no placeholders, so its tokenizer encodes every prompt."""

    def __init__(self, tokenizer: Any, why_blind: str = "it is a text model") -> None:
        self._tokenizer = tokenizer
        self.why_blind: str | None = why_blind

    def quote(self, value: Any) -> Any:
        return value

    def is_quoted(self, text: str) -> bool:
        return False

    def render(self, messages: list[Message], **template_arguments: Any) -> str:
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **template_arguments)

    def encode(self, text: str, pictures: Sequence[ImageSource]) -> tuple[Ids, tuple[Image, ...]]:
        raise NotImplementedError
