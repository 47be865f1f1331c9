"""What SAC's two learners share: the policy, the temperature, their update, and keeping all ranks equal."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from grpo.buffer.replay import Transitions
from grpo.control import losses
from grpo.control.config import SACConfig
from grpo.control.devices import Losses
from grpo.control.ensemble import gradient_of
from grpo.control.policy import Normalizer, SACPolicy


@dataclass(frozen=True)
class Problem:
    """What a learner learns on."""

    actor_obs_dim: int
    critic_obs_dim: int | None  # None: the critics see what the actor sees
    low: Tensor  # of each joint
    high: Tensor
    num_envs: int
    world_size: int


@dataclass(frozen=True)
class LearnerDefaults:
    """A learner's values for the options that are not set."""

    actor_hidden_dims: Sequence[int]
    critic_hidden_dims: Sequence[int]
    initial_alpha: float
    entropy_of_joint: float


class Learner(nn.Module, ABC):
    """The networks, which all ranks hold equal, and one update of them.

    An update never waits for the device, reads no Python state that changes, and replaces no tensor that it keeps.
    So a CUDA graph can replay it.
    """

    NETWORK: ClassVar[Any]  # the class of the actor and the critics
    CRITIC_OUTPUTS: ClassVar[int]
    ADAM_BETAS: ClassVar[tuple[float, float]]
    DEFAULTS: ClassVar[LearnerDefaults]

    def __init__(self, config: SACConfig, problem: Problem) -> None:
        super().__init__()
        self._config = config
        self._world_size = problem.world_size
        defaults = self.DEFAULTS
        actor_dims = config.actor_hidden_dims or defaults.actor_hidden_dims
        critic_dims = config.critic_hidden_dims or defaults.critic_hidden_dims
        alpha = config.initial_alpha or defaults.initial_alpha
        self.policy = SACPolicy(self.NETWORK, problem.actor_obs_dim, actor_dims, problem.low, problem.high)
        self.joints = len(self.policy.free_joints)
        self.critic_normalizer = Normalizer(problem.critic_obs_dim) if problem.critic_obs_dim else None
        inputs = (problem.critic_obs_dim or problem.actor_obs_dim) + self.joints
        self.critics = self.NETWORK(2, [inputs, *critic_dims, self.CRITIC_OUTPUTS])
        self.log_alpha = nn.Parameter(torch.tensor(math.log(alpha)), requires_grad=False)
        entropy = config.target_entropy
        self._target_entropy = defaults.entropy_of_joint * self.joints if entropy is None else entropy
        self.optimizers: dict[str, torch.optim.Optimizer] = {}

    def start(self, device: torch.device, is_captured: bool) -> None:
        """Moves to the device, and makes the optimizers."""
        self.to(device)
        trained = {"actor": [*self.policy.actor.parameters(), self.log_alpha], "critics": self.critics.parameters()}
        for name, weights in trained.items():
            self.optimizers[name] = torch.optim.Adam(
                weights, self._config.learning_rate, self.ADAM_BETAS, fused=True, capturable=is_captured
            )

    def observe(self, step: Transitions, ended: Tensor, truncated: Tensor) -> None:
        """Shows the normalisers all ranks' observations of one step."""
        if not self._config.normalize_observations or not self.training:
            return
        sums = Normalizer.power_sums(step.obs)
        if self._world_size > 1:
            dist.all_reduce(sums)
        self.policy.normalizer.observe(sums[:, : self.policy.obs_dim])
        if self.critic_normalizer:
            self.critic_normalizer.observe(sums[:, self.policy.obs_dim :])

    def expect_rewards_of(self, saved_weights: Mapping[str, Tensor]) -> None:
        """Readies it for the replay buffer of the learner that had these weights."""

    def replay_quantiles(self, uniform: Tensor) -> Tensor:
        """From uniform draws, the quantiles of the transitions in a batch: 0 is the oldest."""
        return uniform

    def update(self, batch: Transitions, noise: Tensor, trains_actor: bool) -> Losses:
        """Updates the critics, and perhaps the actor and the temperature. `noise` is [2, rows, joints]."""
        obs, critic_obs = self._normalized(batch.obs)
        next_obs, next_critic_obs = self._normalized(batch.next_obs)
        alpha = self.log_alpha.exp()
        drawn = losses.sample(self.policy.actor(next_obs)[0], noise[0])
        inputs = torch.cat([critic_obs, batch.actions], 1)
        next_inputs = torch.cat([next_critic_obs, drawn.actions], 1)
        measured = {"critic": self._update_critics(batch, inputs, next_inputs, drawn.log_probs.mul_(alpha))}
        if trains_actor:
            measured |= self._update_actor(obs, critic_obs, noise[1], alpha)
        return measured

    def state_of_envs(self) -> dict[str, Tensor]:
        """What it holds for each environment, beside its `state_dict`."""
        return {}

    @abstractmethod
    def _update_critics(self, batch: Transitions, inputs: Tensor, next_inputs: Tensor, next_cost: Tensor) -> Tensor:
        """Moves the critics to the soft Bellman target, and returns their loss. `next_cost` is alpha x log-prob."""

    @abstractmethod
    def _values(self, outputs: Tensor) -> tuple[Tensor, Tensor | float]:
        """From the critics' outputs: their values, [2, rows, 1], and each value's gradient at those outputs."""

    def _update_actor(self, obs: Tensor, critic_obs: Tensor, noise: Tensor, alpha: Tensor) -> Losses:
        """Moves the actor towards a higher soft value, and the temperature towards the target entropy."""
        actor = self.policy.actor
        output, actor_tape = actor.forward_batch(obs)
        drawn = losses.sample(output[0], noise)
        critic_tape: list[Any] = []
        values, slopes = self._values(self.critics(torch.cat([critic_obs, drawn.actions], 1), critic_tape))
        shares = losses.critic_shares(values, self._config.pessimism)
        value_slope = self.critics.input_gradient(critic_tape, shares * slopes, self.joints)
        actor.backward(actor_tape, losses.actor_gradient(drawn, value_slope, alpha)[None])

        entropy = -drawn.log_probs.mean()
        excess = torch.sub(entropy, self._target_entropy, out=gradient_of(self.log_alpha))
        measured = {
            "actor": -(values * shares).sum(0).mean() - alpha * entropy,
            "temperature": self.log_alpha * excess,
        }
        self._step("actor", actor)
        return measured | {"alpha": alpha, "entropy": entropy}

    def _step(self, name: str, network: nn.Module) -> None:
        """Steps an optimizer on the mean of all ranks' gradients. The network's running statistics are averaged too."""
        optimizer = self.optimizers[name]
        if self._world_size > 1:
            _average([*(weight.grad for weight in optimizer.param_groups[0]["params"]), *network.buffers()])
        optimizer.step()

    def _normalized(self, stored: Tensor) -> tuple[Tensor, Tensor]:
        """From stored observations, the actor's input and the critics'."""
        obs = self.policy.normalizer(stored[:, : self.policy.obs_dim])
        normalizer = self.critic_normalizer
        return obs, normalizer(stored[:, self.policy.obs_dim :]) if normalizer else obs


def _average(tensors: Sequence[Tensor]) -> None:
    """Replaces each tensor with its mean over the ranks, in one exchange."""
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(flat)
    for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        torch.div(total.view_as(tensor), dist.get_world_size(), out=tensor)
