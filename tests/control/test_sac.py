import math

import pytest
import torch

from grpo.control import SAC
from grpo.control.categorical import ReturnScale
from grpo.runtime.errors import RunError, UserError
from tests.control.envs import SMALL, assert_same_state, replay_rows
from tests.control.reference import NormalizedReference, Reference


def make(num_envs=8, device="cpu", **options):
    return SAC(3, 4, 2, num_envs, device, **SMALL | options)


def random_step(num_envs=8, **given):
    no, normal = torch.zeros(num_envs, dtype=torch.bool), lambda *width: 5 + 3 * torch.randn(num_envs, *width)
    step = {"obs": normal(3), "next_obs": normal(3), "critic_obs": normal(4), "next_critic_obs": normal(4)}
    return step | {"actions": torch.rand(num_envs, 2), "rewards": normal(), "dones": no, "truncations": no} | given


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


LEARNERS = [(1, 1), (0.4, 2), (0, 1)]  # pessimism and policy_delay


def learner_with_transitions(device, **options):
    """A learner that holds 32 transitions, and those as the reference takes them."""
    sac = make(32, device, gamma=0.9, action_low=[0, -3], action_high=1, **options)
    dones = torch.arange(32) % 4 < 2
    step = random_step(32, dones=dones, truncations=torch.arange(32) % 4 == 0)
    sac.store_transition(**step)

    data = {name: values.double() for name, values in step.items()}
    data["raw_obs"] = step["obs"]
    for name in ("obs", "critic_obs"):
        mean, std = data[name].mean(0), data[name].std(0, correction=0) + 0.01
        data |= {key: (data[key] - mean) / std for key in (name, f"next_{name}")}
    data["actions"] = (data["actions"] - torch.tensor([0.5, -1])) / torch.tensor([0.5, 2])
    data["discounts"] = 0.9 * (torch.arange(32) % 4 != 1).double()
    return sac, data


def assert_same_updates(sac, reference, data, policy_delay, quantile_of):
    """Both learn from the rows and the noise that ours draws. On a GPU, the later updates are replayed graphs."""
    for update in range(6):
        losses = sac.update()
        rows = (32 * quantile_of(sac._uniform.cpu())).long()
        noise = sac._noise.cpu().double()
        names = ("critic_obs", "actions", "rewards", "discounts", "next_obs", "next_critic_obs")
        expected = reference.update_critics(*(data[name][rows] for name in names), noise[0])
        if update % policy_delay == 0:
            expected |= reference.update_actor(data["obs"][rows], data["critic_obs"][rows], noise[1])
        assert losses == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("pessimism", "policy_delay"), LEARNERS)
def test_normalized_updates_are_those_of_torchs_own_layers_with_autograd(pessimism, policy_delay, device):
    shared = {"learning_rate": 0.01, "pessimism": pessimism, "target_entropy": -3.7}
    sizes = {"actor_hidden_dims": [12, 12, 9], "critic_hidden_dims": [6, 10, 10, 10]}
    sac, data = learner_with_transitions(device, policy_delay=policy_delay, initial_alpha=0.2, **shared, **sizes)
    reference = NormalizedReference(sac.state_dict(), **shared, reward_scale=data["rewards"].abs().max() / 3)
    assert_same_updates(sac, reference, data, policy_delay, quantile_of=torch.sqrt)

    learner = sac._learner
    for ours, members in ((learner.policy.actor, [reference.actor]), (learner.critics, reference.critics)):
        for name, weight in ours.named_parameters():
            axis = 1 if name.endswith("affine") else 0
            plain = torch.stack([member.as_saved()[name] for member in members], axis).float()
            torch.testing.assert_close(weight.cpu(), plain, rtol=0, atol=1e-4)
            gradient = torch.stack([member.as_saved(lambda one: one.grad)[name] for member in members], axis).float()
            torch.testing.assert_close(weight.grad.cpu(), gradient, rtol=1e-3, atol=1e-4 * gradient.abs().max())
    mean_action = reference.average(data["obs"])[:, :2].tanh() * torch.tensor([0.5, 2]) + torch.tensor([0.5, -1])
    torch.testing.assert_close(sac.get_inference_policy("cpu")(data["raw_obs"]), mean_action.float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("pessimism", "policy_delay"), LEARNERS)
def test_plain_updates_are_those_of_the_papers_sac_with_autograd(pessimism, policy_delay, device):
    shared = {"learning_rate": 0.01, "tau": 0.3, "pessimism": pessimism, "target_entropy": -3.7}
    sizes = {"actor_hidden_dims": [12, 9], "critic_hidden_dims": [10, 11, 7]}
    sac, data = learner_with_transitions(device, policy_delay=policy_delay, **shared, **sizes)
    reference = Reference(sac.state_dict(), **shared)
    assert_same_updates(sac, reference, data, policy_delay, quantile_of=lambda uniform: uniform)

    networks = sac._learner
    pairs = (networks.policy.actor, [reference.actor]), (networks.critics, reference.critics)
    for ours, members in (*pairs, (networks.targets, reference.targets)):
        for weight, *plain in zip(ours.weights, *(member.parameters() for member in members), strict=True):
            torch.testing.assert_close(weight.cpu(), torch.stack(plain).float().view_as(weight), rtol=0, atol=1e-4)
            if ours is not networks.targets:  # Adam would hide a gradient that is off by a factor
                gradient = torch.stack([one.grad for one in plain]).float().view_as(weight)
                torch.testing.assert_close(weight.grad.cpu(), gradient, rtol=1e-3, atol=1e-4 * gradient.abs().max())
    assert networks.log_alpha.grad.item() == pytest.approx(reference.log_alpha.grad.item(), rel=1e-4)


# With no noise, the actor below has mean 0 and log deviation -1.5. The lower target critic says 3, and alpha is 0.1.
LOG_PROB = 1.5 - math.log(2 * math.pi) / 2
NEXT_VALUE = 3 - 0.1 * LOG_PROB


@pytest.mark.parametrize(
    ("n_steps", "outcomes", "target"),
    [
        (1, "on on", 1 + 0.5 * (NEXT_VALUE + 10)),
        (1, "terminal on", 1),
        (1, "limit on", 1 + 0.5 * (NEXT_VALUE + 10)),
        (3, "on on on on", 1 + 0.5 * 2 + 0.25 * 3 + 0.125 * (NEXT_VALUE + 30)),
        (3, "on on", 1 + 0.5 * 2 + 0.25 * (NEXT_VALUE + 20)),
        (3, "on terminal on", 1 + 0.5 * 2),
        (3, "on on terminal", 1 + 0.5 * 2 + 0.25 * 3),
        (3, "on limit on", 1 + 0.5 * 2 + 0.25 * (NEXT_VALUE + 20)),
        (3, "on blind on", 1 + 0.5 * (NEXT_VALUE + 10)),
    ],
)
def test_the_first_steps_losses_are_as_worked_out_by_hand(n_steps, outcomes, target, monkeypatch):
    """Step t earns t, and leads to an observation of 10 t, which the target critics add to their value."""
    plain = {"networks": "plain", "normalize_observations": False, "pessimism": 1, "initial_alpha": 0.1}
    options = {"n_steps": n_steps, "gamma": 0.5, "learning_rate": 0, "learning_starts": 0, "target_entropy": -1}
    sac = SAC(1, 1, 1, 1, "cpu", **SMALL | plain | options)
    state = sac.state_dict()
    weights = state["networks"]
    for name, tensor in weights.items():
        tensor *= "weight" not in name and "bias" not in name
    weights["critics.bias1"][:, 0, 0], weights["targets.bias1"][:, 0, 0] = torch.tensor([[2.0, 5], [7, 3]])
    weights["targets.weight0"][:, 0, 0] = weights["targets.weight1"][:, 0, 0] = 1
    sac.load_state_dict(state)
    for time, outcome in enumerate(outcomes.split(), 1):
        zero, one = torch.zeros(1, 1), torch.ones(1, 1)
        flags = one * (outcome != "on"), one * (outcome in ("limit", "blind"))
        sac.store_transition(zero, zero, one * time, one * 10 * time, *flags, usable=one * (outcome != "blind"))
    for draw in ("uniform_", "normal_"):
        monkeypatch.setattr(torch.Tensor, draw, lambda values, **_: values.zero_())
    expected = {
        "critic": ((2 - target) ** 2 + (5 - target) ** 2) / 2,
        "actor": 0.1 * LOG_PROB - 2,
        "temperature": math.log(0.1) * (1 - LOG_PROB),
        "alpha": 0.1,
        "entropy": -LOG_PROB,
    }
    assert sac.update() == pytest.approx(expected, rel=1e-5)


def test_actions_fill_each_joints_own_range_and_updates_wait_for_learning_starts():
    sac = make(2000, action_low=torch.tensor([10.0, -1]), action_high=[20, 0], learning_starts=2001)
    low, high, obs = torch.tensor([10.0, -1]), torch.tensor([20.0, 0]), torch.zeros(2000, 3)
    uniform = (sac.act(obs, None) - low) / (high - low)
    quantiles = torch.tensor([0, 0.25, 0.75, 1])
    torch.testing.assert_close(uniform.quantile(quantiles, 0), quantiles[:, None].expand(4, 2), atol=0.04, rtol=0)
    sac.store_transition(**random_step(2000))
    assert sac.update() == {}
    sac.store_transition(**random_step(2000))
    assert "critic" in sac.update()
    actions = sac.act(obs * 1e3, None)
    assert ((low <= actions) & (actions <= high)).all()


def test_exploration_follows_the_actors_gaussian_and_eval_gives_its_mean():
    sac = make(learning_starts=0, networks="plain")
    reference, obs = Reference(sac.state_dict(), 0, 1, 1, 0), torch.tensor([[1.0, -2, 0.5]])
    mean, spread = reference.actor(obs.double()).float().chunk(2, -1)
    standard = (sac.act(obs.expand(20_000, 3)).atanh() - mean) / (-1.5 + 3.5 * spread.tanh()).exp()
    assert standard.median(0).values.abs().max() < 0.05
    assert (standard.abs() < 1).float().mean() == pytest.approx(0.683, abs=0.01)
    sac.eval()
    torch.testing.assert_close(sac.act(obs), mean.tanh())


def test_the_normaliser_holds_the_moments_of_all_that_it_saw_in_training():
    sac, seen = make(), [1e4 + torch.randn(8, 3) for _ in range(5)]
    for obs in seen:
        sac.store_transition(**random_step(obs=obs))
    sac.eval()
    sac.store_transition(**random_step())
    normalizer, every = sac.get_inference_policy().normalizer, torch.cat(seen).double()
    torch.testing.assert_close(normalizer.mean, every.mean(0).float())
    torch.testing.assert_close(normalizer.std, every.std(0, correction=0).float() + 0.01)


@pytest.mark.parametrize("networks", ["normalized", "plain"])
def test_a_restored_learner_goes_on_bit_for_bit(networks, device):
    sac, restored = (make(device=device, networks=networks) for _ in range(2))
    steps = [random_step() for _ in range(6)]

    def advance(learner, steps):
        for step in steps:
            learner.store_transition(**step | {"actions": learner.act(step["obs"])})
            learner.update()

    advance(sac, steps[:3])
    restored.load_state_dict(state := sac.state_dict())
    advance(restored, steps[3:])
    advance(sac, steps[3:])
    assert_same_state(restored.state_dict(), sac.state_dict())
    assert state["optimizers"]["critics"]["0"]["step"] == 3  # neither went on in the saved tensors


def test_it_works_inside_inference_mode_as_rsl_rl_collects():
    sac = make(n_steps=3)
    for _ in range(2):
        with torch.inference_mode():
            sac.store_transition(**random_step(actions=sac.act(torch.zeros(8, 3))))
        assert "critic" in sac.update()
        sac.cut_episodes()
        sac.load_state_dict(sac.state_dict())
    assert len(replay_rows(sac.state_dict())) == 16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"networks": "normalized", "tau": 0.1}, "no target critics"),
        ({"batch_size": 1}, "batch_size of 2 or more"),
        ({"gama": 0.9}, "Did you mean gamma"),
        ({"action_low": [0, 0, 0]}, "3 numbers, for 2 joints"),
        ({"action_low": [0, 2]}, r"not at joints \[1\]"),
        ({"action_low": 1}, "nothing to learn"),
        ({"action_high": math.inf}, "action_high.*finite"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(UserError, match=message):
        make(**options)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"next_obs": torch.full([8, 3], math.nan)}, "next_obs hold NaN"),
        ({"critic_obs": None, "next_critic_obs": None}, r"critic_obs has shape \[8, 3\], and must have \[8, 4\]"),
        ({"rewards": torch.zeros(1)}, "rewards has shape"),
    ],
)
def test_a_bad_transition_is_refused_and_changes_nothing(given, message):
    sac = make()
    before = sac.state_dict()
    with pytest.raises(UserError, match=message):
        sac.store_transition(**random_step(**given))
    assert_same_state(sac.state_dict(), before)


@pytest.mark.parametrize("other", [{"actor_hidden_dims": [5]}, {"critic_hidden_dims": [16, 1]}, {"networks": "plain"}])
def test_the_state_of_other_networks_is_refused(other):
    with pytest.raises(UserError, match="must be those of the saved run"):
        make(networks="normalized").load_state_dict(make(**other).state_dict())


@pytest.mark.parametrize("networks", ["normalized", "plain"])
def test_networks_that_are_not_set_are_the_saved_ones(networks):
    saved = make(networks=networks, actor_hidden_dims=[5] * 11 + [7], critic_hidden_dims=[9, 4])
    saved.store_transition(**random_step())
    saved.update()
    loaded = make(actor_hidden_dims=None, critic_hidden_dims=None)
    with torch.inference_mode():
        loaded.load_state_dict(saved.state_dict())
    assert loaded.update() == saved.update()
    assert_same_state(loaded.state_dict(), saved.state_dict())


def test_an_actor_of_another_size_leaves_the_critics_as_they_are():
    sac = make(actor_hidden_dims=None)
    before = sac.state_dict()["networks"]
    saved = make(actor_hidden_dims=[5]).state_dict()
    sac.load_state_dict(saved, parts={"actor"})
    expected = {name: (saved["networks"] if "policy." in name else before)[name] for name in saved["networks"]}
    assert_same_state(sac.state_dict()["networks"], expected)


@pytest.mark.parametrize("reward", [-2.0, 2.0])
def test_the_value_of_a_steady_reward_fits_on_the_atoms_however_short_the_episodes(reward):
    scale = ReturnScale(1, gamma=0.99)
    for step in range(1, 1000):
        at_limit = torch.tensor([step % 5 == 0])
        scale.observe(torch.tensor([reward]), at_limit, at_limit)
    assert 2.99 < scale(torch.tensor(100 * reward)).abs() < 5.01


def test_a_buffer_comes_with_the_scale_of_its_rewards():
    saved, loaded = make(), make()
    saved.store_transition(**random_step(rewards=torch.full([8], 40.0)))
    loaded.load_state_dict(saved.state_dict(), parts={"replay"})
    assert loaded.state_dict()["networks"]["return_scale.largest"] == 40


def test_transitions_of_the_same_width_but_other_columns_are_not_loaded(capsys):
    saved = SAC(3, None, 4, 8, "cpu", **SMALL)
    no = torch.zeros(8)
    saved.store_transition(torch.ones(8, 3), torch.zeros(8, 4), no, torch.ones(8, 3), no, no)
    other = SAC(4, None, 2, 8, "cpu", **SMALL)
    with pytest.raises(UserError, match="transitions have 3 features"):
        other.load_state_dict(saved.state_dict(), parts={"replay"})
    other.load_state_dict(saved.state_dict(), strict=False)
    assert "Not loaded: replay" in capsys.readouterr().out
    assert replay_rows(other.state_dict()) == []
    assert other.is_warming_up and not saved.is_warming_up


def test_a_resumed_learner_starts_to_update_by_the_steps_taken_and_not_the_rows_kept():
    """Ranks keep different numbers of rows, and must start together."""
    saved, resumed = (make(learning_starts=16) for _ in range(2))
    saved.store_transition(**random_step(), usable=torch.arange(8) > 2)
    resumed.load_state_dict(saved.state_dict())
    resumed.store_transition(**random_step())
    assert "critic" in resumed.update()


def test_a_state_without_a_buffer_empties_the_learners_own():
    sac = make()
    sac.store_transition(**random_step())
    sac.load_state_dict(sac.state_dict() | {"replay": None})
    assert replay_rows(sac.state_dict()) == [] and sac.update() == {}


def test_the_unit_of_the_rewards_changes_nothing():
    def actions_after(unit):
        torch.manual_seed(0)
        sac = make()
        for _ in range(5):
            step = random_step()
            sac.store_transition(**step | {"rewards": unit * step["rewards"]})
            sac.update()
        return sac.get_inference_policy()(step["obs"])

    assert actions_after(2**-12).equal(actions_after(2**12))


@pytest.mark.parametrize(
    ("rewards", "outcomes", "largest"),
    [
        ([-1, -1, -1, -1], "on terminal on on", 1.9),
        ([-1, -1, -1, -1], "on limit on on", 0.6 * 3.439),  # the loss over both episodes fits on the lowest atom
        ([1, 0, 1, 0], "on terminal on on", 1),
        ([1, 0, 1, 0], "on limit on on", 1.81),  # gains are carried over a time limit
        ([0, 0, 2, 1], "on on on limit", 10),  # 1 has lasted, and is worth 1 / (1 - 0.9)
        ([0, 0, 0, 5], "on on on limit", 5),  # a bonus at the end has not
    ],
)
def test_the_scale_of_rewards_leaves_room_for_values_past_a_time_limit(rewards, outcomes, largest):
    scale = ReturnScale(1, gamma=0.9)
    for reward, outcome in zip(rewards, outcomes.split(), strict=True):
        scale.observe(torch.tensor([1.0 * reward]), torch.tensor([outcome != "on"]), torch.tensor([outcome == "limit"]))
    assert scale(torch.tensor(largest)).item() == pytest.approx(3)


@pytest.mark.parametrize(
    ("num_envs", "features", "expected"),
    [
        (1, 10, (128, 1, 1, 1000, 1000, 1_000_000)),
        (16, 10, (128, 4, 1, 1000, 1000, 1_000_000)),
        (1024, 10, (512, 16, 3, 10_240, 10_240, 1_024_000)),
        (8192, 248, (2048, 16, 3, 81_920, 81_920, 2_000_000)),  # 2,000 bytes a transition
    ],
)
def test_defaults_follow_the_number_of_environments(num_envs, features, expected):
    assert SAC(features, None, 2, num_envs, "cpu").schedule == expected


def test_a_loss_that_overflows_stops_the_run():
    sac = make(networks="plain")
    sac.store_transition(**random_step(rewards=torch.full([8], 1e30)))
    with pytest.raises(RunError, match="diverged"):
        sac.update()
