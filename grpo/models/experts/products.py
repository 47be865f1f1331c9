"""Matrix products in which each row is multiplied by the matrix of its own expert."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn

# Views a parameter as [experts, outputs, inputs], without a copy.
AsStack = Callable[[Tensor], Tensor]

_ALIGNMENT = 16  # bytes: what `grouped_mm` wants of addresses and strides
_is_decoding = ContextVar("is_decoding", default=False)


class Dispatch(Protocol):
    """One layer's tokens, copied into rows that are in order of expert."""

    tokens: Tensor  # [rows]: the token of each row
    experts: Tensor  # [rows]: the expert of each row
    places: Tensor  # [tokens, choices]: the row of each choice

    def product(self, rows: Tensor, weight: Tensor, as_stack: AsStack) -> Tensor:
        """[rows, inputs] to [rows, outputs], in the dtype of `rows`."""


@contextmanager
def decoding_step() -> Iterator[None]:
    """A block in which no dispatch makes the host wait for a GPU, so that a CUDA graph can record it."""
    token = _is_decoding.set(True)
    try:
        yield
    finally:
        _is_decoding.reset(token)


def dispatch(choices: Tensor, expert_count: int, dtype: torch.dtype) -> Dispatch:
    """The dispatch of [tokens, choices] experts."""
    if _is_decoding.get() and choices.is_cuda and not _has_grouped_kernel(choices.device, dtype):
        return DenseDispatch(choices, expert_count)
    return GroupedDispatch(choices, expert_count)


class GroupedDispatch:
    """A row for each choice, and one grouped product for all the experts."""

    def __init__(self, choices: Tensor, expert_count: int) -> None:
        self.experts, order = choices.flatten().sort(stable=True)
        self.tokens = order // choices.shape[1]
        rows = torch.arange(len(order), device=order.device)
        self.places = torch.empty_like(order).scatter_(0, order, rows).view(choices.shape)
        every_expert = torch.arange(expert_count, device=order.device)
        self._ends = torch.searchsorted(self.experts, every_expert, right=True, out_int32=True)

    def product(self, rows: Tensor, weight: Tensor, as_stack: AsStack) -> Tensor:
        return _GroupedProduct.apply(rows, weight, as_stack, self._ends)


class DenseDispatch:
    """A row for each token and each expert, chosen or not, so that no shape depends on the choices.

    It suits a decoding step, whose few tokens cost less to multiply than the weights do to read.
    """

    def __init__(self, choices: Tensor, expert_count: int) -> None:
        token_count = len(choices)
        rows = torch.arange(expert_count * token_count, device=choices.device)
        self.tokens = rows % token_count
        self.experts = rows // token_count
        self.places = choices * token_count + rows[:token_count, None]

    def product(self, rows: Tensor, weight: Tensor, as_stack: AsStack) -> Tensor:
        stack = as_stack(weight).to(rows.dtype)
        return torch.bmm(rows.unflatten(0, (len(stack), -1)), stack.mT).flatten(0, 1)


class _GroupedProduct(torch.autograd.Function):
    """`grouped_mm` that keeps the parameter itself for the backward pass.

    Autograd would keep a view or a copy of it, and so under ZeRO-3 every layer's gathered experts.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, as_stack: AsStack, ends: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, ends)
        ctx.weight = weight
        ctx.as_stack = as_stack
        return _grouped_mm(rows, as_stack(weight).to(rows.dtype).mT, ends)

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        rows, ends = ctx.saved_tensors
        stack = ctx.as_stack(ctx.weight)
        d_outputs = d_outputs.contiguous()
        d_rows = None
        d_weight = None
        if ctx.needs_input_grad[0]:
            d_rows = _grouped_mm(d_outputs, stack.to(d_outputs.dtype), ends)
        if ctx.needs_input_grad[1]:
            d_stack = _grouped_mm(d_outputs.T, rows, ends)  # zero for an expert with no rows
            if stack.is_contiguous():
                d_weight = d_stack.reshape(ctx.weight.shape)
            else:
                d_weight = torch.empty_like(ctx.weight)
                ctx.as_stack(d_weight).copy_(d_stack)
        return d_rows, d_weight, None, None


def _grouped_mm(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return nn.functional.grouped_mm(_aligned(left), _aligned(right), offs=ends)


def _aligned(matrices: Tensor) -> Tensor:
    """The same values, in a layout that `grouped_mm` takes. A small LoRA rank, for one, needs gaps between rows."""
    # One row is stored both ways. As a row, CUDA's kernel would want each expert's share of it aligned too.
    is_by_column = matrices.stride(-2) == 1 and (matrices.stride(-1) != 1 or matrices.shape[-2] == 1)
    return _with_aligned_rows(matrices.mT).mT if is_by_column else _with_aligned_rows(matrices)


def _with_aligned_rows(matrices: Tensor) -> Tensor:
    step = _ALIGNMENT // matrices.element_size()
    *outer, inner = matrices.stride()
    width = matrices.shape[-1]
    has_aligned_rows = outer[-1] >= width and not any(stride % step for stride in outer)
    if inner == 1 and has_aligned_rows and matrices.data_ptr() % _ALIGNMENT == 0:
        return matrices
    padded = matrices.new_zeros(*matrices.shape[:-1], width + -width % step)
    return padded[..., :width].copy_(matrices)


@cache
def _has_grouped_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Without one, `grouped_mm` reads the groups' sizes on the host, and launches a product for each."""
    is_hopper_or_blackwell = not torch.version.hip and torch.cuda.get_device_capability(device)[0] in (9, 10)
    return is_hopper_or_blackwell and dtype == torch.bfloat16
