"""What the trainer's process holds on a GPU, and the parts of that which can make room for a server."""

from dataclasses import dataclass
from typing import Literal

from grpo.models.sizes import ModelSizes

# What waits in host memory while a server has the GPU. Each includes the one before it.
Move = Literal["nothing", "state", "layers"]
MOVES: tuple[Move, ...] = ("nothing", "state", "layers")


@dataclass(frozen=True)
class Occupancy:
    """Bytes on one rank's GPU. A policy that is only evaluated has no state, gradient or activations."""

    sizes: ModelSizes
    weights: int
    state: int = 0  # the masters, Adam's moments and the reference
    gradient: int = 0
    activations: int = 0  # of the longest sequence alone, which is the smallest micro-batch
    others: int = 0  # a teacher and reward models, which never move
    can_move: bool = True

    @property
    def peak(self) -> int:
        """While it trains."""
        return self.weights + self.state + self.gradient + self.activations + self.others

    def moved(self, move: Move) -> int:
        return {"nothing": 0, "state": self.state, "layers": self.state + sum(self.sizes.layer_bytes)}[move]

    def left(self, move: Move) -> int:
        """While a server generates. The probe brings layers that have moved back one at a time."""
        visiting = max(self.sizes.layer_bytes, default=0) if move == "layers" else 0
        return self.weights + self.state + self.others - self.moved(move) + visiting
