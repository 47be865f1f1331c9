"""One layer's routed experts, computed in the run's precision with their LoRA as low-rank products.

PEFT would add every expert's update to its weights at each call. That copies all the experts, and in half precision it
rounds a small update away.
"""

from collections.abc import Iterator
from copy import copy
from functools import partial
from typing import Any, Self

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn

from grpo.models.experts.modules import is_fused_experts
from grpo.models.experts.products import AsStack, Dispatch, dispatch
from grpo.models.forwards import Forwards, replaced
from grpo.models.hardware import DTYPES


class ExpertLayer:
    """A module of experts in transformers' common layout, with the adapters on it and the block that calls it."""

    def __init__(self, block: nn.Module, outermost: nn.Module) -> None:
        self.block = block
        self.experts: Any = _unwrapped(outermost)
        self._first = "gate_up_proj" if self.experts.has_gate else "up_proj"
        wrappers = (module for module in outermost.modules() if isinstance(module, ParamWrapper))
        self._adapters = {one.parameter_name: one for one in wrappers if one.parameter_name in self._projections}
        # Read now, since ZeRO-3 empties the weights.
        self.expert_count, self.outputs, self.width = self._as_stack(self.experts.down_proj).shape

    def forwards(self, dtype: torch.dtype) -> Forwards:
        """Forward functions for the experts, and for PEFT's wrappers, which then only pass the call on."""
        passing_on = {wrapper: wrapper.base_layer for wrapper in self._adapters.values()}
        return {**passing_on, self.experts: partial(self._forward, dtype)}

    def without_adapters(self) -> Self:
        bare = copy(self)
        bare._adapters = {}
        return bare

    @property
    def _projections(self) -> tuple[str, str]:
        return self._first, "down_proj"

    def _forward(self, dtype: torch.dtype, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[tokens, hidden] to the weighted sum of each token's experts. The arguments have transformers' names."""
        experts = self.experts
        dispatched = dispatch(top_k_index.long(), self.expert_count, dtype)
        # Unlike indexing, this sums a token's gradients in a fixed order.
        rows = nn.functional.embedding(dispatched.tokens, hidden_states.to(dtype))
        rows = self._project(self._first, rows, dispatched)
        rows = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
        rows = self._project("down_proj", rows.to(dtype), dispatched)
        if getattr(experts, "has_post_expert_norm", False):
            rows = experts._apply_post_expert_norm(rows, dispatched.experts)
        chosen = rows.index_select(0, dispatched.places.flatten()).unflatten(0, top_k_index.shape)
        return (chosen * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def _project(self, name: str, rows: Tensor, dispatched: Dispatch) -> Tensor:
        outputs = dispatched.product(rows, getattr(self.experts, name), self._as_stack)
        if self.experts.has_bias:
            bias = getattr(self.experts, f"{name}_bias")
            bias = bias.float() if bias.requires_grad else bias  # its gradient is a sum over many rows
            outputs = outputs + nn.functional.embedding(dispatched.experts, bias).to(outputs.dtype)
        for down, up, scale in self._lora(name):
            low_rank = _through(down, self._lora_a_as_stack, rows, dispatched)
            outputs = outputs.add(_through(up, self._lora_b_as_stack, low_rank, dispatched), alpha=scale)
        return outputs

    def _lora(self, name: str) -> Iterator[tuple[nn.Module, nn.Module, float]]:
        """The A, the B and the scale of each adapter that is active on a projection."""
        wrapper = self._adapters.get(name)
        if wrapper is None or wrapper.disable_adapters or wrapper.merged:
            return
        for adapter in wrapper.active_adapters:
            if adapter in wrapper.lora_A:
                yield wrapper.lora_A[adapter], wrapper.lora_B[adapter], wrapper.scaling[adapter]

    def _as_stack(self, weight: Tensor) -> Tensor:
        return weight.mT if self.experts.is_transposed else weight

    def _lora_a_as_stack(self, weight: Tensor) -> Tensor:
        """PEFT stores [experts * rank, inputs]."""
        return weight.unflatten(0, (self.expert_count, -1))

    def _lora_b_as_stack(self, weight: Tensor) -> Tensor:
        """PEFT stores [outputs, rank * experts]."""
        return weight.unflatten(1, (-1, self.expert_count)).permute(2, 0, 1)


def expert_layers(model: nn.Module) -> list[ExpertLayer]:
    """The model's layers of routed experts, in order of depth. Those with a layout of their own are left out."""
    blocks = [module for module in model.modules() if "experts" in module._modules]
    return [ExpertLayer(block, block.get_submodule("experts")) for block in blocks if _is_standard(block.experts)]


def _is_standard(module: Any) -> bool:
    experts = _unwrapped(module)
    is_unquantized = is_fused_experts(experts) and experts.down_proj.dtype in DTYPES.values()
    return is_unquantized and hasattr(experts, "is_transposed")


def _unwrapped(module: Any) -> Any:
    """The module that computes, inside PEFT's wrappers for LoRA or for `modules_to_save`."""
    if hasattr(module, "modules_to_save"):
        return module.modules_to_save[module.active_adapters[0]]
    return module.get_base_layer() if isinstance(module, ParamWrapper) else module


def _through(factor: Any, as_stack: AsStack, rows: Tensor, dispatched: Dispatch) -> Tensor:
    """The product with one of LoRA's factors. It is called as a module, which is when ZeRO-3 gathers its weight."""
    with replaced({factor: lambda inputs: dispatched.product(inputs, factor.weight, as_stack)}):
        return factor(rows)
