"""Images in a vision-language model's contexts: how they become tokens, and how those are embedded."""

from typing import Any

from grpo.models.vision.interface import Vision
from grpo.models.vision.placeholders import GridVision, PlaceholderVision
from grpo.models.vision.processor import Processor


def open_vision(model: Any, processor: Processor) -> Vision:
    """The image side of a transformers or PEFT model. The start-up check shows whether the fast path can use it."""
    language_model = model.get_base_model() if hasattr(model, "get_base_model") else model
    has_grid = hasattr(language_model.base_model, "get_rope_index")
    kind = GridVision if has_grid else PlaceholderVision
    return kind(language_model, processor)
