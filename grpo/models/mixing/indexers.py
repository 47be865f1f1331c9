"""Leads the layers of sparse attention to the pass that they are in.

A model's own indexer would score all pairs of tokens in the row, and its attention would mask them. Here the indexer
stops at its queries and keys. The attention layer hands those on in place of its choice, which the pass then makes.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from grpo.models.attention.selection import Index
from grpo.models.mixing.interface import current_mixing
from grpo.models.mixing.rebinding import module_names, names_called, rebound_forward
from grpo.models.mixing.recurrences import Window


def is_indexer(layer: nn.Module) -> bool:
    """Whether it is an indexer of a known kind: DeepSeek's, of tokens, or Qwen's, of groups."""
    names = names_called(layer)
    return {"select_indexer_tokens", "index_topk"} <= names or {"prepare_compression_groups", "token_budget"} <= names


def takes_index(layer: nn.Module) -> bool:
    """Whether it is an attention layer that reads the keys which an indexer chose."""
    return "build_attention_mask_from_topk" in names_called(layer)


def sparse_forward(layer: nn.Module) -> Callable[..., Any]:
    """The forward function for either of those."""
    layer_type: type = type(layer)
    return partial(_index if is_indexer(layer) else _without_selection(layer_type), layer)


@torch.no_grad()
def _index(indexer: Any, hidden_states: Tensor, **keywords: Any) -> Index:
    indexer_type: type = type(indexer)
    try:
        with _StoppingAtScores():
            _without_selection(indexer_type)(indexer, hidden_states, **keywords)
    except _Scoring as scoring:
        query, key = scoring.args
    else:
        raise NotImplementedError("its indexer scores keys in an unknown way")
    query = query[0]
    key = key[0, 0].T[:, None].to(hidden_states.dtype)
    if hasattr(indexer, "token_budget"):
        return Index(query, query.new_ones(query.shape[:2]), key, indexer.token_budget, indexer.compress_ratio)
    weights = indexer.weights_proj(hidden_states.to(indexer.weights_proj.weight.dtype))[0].float()
    return Index(query, weights, key, indexer.index_topk, group_size=1)


@cache
def _without_selection(layer_type: Any) -> Callable[..., Any]:
    ours = {"prepare_compression_groups": _groups, "build_attention_mask_from_topk": lambda *_, **__: None}
    return rebound_forward(layer_type, module_names(layer_type) | ours)


def _groups(states: Tensor, _mask: Tensor, group_size: int, **_: Any) -> tuple[Tensor, None]:
    """[1, tokens, group_size, D], the group that would end at each token."""
    return current_mixing.get().recur(Window(group_size), states[0])[None], None


class _Scoring(Exception):
    """An indexer has come to the product of its queries and keys, which are the arguments."""


class _StoppingAtScores(TorchFunctionMode):
    """Raises `_Scoring` at the first call of `torch.matmul`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.matmul:
            raise _Scoring(*args)
        return func(*args, **(kwargs or {}))
