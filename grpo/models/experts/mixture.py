"""A policy's layers of routed experts, as a whole. A dense model has none, and nothing here changes its passes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from grpo.models.experts.layer import expert_layers
from grpo.models.experts.routing import RoutedPass
from grpo.models.forwards import Forwards
from grpo.models.packing import MicroBatch
from grpo.records import Routing, Sample
from grpo.runtime.errors import UserError

_PROBE_LENGTH = 17


class Mixture:
    """The experts' forward functions, and the replay of routing, which is off until `check` has shown it right."""

    def __init__(self, model: nn.Module) -> None:
        self.layers = expert_layers(model)
        self.top_k = 0  # the most experts that a token gets in a layer, which `check` finds
        self.replay_obstacle: str | None = "the model has no experts in transformers' common layout"

    def forwards(self, dtype: torch.dtype) -> Forwards:
        return {module: forward for layer in self.layers for module, forward in layer.forwards(dtype).items()}

    @contextmanager
    def following(self, batch: MicroBatch) -> Iterator[RoutedPass | None]:
        """A block for a micro-batch's forward and backward pass, which repeat the routing of its samples."""
        if not self.layers:
            yield None
            return
        with RoutedPass(self.layers, batch, replays=not self.replay_obstacle) as routed:
            yield routed

    @torch.no_grad()
    def check(self, run: Callable[[MicroBatch], object], is_fast: bool) -> None:
        """Finds out whether routing can be replayed, by two short passes through `run`, on all ranks together."""
        if not self.layers:
            return
        ids = np.arange(_PROBE_LENGTH, dtype=np.int32)
        sample = Sample(ids, loss_mask=ids > 0)
        own = self._pass(run, sample)
        self.top_k = max((choices.shape[-1] for choices in own.choices.values()), default=0)
        shapes = [choices.shape for choices in own.choices.values()]
        if not is_fast:
            self.replay_obstacle = "the model takes the plain path"
        elif shapes != [(len(ids) - 1, self.top_k)] * len(self.layers):
            self.replay_obstacle = "its layers do not all give each token the same number of experts"
        else:
            routing = self._arbitrary_routing(len(ids) - 1)
            self.replay_obstacle = _fault(self._pass(run, replace(sample, routing=routing)), routing)

    def check_routing(self, samples: Sequence[Sample]) -> None:
        """Refuses routing that is not of this model's experts."""
        shape = (len(self.layers), self.top_k)
        counts = np.array([layer.expert_count for layer in self.layers])
        for index, sample in enumerate(samples):
            routing = sample.routing
            if routing is None or not len(routing):
                continue
            if routing.shape[1:] != shape:
                raise UserError(
                    f"Sample {index}: its routing has {routing.shape[1]} layers of {routing.shape[2]} experts for each "
                    f"token, and the model has {shape[0]} of {shape[1]}."
                )
            if routing.min() < -1 or (routing.max(axis=0) >= counts[:, None]).any():
                raise UserError(f"Sample {index}: its routing names an expert that the model does not have.")
            is_unknown = routing < 0
            if (is_unknown != is_unknown[:, :1, :1]).any():
                raise UserError(f"Sample {index}: a token's routing must be all -1 or have no -1.")

    def _pass(self, run: Callable[[MicroBatch], object], sample: Sample) -> RoutedPass:
        batch = MicroBatch([0], [sample])
        with RoutedPass(self.layers, batch, replays=True) as routed:
            run(batch)
        return routed

    def _arbitrary_routing(self, length: int) -> Routing:
        generator = np.random.default_rng(0)
        by_layer = [generator.random((length, layer.expert_count)).argsort()[:, : self.top_k] for layer in self.layers]
        return np.stack(by_layer, axis=1).astype(np.int16)


def _fault(routed: RoutedPass, routing: Routing) -> str | None:
    """Why a pass did not replay `routing` as it should have, if it did not."""
    for index, choices in routed.choices.items():
        if not np.array_equal(np.sort(choices.cpu().numpy()), np.sort(routing[:, index])):
            return "its router does not choose experts by a top-k of their scores"
        weights = routed.weights[index]
        if not (weights.isfinite() & (weights != 0)).all():
            return "its router gives no weight to experts that it would have ruled out"
    return None
