"""SAC's default learner: batch-normalised critics that give a distribution of values, and need no target networks."""

import copy
from collections.abc import Mapping
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from grpo.buffer.replay import Transitions
from grpo.control import categorical, losses
from grpo.control.config import SACConfig
from grpo.control.devices import Losses
from grpo.control.learner import Learner, LearnerDefaults, Problem
from grpo.control.normalized import NormalizedEnsemble


class NormalizedLearner(Learner):
    """The learner of `networks: normalized`. Its values and its temperature are in the unit of scaled rewards."""

    NETWORK = NormalizedEnsemble
    CRITIC_OUTPUTS = categorical.ATOMS
    ADAM_BETAS = (0.5, 0.999)  # CrossQ's
    DEFAULTS = LearnerDefaults(
        actor_hidden_dims=[128, 128], critic_hidden_dims=[160, 160, 160], initial_alpha=0.001, entropy_of_joint=-0.5
    )

    atoms: Tensor

    def __init__(self, config: SACConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.policy.average = _Average(self.policy.actor)
        self.return_scale = categorical.ReturnScale(problem.num_envs, config.gamma)
        self.register_buffer("atoms", categorical.atoms(), persistent=False)
        self.critics.bias -= 2 * self.atoms.abs()  # values start near 0: a spread over all atoms is slow to narrow

    def observe(self, step: Transitions, ended: Tensor, truncated: Tensor) -> None:
        super().observe(step, ended, truncated)
        self.return_scale.observe(step.rewards, ended, truncated)
        if self._world_size > 1:
            dist.all_reduce(self.return_scale.largest, dist.ReduceOp.MAX)

    def expect_rewards_of(self, saved_weights: Mapping[str, Tensor]) -> None:
        self.return_scale.largest.clamp_(min=float(saved_weights.get("return_scale.largest", 0)))

    def replay_quantiles(self, uniform: Tensor) -> Tensor:
        """A transition's chance grows in proportion to its place, from none at the oldest."""
        return uniform.sqrt()

    def state_of_envs(self) -> dict[str, Tensor]:
        return {"returns": self.return_scale.running}

    def _update_critics(self, batch: Transitions, inputs: Tensor, next_inputs: Tensor, next_cost: Tensor) -> Tensor:
        """As in CrossQ (Bhatt et al. 2024), both ends of the transitions go through the critics as one batch."""
        outputs, tape = self.critics.forward_batch(torch.cat([inputs, next_inputs]))
        log_probs, next_log_probs = outputs.log_softmax(2).chunk(2, 1)

        next_probs = next_log_probs.exp()
        shares = losses.critic_shares(next_probs @ self.atoms[:, None], self._config.pessimism)
        rewards = self.return_scale(batch.rewards)
        returns = torch.addcmul(rewards[:, None], batch.discounts[:, None], self.atoms - next_cost)
        target = categorical.projected(next_probs.mul_(shares).sum(0), returns)

        count = 2 * len(inputs)
        self.critics.backward(tape, log_probs.exp().sub_(target).div_(count))
        self._step("critics", self.critics)
        self.critics.project()
        return (log_probs * target).sum() / -count

    def _values(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = outputs.softmax(2)
        values = probabilities @ self.atoms[:, None]
        return values, (self.atoms - values).mul_(probabilities)

    def _update_actor(self, obs: Tensor, critic_obs: Tensor, noise: Tensor, alpha: Tensor) -> Losses:
        measured = super()._update_actor(obs, critic_obs, noise, alpha)
        self.policy.actor.project()
        cast(_Average, self.policy.average).follow(self.policy.actor)
        return measured


class _Average(nn.Module):
    """A moving average of a network, which is steadier than the network after any one step.

    It spans about the last twentieth of the steps so far, and at most 500.
    """

    steps: Tensor

    def __init__(self, network: NormalizedEnsemble) -> None:
        super().__init__()
        self.network = copy.deepcopy(network)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.network(inputs)

    def follow(self, network: NormalizedEnsemble) -> None:
        rate = (20 / (20 + self.steps)).clamp_(min=1 / 500)
        self.steps += 1
        for own, newest in zip(self.network.tensors(), network.tensors(), strict=True):
            own.lerp_(newest, rate)
