"""Weights through files. vLLM answers 200 to an incomplete set, so we count them."""

import json
from pathlib import Path

from peft import get_peft_model_state_dict
from safetensors.torch import save_file

from grpo.models.export import Export
from grpo.models.weights import Weights, check_complete, write_pieces, written_shapes
from grpo.rollout.engines.delivery import LABEL_PREFIX, Delivery, new_version_folder
from grpo.rollout.engines.vllm.server import Server


class FileDelivery(Delivery):
    def __init__(self, weights: Export, folder: Path) -> None:
        self._weights, self._folder = weights, folder

    def stage(self, label: str) -> None:
        folder = new_version_folder(self._folder, label)
        write_pieces(self._weights.pieces(), folder)
        check_complete(written_shapes(folder), self._weights.outline())

    async def send(self, sampler: Server, label: str) -> None:
        path = await sampler.mirror(self._folder / label)
        await sampler.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": path})


class AdapterDelivery(Delivery):
    """Each version has a name and a folder of its own: the server's cache takes equal ones for equal weights."""

    likely_fault = "Its base weights must be those of `model`, unchanged by an earlier run"

    def __init__(self, weights: Weights, folder: Path) -> None:
        self._weights, self._model, self._folder = weights, weights.policy.model, folder

    def stage(self, label: str) -> None:
        # A server may read its adapter again at any time, and dies if the folder is gone.
        folder, name = new_version_folder(self._folder, label, keep=1), self._model.active_adapter
        own = {
            key: weight
            for key, weight in self._model.named_parameters()
            if weight.requires_grad or (".lora_" in key and f".{name}." in key)
        }
        saved = get_peft_model_state_dict(self._model, self._weights.gather(own), name, save_embedding_layers=False)
        save_file({key: one.cpu().contiguous() for key, one in saved.items()}, folder / "adapter_model.safetensors")
        self._model.peft_config[name].save_pretrained(str(folder))
        check_complete(written_shapes(folder), {"".join(key.rsplit(f".{name}", 1)): one for key, one in own.items()})

    async def send(self, sampler: Server, label: str) -> None:
        await self.leave(sampler)
        path = await sampler.mirror(self._folder / label)
        await sampler.post("/v1/load_lora_adapter", lora_name=label, lora_path=path)

    async def leave(self, sampler: Server) -> None:
        """Unloads our adapters, those of a run that was killed too."""
        for model in json.loads(await sampler.get("/v1/models"))["data"]:
            if model["parent"] and model["id"].startswith(LABEL_PREFIX):
                await sampler.post("/v1/unload_lora_adapter", lora_name=model["id"])
