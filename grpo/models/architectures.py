"""Chooses the transformers class that builds a config's model, and the code that may be run for it."""

import copy
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)


def auto_class(config: Any) -> Any:
    """The auto class that makes all of this config's model, a vision tower included."""
    return AutoModelForImageTextToText if is_multimodal(config) else AutoModelForCausalLM


def empty_model(
    config: Any, dtype: torch.dtype = torch.float32, trust_remote_code: bool = False, text_alone: bool = False
) -> Any:
    """The architecture's modules, with tensors that have no data. `text_alone` is for a config with a `text_part`.

    Transformers remembers a model's own classes once it has been trusted to import them, and needs no trust again.
    """
    builder = AutoModelForCausalLM if text_alone else auto_class(config)
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        return builder.from_config(
            copy.deepcopy(config), dtype=dtype, attn_implementation="eager", trust_remote_code=trust_remote_code
        )


def is_multimodal(config: Any) -> bool:
    """Whether the config is of a text model with a vision tower."""
    own_code = getattr(config, "auto_map", None) or {}
    is_known = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or "AutoModelForImageTextToText" in own_code
    return is_known and config.get_text_config() is not config


def is_language_model(config: Any) -> bool:
    """Whether the config is of a causal language model, with or without a vision tower."""
    own_code = getattr(config, "auto_map", None) or {}
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in own_code
    return not config.is_encoder_decoder and (is_causal or is_multimodal(config))


def text_part(config: Any) -> Any:
    """The config of the text model, if `AutoModelForCausalLM` loads that alone from this checkpoint, as of Qwen3.5."""
    text_config = config.get_text_config()
    if text_config is config or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    if MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].config_class is not type(text_config):
        return None
    text_config = copy.deepcopy(text_config)
    text_config.dtype = config.dtype
    if getattr(config, "quantization_config", None):
        text_config.quantization_config = config.quantization_config
    return text_config
