"""Llama's layers in fewer passes over memory. Beside the matrix products, those passes are a training step's cost."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from grpo.models.forwards import Forwards

# These have Llama's norm and MLP under their own names. The check at start-up covers the replacements too.
_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")


def fused_layers(model: nn.Module) -> Forwards:
    kinds = {family + kind: forward for family in _FAMILIES for kind, forward in (("RMSNorm", _norm), ("MLP", _mlp))}
    layers = (module for module in model.modules() if type(module).__name__ in kinds and "forward" not in vars(module))
    return {layer: partial(kinds[type(layer).__name__], layer) for layer in layers}


def accumulating_layers(model: nn.Module) -> Forwards:
    """They add to a gradient that exists rather than make another. Hooks, such as DDP's, would miss that."""
    kinds = {nn.Linear: _linear, nn.Embedding: _embedding}
    layers: list[Any] = [one for one in model.modules() if type(one) in kinds and "forward" not in vars(one)]
    return {layer: partial(kinds[type(layer)], layer) for layer in layers if _trains_unwatched(layer.weight)}


def _trains_unwatched(weight: Tensor) -> bool:
    return weight.requires_grad and not (weight._backward_hooks or weight._post_accumulate_grad_hooks)


def _norm(layer: Any, inputs: Tensor) -> Tensor:
    if not (inputs.is_cpu and inputs.dtype == layer.weight.dtype == torch.float32):
        return type(layer).forward(layer, inputs)
    return _RmsNorm.apply(inputs, layer.weight, layer.variance_epsilon)


def _mlp(layer: Any, inputs: Tensor) -> Tensor:
    if layer.config.hidden_act != "silu":
        return type(layer).forward(layer, inputs)
    return layer.down_proj(_Gate.apply(layer.gate_proj(inputs), layer.up_proj(inputs)))


def _linear(layer: Any, inputs: Tensor) -> Tensor:
    outputs = _AccumulatingProduct.apply(inputs, layer.weight)
    return outputs if layer.bias is None else outputs + layer.bias


def _embedding(layer: Any, ids: Tensor) -> Tensor:
    return nn.functional.embedding(ids, layer.weight, layer.padding_idx, sparse=layer.weight.grad is not None)


def _normalized(inputs: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return (inputs * scale).mul_(weight)


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return nn.functional.silu(gate).mul_(up)


class _RmsNorm(torch.autograd.Function):
    """`ctx.remake`, here and in `_Gate`, spares a `Stash` the result."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = (
            torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).square_().div_(len(weight)).add_(epsilon).rsqrt_()
        )
        ctx.save_for_backward(inputs, weight, scale)
        ctx.remake = lambda node: _normalized(*node.saved_tensors)
        return _normalized(inputs, weight, scale)

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """Layer norm has a fused kernel. About a mean of zero it differs by one term, which is added back."""
        inputs, weight, scale = ctx.saved_tensors
        wanted = [True, ctx.needs_input_grad[1], False]
        d_inputs, d_weight, _ = torch.ops.aten.native_layer_norm_backward(
            d_outputs, inputs, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        return d_inputs.add_((d_outputs @ weight)[..., None] * scale / len(weight)), d_weight, None


class _Gate(torch.autograd.Function):
    """silu(gate) * up, without keeping silu(gate)."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.remake = lambda node: _gated(*node.saved_tensors)
        return _gated(gate, up)

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(d_outputs * up, gate), _gated(gate, d_outputs)


class _AccumulatingProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.weight = weight
        return nn.functional.linear(inputs, weight)

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, None]:
        (inputs,) = ctx.saved_tensors
        factors = d_outputs.flatten(0, -2).T, inputs.flatten(0, -2)
        ctx.weight.grad = torch.mm(*factors) if ctx.weight.grad is None else ctx.weight.grad.addmm_(*factors)
        return d_outputs @ ctx.weight if ctx.needs_input_grad[0] else None, None
