"""Attention over a token tree, tile by tile: no keys are copied and no T x T matrix or mask exists."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grpo.models.attention.blocks import BlockKernel, block_kernel, merge_into
from grpo.models.attention.interface import MASKED, AttentionOptions, attention_dtype
from grpo.models.attention.selection import Index, choose_in_tree
from grpo.models.packing import TokenTree
from grpo.models.transfers import upload


@dataclass(frozen=True)
class _Tile:
    """A block of queries and a block of keys, of which some query sees some key."""

    rows: slice  # of the queries, with a row for each head that shares the keys
    keys: slice
    is_masked: Tensor | None  # [queries, keys]; None where every query sees every key

    def bias(self) -> Tensor | None:
        if self.is_masked is None:
            return None
        heads = (self.rows.stop - self.rows.start) // len(self.is_masked)
        return (self.is_masked * MASKED)[:, None].expand(-1, heads, -1).flatten(0, 1)


class TiledAttention:
    """An `Attend` for one tree. `queries` are the tokens that have a query, in order."""

    def __init__(self, tree: TokenTree, queries: NDArray[np.int64], device: torch.device, cpu_flash: bool) -> None:
        self._tree = tree
        self._queries = queries
        self._device = device
        self._cpu_flash = cpu_flash
        self._tiles: dict[tuple[int | None, int], list[_Tile]] = {}
        # A CPU wants tiles that fit its cache, and a GPU few kernel launches.
        self._side = 256 if device.type == "cpu" else 2048

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        kv_heads = key.shape[1]
        group = query.shape[1] // kv_heads
        if (options.window, group) not in self._tiles:
            self._tiles[options.window, group] = list(self._plan(options.window, group))
        tiles = self._tiles[options.window, group]
        if options.index and self._tree.positions.max() >= options.index.budget:
            tiles = list(self._sparse(tiles, options.index, group))
        kernel = block_kernel(options, key, value, self._cpu_flash)
        rows = query.unflatten(1, (kv_heads, group)).transpose(0, 1).flatten(1, 2)
        sinks = None if options.sinks is None else options.sinks.float().view(1, kv_heads, group).tile(len(query))
        output = _Attention.apply(
            rows[None], key.transpose(0, 1)[None], value.transpose(0, 1)[None], sinks, tiles, kernel
        )
        return output[0].unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)

    def _sparse(self, tiles: list[_Tile], index: Index, group: int) -> Iterator[_Tile]:
        """The tiles, with the keys that the index does not choose masked too."""
        is_left_out = ~choose_in_tree(index, self._tree, self._queries)
        key_groups = upload(self._tree.positions // index.group_size, self._device)
        for tile in tiles:
            is_masked = is_left_out[tile.rows.start // group : tile.rows.stop // group, key_groups[tile.keys]]
            yield _Tile(tile.rows, tile.keys, is_masked if tile.is_masked is None else is_masked | tile.is_masked)

    def _plan(self, window: int | None, group: int) -> Iterator[_Tile]:
        """The tiles for layers with this sliding window, in which `group` query heads share each key head."""
        positions = self._tree.positions
        all_starts = self._tree.starts(window)
        for keys in self._key_blocks():
            starts = all_starts[keys]
            ends = self._tree.ends[keys]
            for start, stop in self._query_blocks(keys, first=starts.min()):
                queries = self._queries[start:stop, None]
                visible = (starts <= queries) & (queries < ends)
                if window:
                    visible &= positions[queries] - positions[keys] < window
                if visible.any():
                    is_masked = None if visible.all() else upload(~visible, self._device)
                    yield _Tile(slice(start * group, stop * group), keys, is_masked)

    def _key_blocks(self) -> Iterator[slice]:
        """Cuts the keys at the tree's branches, where the set of queries changes, but keeps short branches together."""
        ends = self._tree.ends
        cuts = [0]
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(ends)) + 1).tolist(), len(ends)]):
            if start > cuts[-1] and stop - cuts[-1] > self._side // 3:
                cuts.append(start)
            cuts.extend(range(cuts[-1] + self._side, stop, self._side))
        return (slice(start, stop) for start, stop in pairwise([*cuts, len(ends)]))

    def _query_blocks(self, keys: slice, first: int) -> Iterator[tuple[int, int]]:
        """The query ranges that may see these keys: their own tokens, then descendants, which seldom need a mask."""
        bounds = [first, keys.stop, self._tree.ends[keys].max()]
        own, descendants, stop = np.searchsorted(self._queries, bounds).tolist()
        cuts = {own, *range(descendants, stop, self._side), stop}
        return pairwise(sorted(cuts))


class _Attention(torch.autograd.Function):
    """Merges the tiles, and recomputes each for the backward pass. The shapes are a `BlockKernel`'s.

    A sink is a first tile, whose output is zero and whose lse is the sink's score.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        tiles: list[_Tile],
        kernel: BlockKernel,
    ) -> Tensor:
        inputs = query, key, value
        query, key, value = _for_kernel(*inputs)
        output = query.new_zeros((*query.shape[:3], value.shape[3]), dtype=torch.float32)
        lse = output.new_full(query.shape[:3], MASKED) if sinks is None else sinks.clone()
        for tile in tiles:
            own = kernel.forward(query[:, :, tile.rows], key[:, :, tile.keys], value[:, :, tile.keys], tile.bias())
            merge_into((output[:, :, tile.rows], lse[:, :, tile.rows]), *own)
        output = output.to(inputs[0].dtype)
        ctx.save_for_backward(*inputs, output, lse, sinks)
        ctx.tiles = tiles
        ctx.kernel = kernel
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        *saved, lse, sinks = ctx.saved_tensors
        query, key, value, output, d_rows = _for_kernel(*saved, d_output)
        totals = [torch.zeros_like(part, dtype=torch.float32) for part in (query, key, value)]
        for tile in ctx.tiles:
            rows = np.s_[:, :, tile.rows]
            keys = np.s_[:, :, tile.keys]
            merged = output[rows], lse[rows]
            shares = ctx.kernel.backward(d_rows[rows], query[rows], key[keys], value[keys], tile.bias(), merged)
            for total, place, share in zip(totals, (rows, keys, keys), shares, strict=True):
                total[place].add_(share)
        d_sinks = None if sinks is None else -(sinks - lse).exp() * (d_rows.float() * output).sum(-1)
        return *(total.to(d_output.dtype) for total in totals), d_sinks, None, None


def _for_kernel(*tensors: Tensor) -> list[Tensor]:
    return [tensor.to(attention_dtype(tensor.device, tensor.dtype)).contiguous() for tensor in tensors]
