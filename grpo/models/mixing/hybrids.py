"""Leads a hybrid's own layers to the recurrence of the pass that they are in."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from grpo.models.mixing.interface import current_mixing
from grpo.models.mixing.rebinding import module_names, names_called, pytorch_form, rebound, rebound_forward
from grpo.models.mixing.recurrences import Convolution, GatedDelta, Kernel, StateSpace, Window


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


def is_recurrent(layer: nn.Module) -> bool:
    """Whether it calls a convolution or a recurrence of a known kind."""
    return bool(_NAMES & names_called(layer))


def recurrent_forward(layer: nn.Module, uses_packages: bool) -> Callable[..., Any]:
    """The forward function with which such a layer mixes tokens as the current pass does, or as its own outside one.

    Without `uses_packages` it runs on transformers' PyTorch forms, even where a package of kernels is installed.
    """
    layer_type: type = type(layer)
    return partial(_recurrent_forward(layer_type, uses_packages), layer)


def kernel_packages(layers: Sequence[nn.Module]) -> dict[str, bool]:
    """The packages that have GPU kernels for these layers, by their names for pip, and whether each is installed."""
    names = {name for layer_type in set(map(type, layers)) for name in module_names(layer_type)}
    return {_NAMES_FOR_PIP[kind.package]: bool(find_spec(kind.package)) for kind in _KINDS if kind.scan in names}


def is_ngram_embedding(layer: nn.Module) -> bool:
    """Whether it is Qwen4's embedding of each token's last few ids."""
    return {"ngram_embedding", "ngram_size"} <= names_called(layer)


def embed_ngrams(layer: Any, input_ids: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    """Such a layer's result, from each token's last ids as a sequence of their own. EOS stands before the first."""
    eos = layer.eos_token_id
    ngrams = current_mixing.get().recur(Window(layer.ngram_size), input_ids.T - eos)[..., 0] + eos
    return type(layer).forward(layer, ngrams, *arguments, **keywords)[None, :, -1]


@cache
def _recurrent_forward(layer_type: Any, uses_packages: bool) -> Callable[..., Any]:
    names = module_names(layer_type)
    for name in names.keys() & _BETWEEN:
        names[name] = rebound(pytorch_form(names[name]), names)
    for kind in _KINDS:
        if kind.scan not in names:
            continue
        if uses_packages and find_spec(kind.package):
            kernels = _Kernels(names[kind.scan], names.get(kind.step or ""))
        else:
            kernels = _Kernels(pytorch_form(names[kind.scan]), step=None)
        names[kind.scan] = partial(_mix, kind, kernels)
    return rebound_forward(layer_type, names)


def _mix(kind: _Kind, kernels: _Kernels, *arguments: Any, **keywords: Any) -> Any:
    if current_mixing.get(None) is None:
        return kernels.scan(*arguments, **keywords)
    return kind.ours(kernels, *arguments, **keywords)
