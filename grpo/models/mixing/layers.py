"""Leads a hybrid's own layers to the recurrence of the pass that they are in.

Transformers gives every model with one kind of layer the same few functions, under the same names. So a layer's own
`forward` is run with those names bound to ours, and nothing here knows one model from another.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.util import find_spec
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from grpo.models.forwards import Forwards
from grpo.models.mixing.interface import current_mixing
from grpo.models.mixing.recurrences import Convolution, GatedDelta, Kernel, StateSpace


class _Kernels(NamedTuple):
    """The functions that one kind of recurrence runs on."""

    scan: Kernel
    step: Kernel | None


def _convolve(
    kernels: _Kernels,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    convolution = Convolution(kernels.scan, weight, bias, activation, dilation)
    return current_mixing.get().recur(convolution, hidden_states[0].T).T[None]


def _gated_delta(
    kernels: _Kernels,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    rule = GatedDelta(kernels.scan, kernels.step, normalizes=use_qk_l2norm_in_kernel)
    return current_mixing.get().recur(rule, query[0], key[0], value[0], g[0], beta[0])[None], None


def _state_space(
    kernels: _Kernels,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor,
    dt_bias: Tensor,
    dt_limit: Sequence[float] = (0.0, torch.inf),
    **_: Any,
) -> Tensor:
    time_step = nn.functional.softplus(dt[0].float() + dt_bias).clamp(*dt_limit)
    model = StateSpace(kernels.scan, kernels.step, A, D, chunk_size)
    return current_mixing.get().recur(model, hidden_states[0], time_step, B[0], C[0])[None]


class _Kind(NamedTuple):
    """One kind of recurrence, as transformers has it."""

    scan: str  # the function that a pass with no cache calls
    step: str | None  # the one for decoding
    ours: Callable[..., Any]  # takes the place of `scan`
    package: str  # has its kernels for a GPU


_KINDS = (
    _Kind("causal_conv1d_fn", None, _convolve, "causal_conv1d"),
    _Kind("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule", _gated_delta, "fla"),
    _Kind("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention", _gated_delta, "fla"),
    _Kind("mamba2_chunk_scan", "mamba2_selective_state_update", _state_space, "mamba_ssm"),
)
_NAMES_FOR_PIP = {"causal_conv1d": "causal-conv1d", "fla": "flash-linear-attention", "mamba_ssm": "mamba-ssm"}
# Functions that stand between a layer and those above.
_BETWEEN = ("causal_conv1d_forward", "mamba2_scan_forward")
_NAMES = {*_BETWEEN, *(kind.scan for kind in _KINDS)}


def recurrent_layers(model: nn.Module) -> list[nn.Module]:
    """The model's layers that call a convolution or a recurrence of a known kind."""
    return [layer for layer in model.modules() if _NAMES & _names_called(type(layer))]


def recurrent_forwards(layers: Sequence[nn.Module], uses_packages: bool) -> Forwards:
    """Forward functions with which these layers mix tokens as the current pass does, or as their own if there is none.

    Without `uses_packages` they run on transformers' PyTorch forms, even where a package of kernels is installed.
    """
    return {layer: partial(_rebound_forward(_own_forward(type(layer)), uses_packages), layer) for layer in layers}


def kernel_packages(layers: Sequence[nn.Module]) -> dict[str, bool]:
    """The packages that have GPU kernels for these layers, by their names for pip, and whether each is installed."""
    names = {name for layer in layers for name in _own_forward(type(layer)).__globals__}
    return {_NAMES_FOR_PIP[kind.package]: bool(find_spec(kind.package)) for kind in _KINDS if kind.scan in names}


def has_mamba_1(layers: Sequence[nn.Module]) -> bool:
    """Whether any has the first Mamba's scan, which cannot start from a state."""
    return any({"mamba_scan_forward", "mamba_selective_scan"} & _names_called(type(layer)) for layer in layers)


def _own_forward(layer_type: type[nn.Module]) -> Any:
    return inspect.unwrap(layer_type.forward)


def _names_called(layer_type: type[nn.Module]) -> set[str]:
    code = getattr(_own_forward(layer_type), "__code__", None)
    return set(code.co_names) if code else set()


@cache
def _rebound_forward(forward: Any, uses_packages: bool) -> Callable[..., Any]:
    """A layer's own `forward`, over a copy of its module's names. Transformers itself is left as it was."""
    names = dict(forward.__globals__)
    for name in names.keys() & _BETWEEN:
        names[name] = _rebound(_pytorch_form(names[name]), names)
    for kind in _KINDS:
        if kind.scan not in names:
            continue
        if uses_packages and find_spec(kind.package):
            kernels = _Kernels(names[kind.scan], names.get(kind.step))
        else:
            kernels = _Kernels(_pytorch_form(names[kind.scan]), step=None)
        names[kind.scan] = partial(_mix, kind, kernels)
    return _rebound(forward, names)


def _mix(kind: _Kind, kernels: _Kernels, *arguments: Any, **keywords: Any) -> Any:
    if current_mixing.get(None) is None:
        return kernels.scan(*arguments, **keywords)
    return kind.ours(kernels, *arguments, **keywords)


def _pytorch_form(function: Any) -> Any:
    """The function as transformers wrote it, without the wrappers that choose a package's or the Hub's kernel."""
    if isinstance(function, nn.Module):  # the package `kernels` has made a module of it
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)


def _rebound(function: Any, names: dict[str, Any]) -> Callable[..., Any]:
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
