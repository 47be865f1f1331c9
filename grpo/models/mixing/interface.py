"""How a model's layers reach the attention and the recurrence of the pass that they are in."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol
from weakref import ref

import torch
from torch import Tensor
from transformers import AttentionInterface

from grpo.models.attention.interface import Attend, AttentionOptions
from grpo.models.attention.selection import Index

IMPLEMENTATION = "grpo"


class Recurrence(Protocol):
    """One layer's rule for carrying a state from each token to the next. Its inputs have an entry for each token."""

    def empty_state(self, inputs: Sequence[Tensor]) -> Tensor:
        """The state of one sequence before its first token. The inputs are [tokens, ...]."""

    def scan(self, inputs: Sequence[Tensor], state: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs of a batch of sequences, and their last states. The inputs are [batch, L, ...], zero-padded."""

    def step(self, inputs: Sequence[Tensor], state: Tensor) -> Tensor:
        """The output for one more token of each sequence. The inputs are [batch, ...]; `state` is updated in place."""


class Recur(Protocol):
    """The recurrence of one pass, called once for each layer that has one, in order. Tensors are [tokens, ...]."""

    def __call__(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor: ...


class _Keys(NamedTuple):
    """The key and the value that one attention layer made, for as long as the model holds them."""

    key: ref[Tensor]
    value: ref[Tensor]


@dataclass(frozen=True)
class Mixing:
    """How one pass mixes its tokens: over a tree, after a cached prefix, or for one step of decoding."""

    attend: Attend
    recur: Recur
    _keys: list[_Keys] = field(default_factory=list)

    def source_of(self, key: Tensor, value: Tensor) -> int | None:
        """Which earlier layer made this key and value, as in Gemma 4, counting only the layers that make their own."""
        for index, earlier in enumerate(self._keys):
            if earlier.key() is key and earlier.value() is value:
                return index
        self._keys.append(_Keys(ref(key), ref(value)))
        return None


# Not an argument of the model's call, which many models do not pass on to their layers.
current_mixing: ContextVar[Mixing] = ContextVar("current_mixing")


@contextmanager
def mixing_by(mixing: Mixing) -> Iterator[None]:
    """A block for one pass."""
    token = current_mixing.set(mixing)
    try:
        yield
    finally:
        current_mixing.reset(token)


def _call_attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    indices: Index | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """What the model's attention layers call, with [1, heads, T, D]."""
    if attention_mask is not None or others.get("position_bias") is not None:
        raise NotImplementedError("its attention has a mask or a bias of its own")
    mixing = current_mixing.get()
    options = AttentionOptions(
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        window=sliding_window,
        softcap=softcap,
        sinks=s_aux,
        keys_from=mixing.source_of(key, value),
        index=indices,
    )
    query, key, value = (part[0].transpose(0, 1).to(value.dtype) for part in (query, key, value))
    return mixing.attend(query, key, value, options).contiguous()[None], None


AttentionInterface.register(IMPLEMENTATION, _call_attend)
