"""`torch.compile` for small functions of tokens, so that each compiles once whatever the number of tokens."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

Function = Callable[..., Any]
Compiler = Callable[[Function], Function]

# A process has a variant for each model, precision and layout that it runs.
_MOST_VARIANTS = 1024


def eager(function: Function) -> Function:
    """The `Compiler` that leaves a function as it is."""
    return function


@cache
def compiled(function: Function) -> Function:
    """The `Compiler` that compiles. Only a change in tensors' first dimensions does not compile the function again."""
    options: dict[str, Any] = {"online_softmax": False}  # for short rows it turns itself off, with a warning
    optimized = torch.compile(function, fullgraph=True, dynamic=False, options=options)

    def call(*arguments: Any) -> Any:
        arguments = tuple(map(_standing_alone, arguments))
        for leaf in tree_leaves(arguments):
            if isinstance(leaf, torch.Tensor):
                torch._dynamo.maybe_mark_dynamic(leaf, 0)
        with torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS, accumulated_recompile_limit=_MOST_VARIANTS):
            return optimized(*arguments)

    return call


def _standing_alone(argument: Any) -> Any:
    """Detaches a tensor that needs no gradient, so that it causes no new compilation.

    The compiler tells tensors apart by what they are views of, and by `requires_grad` even with gradients off.
    """
    if isinstance(argument, torch.Tensor) and not (argument.requires_grad and torch.is_grad_enabled()):
        return argument.detach()
    return argument
