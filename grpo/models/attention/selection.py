"""Sparse attention's choice of keys, as in DeepSeek-V3.2 and Qwen4: a small indexer scores them, and the best are read.

The choice is among groups of adjacent positions, which are single tokens in most models. It has no gradient.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grpo.models.packing import TokenTree
from grpo.models.transfers import upload

_QUERIES_AT_ONCE = 256  # each has a score for every head and group


@dataclass(frozen=True, eq=False)
class Index:
    """What one indexer makes of each token."""

    query: Tensor  # [queries, heads, D]
    weights: Tensor  # [queries, heads], of each head's score
    key: Tensor  # [tokens, 1, D], of the group that would end at each token
    budget: int  # how many tokens a query reads, besides those of its own unfinished group
    group_size: int

    def choose(self, queries: Tensor, positions: Tensor, keys: Tensor) -> Tensor:
        """[queries, groups + 1], the groups that these queries read. `keys` is [groups, D], or that for each query."""
        scores = (self.query[queries].float() @ keys.float().mT).relu_()
        scores = (self.weights[queries, None] @ scores)[:, 0]
        groups = torch.arange(scores.shape[1] + 1, device=scores.device)
        whole_groups = (positions[:, None] + 1) // self.group_size
        scores.masked_fill_(groups[:-1] >= whole_groups, -torch.inf)
        best = scores.topk(min(self.budget // self.group_size, scores.shape[1])).indices
        return (groups == whole_groups).scatter_(1, best, True)


def choose_in_tree(index: Index, tree: TokenTree, queries: NDArray[np.int64]) -> Tensor:
    """[queries, groups], the groups that each query reads on its own path. The index has every token's key."""
    device = index.key.device
    size = index.group_size
    chosen = torch.zeros(len(queries), max(map(len, tree.paths)) // size + 1, dtype=torch.bool, device=device)
    is_waiting = np.isin(np.arange(len(tree.ids)), queries)
    for path in tree.paths:
        positions = np.flatnonzero(is_waiting[path])
        is_waiting[path] = False
        keys = index.key[upload(path[size - 1 :: size], device), 0]
        for start in range(0, len(positions), _QUERIES_AT_ONCE):
            own = positions[start : start + _QUERIES_AT_ONCE]
            rows = upload(np.searchsorted(queries, path[own]), device)
            chosen[rows, : len(keys) + 1] = index.choose(rows, upload(own, device), keys)
    return chosen
