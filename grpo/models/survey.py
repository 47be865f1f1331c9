"""What a model's token-mixing layers are, as a short pass through it shows them. Configs vary too much to tell."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from grpo.models.attention.interface import AttentionOptions
from grpo.models.mixing.interface import Recurrence


@dataclass(frozen=True)
class AttentionLayer:
    """The sizes of one kind of attention layer."""

    heads: int
    kv_heads: int
    key_width: int
    value_width: int
    options: AttentionOptions  # without what is one layer's own: its sinks, its index, and whose keys it reads
    has_sinks: bool = False
    budget: int | None = None  # how many keys a query reads, in sparse attention

    def shapes(self, tokens: int) -> list[tuple[int, int, int]]:
        """The shapes of its query, key and value."""
        return [
            (tokens, self.heads, self.key_width),
            (tokens, self.kv_heads, self.key_width),
            (tokens, self.kv_heads, self.value_width),
        ]


@dataclass
class Survey:
    """The `Attend` and the `Recur` of a pass that only takes notes."""

    attention_layers: list[AttentionLayer] = field(default_factory=list)  # the distinct kinds
    cached_per_token: int = 0  # the numbers in all layers' keys and values
    state_bytes: int = 0  # of all layers' recurrent states, for one sequence

    @property
    def is_sparse(self) -> bool:
        return any(layer.budget for layer in self.attention_layers)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        layer = AttentionLayer(
            heads=query.shape[1],
            kv_heads=key.shape[1],
            key_width=key.shape[2],
            value_width=value.shape[2],
            options=AttentionOptions(options.scale, options.window, options.softcap),
            has_sinks=options.sinks is not None,
            budget=options.index.budget if options.index else None,
        )
        if layer not in self.attention_layers:
            self.attention_layers.append(layer)
        if options.keys_from is None:
            self.cached_per_token += key[0].numel() + value[0].numel()
        if options.index:
            self.cached_per_token += options.index.key[0].numel()
        return value.repeat_interleave(layer.heads // layer.kv_heads, 1)

    def recur(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        state = recurrence.empty_state(inputs)
        self.state_bytes += state.nbytes
        return recurrence.step(inputs, torch.stack([state] * len(inputs[0])))
