"""Tries each of decoding's kernels against the slower form that it stands for, before the first request."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from grpo.models.kernel_checks import (
    Mismatch,
    check_close,
    random_tensors,
    try_kernel,
)
from grpo.models.kernels import Kernels
from grpo.models.policy import Policy
from grpo.models.survey import AttentionLayer
from grpo.models.transfers import upload
from grpo.rollout.engines.interface import Request, SamplingParams
from grpo.rollout.engines.local.attention import AttentionMetadata, FlashDecodeAttention, decode_attention
from grpo.rollout.engines.local.graphs import on_trial
from grpo.rollout.engines.local.kv_cache import KVCache, Tier
from grpo.rollout.engines.local.projections import decoding_projections
from grpo.rollout.engines.local.request_state import RequestState
from grpo.rollout.engines.local.shared import SharedPrefixDecoder


@torch.no_grad()
def decoding_kernels(policy: Policy, memory: int) -> Kernels:
    """The policy's kernels, with those for decoding that suit the device and are right on it."""
    layers = policy.survey.attention_layers
    with policy.using(policy.kernels):
        try_kernel(policy, "joined_projections", partial(_check_projections, memory=memory))
        if FlashDecodeAttention.suits(policy.device, policy.compute_dtype):
            try_kernel(policy, "flash_decoding", partial(check_decode_attention, layers=layers))
        if policy.device.type == "cuda":
            with on_trial():
                try_kernel(policy, "cuda_graphs", partial(check_replay, memory=memory))
        return policy.kernels


def _check_projections(policy: Policy, memory: int) -> None:
    """Each replaced linear layer must give what the layer itself gives."""
    inputs = {}  # one for each width, since siblings are joined only over the same tensor
    with policy.running():
        for layer, forward in decoding_projections(policy.model, memory // 2).items():
            width: Any = layer.nx if isinstance(layer, Conv1D) else layer.in_features
            if width not in inputs:
                (inputs[width],) = random_tensors(policy, (1, 2, width))
            is_fp32 = layer.weight.dtype == torch.float32 and not policy.quantized  # as some routers are kept
            own = inputs[width].float() if is_fp32 else inputs[width]
            check_close("result", forward(own), layer(own), policy.compute_dtype)


def check_decode_attention(policy: Policy, layers: Sequence[AttentionLayer]) -> None:
    """The policy's decoding attention must equal the portable one.

    The spans are long enough to be cut, and the window leaves some of them empty.
    """
    metadata = AttentionMetadata(
        prompts=upload([1, 0, 1], policy.device),
        prompt_lengths=upload([7, 40, 7], policy.device),
        own_lengths=upload([0, 550, 200], policy.device),
        readers=upload([[1, 0], [0, 2]], policy.device),
        reader_places=upload([0, 0, 1], policy.device),
        longest_prompt=40,
        longest_own=560,
    )
    cache = KVCache([Tier(1, 520), Tier(2, 40), Tier(3, 560)], policy.device)
    for layer in layers:
        query, key, value, sinks = random_tensors(policy, *layer.shapes(tokens=3), (layer.heads,))
        window = 300 if layer.options.window else None
        options = replace(layer.options, window=window, sinks=sinks if layer.has_sinks else None)
        cache.allocate(like=[(key, value)])
        keys, values = cache.layers[0]
        random_keys, random_values = random_tensors(policy, keys.flat.shape, values.flat.shape)
        keys.flat.copy_(random_keys)
        values.flat.copy_(random_values)
        found = decode_attention(cache, metadata, policy.kernels)(query, key, value, options)
        expected = decode_attention(cache, metadata, Kernels())(query, key, value, options)
        check_close("attention", found, expected, policy.compute_dtype)


def check_replay(policy: Policy, memory: int) -> None:
    """Graphs must give what their steps give when they are launched one kernel at a time."""
    launched = _decode_examples(policy, replace(policy.kernels, cuda_graphs=False), memory)
    replayed = _decode_examples(policy, policy.kernels, memory)
    for found, expected in zip(replayed, launched, strict=True):
        if found.ids != expected.ids or not np.allclose(found.logprobs, expected.logprobs, atol=1e-3, equal_nan=True):
            raise Mismatch("A replayed step samples other tokens or log-probs than the step itself.")


def _decode_examples(policy: Policy, kernels: Kernels, memory: int) -> list[RequestState]:
    """Decodes two small groups of equal lengths. Their shapes, and so their rounding, are the same with any kernels."""
    prompts = [np.array([1, 2, last], np.int32) for last in (3, 4)]
    sampling = SamplingParams(max_tokens=5)
    requests = [RequestState(Request(prompts[seed // 2], sampling, seed), decode=str) for seed in range(4)]
    decoder = SharedPrefixDecoder(policy, kernels, deque(requests), memory)
    while not all(request.finish_reason for request in requests):
        decoder.step()
    return requests
