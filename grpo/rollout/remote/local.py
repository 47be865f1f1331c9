"""The local engine in a Ray worker: its copy of the model, and the delivery that keeps that up to date."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from safetensors.torch import load_file

from grpo.models.hardware import precision_of
from grpo.models.kernel_checks import choose_kernels
from grpo.models.policy import Policy
from grpo.models.weights import Weights, check_complete, fill, write_pieces, written_shapes
from grpo.rollout.engines.delivery import FolderDelivery, new_version_folder
from grpo.rollout.engines.interface import Generation, Request
from grpo.rollout.engines.local.decoding import Decoding
from grpo.rollout.engines.local.engine import LocalEngine
from grpo.rollout.engines.replica import Facts


def send_own_code_by_value() -> None:
    """Makes pickles hold the classes that a trusted model or tokenizer came with, which a worker could not import."""
    import ray.cloudpickle

    for name, module in list(sys.modules.items()):
        if name.startswith("transformers_modules."):
            cloudpickle.register_pickle_by_value(module)
            ray.cloudpickle.register_pickle_by_value(module)


class TrainedDelivery(FolderDelivery):
    """Delivers the trained weights, an adapter's or all, as files with the learner's own names."""

    def __init__(self, weights: Weights, folder: Path) -> None:
        self._weights = weights
        self._folder = folder

    def stage(self, label: str) -> None:
        folder = new_version_folder(self._folder, label)
        write_pieces(self._weights.pieces(self._weights.trained), folder)
        check_complete(written_shapes(folder), self._weights.trained)

    async def send(self, sampler: Any, label: str) -> None:
        await sampler.ask("sampler", "load", await sampler.mirror(self._folder / label))


class LocalCopy:
    """The local engine on a copy of the policy, with the methods of a `Replica`."""

    def __init__(self, empty_policy: Policy, tokenizer: Any, memory: int | None, threads: int, gpus: int) -> None:
        self._policy = empty_policy
        self._device = torch.device("cuda" if gpus else "cpu")  # Ray hides no GPU from a worker that it gives none
        self._compute = ThreadPoolExecutor(1, "grpo-compute", initializer=torch.set_num_threads, initargs=(threads,))
        self._decoding = Decoding(empty_policy, tokenizer, memory)
        self._engine = LocalEngine(self._decoding, self._compute)
        self._replies = 0
        self._has_kernels = False

    async def start(self, frozen: str) -> Facts:
        await self.load(frozen)
        return Facts(precision_of(self._policy.compute_dtype), self._device.type == "cuda", {})

    async def load(self, folder: str) -> None:
        pieces = map(load_file, Path(folder).glob("*.safetensors"))
        await asyncio.wrap_future(self._compute.submit(fill, self._policy, pieces, self._device))

    async def generate(self, request: Request) -> Generation:
        generation = await self._engine.generate(request)
        self._replies += 1
        return generation

    async def abort(self) -> None:
        await self._engine.interrupt()

    async def pause(self) -> None:
        await self._engine.interrupt()

    async def resume(self, label: str, version: int) -> None:
        if self._policy.fast and not self._has_kernels:  # the learner chose for its own device
            await asyncio.wrap_future(self._compute.submit(choose_kernels, self._policy, trains=False))
            self._has_kernels = True
        await self._engine.update(version)

    def take_metrics(self) -> dict[str, float]:
        return self._engine.take_metrics()

    async def progress(self) -> object:
        return self._replies, self._decoding.tokens_in_flight

    async def end(self) -> str:
        return ""
