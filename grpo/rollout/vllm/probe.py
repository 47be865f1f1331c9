"""A version is checked, not trusted: a server's log-probs on a long prompt against the learner's."""

import asyncio
from concurrent.futures import Executor

import numpy as np
import torch

from grpo.models.packing import pack
from grpo.models.policy import Policy
from grpo.rollout.engine import Generation, Request, Sampling
from grpo.rollout.vllm.client import Server
from grpo.rollout.vllm.plan import PROBE_LENGTH, Plan
from grpo.runtime.errors import RunError
from grpo.runtime.records import Response

_NEW_TOKENS = 8


class Probe:
    """The prompt is the same every time, so that a prefix cache left from older weights would serve it."""

    def __init__(self, policy: Policy, vocabulary: int, plan: Plan, compute: Executor) -> None:
        self._policy, self._plan, self._compute = policy, plan, compute
        length = min(PROBE_LENGTH, plan.context)
        new_tokens = min(_NEW_TOKENS, length // 2)
        prompt = np.random.default_rng(0).integers(vocabulary, size=length - new_tokens, dtype=np.int32)
        self._request = Request(prompt, Sampling(new_tokens, plan.rollout.temperature), seed=0)

    def check_learner(self) -> None:
        """Otherwise the servers would be blamed, and restarted."""
        if (
            not torch.stack([weight.sum() for weight in self._policy.parameters() if weight.requires_grad])
            .isfinite()
            .all()
        ):
            raise RunError("The learner's weights are not finite, so they were not sent. The checkpoints are intact.")

    async def check(self, server: Server) -> float:
        """Returns the mean gap."""
        server.load += 1  # so that a hang is noticed
        try:
            sampled = await server.generate(self._request)
        finally:
            server.load -= 1
        if sampled.finish_reason != "length":
            raise server.lose("somebody else aborted our request")
        gap = await asyncio.wrap_future(self._compute.submit(self._gap, sampled))
        if not gap <= (tolerance := self._tolerance(server)):
            hint = (
                "Its base weights must be those of `model`, unchanged by an earlier run"
                if self._plan.delivery == "lora"
                else "It may have skipped a tensor"
            )
            raise RunError(
                f"The vLLM server at {server.url} is not running version {server.version} of the weights: its "
                f"log-probs differ from the learner's by {gap:.2g}, and rounding explains {tolerance:.2g}. {hint}, "
                "or vLLM may compute this model differently. If it is quantized, raise rollout.vllm.probe_tolerance."
            )
        return gap

    @torch.no_grad()
    def _gap(self, sampled: Generation) -> float:
        mask = np.ones(len(sampled.ids), np.bool_)
        response = Response(
            "", self._request.prompt_ids, sampled.ids, sampled.logprobs, sampled.versions, mask, "length"
        )
        (batch,) = pack([response], budget=0)
        expected = self._policy(batch, self._request.sampling.temperature).logprobs
        return float(np.abs(expected.cpu().numpy() - sampled.logprobs).mean())

    def _tolerance(self, server: Server) -> float:
        if self._plan.config.probe_tolerance:
            return self._plan.config.probe_tolerance
        if self._plan.precision != "fp32" or server.dtype != "float32":
            rounding = 0.25
        else:
            rounding = 0.02 if server.is_on_gpu else 5e-4  # a GPU's attention kernels round their inputs to TF32
        return rounding / min(self._request.sampling.temperature, 1)
