"""What a server's plan must know of a model, read from a copy of it that has no weights."""

import re
from dataclasses import dataclass
from typing import Any

from torch import nn

from grpo.models.architectures import is_multimodal
from grpo.models.experts.modules import is_fused_experts


@dataclass(frozen=True)
class Architecture:
    """The features of a model that change how vLLM must be started, or whether it can be."""

    kind: str  # the text model's `model_type`
    parameters: int  # with every expert's, since a server holds them all
    layers: int
    expert_layers: tuple[int, ...]  # the numbers of the layers that have routed experts
    is_hybrid: bool  # some layers keep a state for each sequence, in place of keys and values
    has_gated_delta: bool
    has_mamba2: bool
    has_tower: bool
    has_bidirectional_images: bool  # an image's tokens attend to its later ones too


def read_architecture(model: Any) -> Architecture:
    """Of a transformers model, which need have no weights."""
    config = model.config.get_text_config()
    modules = dict(text_model(model).named_modules())
    paths = [path for path, module in modules.items() if is_fused_experts(module) or path.endswith(".experts")]
    layers = {int(number) for path in paths for number in re.findall(r"\d+", path)[:1]}
    has_convolution = any(isinstance(module, nn.Conv1d) for module in modules.values())
    is_bidirectional = getattr(config, "use_bidirectional_attention", None) == "vision"
    return Architecture(
        kind=config.model_type,
        parameters=sum(weight.numel() for weight in model.parameters()),
        layers=getattr(config, "num_hidden_layers", 0),
        expert_layers=tuple(sorted(layers)),
        is_hybrid=has_convolution or "linear_attention" in (getattr(config, "layer_types", None) or ()),
        has_gated_delta=any("GatedDeltaNet" in type(module).__name__ for module in modules.values()),
        has_mamba2=hasattr(config, "mamba_chunk_size") or hasattr(config, "n_groups"),
        has_tower=is_multimodal(model.config),
        has_bidirectional_images=is_bidirectional or model.config.model_type in ("gemma3", "paligemma"),
    )


def text_model(model: Any) -> nn.Module:
    """The part of a model that reads tokens: all of it, unless it has towers."""
    return model if model.config.get_text_config() is model.config else model.get_decoder()
