"""A value as a distribution over fixed atoms (Bellemare et al. 2017), and a scale for rewards that keeps it on them."""

import torch
from torch import Tensor, nn

ATOMS = 51
HIGHEST_ATOM = 5.0  # and the lowest is its negative
_SPACING = 2 * HIGHEST_ATOM / (ATOMS - 1)
_LARGEST_RETURN = 3.0  # once scaled, which leaves room for a policy that is better than any seen


def atoms() -> Tensor:
    return torch.linspace(-HIGHEST_ATOM, HIGHEST_ATOM, ATOMS)


def projected(probabilities: Tensor, values: Tensor) -> Tensor:
    """Shares each value's probability between the two atoms around it, which keeps the mean. All are [rows, atoms]."""
    places = (values / _SPACING).add_(ATOMS // 2).clamp_(0, ATOMS - 1)
    below = places.long().clamp_(0, ATOMS - 2)  # a NaN must not become an index
    upper_part = places.sub_(below).mul_(probabilities)
    shared = torch.zeros_like(probabilities).scatter_add_(1, below, probabilities - upper_part)
    shared[:, 1:].scatter_add_(1, below, upper_part)
    return shared


class ReturnScale(nn.Module):
    """What rewards are divided by. It follows the largest discounted return so far, so their unit does not matter.

    A value runs on past a time limit, and so may be far above the return of any short episode. So there an episode's
    gains are carried into the next, and a reward that has lasted two steps is taken to last for good.
    """

    largest: Tensor
    trailing: Tensor  # each environment's discounted return so far, and its last reward

    def __init__(self, num_envs: int, gamma: float) -> None:
        super().__init__()
        self._gamma = gamma
        self._horizon = 1 / (1 - gamma) if gamma < 1 else 1
        self.register_buffer("largest", torch.tensor(1e-8))
        self.register_buffer("trailing", torch.zeros(2, num_envs), persistent=False)

    def forward(self, rewards: Tensor) -> Tensor:
        return rewards * (_LARGEST_RETURN / self.largest)

    def observe(self, rewards: Tensor, ended: Tensor, truncated: Tensor) -> None:
        """Takes one step of every environment."""
        returns, last_rewards = self.trailing.unbind()
        returns.mul_(self._gamma).add_(rewards)
        lasting = torch.minimum(rewards, last_rewards).mul_(truncated).mul_(self._horizon)
        self.largest.clamp_(min=torch.maximum(returns.abs(), lasting).max())
        returns.copy_(returns.relu().mul_(truncated).where(ended, returns))
        last_rewards.copy_(rewards)
