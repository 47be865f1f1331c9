"""Decides whether the fast path serves a model, by comparing it with the model's own forward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from grpo.models.kernel_checks import Mismatch, check_attention, choose_kernels, try_kernel
from grpo.models.kernels import Kernels
from grpo.models.memory import is_out_of_memory
from grpo.models.packing import MicroBatch, pack
from grpo.models.policy import Policy
from grpo.records import Sample
from grpo.runtime.errors import RunError, brief

_TOLERANCE = 2e-4  # the mean error allowed in fp32 log-probs, as a share of their spread
_SHORTEST_PROBE = 48
_RESPONSE_LENGTH = 12


def choose_path(policy: Policy, longest_sequence: int, trains: bool = True) -> str | None:
    """Sets `policy.fast` and `policy.kernels`. Returns why the model takes the plain path, if it does."""
    policy.kernels = Kernels()
    try:
        reason = _known_obstacle(policy, longest_sequence) or _difference(policy, longest_sequence)
        policy.fast = reason is None
        if policy.fast:
            choose_kernels(policy, trains)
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
    return policy.mixing_layers.obstacle(policy.text_config)


def _difference(policy: Policy, longest_sequence: int) -> str | None:
    """Also turns the fused layers on, if they give what the model's own do."""
    policy.fast = True
    cause = _failure(lambda: policy.survey)
    if cause:
        return f"its layers do not take shared-prefix attention ({cause})"
    layers = policy.survey.attention_layers
    if not layers and not policy.survey.state_bytes:
        return "its layers do not take shared-prefix attention"
    pictured = policy.vision.probe() if policy.vision else []
    (probe,) = pack(_probe(policy, longest_sequence) + pictured, budget=2**62)
    policy.fast = False
    try:
        plain = _fp32_logprobs(policy, probe)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return f"its own forward pass does not run in fp32, to be compared with ({brief(error)})"
    policy.fast = True

    def check(policy: Policy) -> None:
        error = (_fp32_logprobs(policy, probe) - plain).abs().mean().item()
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


def _fp32_logprobs(policy: Policy, batch: MicroBatch) -> Tensor:
    with torch.no_grad(), computing_in_fp32(policy):
        return policy(batch).logprobs


@contextmanager
def computing_in_fp32(policy: Policy) -> Iterator[None]:
    """A block for a check. Rounding hides faults, so passes in it are in fp32 whatever the precision of the weights."""
    own = policy.compute_dtype
    policy.compute_dtype = torch.float32
    try:
        with _Widening():
            yield
    finally:
        policy.compute_dtype = own


class _Widening(TorchFunctionMode):
    """Casts each weight to fp32 for the one operation that reads it. Element-wise operations do so by themselves."""

    _PRODUCTS = ("linear", "addmm", "matmul", "bmm", "einsum", "_grouped_mm", "conv1d", "conv2d", "conv3d")
    _OPERATIONS = frozenset([*_PRODUCTS, "embedding", "layer_norm", "rms_norm"])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in self._OPERATIONS:
            args, kwargs = tree_map_only(Tensor, _widened, (args, kwargs))
        return func(*args, **(kwargs or {}))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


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
