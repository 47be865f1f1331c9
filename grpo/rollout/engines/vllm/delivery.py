"""Deliveries of weights to vLLM through files. It answers 200 to an incomplete set, so each is checked here."""

import json
from pathlib import Path

from peft import get_peft_model_state_dict
from safetensors.torch import save_file

from grpo.models.export import Export
from grpo.models.weights import Weights, check_complete, write_pieces, written_shapes
from grpo.rollout.engines.delivery import LABEL_PREFIX, Delivery, new_version_folder
from grpo.rollout.engines.vllm.server import Server


class FileDelivery(Delivery):
    """Writes all the weights to a folder, and has each server reload them from it."""

    def __init__(self, weights: Export, folder: Path) -> None:
        self._weights = weights
        self._folder = folder

    def stage(self, label: str) -> None:
        folder = new_version_folder(self._folder, label)
        write_pieces(self._weights.pieces(), folder)
        check_complete(written_shapes(folder), self._weights.outline())

    async def send(self, server: Server, label: str) -> None:
        path = await server.mirror(self._folder / label)
        await server.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": path})


class AdapterDelivery(Delivery):
    """Saves the LoRA adapter to a folder, and has each server load it.

    Each version has a name and a folder of its own, since the server's cache takes equal ones for equal weights.
    """

    likely_fault = "Its base weights must be those of `model`, unchanged by an earlier run"

    def __init__(self, weights: Weights, folder: Path) -> None:
        self._weights = weights
        self._model = weights.policy.model
        self._folder = folder

    def stage(self, label: str) -> None:
        # A server may read its adapter again at any time, and dies if the folder is gone.
        folder = new_version_folder(self._folder, label, keep=1)
        adapter = self._model.active_adapter
        weights = {
            name: weight
            for name, weight in self._model.named_parameters()
            if weight.requires_grad or (".lora_" in name and f".{adapter}." in name)
        }
        saved = get_peft_model_state_dict(
            self._model, state_dict=self._weights.gather(weights), adapter_name=adapter, save_embedding_layers=False
        )
        on_cpu = {name: weight.cpu().contiguous() for name, weight in saved.items()}
        save_file(on_cpu, folder / "adapter_model.safetensors")
        self._model.peft_config[adapter].save_pretrained(str(folder))
        # In its files, PEFT leaves the adapter's name out of each weight's.
        expected = {"".join(name.rsplit(f".{adapter}", 1)): weight for name, weight in weights.items()}
        check_complete(written_shapes(folder), expected)

    async def send(self, server: Server, label: str) -> None:
        await self.leave(server)
        path = await server.mirror(self._folder / label)
        await server.post("/v1/load_lora_adapter", lora_name=label, lora_path=path)

    async def leave(self, server: Server) -> None:
        """Unloads our adapters, those of a run that was killed too."""
        for model in json.loads(await server.get("/v1/models"))["data"]:
            if model["parent"] and model["id"].startswith(LABEL_PREFIX):
                await server.post("/v1/unload_lora_adapter", lora_name=model["id"])
