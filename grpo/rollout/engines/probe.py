"""A version is checked, not trusted: a replica's log-probs on a long prompt against the learner's."""

import asyncio
import io
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from grpo.models.experts.modules import routers
from grpo.models.hardware import precision_of
from grpo.models.rope import rope_switch
from grpo.models.source import context_length
from grpo.models.vision.processor import Processor
from grpo.models.weights import Weights
from grpo.records import Ids, Image, Sample
from grpo.rollout.engines.interface import Generation, Request, SamplingParams
from grpo.rollout.engines.replica import Replica
from grpo.runtime.errors import RunError

PROBE_LENGTH = 264  # long enough to be served from the prefix cache, which a stale one would spoil

_NEW_TOKENS = 8
_NEW_TOKENS_OF_MIXTURES = 32  # enough for a median
_REPEATS = 15  # more responses, after one that fails
_IMAGE_SIZE = (96, 64)
_RESAMPLING = 0.02  # the two sides may resize an image with different libraries


def probe_length(config: Any) -> int:
    """Its prompt and new tokens together, for the model that has this config."""
    return min(PROBE_LENGTH, context_length(config) or PROBE_LENGTH, rope_switch(config) or PROBE_LENGTH)


def image_probe_length(processor: Processor | None) -> int:
    """The most that the probe with an image takes; 0 in a run without images."""
    return len(_image_prompt(processor)[0]) + _NEW_TOKENS_OF_MIXTURES if processor else 0


class Probe:
    """Checks a replica's weights. The prompts never change, so a cache of older weights would show.

    With a `processor` it also checks on a prompt with an image, which covers the vision tower.
    """

    def __init__(
        self,
        weights: Weights,
        vocabulary: int,
        temperature: float,
        compute: Executor,
        processor: Processor | None = None,
    ) -> None:
        self._weights = weights
        self._temperature = temperature
        self._compute = compute
        self._is_mixture = bool(routers(weights.policy.model))
        model = weights.policy.text_config
        length = probe_length(model)
        new_tokens = min(_NEW_TOKENS_OF_MIXTURES if self._is_mixture else _NEW_TOKENS, length // 2)
        sampling = SamplingParams(new_tokens, temperature)
        prompt = np.random.default_rng(0).integers(min(vocabulary, model.vocab_size), size=length - new_tokens)
        self._requests = [Request(prompt.astype(np.int32), sampling, seed=0)]
        if processor:
            ids, images = _image_prompt(processor)
            self._requests.append(Request(ids, sampling, seed=0, images=images))

    async def check(self, replica: Replica, likely_fault: str) -> float:
        """Returns the largest of the prompts' gaps."""
        return max([await self._check(replica, request, likely_fault) for request in self._requests])

    async def _check(self, replica: Replica, request: Request, likely_fault: str) -> float:
        """A few tokens can be far off by chance, so a failure stands only if it holds over many more.

        Those answer the same prompt, so whatever is stale, in the weights or the cache, moves them as it did the first.
        """
        tolerance = replica.config.probe_tolerance or self._rounding(replica, request)
        differences = await self._differences(replica, [request])
        if not self._gap(differences) <= tolerance:
            repeats = [replace(request, seed=seed) for seed in range(1, 1 + _REPEATS)]
            differences = np.concatenate([differences, await self._differences(replica, repeats)])
        gap = self._gap(differences)
        if not gap <= tolerance:
            where = " after an image" if request.images else ""
            raise RunError(
                f"{replica.name} is not running version {replica.version} of the weights: its log-probs{where} differ "
                f"from the learner's by {gap:.2g} over {len(differences)} tokens, and rounding explains "
                f"{tolerance:.2g}. {likely_fault}, or it may compute this model differently. If it is quantized, "
                f"raise {replica.config.key}.probe_tolerance."
            )
        return gap

    async def _differences(self, replica: Replica, requests: list[Request]) -> NDArray[np.float32]:
        """For each token that the replica samples, how far its log-prob is from the learner's."""
        replica.load += 1  # so that a hang is noticed
        try:
            responses = await asyncio.gather(*map(replica.generate, requests))
        finally:
            replica.load -= 1
        if any(response.finish_reason != "length" for response in responses):
            raise replica.lose("somebody else aborted our request")
        ours = await asyncio.wrap_future(self._compute.submit(list, map(self._logprobs, requests, responses)))
        return np.abs(np.concatenate(ours) - np.concatenate([response.logprobs for response in responses]))

    def _logprobs(self, request: Request, sampled: Generation) -> NDArray[np.float32]:
        ids = np.concatenate([request.prompt_ids, sampled.ids])
        is_new = np.arange(len(ids)) >= len(request.prompt_ids)
        sample = Sample(ids, loss_mask=is_new, images=request.images, routing=sampled.routing)
        return self._weights.logprobs(sample, self._temperature).numpy()

    def _gap(self, differences: NDArray[np.float32]) -> float:
        """The mean difference, or for a mixture of experts the median.

        There, rounding gives a few tokens other experts, which moves them far. Wrong weights move all the tokens.
        """
        return float(np.median(differences) if self._is_mixture else differences.mean())

    def _rounding(self, replica: Replica, request: Request) -> float:
        precisions = {precision_of(self._weights.policy.compute_dtype), replica.facts.precision}
        if "bf16" in precisions:
            rounding = 0.25
        elif "fp16" in precisions:
            rounding = 0.06
        else:
            rounding = 0.02 if replica.facts.is_on_gpu else 5e-4  # a GPU's attention kernels round to TF32
        if request.images:
            rounding = max(rounding, _RESAMPLING)
        return rounding / min(self._temperature, 1)


def _image_prompt(processor: Processor) -> tuple[Ids, tuple[Image, ...]]:
    """A question about a picture of a few random colours. They blend smoothly, so that resizing it changes little."""
    colours = np.random.default_rng(0).integers(256, size=(2, 3, 3), dtype=np.uint8)
    file = io.BytesIO()
    PIL.Image.fromarray(colours).resize(_IMAGE_SIZE, PIL.Image.Resampling.BILINEAR).save(file, "PNG")
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}
    return processor.encode(processor.render([question], add_generation_prompt=True), [file.getvalue()])
