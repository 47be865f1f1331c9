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
    return (_shared_densely if places.is_cuda else _shared_by_index)(probabilities, places)


def _shared_by_index(probabilities: Tensor, places: Tensor) -> Tensor:
    below = places.long().clamp_(0, ATOMS - 2)  # a NaN must not become an index
    upper_part = (places - below).mul_(probabilities)
    shared = torch.zeros_like(probabilities).scatter_add_(1, below, probabilities - upper_part)
    shared[:, 1:].scatter_add_(1, below, upper_part)
    return shared


def _shared_densely(probabilities: Tensor, places: Tensor) -> Tensor:
    """More work, but a GPU would add by index in no fixed order, and a seed would not repeat its run."""
    distances = (places[..., None] - torch.arange(ATOMS, device=places.device)).abs_()
    return (1 - distances).relu_().mul_(probabilities[..., None]).sum(1)


class ReturnScale(nn.Module):
    """What rewards are divided by. It follows the largest discounted return so far, so their unit does not matter.

    A value runs on past a time limit, and so may be far from the return of any short episode. Three rules see to that:

    - An episode's gains are carried into the next.
    - A gain that has lasted the two steps before the limit is taken to last for good.
    - Losses are carried too, but need only fit on the atoms, since a better policy loses less.
    """

    largest: Tensor
    running: Tensor  # for each environment: its return with gains carried, that with losses too, and its last reward

    def __init__(self, num_envs: int, gamma: float) -> None:
        super().__init__()
        self._gamma = gamma
        self._horizon = 1 / (1 - gamma) if gamma < 1 else 1
        self.register_buffer("largest", torch.tensor(1e-8))
        self.register_buffer("running", torch.zeros(3, num_envs), persistent=False)

    def forward(self, rewards: Tensor) -> Tensor:
        return rewards * (_LARGEST_RETURN / self.largest)

    def observe(self, rewards: Tensor, ended: Tensor, truncated: Tensor) -> None:
        """Takes one step of every environment."""
        returns, carried, last_rewards = self.running.unbind()
        self.running[:2].mul_(self._gamma).add_(rewards)
        lasting = torch.minimum(rewards, last_rewards).mul_(truncated).mul_(self._horizon)
        losses = carried * (-_LARGEST_RETURN / HIGHEST_ATOM)
        self.largest.clamp_(min=torch.stack([returns.abs(), lasting, losses]).max())
        returns.copy_(returns.relu().mul_(truncated).where(ended, returns))
        carried.mul_(truncated | ~ended)
        last_rewards.copy_(rewards)
