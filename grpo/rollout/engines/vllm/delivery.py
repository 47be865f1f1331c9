"""Deliveries of weights to vLLM through files. It answers 200 to an incomplete set, so each is checked here."""

import asyncio
import json
import re
import shutil
from pathlib import Path

import torch
from peft import get_peft_model_state_dict

from grpo.models.export import Export
from grpo.models.vision.tower import tower_weights
from grpo.models.weights import Named, Shapes, Weights, check_complete, write_pieces, written_shapes
from grpo.rollout.engines.delivery import LABEL_PREFIX, FolderDelivery, new_version_folder
from grpo.rollout.engines.replica import Lost
from grpo.rollout.engines.vllm.client import GENERATE
from grpo.rollout.engines.vllm.server import Server
from grpo.rollout.engines.vllm.transit import Transit
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError

_OTHER_WAY = "To send it merged into all the weights, set rollout.vllm.merge_adapter to true."
_CONFIG_FILE = "adapter_config.json"
_WEIGHTS_FILE = "adapter_model.safetensors"


class FileDelivery(FolderDelivery):
    """Writes all the weights to a folder, and has each server reload them from it."""

    def __init__(self, weights: Export, folder: Path, has_experts: bool = False) -> None:
        self._weights = weights
        self._folder = folder
        self._has_experts = has_experts

    def stage(self, label: str) -> None:
        folder = new_version_folder(self._folder, label)
        write_pieces(self._weights.pieces(), folder)
        check_complete(written_shapes(folder), self._weights.outline())

    async def send(self, server: Server, label: str) -> None:
        path = await server.mirror(self._folder / label)
        method = reload_method(server, self._has_experts)
        await server.post("/collective_rpc", method=method, kwargs={"weights_path": path})


def reload_method(server: Server, has_experts: bool) -> str:
    """The method by which this server's workers load all the weights."""
    return "reload_with_experts" if has_experts and not server.facts.is_on_gpu else "reload_weights"


class AdapterDelivery(FolderDelivery):
    """Saves the LoRA adapter to a folder, and has each server load it.

    Each version has a name and a folder of its own, since the server's cache takes equal ones for equal weights.
    """

    likely_fault = "Its base weights must be those of `model`, unchanged by an earlier run"

    def __init__(self, weights: Weights, transit: Transit, has_experts: bool = False) -> None:
        """`has_experts` says that it adapts fused experts, whose factors PEFT stacks in a layout of their own."""
        self._weights = weights
        self._has_experts = has_experts
        self._model = weights.policy.model
        self._transit = transit
        self._writing = asyncio.Lock()  # servers are checked side by side, on the same files

    def stage(self, label: str) -> None:
        # A server may read its adapter again at any time, and dies if the folder is gone.
        folder = new_version_folder(self._transit.folder, label, keep=1)
        adapter = self._model.active_adapter
        in_tower = set(tower_weights(self._model))  # an adapter is merged where those are used
        weights = {
            name: weight
            for name, weight in self._model.named_parameters()
            if weight not in in_tower and (weight.requires_grad or (".lora_" in name and f".{adapter}." in name))
        }
        saved = get_peft_model_state_dict(
            self._model, state_dict=self._weights.gather(weights), adapter_name=adapter, save_embedding_layers=False
        )
        on_cpu = {name: weight.cpu().contiguous() for name, weight in saved.items()}
        self._transit.save(on_cpu, folder / _WEIGHTS_FILE)
        self._model.peft_config[adapter].save_pretrained(str(folder))
        # In its files, PEFT leaves the adapter's name out of each weight's.
        expected = {"".join(name.rsplit(f".{adapter}", 1)): weight for name, weight in weights.items()}
        check_complete(written_shapes(folder), expected)

    async def send(self, server: Server, label: str) -> None:
        await self.leave(server)
        try:
            await self._load(server, label, self._transit.folder / label)
        except Lost:
            if not server.deliveries:
                warn(f"{server.name} did not load the adapter. {_OTHER_WAY}")
            raise

    async def check(self, server: Server, label: str) -> None:
        """Refuses a server that ignores part of the adapter. The probe would not notice: a new adapter changes nothing.

        Each kind of layer gets an adapter of its own, with large random weights, which must change the log-probs.
        """
        base = json.loads(await server.get("/v1/models"))["data"][0]["id"]
        unadapted = await _some_logprobs(server, base)
        shapes = written_shapes(self._transit.folder / label)
        for number, layer in enumerate(_one_of_each_kind(shapes)):
            name = f"{label}-trial-{number}"
            folder = self._transit.folder / f"trial-{number}"
            async with self._writing:
                if not folder.exists():
                    await asyncio.to_thread(self._write_trial, folder, layer, shapes, label)
            await self._load(server, name, folder)
            adapted = await _some_logprobs(server, name)
            await server.post("/v1/unload_lora_adapter", lora_name=name)
            if adapted == unadapted:
                raise UserError(f"{server.name} ignores the adapter on {layer}. {_OTHER_WAY}")

    async def leave(self, server: Server) -> None:
        """Unloads our adapters, those of a run that was killed too."""
        for model in json.loads(await server.get("/v1/models"))["data"]:
            if model["parent"] and model["id"].startswith(LABEL_PREFIX):
                await server.post("/v1/unload_lora_adapter", lora_name=model["id"])

    def close(self) -> None:
        self._transit.close()

    def _write_trial(self, folder: Path, layer: str, shapes: Shapes, label: str) -> None:
        folder.mkdir()
        self._transit.save(_trial_weights(layer, shapes), folder / _WEIGHTS_FILE)
        shutil.copy(self._transit.folder / label / _CONFIG_FILE, folder)

    async def _load(self, server: Server, name: str, folder: Path) -> None:
        path = await server.mirror(folder)
        await server.post("/v1/load_lora_adapter", lora_name=name, lora_path=path, is_3d_lora_weight=self._has_experts)


def _layer_of(tensor: str) -> str:
    """The path of the layer that an adapter's tensor is for. Both projections of fused experts count as one layer."""
    return tensor.partition(".lora_")[0].removeprefix("base_model.model.").removesuffix(".base_layer")


def _one_of_each_kind(shapes: Shapes) -> list[str]:
    """Of the adapted layers whose paths differ only in numbers, the first."""
    firsts: dict[str, str] = {}
    for layer in sorted(map(_layer_of, shapes)):
        firsts.setdefault(re.sub(r"\.\d+\.", ".", layer), layer)
    return list(firsts.values())


def _trial_weights(layer: str, shapes: Shapes) -> Named:
    """An adapter that changes `layer` by about the size of its input.

    The layers beside it are there as zeros, since vLLM joins some of them and may refuse one without the others.
    """
    generator = torch.Generator().manual_seed(0)
    parent = layer.rpartition(".")[0]
    weights = {}
    for name, shape in shapes.items():
        if _layer_of(name) == layer:
            weights[name] = torch.randn(shape, generator=generator) / shape[-1] ** 0.5
        elif _layer_of(name).rpartition(".")[0] == parent:
            weights[name] = torch.zeros(shape)
    return weights


async def _some_logprobs(server: Server, model: str) -> list[float]:
    """Of a few greedy tokens, after a prompt too short for the prefix cache: the same weights give the same numbers."""
    parameters = {"max_tokens": 4, "temperature": 0, "logprobs": 0, "ignore_eos": True, "detokenize": False}
    reply = await server.post(GENERATE, model=model, token_ids=list(range(11, 19)), sampling_params=parameters)
    (choice,) = json.loads(reply)["choices"]
    if choice["finish_reason"] != "length":
        raise server.lose("somebody else aborted our request")
    return [token["logprob"] for token in choice["logprobs"]["content"]]
