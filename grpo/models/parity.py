"""Decides whether the fast path serves a model, by comparing it with the model's own forward pass."""

import numpy as np
import torch

from grpo.models.packing import pack
from grpo.models.policy import Policy
from grpo.runtime.errors import brief
from grpo.runtime.records import Response

# The mean error allowed in log-probs, as a share of their spread, by the precision of the weights.
_TOLERANCE = {torch.float32: 2e-4, torch.bfloat16: 0.04, torch.float16: 0.01}
_SHORTEST_PROBE = 48
_RESPONSE_LENGTH = 12


def choose_path(policy: Policy, longest_sequence: int) -> str | None:
    """Sets `policy.fast`. Returns why the model takes the plain path, if it does."""
    reason = _known_obstacle(policy, longest_sequence) or _difference(policy, longest_sequence)
    policy.fast = reason is None
    return reason


def _known_obstacle(policy: Policy, longest_sequence: int) -> str | None:
    """What a short probe, or one in bf16, could miss."""
    config = policy.text_config
    if others := set(getattr(config, "layer_types", None) or []) - {"full_attention", "sliding_attention"}:
        return f"it has {', '.join(sorted(others))} layers"
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and longest_sequence > rope.get("original_max_position_embeddings", 0):
        return "its position encoding changes with the longest sequence in a batch"
    return None


def _difference(policy: Policy, longest_sequence: int) -> str | None:
    (probe,) = pack(_probe(policy, longest_sequence), budget=2**62)
    weakest = max({weight.dtype for weight in policy.parameters()} & _TOLERANCE.keys(), key=_TOLERANCE.__getitem__)
    # Rounding hides faults, so fp32 weights are probed in fp32 whatever the run's precision.
    compute_dtype, policy.compute_dtype = policy.compute_dtype, weakest
    try:
        with torch.no_grad():
            policy.fast = False
            plain = policy(probe).logprobs
            policy.fast = True
            try:
                fast = policy(probe).logprobs
            except Exception as error:  # an architecture can reject the call in any way
                return f"its layers do not take shared-prefix attention ({brief(error)})"
    finally:
        policy.compute_dtype = compute_dtype
    error_size = (fast - plain).abs().mean().item()
    if not error_size <= _TOLERANCE[weakest] * plain.std().item():
        return f"shared-prefix log-probs differ from its own by {error_size:.2g}"
    return None


def _probe(policy: Policy, longest_sequence: int) -> list[Response]:
    """Two responses to a prompt that outruns any window which the run can reach, and one to a part of it."""
    config = policy.text_config
    windows = [getattr(config, name, None) for name in ("sliding_window", "window_size", "attention_window_size")]
    reached = [window * 3 // 2 for window in windows if isinstance(window, int) and window < longest_sequence]
    length = max(_SHORTEST_PROBE, *reached, 0) + _RESPONSE_LENGTH
    length = min(length, max(longest_sequence, 4)) if reached else length
    length = min(length, max(getattr(config, "max_position_embeddings", None) or length, 4))
    answer = min(_RESPONSE_LENGTH, length // 2)
    generator = np.random.default_rng(0)
    prompt, *answers = (
        generator.integers(config.vocab_size, size=size, dtype=np.int32) for size in (length - answer, *[answer] * 3)
    )
    zeros = np.zeros(answer, np.int32)
    return [
        Response("", lead, ids, zeros.astype(np.float32), zeros, zeros == 0, "length")
        for lead, ids in zip((prompt, prompt, prompt[:answer]), answers, strict=True)
    ]
