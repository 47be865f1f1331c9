"""The learner's weights with its adapter added in, for a server that cannot run the adapter itself."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor

from grpo.models.quantization import is_conv1d
from grpo.models.rounding import round_into
from grpo.models.weights import Named, Weights
from grpo.rollout.engines.vllm.adapters import lora_layers


class MergedWeights(Weights):
    """Gives each adapted weight as the adapter makes it: with LoRA's product, DoRA's magnitudes or its trained rows.

    The learner's own tensors are left as they are.
    """

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights.policy)
        model = weights.policy.model
        self._weights = weights
        self._adapter = model.active_adapter
        self._layers = [layer for layer in lora_layers(model).values() if self._adapter in layer.r]
        self._row_layers: list[Any] = [
            layer
            for layer in model.modules()
            if isinstance(layer, TrainableTokensLayer) and self._adapter in layer.token_indices
        ]

    def gather(self, weights: Mapping[str, Tensor]) -> Named:
        layers = self._layers_by_weight()
        row_layers = {layer.get_base_layer().weight: layer for layer in self._row_layers}
        values = self._weights.gather(weights)
        for name, weight in weights.items():
            for layer in layers.get(weight, []):
                values[name] = self._merge(values[name], layer, name)
            if weight in row_layers:
                values[name] = self._with_trained_rows(values[name], row_layers[weight])
        return values

    def _layers_by_weight(self) -> dict[Tensor, list[Any]]:
        """The LoRA layers on each weight as it is now. On a CPU, each DoRA pass replaces a quantised one."""
        layers = defaultdict(list)
        for layer in self._layers:
            base = layer.get_param() if isinstance(layer, lora.ParamWrapper) else layer.get_base_layer().weight
            layers[base].append(layer)
        return layers

    def _merge(self, base: Tensor, layer: Any, name: str) -> Tensor:
        """Computes in fp32, an expert at a time, and rounds without bias: to nearest, small changes would be lost."""
        parts = {key: part.to(base.device, torch.float32) for key, part in self._gather_parts(layer).items()}
        experts = getattr(layer, "num_experts", 1)
        rank = layer.r[self._adapter]
        left = parts["B"].reshape(-1, rank, experts).permute(2, 0, 1)  # [experts, outputs, rank]
        right = parts["A"].reshape(experts, rank, -1)  # [experts, rank, inputs]
        inputs_dim = 1
        if _has_inputs_first(layer):
            left, right = right.mT, left.mT
            inputs_dim = 0
        stacked = base.reshape(experts, left.shape[1], right.shape[2])
        merged = stacked.new_empty(stacked.shape)
        for expert, matrix in enumerate(stacked):
            exact = matrix.to(torch.float32, copy=True)
            exact.addmm_(left[expert], right[expert], alpha=layer.scaling[self._adapter])
            if "magnitudes" in parts:
                norms = torch.linalg.vector_norm(exact, dim=inputs_dim, keepdim=True)
                exact *= parts["magnitudes"].view(norms.shape) / norms
            round_into(merged[expert], exact, f"model.{name}", start=expert * exact.numel())
        return merged.view(base.shape)

    def _gather_parts(self, layer: Any) -> Named:
        """A layer's two factors, and under DoRA the magnitude of each output."""
        if isinstance(layer, lora.Embedding):
            parts = {"A": layer.lora_embedding_A[self._adapter], "B": layer.lora_embedding_B[self._adapter]}
        else:
            parts = {"A": layer.lora_A[self._adapter].weight, "B": layer.lora_B[self._adapter].weight}
        if self._adapter in layer.lora_magnitude_vector:
            parts["magnitudes"] = layer.lora_magnitude_vector[self._adapter].weight
        return self._weights.gather(parts)

    def _with_trained_rows(self, base: Tensor, layer: Any) -> Tensor:
        """PEFT calls them deltas, but they replace the base's rows."""
        rows = self._weights.gather({"rows": layer.trainable_tokens_delta[self._adapter]})["rows"]
        ids = torch.tensor(layer.token_indices[self._adapter], device=base.device)
        return base.index_copy(0, ids, rows.to(base))


def _has_inputs_first(layer: Any) -> bool:
    """Whether the adapted weight is [inputs, outputs], as embeddings, GPT-2's layers and gpt-oss's experts are."""
    if isinstance(layer, lora.ParamWrapper):
        return layer.num_experts > 1 and getattr(layer.get_base_layer(), "is_transposed", False)
    return isinstance(layer, lora.Embedding) or is_conv1d(layer.get_base_layer())
