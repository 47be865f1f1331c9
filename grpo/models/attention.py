"""Attention over a token tree, tile by tile: no keys are copied and no T x T matrix or mask exists."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from grpo.models.packing import TokenTree

IMPLEMENTATION = "grpo"
# Finite, so that a row with nothing to see in one tile gives zeros rather than NaN.
MASKED = -1e30


class Attend(Protocol):
    """Called once per layer, in order.

    `query` is [T, kv_heads, queries per kv head, D] and already scaled; `key` and `value` are [T, kv_heads, D].
    The result is shaped like `query`.
    """

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, softcap: float | None
    ) -> Tensor: ...


def _call_attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """What the model's layers call. `attend` reaches them as a keyword of the model's own call."""
    if attention_mask is not None or any(others.get(name) is not None for name in ("s_aux", "position_bias")):
        raise NotImplementedError("its attention has a mask, bias or sinks of its own")
    dtype = attention_dtype(value.device, value.dtype)
    queries, keys, values = (part[0].transpose(0, 1).to(dtype) for part in (query, key, value))
    queries = queries.unflatten(1, (keys.shape[1], -1)) * (query.shape[-1] ** -0.5 if scaling is None else scaling)
    with torch.autocast(value.device.type, enabled=False):
        output = attend(queries, keys, values, sliding_window, softcap)
    return output.flatten(1, 2)[None].to(value.dtype), None


AttentionInterface.register(IMPLEMENTATION, _call_attend)


def attention_dtype(device: torch.device, compute_dtype: torch.dtype) -> torch.dtype:
    """Scores must not be rounded to bf16: Qwen2's are in the hundreds. Only CUDA gives fp32 from bf16 factors."""
    return compute_dtype if device.type == "cuda" else torch.float32


def product(left: Tensor, right: Tensor) -> Tensor:
    """A batched matrix product in fp32, of factors in the precision of `right`."""
    if right.dtype == torch.float32:
        return left @ right
    flat = torch.bmm(left.flatten(0, -3).to(right.dtype), right.flatten(0, -3), out_dtype=torch.float32)
    return flat.unflatten(0, left.shape[:-2])


def capped(scores: Tensor, softcap: float | None) -> Tensor:
    return scores if softcap is None else torch.tanh(scores / softcap) * softcap


@dataclass(frozen=True)
class _Tile:
    queries: slice
    keys: slice
    hidden: Tensor | None  # [queries, 1, keys]; None where every query sees every key


class TreeAttention:
    """An `Attend` for one tree. The first `known` tokens have keys and values but no queries."""

    def __init__(self, tree: TokenTree, device: torch.device, known: int = 0) -> None:
        self._tree, self._device, self._known = tree, device, known
        self._tiles: dict[int | None, list[_Tile]] = {}
        # A CPU wants tiles that fit its cache, and a GPU few kernel launches.
        self._side = 256 if device.type == "cpu" else 2048

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, softcap: float | None) -> Tensor:
        if window not in self._tiles:
            self._tiles[window] = list(self._plan(window or len(self._tree.ids)))
        by_head = (part.transpose(0, 1).contiguous() for part in (query, key, value))
        return _TiledAttention.apply(*by_head, self._tiles[window], softcap).transpose(0, 1)

    def _plan(self, window: int) -> Iterator[_Tile]:
        positions, ends = self._tree.positions, self._tree.ends
        for keys in self._key_blocks():
            key_index, last = np.arange(keys.start, keys.stop), int(ends[keys].max())
            for start in range(max(keys.start, self._known), last, self._side):
                stop = min(start + self._side, last)
                query_index = np.arange(start, stop)[:, None]
                visible = (key_index <= query_index) & (query_index < ends[keys])
                visible &= positions[query_index] - positions[keys] < window
                if visible.any():
                    hidden = None if visible.all() else torch.from_numpy(~visible[:, None]).to(self._device)
                    yield _Tile(slice(start - self._known, stop - self._known), keys, hidden)

    def _key_blocks(self) -> Iterator[slice]:
        """Cuts at the tree's branches, where the set of queries changes, but keeps twigs together."""
        ends = self._tree.ends
        cuts = [0]
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(ends)) + 1).tolist(), len(ends)]):
            if start > cuts[-1] and stop - cuts[-1] > self._side // 2:
                cuts.append(start)
            cuts.extend(range(cuts[-1] + self._side, stop, self._side))
        return (slice(start, stop) for start, stop in pairwise([*cuts, len(ends)]))


class _TiledAttention(torch.autograd.Function):
    """Merges tiles by a running log-sum-exp, and recomputes each for the backward pass.

    Shapes: query [kv_heads, Tq, group, D]; key and value [kv_heads, T, D].
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: list[_Tile], softcap: float | None
    ) -> Tensor:
        peak = query.new_full((*query.shape[:3], 1), MASKED, dtype=torch.float32)
        total = torch.zeros_like(peak)
        output = peak.new_zeros((*query.shape[:3], value.shape[-1]))
        for tile in tiles:
            scores = _hide(capped(_dot(query[:, tile.queries], key[:, tile.keys].mT), softcap), tile)
            new_peak = torch.maximum(peak[:, tile.queries], scores.amax(-1, keepdim=True))
            weights = _exp_(scores.sub_(new_peak))
            fade = _exp_(peak[:, tile.queries] - new_peak)
            total[:, tile.queries].mul_(fade).add_(weights.sum(-1, keepdim=True))
            output[:, tile.queries].mul_(fade).add_(_dot(weights, value[:, tile.keys]))
            peak[:, tile.queries] = new_peak
        output = output.div_(total).to(value.dtype)
        ctx.save_for_backward(query, key, value, output, peak + total.log())
        ctx.tiles, ctx.softcap = tiles, softcap
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        query, key, value, output, log_total = ctx.saved_tensors
        d_output = d_output.contiguous()
        expected = (d_output.float() * output).sum(-1, keepdim=True)
        d_query, d_key, d_value = (torch.zeros_like(part, dtype=torch.float32) for part in (query, key, value))
        for tile in ctx.tiles:
            queries, keys, d_rows = query[:, tile.queries], key[:, tile.keys], d_output[:, tile.queries]
            scores = capped(_dot(queries, keys.mT), ctx.softcap)
            slope = None if ctx.softcap is None else 1 - (scores / ctx.softcap).square()
            weights = _exp_(_hide(scores, tile).sub_(log_total[:, tile.queries]))
            d_value[:, tile.keys].add_(_sum_over_queries(weights, d_rows))
            d_scores = _dot(d_rows, value[:, tile.keys].mT).sub_(expected[:, tile.queries]).mul_(weights)
            if slope is not None:
                d_scores.mul_(slope)
            d_query[:, tile.queries].add_(_dot(d_scores, keys))
            d_key[:, tile.keys].add_(_sum_over_queries(d_scores, queries))
        return d_query.to(query.dtype), d_key.to(key.dtype), d_value.to(value.dtype), None, None


def _dot(rows: Tensor, matrix: Tensor) -> Tensor:
    """[H, Q, G, X] by [H, X, Y], to [H, Q, G, Y]."""
    return product(rows.flatten(1, 2), matrix).unflatten(1, rows.shape[1:3])


def _sum_over_queries(weights: Tensor, rows: Tensor) -> Tensor:
    """[H, Q, G, K] and [H, Q, G, D] to [H, K, D]."""
    return product(weights.flatten(1, 2).mT, rows.flatten(1, 2))


def _exp_(exponents: Tensor) -> Tensor:
    """On a CPU, `exp` is ten times slower where it underflows, as every masked score does, and `exp2` is not."""
    return exponents.mul_(math.log2(math.e)).exp2_()


def _hide(scores: Tensor, tile: _Tile) -> Tensor:
    return scores if tile.hidden is None else scores.masked_fill_(tile.hidden, MASKED)
