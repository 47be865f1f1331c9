"""A model's layers that mix tokens by more than plain attention, and whether the fast path serves them all."""

from functools import partial
from typing import Any

from torch import nn

from grpo.models.forwards import Forwards
from grpo.models.mixing.hybrids import embed_ngrams, is_ngram_embedding, is_recurrent, recurrent_forward
from grpo.models.mixing.indexers import is_indexer, sparse_forward, takes_index
from grpo.models.mixing.rebinding import names_called

# Values of a config's `layer_types`. The last two mix no tokens.
_ALWAYS_SERVED = ("full_attention", "sliding_attention", "mlp", "moe")
_RECURRENT = ("linear_attention", "conv", "hybrid", "hybrid_sliding")
_MAMBA_1 = {"mamba_scan_forward", "mamba_selective_scan"}


class MixingLayers:
    """The layers of one model that need a forward function of ours to run over a tree."""

    def __init__(self, model: nn.Module) -> None:
        self.recurrent = [layer for layer in model.modules() if is_recurrent(layer)]
        self._ngrams = [layer for layer in model.modules() if is_ngram_embedding(layer)]
        self._sparse = [layer for layer in model.modules() if is_indexer(layer) or takes_index(layer)]

    def forwards(self, is_fast: bool, uses_packages: bool) -> Forwards:
        """The forward functions for either path. `uses_packages` allows the kernels of fla and its like."""
        forwards = {layer: recurrent_forward(layer, uses_packages) for layer in self.recurrent}
        if is_fast:
            forwards |= {layer: partial(embed_ngrams, layer) for layer in self._ngrams}
            forwards |= {layer: sparse_forward(layer) for layer in self._sparse}
        return forwards

    def obstacle(self, config: Any) -> str | None:
        """Why the fast path cannot serve the model with this text config, if its kinds of layer say so."""
        if any(_MAMBA_1 & names_called(layer) for layer in self.recurrent):
            return "it has Mamba-1 layers, whose scan cannot start from a state"
        others = set(getattr(config, "layer_types", None) or []).difference(_ALWAYS_SERVED)
        if self.recurrent:
            others.difference_update(_RECURRENT)
        if any(map(is_indexer, self._sparse)):
            others.discard("indexed_attention")
        return f"it has {', '.join(sorted(others))} layers of a kind that has no tree form" if others else None
