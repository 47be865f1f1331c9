"""Top-k and top-p, as a share of the probability: what an engine that applies them divides by."""

from dataclasses import dataclass

import torch
from torch import Tensor

_FIRST_CANDIDATES = 64  # most rows reach top-p within these, and so need no sort of the vocabulary
_GROWTH = 32


@dataclass(frozen=True)
class Truncation:
    """Top-k (0: off), then top-p of what remains."""

    top_k: int
    top_p: float

    def log_kept(self, probabilities: Tensor, targets: Tensor) -> Tensor:
        """The log of the probability that top-k and top-p keep in each row, from [N, vocabulary] to [N].

        `targets` were sampled, so they are kept, even where rounding or newer weights put one past the cut.
        """
        if 0 < self.top_k < probabilities.shape[1]:
            kth = probabilities.topk(self.top_k).values[:, -1:]
            total = probabilities.where(probabilities >= kth, 0).sum(1)  # ties with the k-th stay
            least = kth[:, 0]
        else:
            total = probabilities.sum(1)
            least = torch.zeros_like(total)
        if self.top_p < 1:
            total, least = _nucleus(probabilities, self.top_p * total, _FIRST_CANDIDATES)
        own = probabilities.gather(1, targets[:, None])[:, 0]
        is_past_cut = own < least
        return (total + own * is_past_cut).log()


def _nucleus(probabilities: Tensor, wanted: Tensor, candidates: int) -> tuple[Tensor, Tensor]:
    """The sum and the least of each row's fewest probabilities that add up to `wanted`."""
    vocabulary = probabilities.shape[1]
    likeliest = probabilities.topk(min(candidates, vocabulary)).values
    sums = likeliest.cumsum(1)
    last = (sums[:, :-1] < wanted[:, None]).sum(1, keepdim=True)
    total = sums.gather(1, last)[:, 0]
    least = likeliest.gather(1, last)[:, 0]
    short = total < wanted
    if candidates < vocabulary and short.any():
        total[short], least[short] = _nucleus(probabilities[short], wanted[short], candidates * _GROWTH)
    return total, least
