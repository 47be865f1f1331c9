"""Chooses the transformers class that builds a config's model, and the code that may be run for it."""

import copy
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

CLASSIFIER_SUFFIX = "ForSequenceClassification"


def auto_class(config: Any) -> Any:
    """The auto class that makes all of this config's model, a vision tower included."""
    if names_classifier(config):
        return AutoModelForSequenceClassification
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


def names_classifier(config: Any) -> bool:
    """Whether the config says that its model is a sequence classifier."""
    return any(name.endswith(CLASSIFIER_SUFFIX) for name in config.architectures or [])


def is_classifier(model: Any) -> bool:
    """Whether a transformers or PEFT model is a sequence classifier."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    return type(base).__name__.endswith(CLASSIFIER_SUFFIX)


def head_modules(model: Any) -> dict[str, torch.nn.Module]:
    """By name, what follows a transformers model's last layer: its output embeddings, or all of a classifier's head."""
    if is_classifier(model):
        heads = [part for part in model.children() if part is not model.base_model and list(part.parameters())]
        heads.append(getattr(model.base_model, "pooler", None))  # BERT's, which a masked language model lacks
    else:
        heads = [model.get_output_embeddings()]
    return {name: module for name, module in model.named_modules() if module in heads}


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
