"""Estimates what a learner will hold on each GPU, before it is loaded."""

from typing import Any

from grpo.learner.config import OptimConfig
from grpo.learner.placement import Placement
from grpo.models.hardware import Precision
from grpo.models.occupancy import Occupancy
from grpo.models.sizes import read_sizes
from grpo.models.source import ModelSource

_HEAD_CHUNK_BYTES = 2**30


def estimate_learner(
    source: ModelSource,
    adapter: Any,
    precision: Precision,
    optim: OptimConfig,
    placement: Placement,
    longest: int,
    has_reference: bool = False,
    others: int = 0,
) -> Occupancy:
    """`longest` is the most tokens in a sequence, and `others` the bytes of other models on the same GPU."""
    sizes = read_sizes(source, adapter, precision, optim.activation_checkpointing)
    masters = 0 if precision == "fp32" else 4 * sizes.trained
    moments = (2 if optim.optimizer == "adamw_8bit" else 8) * sizes.trained
    reference = sizes.itemsize * sizes.trained if has_reference else 0
    logits = min(longest * sizes.vocabulary * sizes.itemsize, _HEAD_CHUNK_BYTES)
    gradient = round(placement.gradient * 4 * sizes.trained)  # in fp32
    gradient += 6 * sizes.largest_trained  # what is being added to a tensor, in half precision and in fp32
    gathered = 0
    if placement.weights < 1:  # a pass makes two pieces whole, such as the embeddings and the head
        gathered = 2 * sizes.largest_piece * sizes.itemsize
        gradient += 2 * 4 * sizes.largest_trained
    return Occupancy(
        sizes=sizes,
        weights=round(placement.weights * sizes.policy_bytes) + gathered,
        state=round(placement.state * (masters + moments) + placement.weights * reference),
        gradient=gradient,
        activations=longest * sizes.kept_bytes_per_token + 3 * logits,
        others=others,
        can_move=placement.can_move,
    )
