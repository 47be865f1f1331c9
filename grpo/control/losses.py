"""The maths of SAC's actor (Haarnoja et al. 2018), with its gradient. `values` is [2, rows, 1]: one for each critic."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

# The actor's log deviation is a tanh, scaled into [-5, 2].
_LOG_STD_CENTER = -1.5
_LOG_STD_RADIUS = 3.5


class SampledActions(NamedTuple):
    """Actions drawn from the actor, with what their gradient needs. Each is [rows, joints], but `log_probs`."""

    actions: Tensor  # tanh(mean + offset)
    log_probs: Tensor  # [rows, 1]
    offset: Tensor  # the noise times the deviation
    spread: Tensor  # the log deviation before it is scaled, in [-1, 1]


def gaussian(output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From the actor's output: the mean, the log deviation, and that before it is scaled."""
    mean, spread = output.chunk(2, -1)
    spread = spread.tanh()
    return mean, (spread * _LOG_STD_RADIUS).add_(_LOG_STD_CENTER), spread


def sample(output: Tensor, noise: Tensor) -> SampledActions:
    """Draws from the squashed Gaussian that the actor's output describes, given standard normal noise."""
    mean, log_std, spread = gaussian(output)
    offset = log_std.exp().mul_(noise)
    raw = mean + offset
    # -log(1 - tanh(x)^2) = 2 log(1 + exp(2x)) - 2x - log 4, which is finite even where tanh rounds to 1.
    terms = (softplus(raw, beta=2) * 4).sub_(raw, alpha=2).sub_(log_std).addcmul_(noise, noise, value=-0.5)
    constant = noise.shape[1] * math.log(4 * math.sqrt(2 * math.pi))
    return SampledActions(raw.tanh_(), terms.sum(1, keepdim=True).sub_(constant), offset, spread)


def critic_shares(values: Tensor, pessimism: float) -> Tensor:
    """Each critic's weight in the combined value: a half each, moved towards the lower by `pessimism`."""
    return (values.flip(0) - values).sign_().mul_(pessimism / 2).add_(0.5)


def actor_gradient(drawn: SampledActions, value_slope: Tensor, alpha: Tensor) -> Tensor:
    """The gradient of the mean of alpha x log-prob - value, at the actor's output.

    `value_slope` is d value / d actions.
    """
    actions, _, offset, spread = drawn
    at_mean = (actions * actions).sub_(1).mul_(value_slope).addcmul_(actions, alpha, value=2)
    at_log_std = (at_mean * offset).sub_(alpha)
    at_spread = (spread * spread).sub_(1).mul_(-_LOG_STD_RADIUS).mul_(at_log_std)
    return torch.cat([at_mean, at_spread], 1).div_(len(actions))
