"""Replaces the forward functions of a model's modules for the length of a block, and leaves the model as it was."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

Forwards = Mapping[nn.Module, Callable[..., Any]]


@contextmanager
def replaced(forwards: Forwards) -> Iterator[None]:
    """A block in which each of these modules runs the given function as its `forward`."""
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


def is_replaced(module: nn.Module) -> bool:
    """Whether it has a `forward` other than its class's, from us or from another library."""
    return "forward" in vars(module)


def checkpointed_layers(model: nn.Module) -> Forwards:
    """Forward functions that recompute each decoder layer in the backward pass (activation checkpointing).

    Transformers' own switch works only in training mode, which would turn dropout on.
    """
    layers = (module for module in model.modules() if isinstance(module, GradientCheckpointingLayer))
    return {layer: partial(_checkpointed, layer.forward) for layer in layers}


def _checkpointed(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """The layer is recomputed after its pass has ended, and on a GPU in another thread, so it keeps its context."""
    return checkpoint(copy_context().run, forward, *arguments, use_reentrant=False, **keywords)
