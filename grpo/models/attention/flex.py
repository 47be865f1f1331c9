"""Attention over a token tree in one fused kernel: PyTorch's flex attention, compiled, for CUDA."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from grpo.models.attention.interface import AttentionOptions, capped
from grpo.models.compiler import compiled
from grpo.models.packing import TokenTree
from grpo.models.transfers import upload

BLOCK = 128
NARROWEST_HEAD = 16
_NO_WINDOW = 2**30


class TreeMask(NamedTuple):
    """Which keys each query sees, over queries and keys padded to whole blocks."""

    query_tokens: Tensor  # [Q], each query's place in the tree
    query_positions: Tensor  # [Q]
    key_starts: Tensor  # [K], the first place that sees a key
    key_ends: Tensor  # [K], the place past a key's descendants
    key_horizons: Tensor  # [K], the first position whose window has left the key behind
    # In the order of BlockMask's arguments: for each query block its key blocks, partly and wholly seen; then reversed.
    block_lists: list[Tensor]


class FlexAttention:
    """An `Attend` for one tree. `queries` are the tokens that have a query, in order."""

    def __init__(self, tree: TokenTree, queries: NDArray[np.int64], device: torch.device) -> None:
        self._tree = tree
        self._queries = queries
        self._device = device
        self._masks: dict[int | None, TreeMask] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if options.window not in self._masks:
            self._masks[options.window] = tree_mask(self._tree, self._queries, options.window, self._device)
        mask = self._masks[options.window]
        for lists in mask.block_lists[1::2]:
            torch._dynamo.maybe_mark_dynamic(lists, 1)
        padded = [_padded(part) for part in (query, key, value)]
        output = compiled(_attend)(*padded, mask, options.scale, options.softcap, options.sinks)
        return output[: len(query)]


def tree_mask(tree: TokenTree, queries: NDArray[np.int64], window: int | None, device: torch.device) -> TreeMask:
    """The mask of a tree. Each pair of blocks is judged by their extremes, so that no T x T matrix exists."""
    # A padding query repeats the last, so that it sees something. A padding key has no descendants.
    tokens = np.pad(queries, (0, _padding(len(queries))), "edge")
    positions = tree.positions[tokens]
    starts = np.pad(tree.starts(window), (0, _padding(len(tree.ends))), "edge")
    ends = np.pad(tree.ends, (0, _padding(len(tree.ends))))
    horizons = np.pad(tree.positions + (window or _NO_WINDOW), (0, _padding(len(tree.ends))))

    first_token, last_token = (extreme[:, None] for extreme in _extremes(tokens))
    lowest, highest = (extreme[:, None] for extreme in _extremes(positions))
    first_start, last_start = _extremes(starts)
    first_end, last_end = _extremes(ends)
    nearest, furthest = _extremes(horizons)
    some = (first_start <= last_token) & (first_token < last_end) & (lowest < furthest)
    whole = (last_start <= first_token) & (last_token < first_end) & (highest < nearest)
    partial = some & ~whole

    def on_device(array: NDArray[np.int64]) -> Tensor:
        return upload(np.ascontiguousarray(array, np.int32), device)

    block_lists = []
    for blocks in (partial, whole, partial.T, whole.T):
        block_lists += [on_device(blocks.sum(1)), on_device(np.argsort(~blocks, axis=1, kind="stable"))]
    return TreeMask(
        query_tokens=on_device(tokens),
        query_positions=on_device(positions),
        key_starts=on_device(starts),
        key_ends=on_device(ends),
        key_horizons=on_device(horizons),
        block_lists=block_lists,
    )


def block_mask(mask: TreeMask, queries: int, keys: int) -> BlockMask:
    """The mask as flex attention takes it, for this many padded queries and keys."""

    def is_visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        token = mask.query_tokens[query]
        is_on_path = (mask.key_starts[key] <= token) & (token < mask.key_ends[key])
        return is_on_path & (mask.query_positions[query] < mask.key_horizons[key])

    block_lists = [lists[None, None] for lists in mask.block_lists]
    return BlockMask((queries, keys), *block_lists, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=is_visible)  # type: ignore


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: TreeMask, scale: float, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    def cap(score: Tensor, _batch: Tensor, _head: Tensor, _query: Tensor, _key: Tensor) -> Tensor:
        return capped(score, softcap)

    # The heads that share keys go in the batch. As grouped heads, one multiprocessor would sum the gradient of a
    # prompt's keys over all of them and all its responses, while the others wait.
    kv_heads = key.shape[1]
    group = query.shape[1] // kv_heads
    output, extra = flex_attention(  # type: ignore[call-overload]
        query.unflatten(1, (kv_heads, group)).permute(2, 1, 0, 3),  # [group, kv_heads, Q, D]
        key.transpose(0, 1).expand(group, -1, -1, -1),
        value.transpose(0, 1).expand(group, -1, -1, -1),
        score_mod=cap if softcap else None,
        block_mask=block_mask(mask, len(query), len(key)),
        scale=scale,
        kernel_options={"BACKEND": "TRITON", "IS_DIVISIBLE": True},
        return_aux=AuxRequest(lse=sinks is not None),
    )
    if sinks is not None:  # a sink takes its share of the weight from the keys
        shares = torch.sigmoid(extra.lse - sinks.view(kv_heads, group).T[..., None])
        output = (output * shares[..., None]).to(output.dtype)
    return output.permute(2, 1, 0, 3).flatten(1, 2)


def _extremes(values: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The least and the greatest value in each block."""
    blocks = values.reshape(-1, BLOCK)
    return blocks.min(1), blocks.max(1)


def _padding(length: int) -> int:
    """The tokens to add to get whole blocks, and at least two: the compiler would make another kernel for one."""
    return max(-length % BLOCK, 2 * BLOCK - length)


def _padded(tensor: Tensor) -> Tensor:
    return torch.cat([tensor, tensor.new_zeros(_padding(len(tensor)), *tensor.shape[1:])]).contiguous()
