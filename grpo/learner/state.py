"""The weights and the optimizer's state in a checkpoint. They are whole there, and so fit any ranks and sharding."""

from pathlib import Path
from typing import Any

import numpy as np

from grpo.learner.sharding.interface import Sharding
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
    saved_shapes = {name: whole_shape(weight) for name, weight in state["weights"].items()}
    shapes = {name: whole_shape(weight) for name, weight in sharding.trained.items()}
    if saved_shapes != shapes:
        raise UserError("The checkpoint holds other weights than this run trains. Use the same model and adapter.")
    if state["reference"] and reference and not np.allclose(state["reference"], reference, rtol=1e-9):
        raise UserError("The KL reference is the model given, and the run started from another. Load it afresh.")
    for name in shapes:
        sharding.restore(name, state["weights"][name], state["optimizer"][name])


def check_may_write(folder: Path) -> None:
    """A save replaces its whole folder, so that must hold nothing but an earlier save."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise UserError(f"{folder} is a file. Give save() a folder.")
    names = {path.name for path in folder.iterdir()}
    others = [name for name in names - {"state.json", "checksums.json"} if not _is_tensor_file(name)]
    if others:
        raise UserError(f"{folder} holds {min(others)}, which save() would delete. Give it a folder of its own.")
    if (
        names
        and folder.resolve().parent.name == "checkpoints"
        and (folder.resolve().parent.parent / "run.json").exists()
    ):
        raise UserError(f"{folder} is a checkpoint of a run, which needs more than a learner saves. Choose another.")


def _is_tensor_file(name: str) -> bool:
    return name.startswith("tensors") and name.endswith(".safetensors")
