"""Soft actor-critic: acting, remembering and updating."""

import copy
import math
from collections import defaultdict
from collections.abc import Mapping, Set
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from grpo.buffer.replay import ReplayBuffer, Transitions
from grpo.control import losses
from grpo.control.config import SACConfig
from grpo.control.ensemble import Ensemble, Tape
from grpo.control.export import ActorCritic
from grpo.control.observations import is_finite
from grpo.control.policy import Normalizer, SACPolicy
from grpo.runtime.config import validate
from grpo.runtime.console import warn
from grpo.runtime.errors import RunError, UserError
from grpo.runtime.files import check_format
from grpo.runtime.seeds import derive_seed

FORMAT_VERSION = 1
PARTS = frozenset({"actor", "critic", "optimizer", "iteration", "replay"})  # of a state, as `LoadConfig` describes them


class _Networks(nn.Module):
    """The policy, the critics and the temperature, which all ranks hold equal."""

    def __init__(self, config: SACConfig, actor_obs_dim: int, critic_obs_dim: int | None, n_act: int) -> None:
        super().__init__()
        low, high = _bounds(config, n_act)
        self.policy = SACPolicy(actor_obs_dim, config.actor_hidden_dims, low, high)
        self.critic_normalizer = Normalizer(critic_obs_dim) if critic_obs_dim else None
        inputs = (critic_obs_dim or actor_obs_dim) + len(self.policy.free_joints)
        self.critics = Ensemble(2, [inputs, *config.critic_hidden_dims, 1])
        self.targets = copy.deepcopy(self.critics)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(config.initial_alpha)), requires_grad=False)


class SAC:
    """Twin critics, a learned temperature, n-step returns and a replay buffer on the device.

    Tensors have a row for each environment, and actions are in the environment's units. The first weights and the
    seed of all later draws come from torch's global generator.

    Args:
        actor_obs_dim: Features that the actor sees.
        critic_obs_dim: Features that the critics see. None: the actor's, which are then stored only once.
        n_act: Joints.
        num_envs: Environments on this rank.
        device: Where the networks and the buffer are.
        multi_gpu_cfg: `global_rank`, `local_rank` and `world_size`, where `torch.distributed` joins several ranks.
            They must all call `broadcast_parameters`, `store_transition` and `update` together.
        options: See `grpo sac --help`, under `algorithm`.
    """

    def __init__(
        self,
        actor_obs_dim: int,
        critic_obs_dim: int | None,
        n_act: int,
        num_envs: int,
        device: str | torch.device,
        multi_gpu_cfg: Mapping[str, int] | None = None,
        **options: Any,
    ) -> None:
        config = validate(SACConfig, options)
        self._config = config
        self._device = torch.device(device)
        self._num_envs = num_envs
        self._rank = multi_gpu_cfg["global_rank"] if multi_gpu_cfg else 0
        self._world_size = multi_gpu_cfg["world_size"] if multi_gpu_cfg else 1
        if self._world_size > 1 and not dist.is_initialized():
            raise UserError(f"world_size is {self._world_size}: call torch.distributed.init_process_group first.")
        self._actor_obs_dim = actor_obs_dim
        self._critic_obs_dim = critic_obs_dim
        self._n_act = n_act

        networks = _Networks(config, actor_obs_dim, critic_obs_dim, n_act).to(device)
        self._networks = networks
        self._n_free = len(networks.policy.free_joints)
        self._target_entropy = -self._n_free if config.target_entropy is None else config.target_entropy
        self._critic_optimizer = torch.optim.Adam(networks.critics.weights, config.learning_rate, fused=True)
        actor_weights = [*networks.policy.actor.weights, networks.log_alpha]
        self.actor_optimizer = torch.optim.Adam(actor_weights, config.learning_rate, fused=True)
        stored_dim = actor_obs_dim + (critic_obs_dim or 0)
        self._replay = ReplayBuffer(
            config.buffer_size, stored_dim, self._n_free, num_envs, config.n_steps, self._device
        )

        self._transitions = 0
        self._replay_transitions = 0  # those that this buffer was given: fewer, after a load without it
        self._updates = 0
        self._seed = int(torch.randint(2**62, ()))
        self._action_generator = torch.Generator(device)
        self._update_generator = torch.Generator(device)
        self._seed_actions()
        # Once it has freed a block this large, glibc keeps an update's activations and stops faulting them in anew.
        torch.empty(2**22)

    @property
    def is_warming_up(self) -> bool:
        """Whether actions are still uniform."""
        return self._transitions < self._random_steps

    @property
    def policy(self) -> ActorCritic:
        """A frozen copy of the policy, for Isaac Lab's `play.py` where it finds rsl_rl 3."""
        return ActorCritic(self.get_inference_policy())

    def act(self, obs: Tensor, critic_obs: Tensor | None = None) -> Tensor:
        """Samples actions, which are uniform for the first `random_steps`. After `eval()` it gives the mean action."""
        policy = self._networks.policy
        obs = self._checked("obs", obs, self._actor_obs_dim, rows=len(obs))
        with torch.no_grad():
            return policy.explore(obs, self._action_generator, self.is_warming_up) if policy.training else policy(obs)

    @torch.inference_mode()
    def store_transition(
        self,
        obs: Tensor,
        actions: Tensor,
        rewards: Tensor,
        next_obs: Tensor,
        dones: Tensor,
        truncations: Tensor,
        critic_obs: Tensor | None = None,
        next_critic_obs: Tensor | None = None,
        *,
        usable: Tensor | None = None,
    ) -> None:
        """Takes one step of every environment. A done that is no truncation is terminal, and does not bootstrap.

        At a truncation the next observations must be those from before the reset. Where they are not to be had, mark
        the row False in `usable`, and it stays out of every target.
        """
        if (critic_obs is None) != (next_critic_obs is None):
            raise UserError("Give both critic_obs and next_critic_obs, or neither.")
        policy = self._networks.policy
        truncated = self._column("truncations", truncations).bool()
        ended = self._column("dones", dones).bool() | truncated
        step = Transitions(
            obs=self._stored(obs, critic_obs),
            actions=policy.unscaled(self._checked("actions", actions, self._n_act)),
            rewards=self._column("rewards", rewards),
            discounts=(truncated | ~ended) * self._config.gamma,
            next_obs=self._stored(next_obs, next_critic_obs),
        )
        for name, values in step._asdict().items():
            if not is_finite(values):
                raise UserError(f"The transition's {name} hold NaN or infinity.")
        self._replay.add(step, ended, None if usable is None else self._column("usable", usable).bool())
        if self._config.normalize_observations and policy.training:
            self._observe(step.obs)
        self._transitions += self._num_envs
        self._replay_transitions += self._num_envs
        self._seed_actions()

    def cut_episodes(self) -> None:
        """Ends every n-step return here, for when the environments were reset or stepped elsewhere."""
        self._replay.cut()

    def update(self) -> dict[str, float]:
        """Takes `gradient_steps` updates and returns their mean losses; before `learning_starts`, nothing."""
        if self._replay_transitions < max(1, self._config.learning_starts):
            return {}
        if not self._replay:
            raise UserError("No transition is usable yet: all ended at a time limit. Raise learning_starts.")
        history = defaultdict(list)
        with torch.inference_mode():
            for _ in range(self._config.gradient_steps):
                for name, loss in self._update_once().items():
                    history[name].append(loss)
        means = {name: fmean(torch.stack(values).tolist()) for name, values in history.items()}
        if not all(map(math.isfinite, means.values())):
            raise RunError(f"SAC has diverged, with losses {means}. Lower learning_rate, or scale the rewards down.")
        return means

    def train(self) -> None:
        self._networks.train()

    def eval(self) -> None:
        """Until `train()`, `act` does not explore and the normalisers stand still."""
        self._networks.eval()

    def broadcast_parameters(self) -> None:
        """Gives every rank the weights and normalisers of rank 0."""
        if self._world_size > 1:
            for tensor in self._networks.state_dict().values():
                dist.broadcast(tensor, 0)

    def has_finite_weights(self) -> bool:
        """Whether no weight is NaN or infinite. The losses that `update` checks are from before its last step."""
        return all(is_finite(weight) for weight in self._networks.parameters())

    def get_inference_policy(self, device: str | torch.device | None = None) -> SACPolicy:
        """A frozen copy of the policy as it is now: a module from raw observations to the mean action."""
        return copy.deepcopy(self._networks.policy).to(device or self._device).eval()

    def saved_bytes(self) -> int:
        """About the size of a checkpoint without a replay buffer."""
        networks = sum(weight.nbytes for weight in self._networks.parameters())
        trained = (weight for one in self._optimizers.values() for weight in one.param_groups[0]["params"])
        moments = 2 * sum(weight.nbytes for weight in trained)
        return networks + moments

    def replay_bytes(self, iterations: int) -> int:
        """The saved size of all ranks' replay buffers, after that many more iterations."""
        return self._world_size * self._replay.saved_bytes(iterations * self._num_envs)

    def state_dict(self) -> dict[str, Any]:
        """A copy on the host, with this rank's replay buffer."""
        return {
            "format_version": FORMAT_VERSION,
            "networks": _on_host(self._networks.state_dict()),
            "optimizers": {
                name: {str(index): _on_host(moments) for index, moments in optimizer.state_dict()["state"].items()}
                for name, optimizer in self._optimizers.items()
            },
            "replay": self._replay.state_dict(),
            "counts": [self._seed, self._transitions, self._updates],
        }

    def load_state_dict(
        self, state: Mapping[str, Any], load_optimizer: bool = True, *, parts: Set[str] = PARTS, strict: bool = True
    ) -> None:
        """The action bounds come with the weights. The other options stay as they are, the learning rate too.

        Args:
            state: From `state_dict`. If its `replay` is None, updates wait for `learning_starts` new transitions.
            load_optimizer: Whether to load Adam's moments.
            parts: What to load. The rest stays as it is.
            strict: If false, the actor or the critics stay as they are where their shapes differ, with a warning.
        """
        check_format("This state", state["format_version"], FORMAT_VERSION)
        parts = self._parts_that_fit(state["networks"], parts, strict)
        weights = {name: weight for name, weight in state["networks"].items() if _part_of(name) in parts}
        if "actor" in parts:
            self._check_bounds(weights)
        self._networks.load_state_dict(weights, strict=False)
        if load_optimizer and "optimizer" in parts:
            for name, optimizer in self._optimizers.items():
                moments = {int(index): _on_host(saved) for index, saved in state["optimizers"][name].items()}
                optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        if "replay" in parts and state["replay"] is not None:
            self._replay.load_state_dict(state["replay"])
            self._replay_transitions = len(self._replay)
        if "iteration" in parts:
            self._seed, self._transitions, self._updates = state["counts"]
        elif "actor" in parts:  # a trained actor explores better than uniform actions do
            self._transitions = max(self._transitions, self._random_steps)
        self._seed_actions()

    def _parts_that_fit(self, weights: Mapping[str, Tensor], parts: Set[str], strict: bool) -> Set[str]:
        """Those of `parts` whose shapes are this learner's. If `strict`, any other is an error."""
        for network in ("actor", "critic"):
            misfit = _misfit(self._networks.state_dict(), weights, network)
            if not misfit or parts.isdisjoint({network, "optimizer"}):
                continue
            if strict:
                raise UserError(
                    f"{misfit} The observations, the joints and the networks must be those of the saved run."
                )
            warn(f"{misfit} The {network} and the optimizers are not loaded.")
            parts = parts - {network, "optimizer"}
        return parts

    def _check_bounds(self, weights: Mapping[str, Tensor]) -> None:
        """Warns if the saved action bounds are not this policy's, and refuses those that hold other joints."""
        policy = self._networks.policy
        free_joints = weights["policy.radius"].nonzero()[:, 0].tolist()
        if free_joints != policy.free_joints.tolist():
            raise UserError(
                f"The saved policy moves the joints {free_joints}, and the action bounds leave "
                f"{policy.free_joints.tolist()} free. They must be the same."
            )
        if not all(getattr(policy, name).cpu().equal(weights[f"policy.{name}"].cpu()) for name in ("center", "radius")):
            warn("The action bounds are the saved policy's, which differ from those set now.")

    def _update_once(self) -> dict[str, Tensor]:
        """Updates the critics on one batch, and every `policy_delay` times the actor and the temperature too."""
        self._updates += 1
        self._update_generator.manual_seed(derive_seed(self._seed, self._rank, "update", self._updates))
        batch = self._replay.sample(self._config.batch_size, self._update_generator)
        obs, critic_obs = self._normalized(batch.obs)
        alpha = self._networks.log_alpha.exp()
        measured = self._update_critics(batch, critic_obs, alpha)
        if (self._updates - 1) % self._config.policy_delay == 0:
            measured |= self._update_actor(obs, critic_obs, alpha)
        return measured

    def _update_critics(self, batch: Transitions, critic_obs: Tensor, alpha: Tensor) -> dict[str, Tensor]:
        """Moves the critics towards the soft Bellman target, and the target critics towards the critics."""
        critics = self._networks.critics
        targets = self._networks.targets
        next_obs, next_critic_obs = self._normalized(batch.next_obs)
        drawn = self._sample(next_obs)
        next_values = targets(torch.cat([next_critic_obs, drawn.actions], 1))
        shares = losses.critic_shares(next_values, self._config.pessimism)
        next_value = losses.soft_value(next_values, shares, drawn.log_probs, alpha)

        tape = Tape()
        values = critics(torch.cat([critic_obs, batch.actions], 1), tape)
        loss, gradient = losses.critic_loss(values, batch.rewards, batch.discounts, next_value)
        critics.backward(tape, gradient)
        self._step(self._critic_optimizer)
        torch._foreach_lerp_(targets.weights, critics.weights, self._config.tau)
        return {"critic": loss}

    def _update_actor(self, obs: Tensor, critic_obs: Tensor, alpha: Tensor) -> dict[str, Tensor]:
        """Moves the actor towards a higher soft value, and the temperature towards the target entropy."""
        networks = self._networks
        actor_tape = Tape()
        critic_tape = Tape()
        drawn = self._sample(obs, actor_tape)
        values = networks.critics(torch.cat([critic_obs, drawn.actions], 1), critic_tape)
        shares = losses.critic_shares(values, self._config.pessimism)
        value_slope = networks.critics.input_gradient(critic_tape, shares, self._n_free)
        networks.policy.actor.backward(actor_tape, losses.actor_gradient(drawn, value_slope, alpha)[None])

        entropy = -drawn.log_probs.mean()
        excess = entropy - self._target_entropy
        networks.log_alpha.grad = excess
        measured = {
            "actor": -losses.soft_value(values, shares, drawn.log_probs, alpha).mean(),
            "temperature": networks.log_alpha * excess,
        }
        self._step(self.actor_optimizer)
        return measured | {"alpha": alpha, "entropy": entropy}

    def _sample(self, obs: Tensor, tape: Tape | None = None) -> losses.SampledActions:
        noise = torch.randn(len(obs), self._n_free, generator=self._update_generator, device=self._device)
        return losses.sample(self._networks.policy.actor(obs, tape)[0], noise)

    def _step(self, optimizer: torch.optim.Optimizer) -> None:
        """Steps an optimizer on the mean of all ranks' gradients."""
        if self._world_size > 1:
            gradients = [weight.grad for weight in optimizer.param_groups[0]["params"]]
            flat = torch.cat([gradient.flatten() for gradient in gradients])
            dist.all_reduce(flat)
            for gradient, total in zip(gradients, flat.split([one.numel() for one in gradients]), strict=True):
                torch.div(total.view_as(gradient), self._world_size, out=gradient)
        optimizer.step()

    def _observe(self, stored: Tensor) -> None:
        """Shows the normalisers all ranks' observations of one step."""
        sums = Normalizer.power_sums(stored)
        if self._world_size > 1:
            dist.all_reduce(sums)
        self._networks.policy.normalizer.observe(sums[:, : self._actor_obs_dim])
        if normalizer := self._networks.critic_normalizer:
            normalizer.observe(sums[:, self._actor_obs_dim :])

    def _normalized(self, stored: Tensor) -> tuple[Tensor, Tensor]:
        """From stored observations, the actor's input and the critics'."""
        obs = self._networks.policy.normalizer(stored[:, : self._actor_obs_dim])
        normalizer = self._networks.critic_normalizer
        critic_obs = normalizer(stored[:, self._actor_obs_dim :]) if normalizer else obs
        return obs, critic_obs

    def _stored(self, obs: Tensor, critic_obs: Tensor | None) -> Tensor:
        """Observations as the buffer holds them: the actor's, and then the critics' if they have their own."""
        obs = self._checked("obs", obs, self._actor_obs_dim)
        if not self._critic_obs_dim:
            return obs
        critic_obs = obs if critic_obs is None else critic_obs
        return torch.cat([obs, self._checked("critic_obs", critic_obs, self._critic_obs_dim)], 1)

    def _checked(self, name: str, values: Tensor, width: int, rows: int | None = None) -> Tensor:
        """An argument as float32 on the device, once its shape is checked."""
        shape = (rows or self._num_envs, width)
        if values.shape != shape:
            raise UserError(f"{name} has shape {list(values.shape)}, and must have {list(shape)}.")
        return values.to(self._device, torch.float32)

    def _column(self, name: str, values: Tensor) -> Tensor:
        return self._checked(name, values.reshape(-1, 1), 1)[:, 0]

    def _seed_actions(self) -> None:
        """Seeds from the count of transitions, so that a checkpoint need hold no generator's state."""
        self._action_generator.manual_seed(derive_seed(self._seed, self._rank, "act", self._transitions))

    @property
    def _random_steps(self) -> int:
        config = self._config
        return config.learning_starts if config.random_steps is None else config.random_steps

    @property
    def _optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {"actor": self.actor_optimizer, "critics": self._critic_optimizer}


def _bounds(config: SACConfig, n_act: int) -> tuple[Tensor, Tensor]:
    """The lowest and the highest action of each joint."""
    given = {"action_low": config.action_low or [-1.0], "action_high": config.action_high or [1.0]}
    for name, bound in given.items():
        if len(bound) not in (1, n_act):
            raise UserError(f"{name} has {len(bound)} numbers, for {n_act} joints. Give one, or one for each.")
    low, high = (torch.tensor(bound).expand(n_act) for bound in given.values())
    wrong = (low > high).nonzero().flatten().tolist()
    if wrong:
        raise UserError(f"action_low must be at most action_high, and is not at joints {wrong}.")
    if low.equal(high):
        raise UserError("action_low equals action_high at every joint, so there is nothing to learn.")
    return low, high


def _part_of(weight_name: str) -> str:
    return "actor" if weight_name.startswith("policy.") else "critic"


def _misfit(own_weights: Mapping[str, Tensor], saved_weights: Mapping[str, Tensor], part: str) -> str | None:
    """A sentence about the first weight of that part whose shapes differ, if any."""
    own = {name: list(weight.shape) for name, weight in own_weights.items()}
    saved = {name: list(weight.shape) for name, weight in saved_weights.items()}
    for name in own | saved:
        if _part_of(name) == part and own.get(name) != saved.get(name):
            return f"The saved {name} has shape {saved.get(name)}, and this one {own.get(name)}."
    return None


def _on_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
