"""A recurrence over a token tree. A branch starts from its parent's state, and its gradient flows back through that."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from grpo.models.mixing.interface import Recurrence
from grpo.models.mixing.segments import START, Segment, batches, in_powers_of_two, segments
from grpo.models.packing import TokenTree
from grpo.models.transfers import upload

States = dict[int, Tensor]  # one layer's state after each of some tokens, by their places in the tree


@dataclass(frozen=True, eq=False)
class _Plan:
    """The batches of segments, laid end to end as one padded row."""

    batches: list[list[Segment]]
    lengths: Sequence[Tensor]  # of each batch's segments
    sources: Tensor  # for each place in the padded row, the query that it holds; one past the last for padding
    places: Tensor  # for each query, a place in the padded row that holds it

    @property
    def sizes(self) -> list[int]:
        return [len(batch) * len(batch[0].tokens) for batch in self.batches]


class TreeRecurrence:
    """A `Recur` for one tree. `queries` are the tokens that have inputs; `scan` gives the states of `kept`."""

    def __init__(
        self, tree: TokenTree, queries: NDArray[np.int64], device: torch.device, kept: Collection[int] = ()
    ) -> None:
        self._tree = tree
        self._queries = queries
        self._device = device
        self._kept = kept

    def __call__(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        outputs, _ = self.scan(recurrence, inputs, earlier={})
        return outputs

    def scan(
        self, recurrence: Recurrence, inputs: Sequence[Tensor], earlier: Mapping[int, Tensor]
    ) -> tuple[Tensor, States]:
        """The queries' outputs and the kept states. `earlier` has the states of other tokens that queries follow."""
        plan = self._plan
        states = {START: recurrence.empty_state(inputs), **earlier}
        padded = [_rows(_with_zero_row(part), plan.sources).split(plan.sizes) for part in inputs]
        outputs = []
        for batch, lengths, *parts in zip(plan.batches, plan.lengths, *padded, strict=True):
            own_inputs = [part.unflatten(0, (len(batch), -1)) for part in parts]
            first_states = torch.stack([states[segment.parent] for segment in batch])
            # What a scan computes on the way is many times its inputs, so the backward pass makes it again.
            output, last_states = checkpoint(
                _scan, recurrence, first_states, lengths, *own_inputs, use_reentrant=False, preserve_rng_state=False
            )
            outputs.append(output.flatten(0, 1))
            states |= zip((int(segment.tokens[-1]) for segment in batch), last_states.unbind(), strict=True)
        return _rows(torch.cat(outputs), plan.places), {token: states[token] for token in self._kept}

    @cached_property
    def _plan(self) -> _Plan:
        """Made at the first call, which never comes in a model of attention alone."""
        in_batches = list(batches(segments(self._tree, self._queries, self._kept)))
        if self._device.type != "cpu":  # fla compiles its kernels for each size of batch
            in_batches = [part for batch in in_batches for part in in_powers_of_two(batch)]
        padding = len(self._queries)
        pieces = []
        lengths = []
        for batch in in_batches:
            piece = np.full((len(batch), len(batch[0].tokens)), padding)
            for row, segment in zip(piece, batch, strict=True):
                row[: len(segment.tokens)] = np.searchsorted(self._queries, segment.tokens)
            pieces.append(piece.flatten())
            lengths.append(upload([len(segment.tokens) for segment in batch], self._device))
        sources = np.concatenate(pieces)
        _, places = np.unique(sources, return_index=True)
        return _Plan(in_batches, lengths, upload(sources, self._device), upload(places[:padding], self._device))


def _scan(recurrence: Recurrence, state: Tensor, lengths: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """`recurrence.scan`, with each tensor as an argument: a layer's own checkpoint cannot free those in a list."""
    return recurrence.scan(inputs, state, lengths)


def _with_zero_row(tensor: Tensor) -> Tensor:
    return torch.cat([tensor, torch.zeros_like(tensor[:1])])


def _rows(tensor: Tensor, indices: Tensor) -> Tensor:
    """`tensor[indices]`, whose gradient is summed in a fixed order on a GPU too."""
    return torch.nn.functional.embedding(indices, tensor.flatten(1)).unflatten(1, tensor.shape[1:])
