"""Ways for the learner's weights to reach a server. vLLM answers 200 to an incomplete set, so we count them."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from peft import get_peft_model_state_dict
from safetensors.torch import save_file
from torch import Tensor

from grpo.models.export import Export, Shapes, written_shapes
from grpo.models.policy import Policy
from grpo.rollout.vllm.client import Server
from grpo.runtime.errors import RunError

LABEL_PREFIX = "grpo-"


class Delivery(Protocol):
    replaces_all_weights: bool

    def stage(self, label: str) -> None:
        """Runs once per version, on the learner's thread, while the servers still generate."""

    async def send(self, server: Server, label: str) -> None:
        """The server is paused."""

    async def leave(self, server: Server) -> None:
        """The server is lost, or the run is ending."""


class FileDelivery:
    replaces_all_weights = True

    def __init__(self, weights: Export, folder: Path) -> None:
        self._weights, self._folder = weights, folder

    def stage(self, label: str) -> None:
        folder = _new_folder(self._folder, label, keep=0)
        self._weights.write(folder)
        check_complete(written_shapes(folder), self._weights.outline())

    async def send(self, server: Server, label: str) -> None:
        await server.post(
            "/collective_rpc", method="reload_weights", kwargs={"weights_path": str(self._folder / label)}
        )

    async def leave(self, server: Server) -> None:
        """The server has read its files."""


class AdapterDelivery:
    """Each version has a name and a folder of its own: the server's cache takes equal ones for equal weights."""

    replaces_all_weights = False

    def __init__(self, policy: Policy, folder: Path) -> None:
        self._model, self._folder = policy.model, folder

    def stage(self, label: str) -> None:
        # A server may read its adapter again at any time, and dies if the folder is gone.
        folder, name = _new_folder(self._folder, label, keep=1), self._model.active_adapter
        weights = get_peft_model_state_dict(self._model, adapter_name=name, save_embedding_layers=False)
        save_file(
            {key: weight.cpu().contiguous() for key, weight in weights.items()}, folder / "adapter_model.safetensors"
        )
        self._model.peft_config[name].save_pretrained(str(folder))
        trained = {
            "".join(key.rsplit(f".{name}", 1)): weight
            for key, weight in self._model.named_parameters()
            if weight.requires_grad or (".lora_" in key and f".{name}." in key)
        }
        check_complete(written_shapes(folder), trained)

    async def send(self, server: Server, label: str) -> None:
        await self.leave(server)
        await server.post("/v1/load_lora_adapter", lora_name=label, lora_path=str(self._folder / label))
        server.model = label

    async def leave(self, server: Server) -> None:
        """Unloads our adapters, those of a run that was killed too."""
        for model in json.loads(await server.get("/v1/models"))["data"]:
            if model["parent"] and model["id"].startswith(LABEL_PREFIX):
                await server.post("/v1/unload_lora_adapter", lora_name=model["id"])


def check_complete(found: Shapes, weights: Mapping[str, Tensor]) -> None:
    expected = {name: tuple(weight.shape) for name, weight in weights.items()}
    faults = [f"{name} is missing" for name in expected if name not in found]
    faults += [f"{name} is not one of the learner's" for name in found if name not in expected]
    faults += [
        f"{name} has shape {shape}, not {expected[name]}"
        for name, shape in found.items()
        if shape != expected.get(name, shape)
    ]
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise RunError(f"The weights for vLLM are not complete: {'; '.join(faults[:3])}{more}.")


def _new_folder(root: Path, label: str, keep: int) -> Path:
    earlier = sorted(root.glob(f"{LABEL_PREFIX}*"), key=lambda path: int(path.name.rpartition("-")[2]), reverse=True)
    for folder in earlier[keep:]:
        shutil.rmtree(folder)
    (root / label).mkdir()
    return root / label
