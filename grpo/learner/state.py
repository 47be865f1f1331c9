"""The weights and the optimizer's state in a checkpoint. They are whole there, and so fit any ranks and sharding."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from grpo.learner.sharding.interface import Sharding
from grpo.models.checkpoints import without_idle_tower
from grpo.models.weights import whole_shape
from grpo.runtime.errors import UserError
from grpo.runtime.ranks import Ranks


class TrainedState:
    """The masters and Adam's state of all the ranks. Every rank makes one, and rank 0 calls it while it leads."""

    def __init__(self, sharding: Sharding, ranks: Ranks) -> None:
        self._sharding = sharding
        self._ranks = ranks
        ranks.serve(self)

    def state_dict(self) -> dict[str, Any]:
        weights: dict[str, Any] = {}
        optimizer: dict[str, Any] = {}
        for name in self._sharding.trained:
            master, moments = self._sharding.saved(name)
            if self._sharding.is_replicated:
                weights[name] = master
                optimizer[name] = {
                    key: value.clone() if self._sharding.is_8bit else value for key, value in moments.items()
                }
            else:
                weights[name] = partial(self._whole, name, None)
                optimizer[name] = {
                    key: value.clone() if key == "step" else partial(self._whole, name, key)
                    for key, value in moments.items()
                }
        return {"weights": weights, "optimizer": optimizer}

    def load_state_dict(self, state: dict[str, Any], reference: list[float]) -> None:
        """`reference` is the checksums of the reference model, if one is kept. It is not stored, so it must match."""
        sharding = self._sharding
        state = without_idle_tower(state, sharding.policy)
        saved_shapes = {name: whole_shape(weight) for name, weight in state["weights"].items()}
        shapes = {name: whole_shape(weight) for name, weight in sharding.trained.items()}
        if saved_shapes != shapes:
            advice = "Use the same model and adapter."
            if any(".lora_" in name for name in saved_shapes) and any(".experts." in name for name in shapes):
                advice += (
                    " A mixture of experts saved with LoRA on all linear layers needs lora.target_modules [all-linear]."
                )
            raise UserError(f"The checkpoint holds other weights than this run trains. {advice}")
        if state["reference"] and reference and not np.allclose(state["reference"], reference, rtol=1e-9):
            raise UserError("The KL reference is the model given, and the run started from another. Load it afresh.")
        for moments in state["optimizer"].values():
            was_8bit = "state1" in moments
            if moments and was_8bit != sharding.is_8bit:
                saved_with = "adamw_8bit" if was_8bit else "adamw"
                raise UserError(f"The run being resumed has optim.optimizer = {saved_with}. It cannot change.")
        self._ranks.call(sharding.clear_optimizer)  # a weight that had no update yet has no moments to restore
        for name in shapes:
            moments = {key: value.clone() for key, value in state["optimizer"][name].items()}
            self._ranks.call(self._restore, name, state["weights"][name].clone(), moments)
        self._ranks.call(sharding.write_policy)

    def _whole(self, name: str, key: str | None) -> torch.Tensor:
        parts = self._ranks.each(self._part, [(name, key)] * self._ranks.count)
        return torch.cat(parts).view(whole_shape(self._sharding.trained[name]))

    def _part(self, which: tuple[str, str | None]) -> torch.Tensor:
        name, key = which
        master, moments = self._sharding.saved(name)
        return (moments[key] if key else master).to("cpu", copy=True)

    def _restore(self, name: str, master: torch.Tensor, moments: dict[str, torch.Tensor]) -> None:
        if not self._sharding.is_replicated:
            span = self._sharding.span(name)
            own = slice(span.start, span.stop)
            master = master.flatten()[own]
            moments = {key: value if key == "step" else value.flatten()[own] for key, value in moments.items()}
        self._sharding.restore(name, master, moments)


def check_outside_a_run(folder: Path) -> None:
    """A run's checkpoints hold more than a learner saves, so a save among them would stop the run from resuming."""
    parent = folder.resolve().parent
    if parent.name == "checkpoints" and (parent.parent / "run.json").exists():
        raise UserError(f"{folder} is among the checkpoints of a run. Choose another path.")
