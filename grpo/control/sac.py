"""Soft actor-critic: acting, remembering and updating."""

import copy
import math
from collections import Counter
from collections.abc import Mapping, Set
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from grpo.buffer.replay import ReplayBuffer, Transitions
from grpo.control import devices, saved_networks
from grpo.control.config import SACConfig
from grpo.control.defaults import schedule
from grpo.control.devices import Losses
from grpo.control.export import ActorCritic
from grpo.control.learner import Learner, Problem
from grpo.control.normalized_learner import NormalizedLearner
from grpo.control.observations import is_finite
from grpo.control.plain_learner import PlainLearner
from grpo.control.policy import SACPolicy
from grpo.runtime.config import validate
from grpo.runtime.errors import RunError, UserError
from grpo.runtime.files import check_format
from grpo.runtime.seeds import derive_seed

FORMAT_VERSION = 2  # 1 had only plain networks
PARTS = frozenset({"actor", "critic", "optimizer", "iteration", "replay"})  # of a state, as `LoadConfig` describes them


class SAC:
    """Twin critics, a learned temperature, n-step returns and a replay buffer on the device.

    Tensors have a row for each environment, and actions are in the environment's units. The first weights and the
    seed of all later draws come from torch's global generator. On one GPU, updates are replayed as CUDA graphs.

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
        self._n_act = n_act
        self._problem = Problem(actor_obs_dim, critic_obs_dim, *_bounds(config, n_act), num_envs, self._world_size)
        is_captured = devices.runs_ahead(self._device) and self._world_size == 1
        self._graphs = devices.UpdateGraphs(self._device) if is_captured else None
        self._learner = self._new_learner(config)

        stored_dim = actor_obs_dim + (critic_obs_dim or 0)
        joints = self._learner.joints
        self.schedule = schedule(config, num_envs, transition_bytes=4 * (2 * stored_dim + joints + 2))
        self._replay = ReplayBuffer(
            self.schedule.buffer_size, stored_dim, joints, num_envs, self.schedule.n_steps, self._device
        )
        # An update's draws, which stay in place for its graph.
        self._uniform = torch.empty(self.schedule.batch_size, dtype=torch.float64, device=device)
        self._noise = torch.empty(2, self.schedule.batch_size, joints, device=device)

        self.is_updating = False  # from the first update since it was made or loaded
        self._last_losses = Losses()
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
        return self._transitions < self.schedule.random_steps

    @property
    def policy(self) -> ActorCritic:
        """A frozen copy of the policy, for Isaac Lab's `play.py` where it finds rsl_rl 3."""
        return ActorCritic(self.get_inference_policy())

    @property
    def actor_optimizer(self) -> torch.optim.Optimizer:
        """That of the actor and the temperature."""
        return self._learner.optimizers["actor"]

    def act(self, obs: Tensor, critic_obs: Tensor | None = None) -> Tensor:
        """Samples actions, which are uniform for the first `random_steps`. After `eval()` it gives the mean action."""
        policy = self._learner.policy
        obs = self._checked("obs", obs, self._problem.actor_obs_dim, rows=len(obs))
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
        is_checked: bool = False,
    ) -> None:
        """Takes one step of every environment. A done that is no truncation is terminal, and does not bootstrap.

        At a truncation the next observations must be those from before the reset. Where they are not to be had, mark
        the row False in `usable`, and it stays out of every target.

        It waits for the device to refuse NaN and infinity, unless `is_checked` says that the caller has seen to that.
        """
        if (critic_obs is None) != (next_critic_obs is None):
            raise UserError("Give both critic_obs and next_critic_obs, or neither.")
        policy = self._learner.policy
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
            if not is_checked and not is_finite(values):
                raise UserError(f"The transition's {name} hold NaN or infinity.")
        usable = torch.ones_like(ended) if usable is None else self._column("usable", usable).bool()
        self._replay.add(step, ended, usable)
        self._learner.observe(step, ended, truncated)
        self._transitions += self._num_envs
        self._replay_transitions += self._num_envs
        self._seed_actions()

    def cut_episodes(self) -> None:
        """Ends every n-step return here, for when the environments were reset or stepped elsewhere."""
        self._replay.cut()

    def update(self) -> dict[str, float]:
        """Takes `gradient_steps` updates and returns their mean losses; before `learning_starts`, nothing."""
        self.start_update()
        return self.check()

    @torch.inference_mode()
    def start_update(self) -> Losses:
        """As `update`, but it leaves the losses on the device and does not wait for them. Call `check` now and then."""
        if self._replay_transitions < max(1, self.schedule.learning_starts):
            return {}
        if not self.is_updating and not self._replay:  # so only the first update waits
            raise UserError("No transition is usable yet: all ended at a time limit. Raise learning_starts.")
        self.is_updating = True
        totals = Losses()
        counts: Counter[str] = Counter()
        for _ in range(self.schedule.gradient_steps):
            for name, loss in self._update_once().items():
                totals[name] = loss + totals.get(name, 0)
                counts[name] += 1
        self._last_losses = {name: total / counts[name] for name, total in totals.items()}
        return self._last_losses

    def check(self) -> dict[str, float]:
        """Returns the losses of the last `start_update`, and raises if they are not finite."""
        losses = {name: loss.item() for name, loss in self._last_losses.items()}
        if not all(map(math.isfinite, losses.values())):
            raise RunError(f"SAC has diverged, with losses {losses}. Lower learning_rate, or scale the rewards down.")
        return losses

    def train(self) -> None:
        self._learner.train()

    def eval(self) -> None:
        """Until `train()`, `act` does not explore and the normalisers stand still."""
        self._learner.eval()

    def broadcast_parameters(self) -> None:
        """Gives every rank the weights and normalisers of rank 0."""
        if self._world_size > 1:
            for tensor in self._learner.state_dict().values():
                dist.broadcast(tensor, 0)

    def has_finite_weights(self) -> bool:
        """Whether no weight is NaN or infinite. The losses that `update` checks are from before its last step."""
        return all(is_finite(weight) for weight in self._learner.state_dict().values())

    def get_inference_policy(self, device: str | torch.device | None = None) -> SACPolicy:
        """A frozen copy of the policy as it is now: a module from raw observations to the mean action."""
        return copy.deepcopy(self._learner.policy).to(device or self._device).eval()

    def saved_bytes(self) -> int:
        """About the size of a checkpoint without a replay buffer."""
        networks = sum(weight.nbytes for weight in self._learner.state_dict().values())
        trained = (weight for one in self._learner.optimizers.values() for weight in one.param_groups[0]["params"])
        moments = 2 * sum(weight.nbytes for weight in trained)
        return networks + moments

    def replay_bytes(self, iterations: int) -> int:
        """The saved size of all ranks' replay buffers, after that many more iterations."""
        return self._world_size * self._replay.saved_bytes(iterations * self._num_envs)

    def state_dict(self, with_replay: bool = True) -> dict[str, Any]:
        """A copy on the host, by default with this rank's replay buffer."""
        return {
            "format_version": FORMAT_VERSION,
            "networks": _on_host(self._learner.state_dict()),
            "optimizers": {
                name: {str(index): _on_host(moments) for index, moments in optimizer.state_dict()["state"].items()}
                for name, optimizer in self._learner.optimizers.items()
            },
            "envs": _on_host(self._learner.state_of_envs()),
            "replay": self._replay.state_dict() if with_replay else None,
            "counts": [self._seed, self._transitions, self._updates],
        }

    def load_state_dict(
        self, state: Mapping[str, Any], load_optimizer: bool = True, *, parts: Set[str] = PARTS, strict: bool = True
    ) -> None:
        """The action bounds come with the weights, and so do the kind and sizes of the networks unless they are set.

        The other options stay as they are, the learning rate too.

        Args:
            state: From `state_dict`. If its `replay` is None, the buffer is emptied, and updates wait for it to refill.
            load_optimizer: Whether to load Adam's moments.
            parts: What to load. The rest stays as it is.
            strict: If false, a part whose shapes differ stays as it is, with a warning.
        """
        check_format("This state", state["format_version"], FORMAT_VERSION)
        saved = state["networks"]
        learner = self._learner_for(saved, parts)
        loaded = saved_networks.parts_that_fit(learner.state_dict(), saved, parts, strict)
        if "actor" in loaded:
            saved_networks.check_bounds(learner.policy, saved)

        self._learner = learner
        self.is_updating = False
        self._last_losses = {}
        if self._graphs:
            self._graphs.clear()
        learner.load_state_dict(_of_parts(saved, loaded), strict=False)
        if load_optimizer and "optimizer" in loaded:
            self._load_moments(state["optimizers"])
        if "replay" in loaded:
            self._load_replay(state)
        transitions = self._transitions
        if "iteration" in loaded:
            self._load_counts(state)
        if "actor" in parts - loaded:  # an actor that was skipped still needs its warm-up
            self._transitions = transitions
        elif "actor" in loaded and "iteration" not in loaded:  # a trained one explores better than uniform actions do
            self._transitions = max(transitions, self.schedule.random_steps)
        self._seed_actions()

    def _load_moments(self, saved: Mapping[str, Any]) -> None:
        for name, optimizer in self._learner.optimizers.items():
            moments = {int(index): _on_host(kept) for index, kept in saved[name].items()}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})

    def _load_replay(self, state: Mapping[str, Any]) -> None:
        if state["replay"] is None:
            self._replay.clear()
            self._replay_transitions = 0
            return
        self._replay.load_state_dict(state["replay"])
        self._learner.expect_rewards_of(state["networks"])
        # Not the buffer's length, which differs between ranks. They must all start to update together.
        _, self._replay_transitions, _ = state["counts"]

    def _load_counts(self, state: Mapping[str, Any]) -> None:
        self._seed, self._transitions, self._updates = state["counts"]
        for name, values in self._learner.state_of_envs().items():
            kept = state.get("envs", {}).get(name)
            if kept is not None and kept.shape == values.shape:
                values.copy_(kept)

    def _new_learner(self, config: SACConfig) -> Learner:
        learner = (PlainLearner if config.is_plain else NormalizedLearner)(config, self._problem)
        learner.start(self._device, is_captured=self._graphs is not None)
        return learner

    def _learner_for(self, saved: Mapping[str, Tensor], parts: Set[str]) -> Learner:
        """The learner to load into: this one, or one like the saved in the options that are not set."""
        own = self._learner.state_dict()
        own_options = saved_networks.options_of(own, PARTS)
        saved_options = saved_networks.options_of(saved, parts)
        options = own_options | {name: saved_options[name] for name in saved_options if not getattr(self._config, name)}
        if options == own_options:
            return self._learner
        with torch.inference_mode(False), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)  # what is not loaded must still be equal on all ranks
            learner = self._new_learner(self._config.model_copy(update=options))
        same = {part for part in ("actor", "critic") if not saved_networks.misfit(learner.state_dict(), own, part)}
        learner.load_state_dict(_of_parts(own, same), strict=False)
        return learner.train(self._learner.training)

    def _update_once(self) -> Losses:
        """Updates the critics on one batch, and every `policy_delay` times the actor and the temperature too."""
        trains_actor = self._updates % self._config.policy_delay == 0
        self._updates += 1
        self._update_generator.manual_seed(derive_seed(self._seed, self._rank, "update", self._updates))
        self._uniform.uniform_(generator=self._update_generator)
        self._noise.normal_(generator=self._update_generator)
        update = partial(self._update_on_draws, trains_actor)
        if not self._graphs:
            return update()
        rates = [optimizer.param_groups[0]["lr"] for optimizer in self._learner.optimizers.values()]
        return self._graphs.run(update, kind=trains_actor, constants=rates)

    def _update_on_draws(self, trains_actor: bool) -> Losses:
        batch = self._replay.sample(self._learner.replay_quantiles(self._uniform))
        return self._learner.update(batch, self._noise, trains_actor)

    def _stored(self, obs: Tensor, critic_obs: Tensor | None) -> Tensor:
        """Observations as the buffer holds them: the actor's, and then the critics' if they have their own."""
        obs = self._checked("obs", obs, self._problem.actor_obs_dim)
        if not self._problem.critic_obs_dim:
            return obs
        critic_obs = obs if critic_obs is None else critic_obs
        return torch.cat([obs, self._checked("critic_obs", critic_obs, self._problem.critic_obs_dim)], 1)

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


def _of_parts(weights: Mapping[str, Tensor], parts: Set[str]) -> dict[str, Tensor]:
    return {name: weight for name, weight in weights.items() if saved_networks.part_of(name) in parts}


def _on_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
