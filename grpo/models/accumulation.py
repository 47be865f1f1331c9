"""Layers that add to the gradient of earlier micro-batches where it lies, which spares a CPU a pass over memory."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from grpo.models import onednn
from grpo.models.forwards import Forwards


def accumulating_layers(model: nn.Module) -> Forwards:
    """They add to a gradient that exists rather than make another. Hooks, such as DDP's, would miss that."""
    kinds = {nn.Linear: _linear, nn.Embedding: _embedding}
    layers: list[Any] = [one for one in model.modules() if type(one) in kinds and "forward" not in vars(one)]
    return {layer: partial(kinds[type(layer)], layer) for layer in layers if _can_accumulate(layer.weight)}


def _can_accumulate(weight: Tensor) -> bool:
    is_watched = weight._backward_hooks or weight._post_accumulate_grad_hooks
    return weight.requires_grad and weight.dtype == torch.float32 and not is_watched


def _linear(layer: Any, inputs: Tensor) -> Tensor:
    outputs = _AccumulatingProduct.apply(inputs, layer.weight)
    return outputs if layer.bias is None else outputs + layer.bias


def _embedding(layer: Any, ids: Tensor) -> Tensor:
    return nn.functional.embedding(ids, layer.weight, layer.padding_idx, sparse=layer.weight.grad is not None)


def _product(inputs: Tensor, weight: Tensor) -> Tensor:
    return onednn.linear(inputs, weight) if onednn.suits(weight) and inputs.numel() else inputs @ weight.T


class _AccumulatingProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.weight = weight
        return _product(inputs, weight.detach())

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, None]:
        (inputs,) = ctx.saved_tensors
        factors = d_outputs.flatten(0, -2).T, inputs.flatten(0, -2)
        ctx.weight.grad = torch.mm(*factors) if ctx.weight.grad is None else ctx.weight.grad.addmm_(*factors)
        return _product(d_outputs, ctx.weight.detach().T) if ctx.needs_input_grad[0] else None, None
