"""The learner's weights with each quantised one expanded to the values that the learner computes with."""

from collections.abc import Mapping

from torch import Tensor

from grpo.models.quantization import dequantized_weight
from grpo.models.weights import Named, Weights


class DequantizedWeights(Weights):
    """Gives quantised weights in the run's precision, and any others as they are. The learner's stay quantised."""

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights.policy)
        self._weights = weights

    def gather(self, weights: Mapping[str, Tensor]) -> Named:
        layers = {layer.weight: layer for layer in self.policy.quantized}  # on a CPU, each DoRA pass replaces them
        values = self._weights.gather(weights)
        for name, weight in weights.items():
            if weight in layers:
                values[name] = dequantized_weight(layers[weight], values[name]).to(self.policy.compute_dtype)
        return values
