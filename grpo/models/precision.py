"""Puts a model in a run's precision, with the dtypes that transformers would load it in."""

import re
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from grpo.models.architectures import empty_model
from grpo.models.hardware import DTYPES
from grpo.models.quantization import quantized_layers
from grpo.models.rounding import rounded

# What PEFT adds to the name of a tensor whose module it wraps.
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)(?=\.)")


def cast_model(model: Any, dtype: torch.dtype) -> None:
    """Puts the model in `dtype`, in place. Trained weights are rounded without bias.

    Frozen ones are rounded to nearest, as vLLM and transformers round the base that they load under an adapter.
    """
    dtypes = policy_dtypes(model, dtype)
    for name, weight in model.named_parameters("model"):
        if weight.requires_grad:
            weight.data = rounded(weight.data, dtypes[weight], name)
        else:
            weight.data = weight.data.to(dtypes[weight])
    for buffer in model.buffers():
        buffer.data = buffer.data.to(dtypes[buffer])
    model.config.dtype = dtype
    model.config.get_text_config().dtype = dtype


def policy_dtypes(model: Any, dtype: torch.dtype) -> dict[Tensor, torch.dtype]:
    """The dtype of each parameter and buffer when the model computes in `dtype`.

    Some stay in fp32, such as rotary frequencies and some routers. Integers and quantised weights stay as they are.
    """
    language_model = model.get_base_model() if hasattr(model, "get_base_model") else model
    dtypes = {
        tensor: dtype if tensor.dtype in DTYPES.values() else tensor.dtype
        for tensor in (*model.parameters(), *model.buffers())
    }
    if dtype != torch.float32:
        dtypes |= {tensor: torch.float32 for tensor in _kept_in_fp32(language_model, dtype) if dtypes[tensor] == dtype}
    return dtypes | {layer.weight: layer.weight.dtype for layer in quantized_layers(model)}


def _kept_in_fp32(model: Any, dtype: torch.dtype) -> list[Tensor]:
    """The tensors that the architecture lists for fp32, or makes in fp32 whatever the model's dtype."""
    listed = list(model._keep_in_fp32_modules_strict or [])
    if dtype == torch.float16:
        listed += model._keep_in_fp32_modules or []
    made = _dtypes_when_made(model.config, dtype)
    buffers = set(model.buffers())
    kept = []
    for wrapped_name, tensor in (*model.named_parameters(), *model.named_buffers()):
        name = _WRAPPERS.sub("", wrapped_name)
        is_listed = any(re.search(pattern.replace("*", ".*"), name) for pattern in listed)
        if_unknown = tensor.dtype if tensor in buffers else dtype
        if is_listed or made.get(name, if_unknown) == torch.float32:
            kept.append(tensor)
    return kept


def _dtypes_when_made(config: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Each tensor's dtype in a new model, by name. Empty for an architecture that transformers does not know."""
    with suppress(ValueError):
        empty = empty_model(config, dtype)
        return {name: tensor.dtype for name, tensor in (*empty.named_parameters(), *empty.named_buffers())}
    return {}
