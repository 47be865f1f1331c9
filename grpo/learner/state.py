"""The weights and the optimizer's state in a checkpoint. They are whole there, and so fit any ranks and sharding."""

from pathlib import Path
from typing import Any

import numpy as np

from grpo.learner.sharding.interface import Sharding
from grpo.models.checkpoints import without_idle_tower
from grpo.models.weights import whole_shape
from grpo.runtime.errors import UserError


def weights_state(sharding: Sharding) -> dict[str, Any]:
    weights = {}
    optimizer = {}
    for name in sharding.trained:
        weights[name], optimizer[name] = sharding.saved(name)
    return {"weights": weights, "optimizer": optimizer}


def load_weights(sharding: Sharding, state: dict[str, Any], reference: list[float]) -> None:
    """`reference` is the checksums of the reference model, if one is kept. It is not stored, so it must be the same."""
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
    sharding.clear_optimizer()  # a weight that had no update yet has no moments to restore
    for name in shapes:
        sharding.restore(name, state["weights"][name], state["optimizer"][name])


def check_outside_a_run(folder: Path) -> None:
    """A run's checkpoints hold more than a learner saves, so a save among them would stop the run from resuming."""
    parent = folder.resolve().parent
    if parent.name == "checkpoints" and (parent.parent / "run.json").exists():
        raise UserError(f"{folder} is among the checkpoints of a run. Choose another path.")
