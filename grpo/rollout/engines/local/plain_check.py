"""Finds the fastest way to decode a model on the plain path that gives the log-probs which the learner will find."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch

from grpo.models.memory import is_out_of_memory
from grpo.models.packing import MicroBatch
from grpo.models.policy import Policy
from grpo.models.widening import computing_in_fp32
from grpo.records import Sample
from grpo.rollout.engines.interface import Request, SamplingParams
from grpo.rollout.engines.local.plain_batch import Batching, PlainBatch, image_inputs
from grpo.rollout.engines.local.request_state import RequestState
from grpo.runtime.console import say
from grpo.runtime.errors import UserError, brief

# From the fastest on, each with what the user is told.
_BATCHINGS = {
    Batching(is_padded=True): "",
    Batching(): "pads no prompt: in a batch, the longer ones are read a token at a time",
    Batching(is_alone=True): "takes one response at a time",
    Batching(is_cached=False): "reads the whole context again for each token",
    Batching(is_cached=False, is_alone=True): "takes one response at a time, and reads all of it again for each token",
}
# The mean error allowed in a response's log-probs, as a share of their spread.
_TOLERANCE_IN_FP32 = 2e-4
_TOLERANCE_WHEN_ROUNDED = 0.1
_ROUNDING_OF_A_LOGPROB = 3e-6
_SAMPLING = SamplingParams(max_tokens=6, temperature=4.0)  # hot, so that even a confident model's log-probs spread
_SHORTEST_PROBE = 40
# Layers on which a short probe shows all that padding does. Others cut long contexts into blocks, which padding shifts.
_PROBED_LAYERS = {"full_attention", "sliding_attention", "linear_attention", "conv", "hybrid", "mlp", "moe"}


def choose_batching(policy: Policy, waiting: Iterable[RequestState]) -> Batching:
    """Decodes a probe in each way, until one agrees with unpadded passes over what it wrote. Says what that costs."""
    longest = max(len(request.context) + request.tokens_left for request in waiting)
    last_fault = ""
    for batching, consequence in _BATCHINGS.items():
        fault = _fault(policy, batching, _probes(policy, batching, longest))
        if not fault:
            if last_fault:
                say(f"Generation {consequence}. In a faster way, {last_fault}.")
            return batching
        last_fault = fault
    raise UserError(
        f"This model cannot be trained: when it samples a token at a time, {last_fault}. "
        "Its forward pass must run, and must be causal: no token's log-prob may depend on a later token."
    )


def _fault(policy: Policy, batching: Batching, probes: Sequence[Sequence[Request]]) -> str | None:
    """Why this way is wrong for the model, if it is.

    Padding can do a little harm, which rounding would hide, so it is judged in fp32. The other ways are right unless
    the model's code is broken, and giving one up is dear, so they are judged as the run will use them.
    """
    unprobed = set(getattr(policy.text_config, "layer_types", None) or []) - _PROBED_LAYERS
    if batching.is_padded and unprobed:
        return f"padding could change what its {', '.join(sorted(unprobed))} layers read of a long context"
    is_exact = batching.is_padded or (policy.compute_dtype == torch.float32 and policy.device.type == "cpu")
    tolerance = _TOLERANCE_IN_FP32 if is_exact else _TOLERANCE_WHEN_ROUNDED
    try:
        with torch.no_grad(), computing_in_fp32(policy) if batching.is_padded else nullcontext():
            for probe in probes:
                error, spread = _error_and_spread(policy, batching, probe)
                if not error <= tolerance * spread + _ROUNDING_OF_A_LOGPROB:
                    return f"the model's log-probs differ from those of a whole unpadded pass by {error:.2g}"
    except Exception as error:  # an architecture can reject the call in any way
        if is_out_of_memory(error):
            raise
        return f"the model fails ({brief(error)})"
    return None


def _error_and_spread(policy: Policy, batching: Batching, probe: Sequence[Request]) -> tuple[float, float]:
    """The largest mean error of a response's log-probs, and the standard deviation of them all."""
    requests = [RequestState(request, decode=str) for request in probe]
    for batch in [[request] for request in requests] if batching.is_alone else [requests]:
        inputs = [image_inputs(policy, request) for request in batch]
        PlainBatch(policy, batching, batch).run(inputs, interrupted=lambda: False)
    samples = []
    for request in requests:
        ids = np.concatenate([request.context, request.ids], dtype=np.int32)
        samples.append(Sample(ids, loss_mask=np.arange(len(ids)) >= len(request.context), images=request.images))
    expected = policy(MicroBatch([], samples), temperature=_SAMPLING.temperature).logprobs.cpu().numpy()
    if not np.isfinite(expected).all():
        return 0.0, 0.0  # such weights tell nothing of the decoding, and the learner reports them
    errors = np.abs(np.array([request.logprobs for request in requests]) - expected.reshape(len(requests), -1))
    return float(errors.mean(1).max()), float(expected.std())


def _probes(policy: Policy, batching: Batching, longest: int) -> list[list[Request]]:
    """Batches of prompts that differ in length: one of text, and one with an image if the model sees."""
    generator = np.random.default_rng(0)
    vocabulary = policy.text_config.vocab_size
    length = _probe_length(policy, longest)
    shortest = 3 if batching.is_padded else length - 6
    texts = [
        generator.integers(vocabulary, size=max(size, 1), dtype=np.int32) for size in (length, length - 1, shortest)
    ]
    probes = [[Request(ids, _SAMPLING, seed) for seed, ids in enumerate(texts)]]
    if policy.vision is not None:
        sample = next(sample for sample in policy.vision.probe() if sample.images)
        request = Request(sample.ids, _SAMPLING, seed=0, images=sample.images)
        more = generator.integers(vocabulary, size=5, dtype=np.int32)
        probes.append([request, replace(request, prompt_ids=np.concatenate([sample.ids, more]), seed=1)])
    return probes


def _probe_length(policy: Policy, longest: int) -> int:
    """A prompt's length that outruns any window which `longest` tokens do, and leaves room for a response."""
    config = policy.text_config
    windows = [getattr(config, name, None) for name in ("sliding_window", "window_size", "attention_chunk_size")]
    outrun = [window + _SHORTEST_PROBE for window in windows if isinstance(window, int) and window < longest]
    limits = [getattr(config, "max_position_embeddings", None), policy.rope_switch]
    rooms = [limit - _SAMPLING.max_tokens for limit in limits if isinstance(limit, int) and limit > 0]
    return min([max([_SHORTEST_PROBE, *outrun]), *rooms])
