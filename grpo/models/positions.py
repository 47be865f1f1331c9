"""Gives a row of tokens its positions, in the models that do not simply take them as `position_ids`."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from grpo.models.forwards import Forwards
from grpo.models.mixing.interface import Recur


class Positions:
    """How one text model is told where its tokens are.

    BART's kind of decoder numbers the row's tokens itself, so its table of positions is given them directly.
    RoBERTa's kind counts the tokens that are not padding. That count is a state, which is carried as a hybrid's is.
    """

    def __init__(self, text_model: nn.Module) -> None:
        modules: list[Any] = list(text_model.modules())
        self._tables = [module.embed_positions for module in modules if _numbers_its_tokens(module)]
        self._counters = [module for module in modules if _counts_from_padding(module)]

    def position_ids(self, ids: Tensor, positions: Tensor, recur: Recur) -> Tensor:
        """The model's argument for [T] ids at [axes, T] positions."""
        if self._counters:
            padding = self._counters[0].padding_idx
            is_token = ids != padding
            counts = recur(_Count(), is_token.float()[:, None])[:, 0].long()
            return (counts * is_token + padding)[None]
        return positions if len(positions) == 1 else positions[:, None]

    def forwards(self, positions: Tensor) -> Forwards:
        """Forward functions with which the model's tables read these positions."""
        return {table: partial(_look_up, table.forward, positions[0]) for table in self._tables}


@dataclass(frozen=True)
class _Count:
    """The `Recurrence` of a running total. Its one input, its state and its output are [1]."""

    def empty_state(self, inputs: Sequence[Tensor]) -> Tensor:
        return inputs[0].new_zeros(1)

    def scan(self, inputs: Sequence[Tensor], state: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        totals = state[:, None] + torch.cumsum(inputs[0], 1)
        return totals, totals[:, -1]

    def step(self, inputs: Sequence[Tensor], state: Tensor) -> Tensor:
        return state.add_(inputs[0]).clone()


def _look_up(forward: Callable[..., Tensor], positions: Tensor, /, *arguments: Any, **keywords: Any) -> Tensor:
    return forward(*arguments, **keywords | {"position_ids": positions})


def _numbers_its_tokens(module: nn.Module) -> bool:
    table = getattr(module, "embed_positions", None)
    return isinstance(table, nn.Module) and _takes_positions(table) and not _takes_positions(module)


def _counts_from_padding(module: nn.Module) -> bool:
    return hasattr(module, "create_position_ids_from_input_ids") and _takes_positions(module)


def _takes_positions(module: nn.Module) -> bool:
    return "position_ids" in inspect.signature(module.forward).parameters
