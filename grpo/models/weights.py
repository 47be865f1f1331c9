"""The learner's weights, as read by whatever samples from them or saves them."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from grpo.models.packing import pack
from grpo.models.policy import Policy
from grpo.records import Sample
from grpo.runtime.errors import RunError

Named = dict[str, Tensor]
Shapes = dict[str, tuple[int, ...]]


class Weights:
    """A policy's weights, all of which are in this process. A subclass may have to gather them from other ranks."""

    is_sharded = False

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.trained: Named = {name: weight for name, weight in policy.named_parameters() if weight.requires_grad}
        self.frozen: Named = {name: weight for name, weight in policy.named_parameters() if not weight.requires_grad}

    def gather(self, weights: Mapping[str, Tensor]) -> Named:
        """The values of some of the policy's parameters and buffers, under any names."""
        return {name: weight.detach().to(self.policy.device) for name, weight in weights.items()}

    def pieces(self, weights: Mapping[str, Tensor]) -> Iterator[Named]:
        """A layer at a time, so that the whole model is never copied or gathered."""
        layers: dict[str, Named] = defaultdict(dict)
        for name, weight in weights.items():
            layer = re.match(r".*?\.\d+\.", name)
            layers[layer[0] if layer else name][name] = weight
        return map(self.gather, layers.values())

    @torch.no_grad()
    def logprobs(self, sample: Sample, temperature: float) -> Tensor:
        """Of the sample's ids whose mask is on, to check a copy of the weights against."""
        (batch,) = pack([sample], budget=0)
        with self.policy.experts.following(batch):
            return self.policy(batch, temperature).logprobs.cpu()

    def are_finite(self) -> bool:
        sums = [weight.sum(dtype=torch.float32).to(self.policy.device) for weight in self.trained.values()]
        return bool(torch.stack(sums).isfinite().all())

    def empty_policy(self) -> Policy:
        """A copy on the host whose parameters are empty. It is small, and can be pickled."""
        return empty_copy(self.policy)


def empty_copy(policy: Policy) -> Policy:
    """A copy on the host that has the buffers, and parameters of no elements."""
    stand_ins: dict[int, Any] = {id(buffer): buffer.to("cpu", copy=True) for buffer in policy.buffers()}
    for weight in policy.parameters():
        stand_ins[id(weight)] = torch.nn.Parameter(torch.empty(0, dtype=weight.dtype), weight.requires_grad)
    return copy.deepcopy(policy, stand_ins)


class EmptyPolicy:
    """Makes copies of a policy without weights. It is made before a sharding library puts its hooks on the model."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._empty = empty_copy(policy)

    def copy(self) -> Policy:
        self._empty.fast = self._policy.fast
        self._empty.kernels = self._policy.kernels
        for weight, own in zip(self._empty.parameters(), self._policy.parameters(), strict=True):
            weight.data = weight.data.to(own.dtype)  # ZeRO-3 takes some back to fp32
        return copy.deepcopy(self._empty)


def fill(policy: Policy, pieces: Iterable[Named], device: torch.device) -> Policy:
    """Gives an empty policy the parameters that `pieces` name."""
    parameters = dict(policy.to(device).named_parameters())
    for piece in pieces:
        for name, weight in piece.items():
            parameters[name].data = weight.to(device, copy=True)
    return policy


def whole_shape(weight: Tensor) -> tuple[int, ...]:
    """A sharded parameter is empty, and has its shape noted on it."""
    return tuple(getattr(weight, "whole_shape", weight.shape))


def note_whole_shape(weight: Tensor, shape: tuple[int, ...]) -> None:
    vars(weight)["whole_shape"] = tuple(shape)


def write_pieces(pieces: Iterable[Named], folder: Path) -> None:
    for number, piece in enumerate(pieces):
        copies = {name: weight.to("cpu", copy=True).contiguous() for name, weight in piece.items()}
        save_file(copies, folder / f"model-{number:05d}.safetensors")


def written_shapes(folder: Path) -> Shapes:
    shapes: Shapes = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            names = file.keys()
            shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in names}
    return shapes


def check_complete(found: Shapes, weights: Mapping[str, Tensor]) -> None:
    expected = {name: whole_shape(weight) for name, weight in weights.items()}
    faults = [f"{name} is missing" for name in expected if name not in found]
    faults += [f"{name} is not one of the learner's" for name in found if name not in expected]
    faults += [
        f"{name} has shape {shape}, not {expected[name]}"
        for name, shape in found.items()
        if shape != expected.get(name, shape)
    ]
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise RunError(f"The weights to be delivered are not complete: {'; '.join(faults[:3])}{more}.")
