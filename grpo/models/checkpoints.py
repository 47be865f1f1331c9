"""A policy to measure, wherever it is: a model, an adapter, one of our checkpoints, or a run folder."""

from pathlib import Path
from typing import Any

import torch

from grpo.models.config import LoraConfig
from grpo.models.hardware import Precision
from grpo.models.loading import inspect_model, load_model, new_adapter
from grpo.models.policy import Policy
from grpo.runtime.checkpoint import Checkpoints
from grpo.runtime.errors import UserError


def describe_model(model: Any, tokenizer: Any) -> dict[str, Any]:
    """What a checkpoint needs, beside its config and weights, to become a model again."""
    return {}


class _OneCheckpoint(Checkpoints):
    def path(self, step: int) -> Path:
        return self.root


class StoredPolicy:
    """A checkpoint holds only the weights that were trained, and names the model that has the rest."""

    def __init__(self, name: str) -> None:
        path = Path(name).expanduser()
        if (path / "run.json").exists():
            steps = (checkpoints := Checkpoints(path / "checkpoints")).steps()
            if not steps and not (path / "final").is_dir():
                raise UserError(f"The run {name} has no checkpoint yet.")
            path = checkpoints.path(steps[-1]) if steps else path / "final"
            name = str(path)
        self.name, self._trained, lora = name, {}, LoraConfig()
        if (path / "state.json").exists():
            state = _OneCheckpoint(path).load(0)
            if "learner" not in state or not state.get("config", {}).get("model"):
                raise UserError(f"{name} is not the checkpoint of a language model that has a name or a folder.")
            self._trained, name = state["learner"]["weights"], state["config"]["model"]
            lora = LoraConfig(**state["config"]["lora"])
        self.source = inspect_model(name)
        self._new_adapter = new_adapter(self.source, lora, None)
        self.adapter = self._new_adapter or self.source.adapter

    @torch.no_grad()
    def load(self, precision: Precision) -> Policy:
        policy = Policy(load_model(self.source, self._new_adapter, precision, needs_masters=False), precision)
        weights = dict(policy.named_parameters())
        for name, value in self._trained.items():
            if name not in weights or weights[name].shape != value.shape:
                raise UserError(
                    f"{self.name} holds {name}, which does not fit {self.source.base}. "
                    "If that run was given its model or `peft_config` from Python, use its final/ folder."
                )
            weights[name].copy_(value)
        return policy
