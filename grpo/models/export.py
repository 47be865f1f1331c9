"""A policy's weights under the names of its checkpoint, which other programs load and transformers may have changed."""

import re
from collections.abc import Iterator

import torch
from transformers.core_model_loading import revert_weight_conversion

from grpo.models.embeddings import embedding_layers
from grpo.models.quantization import dequantized_shape
from grpo.models.weights import Named, Weights, whole_shape

_ADAPTERS_OWN = re.compile(r"\.(lora_|trainable_tokens_)")
_QUANTIZATION_STATE = re.compile(r"\.(weight\..+|SCB|weight_format)$")
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")


class Export:
    """A policy's weights as a Hugging Face checkpoint has them, without any adapter's factors and rows.

    A module that the adapter trains whole is there as trained. A quantised policy needs `DequantizedWeights`.
    A tied head is left out, as in a checkpoint, unless `with_tied_head`.
    """

    def __init__(self, weights: Weights, with_tied_head: bool = False) -> None:
        self._weights = weights
        self._model = weights.policy.language_model
        self._with_tied_head = with_tied_head

    def pieces(self) -> Iterator[Named]:
        """The weights, a few at a time."""
        return map(self._as_in_checkpoint, self._weights.pieces(self._named()))

    def outline(self) -> Named:
        """What the pieces must add up to, as tensors without data."""
        unpacked = {layer.weight: dequantized_shape(layer) for layer in self._weights.policy.quantized}
        empty = {
            name: torch.empty(unpacked.get(weight) or whole_shape(weight), dtype=weight.dtype, device="meta")
            for name, weight in self._named().items()
        }
        return self._as_in_checkpoint(empty)

    def _named(self) -> Named:
        policy = self._weights.policy
        trained_copy = f".modules_to_save.{policy.model.active_adapter}." if policy.model is not self._model else None
        weights = {}
        for name, weight in self._model.state_dict(keep_vars=True).items():
            if _ADAPTERS_OWN.search(name) or (policy.quantized and _QUANTIZATION_STATE.search(name)):
                continue
            if trained_copy and trained_copy in name:  # it comes after the original, and replaces it
                weights[name.replace(trained_copy, ".")] = weight
            elif ".modules_to_save." not in name:
                weights[_WRAPPERS.sub("", name)] = weight
        embeddings, *heads = (f"{path}.weight" for path in embedding_layers(self._model))
        for head in [] if self._with_tied_head else heads:
            if weights.get(head) is weights.get(embeddings):
                weights.pop(head, None)
        return weights

    def _as_in_checkpoint(self, weights: Named) -> Named:
        return revert_weight_conversion(self._model, weights)
