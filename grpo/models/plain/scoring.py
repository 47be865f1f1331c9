"""Log-probs on the plain path: the model's own forward pass, over one unpadded sample at a time."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from grpo.models.packing import MicroBatch
from grpo.models.plain.chunked_pass import PlainPass
from grpo.models.plain.placeholders import embedding_escaped_ids, escape_placeholders
from grpo.models.scores import Scores, Scoring
from grpo.records import Sample

if TYPE_CHECKING:
    from grpo.models.policy import Policy


def score_plainly(
    policy: "Policy", batch: MicroBatch, make_scoring: Callable[..., Scoring], head_chunks: int | None
) -> list[Scores]:
    """The scores of the batch's samples, in order. With `head_chunks`, the ranks must keep in step."""
    scores = []
    for sample in batch.samples:
        chunks = head_chunks or policy.head_chunks(MicroBatch([], [sample]))
        for places in _places_by_pass(policy, sample, in_step=head_chunks is not None):
            scores += _score(policy, sample, places, make_scoring, chunks)
    return scores


def _places_by_pass(policy: "Policy", sample: Sample, in_step: bool) -> list[NDArray[np.int64]]:
    """Where the scored tokens are. Each side of LongRoPE's switch is a pass, even an empty one if `in_step`."""
    places = np.flatnonzero(sample.loss_mask)
    if policy.rope_switch is None:
        return [places]
    is_short = places <= policy.rope_switch
    sides = [places[is_short], places[~is_short]]
    return [side for side in sides if in_step or len(side)] or [places]


def _score(
    policy: "Policy", sample: Sample, places: NDArray[np.int64], make_scoring: Callable[..., Scoring], chunks: int
) -> list[Scores]:
    """Scores the tokens at `places` in one pass, which reads the sample up to the last of them."""
    length = int(places.max(initial=1))
    rows = policy.indices(places - 1 - length).tensor_split(chunks)  # a token is predicted at the place before it
    scorings = [make_scoring(targets) for targets in policy.indices(sample.ids[places]).tensor_split(chunks)]
    forward_pass = PlainPass(policy)
    with embedding_escaped_ids(policy):
        scores = [scorings[0](forward_pass.run(_inputs(policy, sample, length), rows[0]))]

    def score(hidden: Tensor, scoring: Scoring) -> Scores:
        return scoring(forward_pass.logits(hidden))

    # The logits of each further chunk are freed at once, and made again in the backward pass.
    for chunk, scoring in zip(rows[1:], scorings[1:], strict=True):
        scores.append(checkpoint(partial(score, scoring=scoring), forward_pass.hidden(chunk), use_reentrant=False))
    return scores


def _inputs(policy: "Policy", sample: Sample, length: int) -> dict[str, Any]:
    """The model's arguments for the first `length` tokens of the sample."""
    ids = sample.ids[:length]
    images = [image for image in sample.images if image.places[-1] < length]
    input_ids = policy.indices(escape_placeholders(policy, ids, images))[None]
    inputs = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
    if images:
        assert policy.vision is not None
        inputs |= policy.vision.model_inputs(ids, images)
    return inputs
