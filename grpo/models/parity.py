"""Decides whether the fast path serves a model, by comparing it with the model's own forward pass."""

from collections.abc import Callable
from typing import Any

import numpy as np

from grpo.models.experts.checks import check_experts
from grpo.models.kernel_checks import Mismatch, check_attention, choose_kernels, try_kernel
from grpo.models.kernels import Kernels
from grpo.models.memory import is_out_of_memory
from grpo.models.packing import pack
from grpo.models.plain.causality import check_causal
from grpo.models.policy import Policy
from grpo.models.widening import fp32_logprobs
from grpo.records import Sample
from grpo.runtime.errors import RunError, brief

_TOLERANCE = 2e-4  # the mean error allowed in fp32 log-probs, as a share of their spread
_SHORTEST_PROBE = 48
_RESPONSE_LENGTH = 12


def choose_path(policy: Policy, longest_sequence: int, trains: bool = True) -> str | None:
    """Sets `policy.fast` and `policy.kernels`. Returns why the model takes the plain path, if it does.

    A model that neither path can serve is refused.
    """
    policy.kernels = Kernels()
    try:
        check_experts(policy, trains)
        reason = _known_obstacle(policy, longest_sequence) or _difference(policy, longest_sequence)
        policy.fast = reason is None
        if policy.fast:
            choose_kernels(policy, trains)
        else:
            check_causal(policy, longest_sequence, trains)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(f"The model leaves too little memory for a short pass through it. {brief(error)}") from None
    return reason


def _known_obstacle(policy: Policy, longest_sequence: int) -> str | None:
    """What a short probe could miss."""
    if policy.rope_switch and longest_sequence > policy.rope_switch:
        return (
            f"its position encoding (LongRoPE) changes past {policy.rope_switch} tokens, which a prompt and "
            "rollout.max_completion_length exceed"
        )
    return policy.tree_obstacle()


def _difference(policy: Policy, longest_sequence: int) -> str | None:
    """Also turns the fused layers on, if they give what the model's own do."""
    policy.fast = True
    cause = _failure(policy.take_survey)
    if cause:
        return f"its layers do not take shared-prefix attention ({cause})"
    layers = policy.survey.attention_layers
    if not layers and not policy.survey.state_bytes:
        return "its layers do not take shared-prefix attention"
    policy.fast = False
    try:
        pictured = policy.vision.probe() if policy.vision else []
        (probe,) = pack(_probe(policy, longest_sequence) + pictured, budget=2**62)
        plain = fp32_logprobs(policy, probe)
    except Exception as error:  # an architecture, or its processor, can reject the call in any way
        if is_out_of_memory(error):
            raise
        return f"its own forward pass does not run in fp32, to be compared with ({brief(error)})"
    policy.fast = True

    def check(policy: Policy) -> None:
        error = (fp32_logprobs(policy, probe) - plain).abs().mean().item()
        if not error <= _TOLERANCE * plain.std().item():
            raise Mismatch(f"shared-prefix log-probs differ from its own by {error:.2g}")

    cause = _failure(lambda: check(policy))
    if cause:
        fault = _failure(lambda: check_attention(policy, layers, trains=False))
        if fault:
            return f"our attention kernel fails on {policy.device} ({fault})"
        return cause
    if policy.has_fused_layers:
        try_kernel(policy, "fused_layers", check)
    return None


def _failure(work: Callable[[], Any]) -> str | None:
    """Runs it, and returns why it failed, if it did."""
    try:
        work()
    except Mismatch as mismatch:
        return str(mismatch)
    except Exception as error:  # an architecture can reject the call in any way
        if is_out_of_memory(error):
            raise
        return brief(error)
    return None


def _probe(policy: Policy, longest_sequence: int) -> list[Sample]:
    """Two responses to a prompt that outruns any window which the run can reach, and one to a part of it."""
    config = policy.text_config
    windows = [getattr(config, name, None) for name in ("sliding_window", "window_size", "attention_window_size")]
    windows += [layer.budget or layer.options.window for layer in policy.survey.attention_layers]
    reached = [window * 3 // 2 for window in windows if isinstance(window, int) and window < longest_sequence]
    length = max(_SHORTEST_PROBE, *reached, 0) + _RESPONSE_LENGTH
    length = min(length, max(longest_sequence, 4)) if reached else length
    length = min(length, max(getattr(config, "max_position_embeddings", None) or length, 4))
    length = min(length, policy.rope_switch or length)
    answer = min(_RESPONSE_LENGTH, length // 2)
    generator = np.random.default_rng(0)
    prompt = generator.integers(config.vocab_size, size=length - answer, dtype=np.int32)
    samples = []
    for lead in (prompt, prompt, prompt[:answer]):
        ids = np.concatenate([lead, generator.integers(config.vocab_size, size=answer, dtype=np.int32)])
        samples.append(Sample(ids, loss_mask=np.arange(len(ids)) >= len(lead)))
    return samples
