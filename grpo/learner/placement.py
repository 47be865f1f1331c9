"""What a sharding strategy tells the memory plan."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    """The share of each part of the learner that one rank's GPU holds."""

    weights: float = 1  # and the reference, which lies as they do
    gradient: float = 1
    state: float = 1  # the masters and Adam's moments
    can_move: bool = True  # whether its tensors may wait in host memory while a server has the GPU
