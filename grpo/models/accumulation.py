"""Linear and embedding layers that add their gradient in place to that of earlier micro-batches.

Autograd would make a new gradient and then add it, which costs more passes over memory.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from grpo.models import onednn
from grpo.models.forwards import Forwards, is_replaced

_BLOCK_ELEMENTS = 2**20  # of a half-precision gradient: a block's temporaries stay in the cache


def accumulating_layers(model: nn.Module) -> Forwards:
    """Accumulating forward functions for the model's layers. They bypass gradient hooks, such as DDP's."""
    kinds: dict[type, Callable[..., Tensor]] = {nn.Linear: _linear}
    if next(model.parameters()).is_cpu:  # a GPU adds a sparse gradient in no fixed order
        kinds[nn.Embedding] = _embedding
    layers: list[Any] = [module for module in model.modules() if type(module) in kinds and not is_replaced(module)]
    return {layer: partial(kinds[type(layer)], layer) for layer in layers if _can_accumulate(layer.weight)}


def _can_accumulate(weight: Tensor) -> bool:
    is_watched = weight._backward_hooks or weight._post_accumulate_grad_hooks
    return weight.requires_grad and weight.grad_dtype == torch.float32 and not is_watched


def _linear(layer: Any, inputs: Tensor) -> Tensor:
    return _AccumulatingLinear.apply(inputs, layer.weight, layer.bias)


def _embedding(layer: Any, ids: Tensor) -> Tensor:
    """Once there is a gradient to add to, the new one is sparse: only the rows that were used."""
    return nn.functional.embedding(ids, layer.weight, layer.padding_idx, sparse=layer.weight.grad is not None)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    linear = onednn.linear if onednn.suits_training(weight) and inputs.numel() else nn.functional.linear
    return linear(inputs, weight, bias)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left @ right` to the fp32 `total`. A CPU has no such product for half precision, so that goes by blocks."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
        return
    if total.is_cuda:
        torch.addmm(total, left, right, torch.float32, out=total)
        return
    rows = max(1, _BLOCK_ELEMENTS // total.shape[1])
    for block, factor in zip(total.split(rows), left.split(rows), strict=True):
        block.add_(factor @ right)


class _AccumulatingLinear(torch.autograd.Function):
    """A linear layer whose backward pass adds to `weight.grad` itself, and so gives autograd none for the weight."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.weight = weight
        # The product can be a view, and autograd would then forbid the model to add to it in place.
        return _product(inputs, weight.detach(), bias).detach()

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        (inputs,) = ctx.saved_tensors
        weight = ctx.weight
        d_rows = d_outputs.flatten(0, -2)
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight, dtype=torch.float32)
        add_product(weight.grad, d_rows.T, inputs.flatten(0, -2))
        d_inputs = _product(d_outputs, weight.detach().T) if ctx.needs_input_grad[0] else None
        d_bias = d_rows.sum(0, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        return d_inputs, None, d_bias
