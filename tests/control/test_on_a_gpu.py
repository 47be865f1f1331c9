"""What SAC does on a GPU: it replays its updates, and does not wait. But for the `cuda` tests, a CPU stands for one."""

import math

import pytest
import torch

from grpo.control import OffPolicyRunner, Reach, categorical
from grpo.runtime.errors import RunError, UserError
from tests.control.envs import SMALL, Clock, Faulty, assert_same_state, replay_rows
from tests.control.gpu import counting_waits, stand_for_a_gpu


def make(env, device="cpu", log_interval=10, **options):
    torch.manual_seed(0)
    return OffPolicyRunner(env, {"algorithm": SMALL | options, "log_interval": log_interval}, device=device)


@pytest.mark.parametrize("networks", ["normalized", "plain"])
def test_replayed_updates_are_those_that_are_launched_one_by_one(networks, monkeypatch):
    def trained():
        runner = make(Reach(8), networks=networks, gradient_steps=3, n_steps=2, buffer_size=40)
        runner.learn(4)
        runner.alg.load_state_dict(runner.alg.state_dict())  # which replaces Adam's moments
        runner.learn(2)
        runner.alg.actor_optimizer.param_groups[0]["lr"] = 0.1
        runner.learn(2)
        return runner.alg.state_dict(), runner.alg.update()

    expected_state, expected_losses = trained()
    graphs = stand_for_a_gpu(monkeypatch)
    state, losses = trained()
    assert_same_state(state, expected_state)
    assert losses == expected_losses
    assert [graph.replays for graph in graphs] == [5, 5, 2, 2, 4, 3]


class LoggingReach(Reach):
    """As Isaac Lab's tasks, it logs numbers, and gives no observation from before a reset."""

    def step(self, actions):
        obs, rewards, dones, extras = super().step(actions)
        return obs, rewards, dones, {"time_outs": extras["time_outs"], "log": {"pay": rewards.mean(), "level": 2}}


@pytest.mark.parametrize("task", [Reach, LoggingReach])
def test_no_iteration_after_the_first_update_waits(task, monkeypatch):
    stand_for_a_gpu(monkeypatch)
    runner = make(task(8), n_steps=3)
    runner.learn(3, init_at_random_ep_len=True)
    training = runner._training
    with counting_waits() as waits:
        for _ in range(15):
            training.collect()
            training.learn()
        assert waits == []
        assert training.take_metrics()["Train/mean_episode_length"] > 0
        assert waits


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_on_cuda_no_iteration_waits():
    runner = make(Reach(64, "cuda"), "cuda", n_steps=3)
    runner.learn(3, init_at_random_ep_len=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(15):
            runner._training.collect()
            runner._training.learn()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert math.isfinite(runner._training.take_metrics()["Loss/critic"])


@pytest.mark.parametrize(
    ("spoiled", "message"),
    [
        (lambda obs, *_: obs["policy"], "observation 'policy' holds NaN or infinity in environment 1"),
        (lambda _, rewards, *__: rewards, "reward is NaN or infinite in environment 1"),
    ],
)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_nan_is_raised_at_the_next_row_and_has_reached_nothing(spoiled, message, value, monkeypatch):
    stand_for_a_gpu(monkeypatch)
    env = Faulty(7, lambda *answer: spoiled(*answer)[1:].fill_(value))
    runner = make(env)
    with pytest.raises(UserError, match=message):
        runner.learn(100)
    assert runner.current_learning_iteration == 10
    assert len(replay_rows(runner.alg.state_dict())) == 6 * 2
    assert runner.alg.has_finite_weights()
    assert torch.cat(env.actions).isfinite().all()


def test_the_huge_values_beside_a_nan_reach_no_normaliser(monkeypatch):
    def blow_up(obs, rewards, *_):
        obs["policy"][0] = 1e12
        obs["policy"][1] = math.nan
        rewards[:] = -1e12

    stand_for_a_gpu(monkeypatch)
    runner = make(Faulty(7, blow_up))
    with pytest.raises(UserError, match="holds NaN"):
        runner.learn(100)
    weights = runner.alg.state_dict()["networks"]
    assert weights["policy.normalizer.std"] < 2  # the clock shows 0 to 2
    assert weights["return_scale.largest"] == pytest.approx(100)  # a pay of 1, for good


def test_nan_before_the_first_update_is_raised_at_once(monkeypatch):
    stand_for_a_gpu(monkeypatch)
    runner = make(Faulty(1, lambda _, rewards, *__: rewards.fill_(math.nan)))
    with pytest.raises(UserError, match="reward is NaN"):
        runner.learn(100)
    assert runner.current_learning_iteration == 0


def test_where_no_graph_can_be_recorded_updates_go_on_without(monkeypatch, capsys):
    def refuse(*_, **__):
        raise RuntimeError("operation not permitted when stream is capturing")

    plain = make(Reach(8))
    plain.learn(5)
    stand_for_a_gpu(monkeypatch)
    monkeypatch.setattr(torch.cuda, "graph", refuse)
    runner = make(Reach(8))
    runner.learn(5)
    assert capsys.readouterr().out.count("cannot be recorded") == 1
    assert_same_state(runner.alg.state_dict(), plain.alg.state_dict())


def test_a_gpus_projection_is_the_cpus():
    torch.manual_seed(0)
    probabilities = torch.randn(20, 51).softmax(1)
    places = (30 * torch.randn(20, 51)).clamp(0, 50)
    dense = categorical._shared_densely(probabilities, places)
    torch.testing.assert_close(dense, categorical._shared_by_index(probabilities, places))
    torch.testing.assert_close(dense @ torch.arange(51.0), (probabilities * places).sum(1))


def test_a_diverged_learner_is_found_at_the_next_row(monkeypatch):
    stand_for_a_gpu(monkeypatch)
    runner = make(Clock(pay=3e38), networks="plain")
    with pytest.raises(RunError, match="diverged"):
        runner.learn(100)
    assert runner.current_learning_iteration == 10
