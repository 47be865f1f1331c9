"""A model's output head, with all that the model does around it, for hidden states that were computed apart."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from grpo.models.forwards import replaced


class Head:
    """Turns hidden states into logits.

    Most heads are one linear layer, which is called alone. Other models transform its input, or scale or cap its
    result. Their logits come from their own `forward`, with the backbone skipped.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        layer = model.get_output_embeddings()
        parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
        self._backbones = [part for part in parts if part is not model and layer not in part.modules()]
        self._is_one_layer: bool | None = None  # found at the first call

    def __call__(self, hidden: Tensor) -> Tensor:
        """[N, hidden] to [N, vocabulary]."""
        if self._is_one_layer is None:
            self._is_one_layer = self._only_calls_layer(like=hidden)
        if self._is_one_layer:
            layer = self._model.get_output_embeddings()
            weight = next(layer.parameters())  # `layer.weight` would have ZeRO-3 gather it for the whole pass
            return layer(hidden.to(weight.dtype) if weight.is_floating_point() else hidden)
        return self._own_logits(hidden)

    def _own_logits(self, hidden: Tensor) -> Tensor:
        def skip(*_: Any, **__: Any) -> BaseModelOutput:
            return _BackboneOutput(last_hidden_state=hidden[None])

        with replaced(dict.fromkeys(self._backbones, skip)):
            one_token = hidden.new_zeros(1, 1, dtype=torch.long)
            return self._model.forward(input_ids=one_token, use_cache=False).logits[0]

    @torch.no_grad()
    def _only_calls_layer(self, like: Tensor) -> bool:
        """Whether the layer's input and its result pass through the model as they are, even where they are large."""
        hidden = _ramp(like.new_empty(1, *like.shape[1:]))
        inputs = []

        def give_ramp(_: Any, arguments: tuple[Tensor, ...], result: Tensor) -> Tensor:
            inputs.append(arguments[0])
            return _ramp(result)

        with self._model.get_output_embeddings().register_forward_hook(give_ramp):
            logits = self._own_logits(hidden)
        is_input_kept = len(inputs) == 1 and torch.equal(inputs[0].flatten(), hidden.flatten())
        return is_input_kept and torch.equal(logits, _ramp(logits))


@dataclass
class _BackboneOutput(BaseModelOutput):
    """What any model's backbone may return: the hidden states, and None for whatever else its model reads."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


def _ramp(like: Tensor) -> Tensor:
    """Whole numbers from -64 to 63, over and over, which every precision holds exactly."""
    return (torch.arange(like.numel(), device=like.device) % 128 - 64).to(like.dtype).view(like.shape)
