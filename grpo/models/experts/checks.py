"""Tries our experts at start-up. Both paths run on them, so a comparison of the paths would not show a fault."""

import inspect
from functools import partial

import torch
from torch import Tensor

from grpo.models.experts.layer import ExpertLayer
from grpo.models.experts.products import GroupedDispatch
from grpo.models.forwards import replaced
from grpo.models.kernel_checks import Mismatch, check_close, compare, random_tensors
from grpo.models.policy import Policy
from grpo.models.transfers import upload
from grpo.runtime.errors import RunError

# Of four experts, the third gets no token, and the others uneven numbers.
_CHOICES = [[0, 1], [3, 0], [0, 3], [1, 0], [3, 0]]
_LOW_RANK = 4


def check_experts(policy: Policy, trains: bool) -> None:
    """The first layer must give what the model's own code gives, and grouped products must equal their formula."""
    if not policy.experts.layers:
        return
    layer = policy.experts.layers[0]
    try:
        _check_layer(policy, layer.without_adapters())
        for outputs, inputs in ((layer.outputs, layer.width), (_LOW_RANK, layer.width), (layer.outputs, _LOW_RANK)):
            _check_product(policy, outputs, inputs, trains)
    except Mismatch as mismatch:
        raise RunError(f"The experts fail their check on {policy.device}. {mismatch}") from None


@torch.no_grad()
def _check_layer(policy: Policy, layer: ExpertLayer) -> None:
    experts = layer.experts
    ours = layer.forwards(policy.compute_dtype)[experts]
    own = partial(inspect.unwrap(type(experts).forward), experts)  # transformers' loop over the experts
    hidden, scores = random_tensors(policy, (len(_CHOICES), layer.outputs), (len(_CHOICES), layer.expert_count))
    weights, choices = scores.sigmoid().topk(min(2, layer.expert_count))
    results = []
    for forward in (ours, own):
        with replaced({experts: forward}):  # ZeRO-3 gathers the weights when the module is called
            results.append(experts(hidden, choices, weights))
    check_close("result", results[0], results[1], policy.compute_dtype)


def _check_product(policy: Policy, outputs: int, inputs: int, trains: bool) -> None:
    dispatched = GroupedDispatch(upload(_CHOICES, policy.device), expert_count=4)

    def grouped(rows: Tensor, weight: Tensor) -> Tensor:
        return dispatched.product(rows, weight, as_stack=lambda stack: stack)

    def formula(rows: Tensor, weight: Tensor) -> Tensor:
        return torch.stack([weight[expert] @ row for expert, row in zip(dispatched.experts, rows, strict=True)])

    tensors = random_tensors(policy, (len(dispatched.tokens), inputs), (4, outputs, inputs))
    compare("grouped product", grouped, formula, tensors, trains)
