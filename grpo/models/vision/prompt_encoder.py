"""Turns the prompts of a model that has a processor into ids, with a placeholder for each embedding of their images."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from grpo.models.quoting import BREAK, Quoter
from grpo.models.special_tokens import added_tokens
from grpo.models.vision.processor import Processor, Size
from grpo.records import Ids, Image, ImageSource, Message

# The attributes by which a processor names such a token, as in `image_token`, `vision_start_token` and `boi_token`.
_NAME_OF_MEDIA_TOKEN = re.compile(r"\w*(image|video|audio|vision|[be]o[ia])_\w*?token")
_SLACK = 8  # the most tokens by which an image's length is taken to differ from that of one with its layout


class PromptEncoder:
    """Renders and encodes prompts with a model's processor. Only an image part ever becomes a placeholder.

    `why_blind` is the reason, if the model is to be shown no image all the same.
    """

    def __init__(self, processor: Processor, why_blind: str | None = None) -> None:
        self.why_blind = why_blind
        self._processor = processor
        self._quoter = Quoter(processor.tokenizer, _placeholders(processor))

    def render(self, messages: list[Message], **template_arguments: Any) -> str:
        return self._processor.render(messages, **template_arguments)

    def quote(self, value: Any) -> Any:
        """A prompt in which text that spells a placeholder will stay text. Any other prompt is unchanged."""
        return self._quoter.quote(value) if self._quoter.is_spelled_in(str(value)) else value

    def is_quoted(self, text: str) -> bool:
        return BREAK in text

    def encode(self, text: str, pictures: Sequence[ImageSource]) -> tuple[Ids, tuple[Image, ...]]:
        """The ids of a rendered prompt, and its images."""
        if not pictures:
            return np.array(self._quoter.encode(text), np.int32), ()
        self._check_places(text, len(pictures))
        ids: list[int] = []
        images: list[Image] = []
        for index, piece in enumerate(text.split(BREAK)):
            own = pictures[len(images) : len(images) + piece.count(self._processor.marker)]
            piece_ids, piece_images = self._encode_piece(piece, own, is_first=index == 0)
            images += [replace(image, places=image.places + len(ids)) for image in piece_images]
            ids += piece_ids
        return np.array(ids, np.int32), tuple(images)

    def _encode_piece(
        self, text: str, pictures: Sequence[ImageSource], is_first: bool
    ) -> tuple[list[int], list[Image]]:
        """A later piece is encoded after a newline, since SentencePiece puts a space before the start of a text."""
        if not pictures:
            return self._quoter.encode(text if is_first else BREAK + text), []
        files = [picture.load() for picture in pictures]
        if not is_first:
            newline = self._processor.encode("\n", [])[0].tolist()
            ids, images = self._processor.encode("\n" + text, files)
            if ids[: len(newline)].tolist() == newline:
                moved = [replace(image, places=image.places - len(newline)) for image in images]
                return ids[len(newline) :].tolist(), moved
        ids, images = self._processor.encode(text, files)
        return ids.tolist(), list(images)

    def _check_places(self, text: str, count: int) -> None:
        places = text.count(self._processor.marker)
        if places != count:
            raise ValueError(f"the chat template gives a place to {places} of its {count} images")


class OutlineEncoder(PromptEncoder):
    """Gives prompts' lengths without reading their images, so that a large data set is soon checked.

    A prompt with images gets none, and zeros for ids: as many as it has ids, or a few more. It is encoded in full only
    where those few decide whether it is within `limit`.
    """

    def __init__(self, processor: Processor, limit: int | None) -> None:
        super().__init__(processor)
        self._limit = limit
        self._growth_by_size: dict[Size, int] = {}
        self._growth_by_layout: dict[int | Size, int] = {}

    def encode(self, text: str, pictures: Sequence[ImageSource]) -> tuple[Ids, tuple[Image, ...]]:
        if not pictures:
            return super().encode(text, pictures)
        self._check_places(text, len(pictures))
        estimate = len(self._quoter.encode(text)) + sum(self._growth(picture.size) for picture in pictures)
        slack = _SLACK * len(pictures)
        length = estimate + slack
        if self._limit and estimate - slack <= self._limit < length:
            ids, _ = super().encode(text, pictures)
            length = len(ids)
        return np.broadcast_to(np.int32(0), length), ()

    def _growth(self, size: Size) -> int:
        """How many tokens a rendered prompt gains when an image of this size is put in its place."""
        if size not in self._growth_by_size:
            layout = self._placeholder_count(size) or size
            if layout not in self._growth_by_layout:
                expansion = self._quoter.encode(self._processor.expansion(size))
                self._growth_by_layout[layout] = len(expansion) - 1
            self._growth_by_size[size] = self._growth_by_layout[layout]
        return self._growth_by_size[size]

    def _placeholder_count(self, size: Size) -> int | None:
        """By the processor's arithmetic, if it has that. Sizes with one count are taken to have one layout."""
        width, height = size
        try:
            counts = self._processor.wrapped._get_num_multimodal_tokens(image_sizes=[(height, width)])
            return int(counts["num_image_tokens"][0])
        except Exception:  # the method is optional. If the size is at fault, `expansion` says so.
            return None


def _placeholders(processor: Processor) -> dict[int, str]:
    """The tokens that the processor or its tokenizer names as standing for media or going around them, by id."""
    attributes = [*vars(processor.wrapped).items(), *processor.tokenizer.special_tokens_map.items()]
    named = {str(token) for name, token in attributes if _NAME_OF_MEDIA_TOKEN.fullmatch(name)}
    tokens = {token_id: str(token) for token_id, token in added_tokens(processor.tokenizer).items()}
    return {
        token_id: token
        for token_id, token in tokens.items()
        if token_id == processor.placeholder_id or token == processor.marker or token in named
    }
