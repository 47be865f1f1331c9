"""Runs a policy in fp32 whatever the precision of its weights, for checks in which rounding would hide a fault."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from grpo.models.packing import MicroBatch
from grpo.models.policy import Policy

_HALF = (torch.bfloat16, torch.float16)
_BLOCK_ELEMENTS = 2**23


def fp32_logprobs(policy: Policy, batch: MicroBatch) -> Tensor:
    with torch.no_grad(), computing_in_fp32(policy):
        return policy.probed(batch)


@contextmanager
def computing_in_fp32(policy: Policy) -> Iterator[None]:
    """A block whose passes are in fp32. No copy of the weights is kept."""
    own = policy.compute_dtype
    policy.compute_dtype = torch.float32
    try:
        with _Widening():
            yield
    finally:
        policy.compute_dtype = own


class _Widening(TorchFunctionMode):
    """Casts each weight to fp32 for the one operation that reads it. Element-wise operations do so by themselves."""

    _PRODUCTS = ("linear", "addmm", "matmul", "bmm", "einsum", "_grouped_mm", "conv1d", "conv2d", "conv3d")
    _OPERATIONS = frozenset([*_PRODUCTS, "layer_norm", "rms_norm"])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "linear" and not kwargs and _is_large_half_matrix(args[1]):
            return _linear_by_blocks(*args)
        if name in self._OPERATIONS:
            args, kwargs = tree_map_only(Tensor, _widened, (args, kwargs))
        result = func(*args, **(kwargs or {}))
        if name == "embedding":  # its table may take gigabytes
            return _widened(result)
        if name == "to" and args[0].dtype == torch.float32 and result.dtype in _HALF:
            return args[0].to(result.device)  # Idefics3 would round an image's features to its weights' dtype
        return result


def _is_large_half_matrix(weight: Tensor) -> bool:
    return weight.ndim == 2 and weight.dtype in _HALF and weight.numel() > _BLOCK_ELEMENTS


def _linear_by_blocks(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """In fp32, a head may take gigabytes."""
    blocks = weight.split(max(1, _BLOCK_ELEMENTS // weight.shape[1]))
    outputs = torch.cat([torch.nn.functional.linear(inputs.float(), block.float()) for block in blocks], dim=-1)
    return outputs if bias is None else outputs + bias


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _HALF else tensor
