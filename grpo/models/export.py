"""A policy's weights under the names of its checkpoint, which other programs load and transformers may have changed."""

from collections.abc import Iterator

from transformers.core_model_loading import revert_weight_conversion

from grpo.models.weights import Named, Weights, whole_shape


class Export:
    """A policy's weights as a Hugging Face checkpoint has them, without any adapter.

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
        empty = {name: weight.new_empty(whole_shape(weight), device="meta") for name, weight in self._named().items()}
        return self._as_in_checkpoint(empty)

    def _named(self) -> Named:
        weights = self._model.state_dict(keep_vars=True)
        head = self._model.get_output_embeddings()
        if head.weight is self._model.get_input_embeddings().weight and not self._with_tied_head:
            path = next(name for name, module in self._model.named_modules() if module is head)
            weights.pop(f"{path}.weight", None)
        return {name.replace(".base_layer", ""): weight for name, weight in weights.items() if ".lora_" not in name}

    def _as_in_checkpoint(self, weights: Named) -> Named:
        return revert_weight_conversion(self._model, weights)
