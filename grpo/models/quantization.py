"""A frozen base held in 4 or 8 bits, by bitsandbytes."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from grpo.models.config import LoadingConfig
from grpo.models.experts.modules import fused_expert_weights
from grpo.models.forwards import Forwards
from grpo.runtime.errors import UserError
from grpo.runtime.extras import require


def check_bitsandbytes(what: str) -> None:
    """Raises an error that says how to install bitsandbytes, if `what` needs it in vain."""
    require("qlora", "bitsandbytes", user=what)


def quantization_of(config: Any) -> dict[str, Any]:
    """The quantisation settings in a model's config; empty if it is not quantised."""
    found = getattr(config, "quantization_config", None) or {}
    return found if isinstance(found, dict) else found.to_dict()


def bitsandbytes_arguments(settings: dict[str, Any]) -> dict[str, Any]:
    """Those of a model's settings that decide its quantised values, as a `BitsAndBytesConfig` takes them."""
    if not is_bitsandbytes(settings):
        return {}
    if kind_of(settings) == "int8":
        names = ["load_in_8bit", "llm_int8_skip_modules"]
    else:
        names = ["load_in_4bit", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "llm_int8_skip_modules"]
    return {name: settings[name] for name in names if settings.get(name) is not None}


def kind_of(settings: dict[str, Any]) -> str:
    """The kind of quantisation, as `loading.quantization` names it, or else the name of another library's method."""
    if settings.get("load_in_4bit"):
        return settings.get("bnb_4bit_quant_type", "fp4")
    if settings.get("load_in_8bit"):
        return "int8"
    method = settings.get("quant_method", "none")
    return getattr(method, "value", method)  # it may be an enum


def is_bitsandbytes(settings: dict[str, Any]) -> bool:
    return kind_of(settings) in ("nf4", "fp4", "int8")


def choose_quantization(
    config: Any, loading: LoadingConfig, is_loaded: bool, trained_over: dict[str, Any]
) -> dict[str, Any]:
    """The settings that the model has already, or else the arguments of a `BitsAndBytesConfig`.

    `trained_over` are those that a saved adapter records. They hold unless `loading` names another kind.
    """
    settings = quantization_of(config)
    asked = loading.quantization
    if not settings and asked in ("none", kind_of(trained_over)):
        settings = trained_over
    if asked != "none" and settings and asked != kind_of(settings):
        raise UserError(f"loading.quantization = {asked}, but the model is in {kind_of(settings)} already.")
    if asked != "none" and not settings:
        if is_loaded:
            raise UserError(f"loading.quantization = {asked}, but the model is loaded unquantised. Give its name.")
        if asked == "int8":
            settings = {"load_in_8bit": True}
        else:
            settings = {
                "load_in_4bit": True,
                "bnb_4bit_quant_type": asked,
                "bnb_4bit_use_double_quant": loading.double_quantization,
            }
    if is_bitsandbytes(settings):
        check_bitsandbytes(f"A model in {kind_of(settings)}")
    return settings


def check_can_quantize(model: nn.Module, kind: str) -> None:
    """Refuses to quantise a model whose experts are fused: bitsandbytes would leave them as they are.

    `model` need have no weights.
    """
    in_experts = fused_expert_weights(model)
    if in_experts:
        total = sum(weight.numel() for weight in model.parameters())
        raise UserError(
            f"loading.quantization = {kind} cannot quantise this model's experts, which are {in_experts / total:.0%} "
            f"of its weights and would still take {2 * in_experts / 1e9:.3g} GB in bf16. Leave it out, and train an "
            "adapter (lora.rank), under ZeRO-3 if one GPU cannot hold the model."
        )


def untrainable_quantization(model: nn.Module, name: str, kind: str) -> UserError:
    """The refusal of a model that another library has quantised, with what to take in its place."""
    remedy = "Take its unquantised version, with loading.quantization nf4."
    if fused_expert_weights(model):
        remedy = "Take a bf16 version of it, and train an adapter (lora.rank): its experts cannot be quantised here."
    if kind == "mxfp4":
        remedy += " To make one, load it with Mxfp4Config(dequantize=True) and save it."
    return UserError(f"{name} is quantised by {kind}, which cannot be trained here. {remedy}")


def quantized_layers(model: nn.Module) -> list[Any]:
    bnb = sys.modules.get("bitsandbytes")
    if not bnb:  # no layer can be one of its own, and importing it is slow
        return []
    return [module for module in model.modules() if isinstance(module, bnb.nn.Linear4bit | bnb.nn.Linear8bitLt)]


def keep_trainable_layout(layers: Sequence[Any]) -> None:
    """Keeps 4-bit layers from repacking themselves for a kernel that has no backward pass.

    They would do so in eval mode on a CPU with AVX-512 bf16.
    """
    for layer in layers:
        if getattr(layer, "support_avx512bf16_for_cpu", False):
            layer.support_avx512bf16_for_cpu = False
            layer.state_dict()  # unpacks a layer that has run already


def quantized_forwards(layers: Sequence[Any], dtype: torch.dtype) -> Forwards:
    """Forward functions for quantised layers in which only the weights are quantised, and the product is in `dtype`.

    LLM.int8() would round the inputs too, apart from outliers that it picks over the whole batch. A token's log-prob
    would then depend on what it is packed with.
    """
    return {layer: partial(_forward, layer, dtype) for layer in layers}


def dequantize(model: Any, dtype: torch.dtype) -> None:
    """Gives the model ordinary layers, with the values that the quantised ones stood for."""
    layers = set(quantized_layers(model))
    transposed = [name for name, one in model.named_modules() if one in layers and is_conv1d(one)]
    model.dequantize(dtype)
    for name in transposed:  # transformers leaves these as `Linear`, which GPT-2's checkpoints do not fit
        linear = model.get_submodule(name)
        layer = Conv1D(linear.out_features, linear.in_features)
        model.set_submodule(name, layer)
        layer.weight = nn.Parameter(linear.weight.T.contiguous())
        layer.bias = linear.bias


def dequantized_weight(layer: Any, packed: Tensor) -> Tensor:
    """The values of a quantised layer's weight, whose bits are `packed`, as an unquantised checkpoint lays them out."""
    if hasattr(layer.weight, "quant_state"):
        values = sys.modules["bitsandbytes"].functional.dequantize_4bit(packed, layer.weight.quant_state)
    else:
        values = _expanded(packed, _scales(layer).to(packed.device))
    return values.T if is_conv1d(layer) else values


def dequantized_shape(layer: Any) -> tuple[int, int]:
    shape = layer.out_features, layer.in_features
    return shape[::-1] if is_conv1d(layer) else shape


def is_conv1d(layer: Any) -> bool:
    """Whether this is a layer of GPT-2's kind, whose weight is [inputs, outputs], or was one before quantisation."""
    return issubclass(getattr(layer, "source_cls", type(layer)), Conv1D)


def _scales(layer: Any) -> Tensor:
    """Of an 8-bit layer's rows. Its own first pass moves them."""
    return layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB


def _forward(layer: Any, dtype: torch.dtype, inputs: Tensor) -> Tensor:
    weight = layer.weight
    bias = None if layer.bias is None else layer.bias.to(dtype)
    if hasattr(weight, "quant_state"):
        outputs = sys.modules["bitsandbytes"].matmul_4bit(inputs.to(dtype), weight, weight.quant_state, bias=bias)
    else:
        outputs = _Int8Product.apply(inputs.to(dtype), weight.data, _scales(layer))
        outputs = outputs if bias is None else outputs + bias
    return outputs.to(inputs.dtype)


class _Int8Product(torch.autograd.Function):
    """A product with an 8-bit weight. The backward pass expands it again, where autograd would keep every layer's."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
        ctx.quantized = weight, scales
        return nn.functional.linear(inputs, _expanded(weight, scales).to(inputs.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ _expanded(*ctx.quantized).to(gradient.dtype), None, None


def _expanded(weight: Tensor, scales: Tensor) -> Tensor:
    return weight * (scales[:, None] / 127)
