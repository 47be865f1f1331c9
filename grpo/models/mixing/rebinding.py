"""Runs a transformers layer's own code with some of the functions that it calls replaced.

Transformers gives every model with one kind of layer the same few functions, under the same names. So a kind is known
by the names that its code calls, and nothing need tell one model from another. Transformers itself is left as it was.
"""

import inspect
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

from torch import nn

Names = dict[str, Any]


def names_called(layer: nn.Module) -> frozenset[str]:
    """The global names and attributes that the methods of the layer's class use."""
    layer_type: type = type(layer)
    return _names_called(layer_type)


def module_names(layer_type: type[nn.Module]) -> Names:
    """A copy of the global names that the layer's code sees."""
    return dict(inspect.unwrap(layer_type.forward).__globals__)


def rebound_forward(layer_type: type[nn.Module], names: Names) -> Callable[..., Any]:
    """The class's `forward`, which takes the layer first. It and the methods that it calls see `names` as global."""
    methods = {name: rebound(method, names) for name, method in _methods(layer_type).items()}

    def forward(layer: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        return methods["forward"](_Rebound(layer, methods), *arguments, **keywords)

    return forward


def rebound(function: Any, names: Names) -> Callable[..., Any]:
    """A copy of the function that sees `names` as global."""
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def pytorch_form(function: Any) -> Any:
    """The function as transformers wrote it, without the wrappers that choose a package's or the Hub's kernel."""
    if isinstance(function, nn.Module):  # the package `kernels` has made a module of it
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)


class _Rebound:
    """Stands for `self` in a layer's rebound methods: it has the layer's attributes, and those methods."""

    def __init__(self, layer: nn.Module, methods: dict[str, Any]) -> None:
        self.__layer = layer
        self.__methods = methods

    def __getattr__(self, name: str) -> Any:
        return self.__methods[name].__get__(self) if name in self.__methods else getattr(self.__layer, name)


def _methods(layer_type: type) -> dict[str, Any]:
    """The methods of the class that defines `forward`, without their decorators."""
    owner = next(base for base in layer_type.__mro__ if "forward" in vars(base))
    functions = {name: inspect.unwrap(one) for name, one in vars(owner).items() if isinstance(one, FunctionType)}
    return {name: one for name, one in functions.items() if isinstance(one, FunctionType) and name != "__init__"}


@cache
def _names_called(layer_type: type) -> frozenset[str]:
    return frozenset(name for method in _methods(layer_type).values() for name in method.__code__.co_names)
