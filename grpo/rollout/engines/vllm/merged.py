"""The learner's weights with its LoRA adapter added in, for a server that cannot run the adapter itself."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor

from grpo.models.weights import Named, Weights
from grpo.rollout.engines.vllm.adapters import lora_layers


class MergedWeights(Weights):
    """Gives each adapted weight as a sum with its adapter's product. The learner's own tensors are left as they are."""

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights.policy)
        self._weights = weights
        self._adapter = weights.policy.model.active_adapter
        self._layers: dict[Tensor, list[Any]] = defaultdict(list)  # by the weight that they adapt
        for layer in lora_layers(weights.policy.model).values():
            if self._adapter in layer.r:
                base = layer.get_param() if isinstance(layer, lora.ParamWrapper) else layer.get_base_layer().weight
                self._layers[base].append(layer)

    def gather(self, weights: Mapping[str, Tensor]) -> Named:
        values = self._weights.gather(weights)
        for name, weight in weights.items():
            for layer in self._layers.get(weight, []):
                values[name] = self._merge(values[name], layer)
        return values

    def _merge(self, base: Tensor, layer: Any) -> Tensor:
        """The sum is rounded once, and the product is never held apart: a layer's experts can take gigabytes."""
        if isinstance(layer, lora.Embedding):
            factors = {"A": layer.lora_embedding_A[self._adapter], "B": layer.lora_embedding_B[self._adapter]}
        else:
            factors = {"A": layer.lora_A[self._adapter].weight, "B": layer.lora_B[self._adapter].weight}
        factors = {name: factor.to(base) for name, factor in self._weights.gather(factors).items()}
        experts = getattr(layer, "num_experts", 1)
        rank = layer.r[self._adapter]
        left = factors["B"].reshape(-1, rank, experts).permute(2, 0, 1)  # [experts, outputs, rank]
        right = factors["A"].reshape(experts, rank, -1)  # [experts, rank, inputs]
        if _has_inputs_first(layer):
            left, right = right.mT, left.mT
        stacked = base.reshape(experts, left.shape[1], right.shape[2])
        return torch.baddbmm(stacked, left, right, alpha=layer.scaling[self._adapter]).view(base.shape)


def _has_inputs_first(layer: Any) -> bool:
    """Whether the adapted weight is [inputs, outputs], as embeddings, GPT-2's layers and gpt-oss's experts are."""
    if isinstance(layer, lora.ParamWrapper):
        return layer.num_experts > 1 and getattr(layer.get_base_layer(), "is_transposed", False)
    return isinstance(layer, lora.Embedding) or getattr(layer, "fan_in_fan_out", False)
