"""What every form of attention is given, and gives."""

from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from grpo.models.attention.selection import Index

# Finite, so that a query which sees none of a block's keys gives that block no weight rather than NaN.
MASKED = -1e30


@dataclass(frozen=True)
class AttentionOptions:
    """What one layer does to its scores."""

    scale: float
    window: int | None = None  # how many tokens a query sees, itself included
    softcap: float | None = None
    sinks: Tensor | None = field(default=None, compare=False)  # [heads], the score of a key whose value is zero
    keys_from: int | None = None  # the earlier layer whose keys and values it reads, among those that make their own
    index: Index | None = None  # by which sparse attention chooses its keys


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
