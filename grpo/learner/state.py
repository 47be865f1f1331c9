"""The weights and the optimizer's state in a checkpoint. Each rank writes its spans, and reads any others it needs."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from grpo.learner.sharding.interface import Sharding
from grpo.models.checkpoints import idle_tower_weights
from grpo.models.weights import whole_shape
from grpo.runtime.errors import UserError
from grpo.runtime.parts import Part, Parted, PartWriter
from grpo.runtime.ranks import Ranks
from grpo.runtime.tensor_files import StoredTensor


class _StoredWeight(NamedTuple):
    master: StoredTensor
    moments: dict[str, StoredTensor]


class TrainedState:
    """The masters and Adam's state of all the ranks. Every rank makes one, and rank 0 calls it while it leads."""

    def __init__(self, sharding: Sharding, ranks: Ranks) -> None:
        self._sharding = sharding
        self._ranks = ranks
        self._writer = PartWriter(ranks, self._own_parts, can_write_alone=sharding.is_replicated)
        ranks.serve(self)

    def state_dict(self) -> dict[str, Any]:
        """A `Parted` for each tensor. The values are those at the moment when a checkpoint of it is begun."""
        weights = {}
        optimizer = {}
        for name in self._sharding.trained:
            _, moments = self._sharding.saved(name)
            weights[name] = Parted(name, self._writer)
            optimizer[name] = {key: Parted(f"{name}/{key}", self._writer) for key in moments}
        return {"weights": weights, "optimizer": optimizer}

    def load_state_dict(self, state: dict[str, Any], reference: list[float]) -> None:
        """Takes what `read_checkpoint` gave.

        `reference` is the checksums of the reference model, if one is kept. It is not stored, so it must be the same.
        """
        idle = idle_tower_weights(state, self._sharding.policy)
        stored = {
            name: _StoredWeight(master, state["optimizer"][name].places)
            for name, master in state["weights"].places.items()
            if name not in idle
        }
        self._check_fits(stored)
        saved_reference = [] if idle else state["reference"]  # whose checksums would include the idle weights
        if saved_reference and reference and not np.allclose(saved_reference, reference, rtol=1e-9):
            raise UserError("The KL reference is the model given, and the run started from another. Load it afresh.")
        self._ranks.call(self._restore, stored)

    def _check_fits(self, stored: dict[str, _StoredWeight]) -> None:
        shapes = {name: whole_shape(weight) for name, weight in self._sharding.trained.items()}
        if {name: weight.master.shape for name, weight in stored.items()} != shapes:
            advice = "Use the same model and adapter."
            if any(".lora_" in name for name in stored) and any(".experts." in name for name in shapes):
                advice += (
                    " A mixture of experts saved with LoRA on all linear layers needs lora.target_modules [all-linear]."
                )
            raise UserError(f"The checkpoint holds other weights than this run trains. {advice}")
        for _, moments in stored.values():
            was_8bit = "state1" in moments
            if moments and was_8bit != self._sharding.is_8bit:
                saved_with = "adamw_8bit" if was_8bit else "adamw"
                raise UserError(f"The run being resumed has optim.optimizer = {saved_with}. It cannot change.")

    def _restore(self, stored: dict[str, _StoredWeight]) -> None:
        """Each rank reads its span of one weight at a time."""
        sharding = self._sharding
        sharding.clear_optimizer()  # a weight that had no update yet has no moments to restore
        for name, (master, moments) in stored.items():
            span = None if sharding.is_replicated else sharding.span(name)
            sharding.restore(
                name,
                master.read(span),
                {key: moment.read(None if key == "step" else span) for key, moment in moments.items()},
            )
        sharding.write_policy()

    def _own_parts(self, writers: int) -> dict[str, Part]:
        return self._share_of_replica(writers) if self._sharding.is_replicated else self._spans()

    def _spans(self) -> dict[str, Part]:
        parts = {}
        for name, weight in self._sharding.trained.items():
            span = self._sharding.span(name)
            master, moments = self._sharding.saved(name)
            if span:
                parts[name] = Part(master, span.start, whole_shape(weight))
            for key, values in moments.items():
                if key == "step" and self._ranks.rank == 0:
                    parts[f"{name}/{key}"] = Part(values, 0, tuple(values.shape))
                elif key != "step" and span:
                    parts[f"{name}/{key}"] = Part(values, span.start, whole_shape(weight))
        return parts

    def _share_of_replica(self, writers: int) -> dict[str, Part]:
        """Rank 0 writes the masters, since only it has a callback's edits. Moments go to whichever rank has least."""
        sizes = {name: math.prod(whole_shape(weight)) for name, weight in self._sharding.trained.items()}
        loads = [sum(sizes.values())] + [0] * (writers - 1)
        tensors = {}
        for name, size in sizes.items():
            writer = loads.index(min(loads))
            loads[writer] += 2 * size
            master, moments = self._sharding.saved(name)
            if self._ranks.rank == 0:
                tensors[name] = master
            if self._ranks.rank == writer:
                tensors |= {f"{name}/{key}": values for key, values in moments.items()}
        return {name: Part(values, 0, tuple(values.shape)) for name, values in tensors.items()}


def check_outside_a_run(folder: Path) -> None:
    """A run's checkpoints hold more than a learner saves, so a save among them would stop the run from resuming."""
    parent = folder.resolve().parent
    if parent.name == "checkpoints" and (parent.parent / "run.json").exists():
        raise UserError(f"{folder} is among the checkpoints of a run. Choose another path.")
