"""A stand-in for a vLLM server on the learner's GPU: a copy of the policy that notes what it is told."""

import copy
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import torch

from grpo.rollout.engines.delivery import Delivery
from grpo.rollout.engines.interface import Generation
from grpo.rollout.engines.replica import Facts, Replica
from grpo.rollout.engines.vllm.plan import plan_servers


class StandIn(Replica):
    name = "The stand-in"

    def __init__(self, note, model, config):
        super().__init__(config)
        self.model = model
        self._note = note

    async def start(self):
        self._note("start")
        return Facts("bf16", is_on_gpu=True, library_versions={})

    async def sleep(self):
        await self.drain()
        self._note("sleep")
        self.is_asleep = True

    async def pause(self):
        self._note("wake weights")

    async def resume(self, label, version):
        self._note("wake cache")
        self.is_asleep = False

    @torch.no_grad()
    async def generate(self, request):
        self._note("probe" if len(request.prompt_ids) > 200 else "generate")
        generator = torch.Generator().manual_seed(request.seed)
        ids = request.prompt_ids.tolist()
        logprobs = []
        for _ in range(request.sampling.max_tokens):
            logits = self.model(torch.tensor([ids], device=self.model.device)).logits[0, -1]
            distribution = logits.float().cpu().log_softmax(-1)
            ids.append(distribution.exp().multinomial(1, generator=generator).item())
            logprobs.append(distribution[ids[-1]].item())
        versions = np.full(len(logprobs), self.version, np.int32)
        return Generation(np.int32(ids[-len(logprobs) :]), np.float32(logprobs), versions, "length")

    async def abort(self):
        pass

    async def progress(self):
        return object()

    async def end(self):
        self._note("end")
        return ""


class Copying(Delivery):
    def __init__(self, note, weights):
        self._note = note
        self._weights = weights

    async def deliver(self, replicas, label):
        self._note("deliver")
        for piece in self._weights.pieces(dict(self._weights.policy.model.named_parameters())):
            replicas[0].model.load_state_dict(piece, strict=False)


@contextmanager
def vllm_planned(**fields):
    """Has `auto` choose vLLM on any device, with these fields in its plan."""

    def plan(rollout, *arguments):
        return replace(plan_servers(rollout.model_copy(update={"engine": "vllm"}), *arguments), **fields)

    with patch("grpo.rollout.plan.plan_servers", plan):
        yield


# With no memory plan, the learner moves all that it can.
SHARING = {"shares_gpu": True, "sharing_ranks": (0,), "memory": None}
ROLLOUT = {"vllm": {"executable": sys.executable}, "max_staleness": 0, "max_completion_length": 4}


@contextmanager
def standing_in(model, note):
    """Has the engine use a stand-in with a copy of `model`. The fleet, the probe and the moves are the real ones."""
    make = partial(StandIn, note, copy.deepcopy(model))
    with (
        patch("grpo.rollout.engines.vllm.opening.Server", lambda host, plan, *_: make(plan.config)),
        patch("grpo.rollout.engines.vllm.opening.make_delivery", lambda _, weights, *__, **___: Copying(note, weights)),
    ):
        yield
