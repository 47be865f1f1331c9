"""Fused forms of Llama's norm, gate and rotary encoding, which take fewer passes over memory.

Beside the matrix products, those passes are what a training step costs.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from grpo.models.attention.interface import AttentionOptions
from grpo.models.compiler import Compiler, Function
from grpo.models.forwards import Forwards, is_replaced
from grpo.models.mixing.interface import current_mixing

# These have Llama's layers under their own names. The check at start-up covers the replacements too.
_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")


def fused_layers(model: nn.Module, compiler: Compiler) -> Forwards:
    """Fused forward functions for those of the model's layers that are of a known family."""
    kinds: dict[str, Function] = {
        "RMSNorm": _norm,
        "MLP": partial(_mlp, compiler),
        "Attention": partial(_attention, compiler),
    }
    forwards = {family + kind: forward for family in _FAMILIES for kind, forward in kinds.items()}
    layers = (module for module in model.modules() if type(module).__name__ in forwards and not is_replaced(module))
    return {layer: partial(forwards[type(layer).__name__], layer) for layer in layers}


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """RMS normalisation over the last dimension. PyTorch has a fused kernel for CUDA alone, so a CPU runs ours."""
    if not inputs.is_cpu:
        return nn.functional.rms_norm(inputs, weight.shape, weight.to(inputs.dtype), epsilon)
    if torch.is_grad_enabled():
        return _RmsNorm.apply(inputs, weight, epsilon)
    return _normalized(inputs, weight, _inverse_rms(inputs, epsilon))


def gated(gate: Tensor, up: Tensor, compiler: Compiler) -> Tensor:
    """silu(gate) * up, over the last dimension."""
    return _Gate.apply(gate, up, compiler) if torch.is_grad_enabled() else _gate_by_rows(gate, up, compiler)


def rotated(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, compiler: Compiler) -> tuple[Tensor, Tensor]:
    """The query and key, [T, heads, D], after the rotary position encoding by `cos` and `sin`, [T, D]."""
    if torch.is_grad_enabled():
        return _Rotation.apply(query, key, cos, sin, compiler)
    return compiler(_rotate)(query, key, cos, sin)


def _norm(layer: Any, inputs: Tensor) -> Tensor:
    return rms_norm(inputs, layer.weight, layer.variance_epsilon)


def _mlp(compiler: Compiler, layer: Any, inputs: Tensor) -> Tensor:
    if layer.config.hidden_act != "silu":
        return type(layer).forward(layer, inputs)
    return layer.down_proj(gated(layer.gate_proj(inputs), layer.up_proj(inputs), compiler))


def _attention(
    compiler: Compiler,
    layer: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    **_: Any,
) -> tuple[Tensor, None]:
    by_head = (hidden_states.shape[1], -1, layer.head_dim)
    query = layer.q_proj(hidden_states).view(by_head)
    key = layer.k_proj(hidden_states).view(by_head)
    value = layer.v_proj(hidden_states).view(by_head)
    if hasattr(layer, "q_norm"):
        query = layer.q_norm(query)
        key = layer.k_norm(key)
    cos, sin = position_embeddings
    query, key = rotated(query, key, cos[0], sin[0], compiler)
    # Qwen's layers each have a window or none, and Mistral's share the config's.
    window_holder = layer.config if type(layer).__name__ == "MistralAttention" else layer
    window = getattr(window_holder, "sliding_window", None)
    output = current_mixing.get().attend(query, key, value, AttentionOptions(layer.scaling, window))
    return layer.o_proj(output.flatten(1)[None]), None


def _inverse_rms(inputs: Tensor, epsilon: float) -> Tensor:
    norms = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
    return norms.square_().div_(inputs.shape[-1]).add_(epsilon).rsqrt_()


def _normalized(inputs: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return (inputs * scale).mul_(weight).to(inputs.dtype)


class _RmsNorm(torch.autograd.Function):
    """RMS normalisation for a CPU. `ctx.remake` recomputes its result, so an `ActivationArena` need not keep it."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = _inverse_rms(inputs, epsilon)
        ctx.save_for_backward(inputs, weight, scale)
        ctx.remake = lambda node: _normalized(*node.saved_tensors)
        return _normalized(inputs, weight, scale)

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """Uses layer norm's fused kernel with a mean of zero. That differs by one term, which is added back."""
        inputs, weight, scale = (saved.float() for saved in ctx.saved_tensors)
        d_outputs = d_outputs.float()
        wanted = [True, ctx.needs_input_grad[1], False]
        d_inputs, d_weight, _ = torch.ops.aten.native_layer_norm_backward(
            d_outputs, inputs, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        return d_inputs.add_((d_outputs @ weight)[..., None] * scale / len(weight)), d_weight, None


def _gate(gate: Tensor, up: Tensor) -> Tensor:
    return nn.functional.silu(gate).mul_(up)


def _gate_by_rows(gate: Tensor, up: Tensor, compiler: Compiler) -> Tensor:
    """`_gate` through the compiler, which wants the tokens in the first dimension."""
    return compiler(_gate)(gate.flatten(0, -2), up.flatten(0, -2)).view(gate.shape)


def _gate_gradients(gate: Tensor, up: Tensor, d_outputs: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.silu_backward(d_outputs * up, gate), _gate(gate, d_outputs)


class _Gate(torch.autograd.Function):
    """silu(gate) * up, which keeps only its inputs for the backward pass. It has a `ctx.remake`, as `_RmsNorm` has."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, compiler: Compiler) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.compiler = compiler
        ctx.remake = lambda node: _gate(*node.saved_tensors)
        return _gate_by_rows(gate, up, compiler)

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor, Tensor, None]:
        rows = (tensor.flatten(0, -2) for tensor in (*ctx.saved_tensors, d_outputs))
        d_gate, d_up = ctx.compiler(_gate_gradients)(*rows)
        return d_gate.view(d_outputs.shape), d_up.view(d_outputs.shape), None


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    half = cos.shape[1] // 2
    signed_sin = torch.cat([-sin[:, :half], sin[:, half:]], 1)[:, None]
    query, key = ((part * cos[:, None]).addcmul_(part.roll(half, -1), signed_sin) for part in (query, key))
    return query, key


class _Rotation(torch.autograd.Function):
    """The rotary position encoding. Its gradient is the same rotation by the opposite angle."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, compiler: Compiler
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        ctx.compiler = compiler
        return compiler(_rotate)(query, key, cos, sin)

    @staticmethod
    def backward(ctx: Any, d_query: Tensor, d_key: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return *ctx.compiler(_rotate)(d_query.contiguous(), d_key.contiguous(), cos, -sin), None, None, None
