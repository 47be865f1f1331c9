"""Log-probs on the plain path: the model's own forward pass, over one unpadded sample at a time."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

from grpo.models.packing import MicroBatch, model_inputs
from grpo.models.scores import Scores, Scoring
from grpo.records import Ids, Sample

if TYPE_CHECKING:
    from grpo.models.policy import Policy


def score_plainly(
    policy: "Policy", batch: MicroBatch, make_scoring: Callable[..., Scoring], head_chunks: int | None
) -> list[Scores]:
    """The scores of the batch's samples, in order. With `head_chunks`, the ranks must keep in step."""
    in_step = head_chunks is not None
    return [part for sample in batch.samples for part in _score_alone(policy, sample, make_scoring, in_step)]


def _score_alone(policy: "Policy", sample: Sample, make_scoring: Callable[..., Scoring], in_step: bool) -> list[Scores]:
    """A pass for each side of LongRoPE's switch that has tokens; for both sides if ranks must keep `in_step`."""
    inputs = model_inputs(sample)
    targets = sample.ids[sample.loss_mask]
    contexts = np.flatnonzero(sample.loss_mask)  # each target's, in tokens
    if policy.rope_switch is None:
        return [_score_after(policy, inputs, contexts, make_scoring(policy.indices(targets)))]
    is_short = contexts <= policy.rope_switch
    sides = [side for side in (is_short, ~is_short) if in_step or side.any()] or [is_short]
    return [_score_after(policy, inputs, contexts[side], make_scoring(policy.indices(targets[side]))) for side in sides]


def _score_after(policy: "Policy", inputs: Ids, contexts: NDArray[np.int64], scoring: Scoring) -> Scores:
    """Scores what follows the starts of `inputs` that have these lengths. The model sees only the longest."""
    end = int(contexts.max(initial=1))
    start = int(contexts.min(initial=end))
    count = end - start + 1
    can_trim = "logits_to_keep" in inspect.signature(policy.language_model.forward).parameters
    trim = {"logits_to_keep": count} if can_trim else {}
    ids = policy.indices(inputs[:end])[None]
    logits = policy.model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **trim).logits
    return scoring(logits[0, -count:][policy.indices(contexts - start)])
