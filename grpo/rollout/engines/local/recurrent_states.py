"""The recurrent states of one batch: for each layer of a hybrid that has one, a state for each row."""

from collections.abc import Sequence
from itertools import count

import torch
from torch import Tensor

from grpo.models.mixing.interface import Recur, Recurrence
from grpo.models.transfers import upload


class RecurrentStates:
    """Every recurrent layer's states. They are allocated once, so that a CUDA graph can keep their addresses."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self.layers: list[Tensor] = []  # each is [rows, ...]
        self._rows = rows
        self._device = device

    def load(self, rows: Sequence[int], states: Sequence[Tensor]) -> None:
        """Starts these rows from one prompt's state in each layer."""
        if not self.layers:
            self.layers = [state.new_zeros(self._rows, *state.shape) for state in states]
        targets = upload(rows, self._device)
        for layer, state in zip(self.layers, states, strict=True):
            layer[targets] = state

    def move_rows(self, sources: list[int], targets: list[int]) -> None:
        """Copies each source row over its target row."""
        source_rows = upload(sources, self._device)
        target_rows = upload(targets, self._device)
        for layer in self.layers:
            layer[target_rows] = layer[source_rows]

    def one_step(self) -> Recur:
        """The `Recur` of one decoding step, whose tokens are the next of the first rows."""
        layers = count()

        def recur(recurrence: Recurrence, *inputs: Tensor) -> Tensor:
            return recurrence.step(inputs, self.layers[next(layers)][: len(inputs[0])])

        return recur
