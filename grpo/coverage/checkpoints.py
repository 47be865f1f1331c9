"""Makes a tiny model with random weights, and saves it as a checkpoint."""

import copy
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from grpo.coverage.sizes import VOCABULARY

_MOST_WEIGHTS = 30_000_000
_NOISE = 0.12  # added to every weight, so that each layer matters and a wrong mask moves the log-probs
# As initialised, a recurrent state is soon forgotten or hardly written. With these set, it lasts some tens of tokens.
_DECAY_WEIGHTS = ("A_log", "dt_bias", "dt_proj.bias", "dt_proj_bias")


def save_tiny_model(config: Any, folder: Path) -> Any:
    """Returns the model as transformers loads it back, with eager attention, which alone applies every option."""
    is_multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and "text_config" in config.sub_configs
    auto_class = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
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
    return auto_class.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)


def tiny_tokenizer() -> Any:
    """A tokenizer whose words are the ids' numbers."""
    words = {str(token): token for token in range(VOCABULARY)}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel(words)), pad_token="0", eos_token="2")
