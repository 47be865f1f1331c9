"""Refuses a model that is no policy even on the plain path, though transformers lists it as a causal language model."""

import sys

import numpy as np
import torch

from grpo.models.memory import is_out_of_memory
from grpo.models.packing import MicroBatch
from grpo.models.policy import Policy
from grpo.models.source import context_length
from grpo.models.widening import fp32_logprobs
from grpo.records import Sample
from grpo.runtime.errors import UserError, brief

_TOLERANCE = 1e-3  # the mean difference allowed in fp32 log-probs, as a share of their spread
_LENGTH = 72  # more than the usual chunk of a recurrence, which has code of its own
_START = 8  # few enough that sparse attention keeps them all


def check_causal(policy: Policy, longest_sequence: int, trains: bool) -> None:
    """The model's own pass must run on token ids, and no token's log-prob may depend on what follows it."""
    context = context_length(policy.text_config) or sys.maxsize
    length = max(4, min(_LENGTH, longest_sequence, context - 2))  # some models keep two positions for padding
    ids = np.random.default_rng(0).integers(policy.text_config.vocab_size, size=length, dtype=np.int32)
    whole = _batch(ids)
    _check_runs(policy, whole, trains)
    if not policy.must_be_causal:
        return
    try:
        alone = fp32_logprobs(policy, _batch(ids[: min(_START, length // 2)]))
        followed = fp32_logprobs(policy, whole)[: len(alone)]
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return  # it runs only in half precision, where rounding would pass for a fault
    if (alone - followed).abs().mean() > _TOLERANCE * alone.std():
        is_encoder = getattr(policy.text_config, "is_decoder", None) is False
        advice = " Its config has is_decoder false, so it is an encoder." if is_encoder else ""
        raise UserError(f"The model is not causal: a token's log-prob depends on the tokens after it.{advice}")


def _check_runs(policy: Policy, batch: MicroBatch, trains: bool) -> None:
    """It leaves no gradient. Ranks try no backward pass, which sharding would take for a step's."""
    trained = [weight for weight in policy.parameters() if weight.requires_grad]
    tries_backward = trains and bool(trained) and not torch.distributed.is_initialized()
    try:
        with torch.set_grad_enabled(tries_backward), policy.running():
            logprobs = policy(batch).logprobs
            if tries_backward:
                torch.autograd.grad(logprobs.sum(), trained[0], allow_unused=True)
    except Exception as error:  # an architecture can reject the call in any way
        if is_out_of_memory(error):
            raise
        advice = "" if policy.compute_dtype == torch.float32 else " It may run with precision fp32."
        raise UserError(f"The model's own pass over token ids fails ({brief(error)}).{advice}") from error


def _batch(ids: np.ndarray) -> MicroBatch:
    return MicroBatch([0], [Sample(ids, loss_mask=np.arange(len(ids)) > 0)])
