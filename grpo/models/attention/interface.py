"""How a model's layers reach our attention: it is registered with transformers, and given to each call."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

IMPLEMENTATION = "grpo"
# Finite, so that a query which sees none of a block's keys gives that block no weight rather than NaN.
MASKED = -1e30


@dataclass(frozen=True)
class AttentionOptions:
    """What one layer does to its scores."""

    scale: float
    window: int | None = None  # how many tokens a query sees, itself included
    softcap: float | None = None


class Attend(Protocol):
    """The attention of one pass, called once for each layer, in order.

    `query` is [queries, heads, D], and the result is shaped like it. `key` and `value` are [tokens, kv_heads, D].
    """

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor: ...


def attention_dtype(device: torch.device, compute_dtype: torch.dtype) -> torch.dtype:
    """The precision of attention's inputs. A CPU's kernels are no faster in bf16, and its products would round scores.

    Scores are fp32 everywhere: Qwen2's are in the hundreds, where bf16 steps by more than their differences.
    """
    return torch.float32 if device.type == "cpu" else compute_dtype


def capped(scores: Tensor, softcap: float | None) -> Tensor:
    """The scores after Gemma 2's soft-cap, if there is one."""
    return scores if softcap is None else torch.tanh(scores / softcap) * softcap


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
    """What the model's layers call, with [1, heads, T, D]. `attend` reaches them as a keyword of the model's call."""
    if attention_mask is not None or any(others.get(name) is not None for name in ("s_aux", "position_bias")):
        raise NotImplementedError("its attention has a mask, bias or sinks of its own")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key, value = (part[0].transpose(0, 1).to(value.dtype) for part in (query, key, value))
    return attend(query, key, value, AttentionOptions(scale, sliding_window, softcap))[None], None


AttentionInterface.register(IMPLEMENTATION, _call_attend)
