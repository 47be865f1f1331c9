"""Attention of a block of queries to a block of keys. Blocks of keys then merge by their log-sum-exp (lse).

Shapes: query [batch, kv_heads, Q, D], with the heads that share keys laid out as further queries; key and value
[batch, kv_heads, K, D]; bias fp32 and broadcast to [batch, kv_heads, Q, K]. The output and the lse are fp32.
"""

import math
from typing import Protocol

import torch
from torch import Tensor

from grpo.models.attention.interface import AttentionOptions, capped


class BlockKernel(Protocol):
    """Computes attention, forwards and backwards, for one block of queries and one block of keys."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the output and the lse."""

    def backward(
        self, d_output: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, merged: "Merged"
    ) -> tuple[Tensor, Tensor, Tensor]:
        """This block's share of the gradients of query, key and value."""


Merged = tuple[Tensor, Tensor]  # the output and the lse over all blocks


def merge_into(merged: Merged, output: Tensor, lse: Tensor) -> None:
    """Merges the output and the lse of one more block of keys into `merged`, in place."""
    total, total_lse = merged
    total.lerp_(output, torch.sigmoid(lse - total_lse)[..., None])
    total_lse.copy_(torch.logaddexp(total_lse, lse))


class MatmulKernel:
    """A `BlockKernel` of plain matrix products, which serves any device, precision and soft-cap."""

    def __init__(self, options: AttentionOptions) -> None:
        self._options = options

    def forward(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        scores = _biased(self._scores(query, key), bias)
        peak = scores.amax(-1, keepdim=True)
        weights = _exp_(scores.sub_(peak))
        total = weights.sum(-1, keepdim=True)
        return _product(weights, value).div_(total), (peak + total.log())[..., 0]

    def backward(
        self, d_output: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, merged: Merged
    ) -> tuple[Tensor, Tensor, Tensor]:
        output, lse = merged
        scale = self._options.scale
        softcap = self._options.softcap
        scores = self._scores(query, key)
        slope = scale if softcap is None else scale * (1 - (scores / softcap).square())
        weights = _exp_(_biased(scores, bias).sub_(lse[..., None]))
        expected = (d_output.float() * output).sum(-1, keepdim=True)
        d_scores = _product(d_output, value.mT).sub_(expected).mul_(weights).mul_(slope)
        return _product(d_scores, key), _product(d_scores.mT, query), _product(weights.mT, d_output)

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        return capped(_product(query, key.mT).mul_(self._options.scale), self._options.softcap)


class CpuFlash:
    """A `BlockKernel` of PyTorch's flash attention for CPUs, which has no soft-cap.

    Autograd would drop the gradient of its lse. Given the merged output and lse, its backward kernel is exact.
    """

    def __init__(self, options: AttentionOptions) -> None:
        self._scale = options.scale

    def forward(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
            query, key, value, attn_mask=bias, scale=self._scale
        )

    def backward(
        self, d_output: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, merged: Merged
    ) -> tuple[Tensor, Tensor, Tensor]:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            d_output, query, key, value, *merged, dropout_p=0.0, is_causal=False, attn_mask=bias, scale=self._scale
        )


def block_kernel(options: AttentionOptions, key: Tensor, value: Tensor, cpu_flash: bool) -> BlockKernel:
    suits_flash = options.softcap is None and key.shape[-1] == value.shape[-1]
    return CpuFlash(options) if cpu_flash and suits_flash else MatmulKernel(options)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """A batched matrix product in fp32, of factors in the precision of `right`."""
    if right.dtype == torch.float32:
        return left @ right
    flat = torch.bmm(left.flatten(0, 1).to(right.dtype), right.flatten(0, 1), out_dtype=torch.float32)
    return flat.unflatten(0, left.shape[:2])


def _biased(scores: Tensor, bias: Tensor | None) -> Tensor:
    return scores if bias is None else scores.add_(bias)


def _exp_(exponents: Tensor) -> Tensor:
    """`exp` in place, by `exp2`. A CPU's `exp` is ten times slower where it underflows, as every masked score does."""
    return exponents.mul_(math.log2(math.e)).exp2_()
