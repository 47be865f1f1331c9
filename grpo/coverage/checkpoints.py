"""Makes a tiny model with random weights, and saves it as a checkpoint."""

import copy
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from grpo.coverage.sizes import VOCABULARY

_MOST_WEIGHTS = 30_000_000
_NOISE = 0.12  # added to every weight, so that each layer matters and a wrong mask moves the log-probs
# As initialised, a recurrent state is soon forgotten or hardly written. With these set, it lasts some tens of tokens.
_DECAY_WEIGHTS = ("A_log", "dt_bias", "dt_proj.bias", "dt_proj_bias")


def save_tiny_model(config: Any, folder: str) -> None:
    auto_class = _auto_class(config)
    with torch.device("meta"):
        size = auto_class.from_config(copy.deepcopy(config), attn_implementation="eager").num_parameters()
    if size > _MOST_WEIGHTS:
        raise ValueError(f"its config does not shrink below {size:,} weights")

    torch.manual_seed(0)
    model = auto_class.from_config(config, attn_implementation="eager", dtype=torch.float32)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith(_DECAY_WEIGHTS):
                weight.fill_(-1.5)
            if weight.is_floating_point():
                weight.add_(torch.randn_like(weight), alpha=_NOISE)
    model.save_pretrained(folder)


def load_reference(folder: str, dtype: torch.dtype) -> Any:
    """The model as plain transformers loads it, with eager attention, which alone applies every option."""
    auto_class = _auto_class(AutoConfig.from_pretrained(folder))
    return auto_class.from_pretrained(folder, attn_implementation="eager", dtype=dtype)


def _auto_class(config: Any) -> Any:
    """A multimodal type is made whole, as its released checkpoints are."""
    is_multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and "text_config" in config.sub_configs
    return AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM


def tiny_tokenizer() -> Any:
    """A tokenizer whose words are the ids' numbers."""
    words = {str(token): token for token in range(VOCABULARY)}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel(words)), pad_token="0", eos_token="2")
