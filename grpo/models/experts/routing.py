"""Makes a pass repeat the sampler's choice of experts, and notes which experts it used.

A router's own code runs, and only the result of its top-k is replaced. So the weights of the chosen experts come from
the learner's logits by the model's own rule, and the router gets its gradient.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from grpo.models.experts.layer import ExpertLayer
from grpo.models.experts.load import ExpertLoad
from grpo.models.forwards import replaced
from grpo.models.packing import MicroBatch, TokenTree, scored_tokens
from grpo.models.transfers import upload
from grpo.records import Routing, Sample


class RoutedPass:
    """The routing of one micro-batch: a block for its forward pass, and for a backward pass that recomputes layers.

    The forward pass fills its dicts, which are by layer.
    """

    def __init__(self, layers: Sequence[ExpertLayer], batch: MicroBatch, replays: bool) -> None:
        self._layers = layers
        self._device = layers[0].experts.down_proj.device
        tree = batch.tree
        places = [path[sample.loss_mask[1:]] for path, sample in zip(tree.paths, batch.samples, strict=True)]
        self._scored = np.concatenate(places)  # where each trained token is predicted
        self._given = _in_tree_order(batch.samples, tree) if replays else None
        self._changes = ExitStack()
        self.choices: dict[int, Tensor] = {}  # [tokens, choices], as the experts got them
        self.weights: dict[int, Tensor] = {}  # likewise
        self._own_choices: dict[int, Tensor] = {}  # the router's, where they were replaced

    def __enter__(self) -> Self:
        if self._given is not None:
            given = upload(self._given, self._device)
            forwards = {}
            for index, layer in enumerate(self._layers):
                chooser = _chooser(layer)
                forwards[chooser] = partial(self._choose, chooser.forward, index, given[:, index])
            self._changes.enter_context(replaced(forwards))
        for index, layer in enumerate(self._layers):
            hook = layer.experts.register_forward_pre_hook(partial(self._note, index), with_kwargs=True)
            self._changes.enter_context(hook)
        return self

    def __exit__(self, *_: Any) -> None:
        self._changes.close()

    def load(self) -> ExpertLoad | None:
        """The forward pass's load, counted on the device. None if it scored nothing, or a layer missed some tokens."""
        lengths = [len(choices) for choices in self.choices.values()]
        if not len(self._scored) or len(lengths) < len(self._layers) or min(lengths) <= self._scored.max():
            return None
        scored = upload(self._scored, self._device)
        tokens = scored.new_zeros(len(self._layers), max(layer.expert_count for layer in self._layers))
        differing = scored.new_zeros(())
        for index, choices in self.choices.items():
            used = choices[scored].long()
            tokens[index].index_add_(0, used.flatten(), torch.ones_like(used).flatten())
            if index in self._own_choices:
                own = self._own_choices[index][scored]
                differing += (own.sort().values != used.sort().values).any(-1).sum()
        replayed = 0 if self._given is None else np.count_nonzero(self._given[self._scored, :, 0] >= 0)
        return ExpertLoad(tokens, replayed, differing)

    def _choose(self, forward: Callable[..., Any], index: int, given: Tensor, *args: Any, **kwargs: Any) -> Any:
        with _GivenTopK(given, self._layers[index].expert_count) as top_k:
            outputs = forward(*args, **kwargs)
        if top_k.own is not None:
            self._own_choices[index] = top_k.own
        return outputs

    def _note(self, index: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        named = dict(zip(("hidden_states", "top_k_index", "top_k_weights"), args, strict=False)) | kwargs
        self.choices[index] = named["top_k_index"]
        self.weights[index] = named["top_k_weights"].detach()


class _GivenTopK(TorchFunctionMode):
    """Has a top-k over the experts return the `given` ones and their scores, for each token whose row has no -1."""

    def __init__(self, given: Tensor, expert_count: int) -> None:
        super().__init__()
        self._given = given
        self._expert_count = expert_count
        self.own: Tensor | None = None  # what it would have chosen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk):
            return result
        scores = args[0]
        # Some routers also take a top-k within groups of experts, and one over the groups.
        if scores.shape[-1] != self._expert_count or result.indices.numel() != self._given.numel():
            return result
        self.own = result.indices.view(self._given.shape)
        given = self._given.view_as(result.indices).long()
        choices = torch.where(given < 0, result.indices, given)
        values, order = scores.gather(-1, choices).sort(descending=True, stable=True)
        return torch.return_types.topk((values, choices.gather(-1, order)))


def agreed_routing(samples: Sequence[Sample]) -> list[Sample]:
    """The samples with one routing for each token that they share: that of the first of them which has any for it.

    A shared token is computed once, so otherwise its experts would depend on which samples were packed together.
    """
    agreed = list(samples)
    scored = [index for index, sample in enumerate(samples) if scored_tokens(sample)]
    if all(samples[index].routing is None for index in scored):
        return agreed
    tree = MicroBatch(scored, [samples[index] for index in scored]).tree
    sources = np.full(len(tree.ids), -1)  # for each token, the sample whose routing it takes
    for index, path in zip(scored, tree.paths, strict=True):
        routing = samples[index].routing
        if routing is not None:
            sources[path[(sources[path] < 0) & (routing[:, 0, 0] >= 0)]] = index
    for index, path in zip(scored, tree.paths, strict=True):
        agreed[index] = _with_routing_of(samples, index, sources[path])
    return agreed


def _with_routing_of(samples: Sequence[Sample], index: int, sources: NDArray[np.int64]) -> Sample:
    """A sample with, at each token, the routing of the sample that `sources` names. It is copied once at most."""
    sample = samples[index]
    routing = sample.routing
    for source in np.setdiff1d(sources, [-1, index]):
        theirs = samples[source].routing
        tokens = np.flatnonzero(sources == source)
        if routing is None:
            routing = np.full((len(sources), *theirs.shape[1:]), -1, np.int16)
        elif np.array_equal(routing[tokens], theirs[tokens]):
            continue
        elif routing is sample.routing:
            routing = routing.copy()
        routing[tokens] = theirs[tokens]
    return sample if routing is sample.routing else replace(sample, routing=routing)


def _in_tree_order(samples: Sequence[Sample], tree: TokenTree) -> Routing | None:
    """The samples' routing, for their tree's row of tokens. None if they have none."""
    given = None
    for sample, path in zip(samples, tree.paths, strict=True):
        if sample.routing is None:
            continue
        if given is None:
            given = np.full((len(tree.ids), *sample.routing.shape[1:]), -1, np.int16)
        given[path] = sample.routing
    return given


def _chooser(layer: ExpertLayer) -> nn.Module:
    """The module that takes the top-k: the router, or the whole block where the router is only a linear layer."""
    router: Any = layer.block._modules.get("router") or layer.block._modules.get("gate")
    if router is None or type(getattr(router, "base_layer", router)) is nn.Linear:
        return layer.block
    return router
