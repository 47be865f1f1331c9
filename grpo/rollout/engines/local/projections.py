"""Faster linear layers for decoding, over a snapshot of the weights.

Siblings that read one input, such as the query, key and value projections, are joined into one matrix product. On a CPU
the weights are also packed for oneDNN.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from grpo.models import onednn
from grpo.models.forwards import Forwards

Projection = Callable[[Tensor], Tensor]

_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


@torch.no_grad()
def decoding_projections(model: nn.Module, room: int) -> Forwards:
    """A forward function for each of the model's linear layers that can be replaced.

    Joining copies the weights. A GPU goes without it if the copies would take more than `room` bytes.
    """
    groups = list(_groups(model))
    copied = sum(_base(layer).weight.nbytes for group in groups if len(group) > 1 for layer in group)
    forwards: dict[nn.Module, Projection] = {}
    for group in groups:
        bases = [_base(layer) for layer in group]
        project = _base_projection(bases, may_copy=copied <= room or bases[0].weight.is_cpu)
        if bases != group:
            project = _WithAdapters(project, group)
        joined = _Joined(project, [_width(base) for base in bases])
        for index, layer in enumerate(group):
            forwards[layer] = partial(joined.part, index) if len(group) > 1 else project
    return forwards


class _Joined:
    """Siblings as one product, which runs when the first of them is called. The others' parts are kept for them."""

    def __init__(self, project: Projection, widths: list[int]) -> None:
        self._project = project
        self._widths = widths
        self._inputs: Tensor | None = None
        self._parts: dict[int, Tensor] = {}

    def part(self, index: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or index not in self._parts:
            self._parts = dict(enumerate(self._project(inputs).split(self._widths, -1)))
        part = self._parts.pop(index)
        self._inputs = inputs if self._parts else None
        return part


class _WithAdapters:
    """A projection plus its layers' LoRA, in two more products. Merged into half precision, LoRA would round away."""

    def __init__(self, project: Projection, layers: Sequence[Any]) -> None:
        self._project = project
        downs = []
        ups = []
        scales = []
        for layer in layers:
            (name,) = layer.active_adapters
            downs.append(layer.lora_A[name].weight)
            ups.append(layer.lora_B[name].weight)
            scales.append(layer.scaling[name])
        self._scale = scales[0]
        self._down = torch.cat(downs).T
        self._up = torch.block_diag(*(up * (scale / scales[0]) for up, scale in zip(ups, scales, strict=True))).T

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs = self._project(inputs)
        outputs.view(-1, outputs.shape[-1]).addmm_(inputs.flatten(0, -2) @ self._down, self._up, alpha=self._scale)
        return outputs


def _groups(module: nn.Module) -> Iterator[list[Any]]:
    """The layers that can be replaced: siblings together, and the others alone."""
    children = dict(module.named_children())
    for names in _SIBLINGS:
        siblings = [children.get(name) for name in names]
        if all(map(_is_dense, siblings)) or all(map(_is_plain_lora, siblings)):
            yield [children.pop(name) for name in names]
    for child in children.values():
        if _is_dense(child) or _is_plain_lora(child):
            yield [child]
        elif not hasattr(child, "parameter_name"):  # an adapter on experts, whose matrices are never called as layers
            yield from _groups(child)


def _is_dense(layer: Any) -> bool:
    return type(layer) in (nn.Linear, Conv1D)


def _is_plain_lora(layer: Any) -> bool:
    """Whether it is a linear layer under one active adapter, of the base's dtype and with no variant such as DoRA."""
    if not isinstance(layer, LoraLayer) or not isinstance(layer.base_layer, nn.Linear | Conv1D):
        return False
    if list(layer.lora_A) != layer.active_adapters or len(layer.lora_A) != 1 or layer.merged or layer.disable_adapters:
        return False
    (name,) = layer.active_adapters
    if layer.lora_variant or layer.lora_bias[name] or hasattr(layer, "parameter_name"):
        return False
    is_quantized = not _is_dense(layer.base_layer)
    return is_quantized or layer.lora_A[name].weight.dtype == layer.base_layer.weight.dtype


def _base(layer: Any) -> Any:
    return layer.base_layer if isinstance(layer, LoraLayer) else layer


def _width(layer: Any) -> int:
    """The width of a linear layer's output."""
    return layer.nf if isinstance(layer, Conv1D) else layer.out_features


def _base_projection(layers: Sequence[Any], may_copy: bool) -> Projection:
    """One function that gives the outputs of these layers side by side, without their adapters."""
    if not all(map(_is_dense, layers)):  # quantised
        return partial(_side_by_side, layers)
    if len(layers) > 1 and not may_copy:
        return partial(_side_by_side, [_base_projection([layer], may_copy) for layer in layers])
    weight = _joined([layer.weight.T if isinstance(layer, Conv1D) else layer.weight for layer in layers])
    biases = [weight.new_zeros(_width(layer)) if layer.bias is None else layer.bias for layer in layers]
    bias = _joined(biases) if any(layer.bias is not None for layer in layers) else None
    if onednn.suits(weight):
        return partial(onednn.linear, weight=onednn.packed(weight), bias=bias)
    return partial(nn.functional.linear, weight=weight, bias=bias)


def _side_by_side(projections: Sequence[Projection], inputs: Tensor) -> Tensor:
    return _joined([project(inputs) for project in projections], dim=-1)


def _joined(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat(list(tensors), dim) if len(tensors) > 1 else tensors[0].detach()
