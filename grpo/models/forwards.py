"""Other ways to run a model's modules, put in place for a block and leaving the model as it was."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

Forwards = Mapping[nn.Module, Callable[..., Any]]


@contextmanager
def replaced(forwards: Forwards) -> Iterator[None]:
    previous = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, own in previous.items():
            vars(module).pop("forward", None)
            if own is not None:
                vars(module)["forward"] = own


def checkpointed_layers(model: nn.Module) -> Forwards:
    """Transformers' own switch works only in training mode, which would turn dropout on."""
    layers = (module for module in model.modules() if isinstance(module, GradientCheckpointingLayer))
    return {layer: partial(checkpoint, layer.forward, use_reentrant=False) for layer in layers}
