"""Other ways to run a model's modules, put in place for a block and leaving the model as it was."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

Forwards = Mapping[nn.Module, Callable[..., Any]]


@contextmanager
def replaced(forwards: Forwards) -> Iterator[None]:
    previous = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, own in previous.items():
            vars(module).pop("forward", None)
            if own is not None:
                vars(module)["forward"] = own


def checkpointed_layers(model: nn.Module) -> Forwards:
    """Transformers' own switch works only in training mode, which would turn dropout on."""
    layers = (module for module in model.modules() if isinstance(module, GradientCheckpointingLayer))
    return {layer: partial(checkpoint, layer.forward, use_reentrant=False) for layer in layers}


def sampling_linears(model: nn.Module, dtype: torch.dtype) -> Forwards:
    """Linear layers over a snapshot of the weights, cast and laid out once rather than at every token."""
    forwards = {}
    for module in model.modules():
        if type(module) not in (nn.Linear, Conv1D):
            continue
        layer: Any = module
        weight = (layer.weight.T if type(module) is Conv1D else layer.weight).detach().to(dtype)
        bias = None if layer.bias is None else layer.bias.detach().to(dtype)
        if _suits_onednn(weight):
            forwards[module] = partial(
                _onednn_linear, torch.ops.mkldnn._reorder_linear_weight(weight.contiguous()), bias
            )
        else:
            forwards[module] = partial(_linear, weight, bias)
    return forwards


def _linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return nn.functional.linear(inputs, weight, bias)


def _suits_onednn(weight: Tensor) -> bool:
    on_x86 = weight.is_cpu and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    # A call costs more than a plain one, which small matrices such as an adapter's do not repay.
    return (
        on_x86 and torch.backends.mkldnn.is_available() and weight.dtype == torch.float32 and min(weight.shape) >= 128
    )


def _onednn_linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
