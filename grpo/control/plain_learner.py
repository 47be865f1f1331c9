"""SAC as Haarnoja et al. (2018) have it: ReLU networks, a squared error, and target critics."""

import copy

import torch
from torch import Tensor

from grpo.buffer.replay import Transitions
from grpo.control import losses
from grpo.control.config import SACConfig
from grpo.control.ensemble import Ensemble
from grpo.control.learner import Learner, LearnerDefaults, Problem


class PlainLearner(Learner):
    """The learner of `networks: plain`."""

    NETWORK = Ensemble
    CRITIC_OUTPUTS = 1
    ADAM_BETAS = (0.9, 0.999)
    DEFAULTS = LearnerDefaults(
        actor_hidden_dims=[128, 128], critic_hidden_dims=[256, 256], initial_alpha=0.1, entropy_of_joint=-1
    )

    def __init__(self, config: SACConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.targets = copy.deepcopy(self.critics)
        self._tau = config.tau or 0.01

    def _update_critics(self, batch: Transitions, inputs: Tensor, next_inputs: Tensor, next_cost: Tensor) -> Tensor:
        next_values = self.targets(next_inputs)
        shares = losses.critic_shares(next_values, self._config.pessimism)
        next_value = (next_values * shares).sum(0).sub_(next_cost)

        values, tape = self.critics.forward_batch(inputs)
        errors = values - torch.addcmul(batch.rewards[:, None], batch.discounts[:, None], next_value)
        self.critics.backward(tape, errors * (2 / errors.numel()))
        self._step("critics", self.critics)
        torch._foreach_lerp_(self.targets.weights, self.critics.weights, self._tau)
        return (errors * errors).mean()

    def _values(self, outputs: Tensor) -> tuple[Tensor, float]:
        return outputs, 1
