"""A version is checked, not trusted: a replica's log-probs on a long prompt against the learner's."""

import asyncio
from concurrent.futures import Executor
from typing import Any

import numpy as np

from grpo.models.hardware import precision_of
from grpo.models.loading import context_length
from grpo.models.rope import rope_switch
from grpo.models.weights import Weights
from grpo.records import Sample
from grpo.rollout.engines.interface import Generation, Request, SamplingParams
from grpo.rollout.engines.replica import Replica
from grpo.runtime.errors import RunError

PROBE_LENGTH = 264  # long enough to be served from the prefix cache, which a stale one would spoil

_NEW_TOKENS = 8


def probe_length(config: Any) -> int:
    """Its prompt and new tokens together, for the model that has this config."""
    return min(PROBE_LENGTH, context_length(config) or PROBE_LENGTH, rope_switch(config) or PROBE_LENGTH)


class Probe:
    """Checks a replica's weights. The prompt never changes, so a prefix cache of older weights would show."""

    def __init__(self, weights: Weights, vocabulary: int, temperature: float, compute: Executor) -> None:
        self._weights = weights
        self._temperature = temperature
        self._compute = compute
        model = weights.policy.text_config
        length = probe_length(model)
        new_tokens = min(_NEW_TOKENS, length // 2)
        prompt = np.random.default_rng(0).integers(min(vocabulary, model.vocab_size), size=length - new_tokens)
        self._request = Request(prompt.astype(np.int32), SamplingParams(new_tokens, temperature), seed=0)

    async def check(self, replica: Replica, likely_fault: str) -> float:
        """Returns the mean gap."""
        replica.load += 1  # so that a hang is noticed
        try:
            sampled = await replica.generate(self._request)
        finally:
            replica.load -= 1
        if sampled.finish_reason != "length":
            raise replica.lose("somebody else aborted our request")
        gap = await asyncio.wrap_future(self._compute.submit(self._gap, sampled))
        tolerance = replica.config.probe_tolerance or self._rounding(replica)
        if not gap <= tolerance:
            raise RunError(
                f"{replica.name} is not running version {replica.version} of the weights: its log-probs differ from "
                f"the learner's by {gap:.2g}, and rounding explains {tolerance:.2g}. {likely_fault}, or it may "
                f"compute this model differently. If it is quantized, raise {replica.config.key}.probe_tolerance."
            )
        return gap

    def _gap(self, sampled: Generation) -> float:
        prompt = self._request.prompt_ids
        ids = np.concatenate([prompt, sampled.ids])
        sample = Sample(ids, loss_mask=np.arange(len(ids)) >= len(prompt))
        own = self._weights.logprobs(sample, self._temperature).numpy()
        return float(np.abs(own - sampled.logprobs).mean())

    def _rounding(self, replica: Replica) -> float:
        precisions = {precision_of(self._weights.policy.compute_dtype), replica.facts.precision}
        if "bf16" in precisions:
            rounding = 0.25
        elif "fp16" in precisions:
            rounding = 0.06
        else:
            rounding = 0.02 if replica.facts.is_on_gpu else 5e-4  # a GPU's attention kernels round to TF32
        return rounding / min(self._temperature, 1)
