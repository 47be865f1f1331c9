"""Chooses what renders and encodes a model's prompts."""

from grpo.data.encoders import Encoder, TextEncoder
from grpo.models.source import ModelSource
from grpo.models.vision.prompt_encoder import OutlineEncoder, PromptEncoder

_LOADED_FOR_TEXT = "it was loaded for text alone, as the run's data (of a stream, the first rows) had no image"


def encoder_of(source: ModelSource) -> Encoder:
    if not source.processor:
        return TextEncoder(source.tokenizer, source.why_blind)
    return PromptEncoder(source.processor, why_blind=None if source.reads_images else _LOADED_FOR_TEXT)


def outline_encoder_of(source: ModelSource, limit: int | None) -> Encoder:
    """As `encoder_of`, but it reads no image, and gives the length alone of a prompt that has any."""
    return OutlineEncoder(source.processor, limit) if source.processor and source.reads_images else encoder_of(source)
