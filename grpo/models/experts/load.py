"""How many tokens each expert got, and the metrics that are logged of it."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class ExpertLoad:
    """Counts over the tokens that predict a trained one. A token that samples share counts for each of them.

    They are tensors on the device while passes add to them, and NumPy's after `on_host`.
    """

    tokens: Any  # [layers, experts]
    replayed: Any  # choices of a token's experts in a layer that were the sampler's
    differing: Any  # those of them that the learner would have made otherwise

    def __add__(self, other: "ExpertLoad") -> "ExpertLoad":
        return ExpertLoad(
            tokens=self.tokens + other.tokens,
            replayed=self.replayed + other.replayed,
            differing=self.differing + other.differing,
        )

    def on_host(self) -> "ExpertLoad":
        return ExpertLoad(self.tokens.cpu().numpy(), int(self.replayed), int(self.differing))

    def metrics(self) -> dict[str, float]:
        busiest = self.tokens.max(axis=1) / self.tokens.mean(axis=1)
        metrics = {"experts/max_load": float(busiest.mean()), "experts/idle": float(np.mean(self.tokens == 0))}
        if self.replayed:
            metrics["experts/routing_mismatch"] = self.differing / self.replayed
        return metrics
