"""The Bradley-Terry loss of a reward model: the better of two responses wins with the sigmoid of their scores' gap."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import logsigmoid


@dataclass(frozen=True)
class BradleyTerry:
    """The loss of one example, which is the mean over its pairs in which one response is better.

    So an example counts the same however many responses it has, as in InstructGPT.
    """

    weight: float = 1.0  # of each example
    center_rewards_coefficient: float = 0.0

    def __call__(self, scores: Tensor, rank: Tensor, margin: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Each response's share of the loss, and the example's metrics. Every tensor has an entry for each response.

        A response with a higher `rank` is better, and its score should be higher by `margin`.
        """
        is_better = rank[:, None] > rank
        share = is_better / is_better.sum()
        gaps = scores[:, None] - scores
        losses = -logsigmoid(gaps - margin[:, None])
        if self.center_rewards_coefficient:
            losses = losses + self.center_rewards_coefficient * (scores[:, None] + scores).square()
        metrics = {"accuracy": (share * (gaps > 0)).sum(), "margin": (share * gaps).sum()}
        return self.weight * (share * losses).sum(1), metrics
