"""Against a real Ray, on loopback."""

import math
import os
import signal
import time
from contextlib import closing

import pytest
import ray
import torch

from grpo.buffer import DetachedReplayBuffer
from grpo.cli import main
from grpo.control import OffPolicyRunner
from grpo.runtime import cluster
from grpo.runtime.errors import RunError, UserError
from tests.control.envs import (
    SMALL,
    Clock,
    Faulty,
    Paid,
    Reach,
    crashing_clock,
    paid,
    reach_return,
    replay_rows,
    saved_replays,
    uneven_clock,
)
from tests.control.test_curriculum import chosen
from tests.control.test_curriculum import runner as curriculum_runner
from tests.runs import metrics

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def one_ray():
    cluster.connect(cpus=2)
    yield
    ray.shutdown()


def make(make_env, folder=None, algorithm=SMALL, log_interval=1, **collectors):
    torch.manual_seed(0)
    config = {"algorithm": algorithm, "collectors": {"count": 1} | collectors, "log_interval": log_interval}
    return closing(OffPolicyRunner(make_env, config | {"logger": None}, folder))


def test_steps_arrive_whole_in_order_and_within_the_bound(tmp_path):
    algorithm = SMALL | {"n_steps": 2, "gamma": 0.5, "gradient_steps": 3}
    with make(uneven_clock, tmp_path, algorithm, count=2, max_staleness=3) as runner:
        runner.learn(9)
        state = runner.load(tmp_path / "model_9.pt")["algorithm"]
        runner.learn(1)
    rows = metrics(tmp_path)
    assert [row["step"] for row in rows] == list(range(4, 44, 4))
    # Rounds of two steps, each handed out a round ahead. What was collected before the load is not used.
    assert [row["staleness/max"] for row in rows] == [0, 1, 2, 3, 2, 3, 2, 3, 2, 0]
    assert state["optimizers"]["critics"]["0"]["step"] == 3 * 8
    assert [row["Episode/tick"] for row in rows[:9]] == list(range(1, 10))
    # Of each collector's second environment: the time, the two-step return, the discount and the next time.
    stored = [[row[0], *row[2:]] for row in replay_rows(state)]
    for first, pay in ((1, 1), (3, 2)):
        assert stored[first::4] == [[0, 1.5 * pay, 0.25, 2], [1, 1.5 * pay, 0.25, 3], [2, pay, 0.5, 3]] * 3
    assert len({row[1] for row in replay_rows(state)}) == 36  # no two collectors or rounds share their noise


def test_collectors_act_with_the_weights_that_the_learner_has_reached(tmp_path):
    algorithm = {"gamma": 0.8, "learning_starts": 200, "critic_hidden_dims": [64, 64]}
    with make(lambda number: Reach(16, number), tmp_path, algorithm, log_interval=50) as runner:
        runner.learn(600, init_at_random_ep_len=True)
    first, *_, last = (row["Train/mean_reward"] for row in metrics(tmp_path))
    assert first < -7 and last > -4
    assert reach_return(runner.get_inference_policy()) > -3


@pytest.mark.parametrize(
    ("make_env", "error", "message"),
    [
        (crashing_clock, RunError, "Collector 0 is lost, after 0 restarts in a row: its process is gone"),
        (lambda _: Faulty(3, lambda obs, *_: obs["policy"].fill_(math.nan)), UserError, "'policy' holds NaN"),
    ],
)
def test_a_collectors_failure_ends_the_run_with_its_cause(make_env, error, message):
    with make(make_env, max_staleness=0, max_restarts=0) as runner, pytest.raises(error, match=message):
        runner.learn(5)
    assert runner.current_learning_iteration == 2


def test_the_command_collects_on_ray(tmp_path):
    flags = "--env Pendulum-v1 --total_steps 60 --num_envs 2 --collectors.count 1 --algorithm.learning_starts 20"
    assert main(["sac", *flags.split(), "--output_dir", str(tmp_path)]) == 0
    last = metrics(tmp_path)[-1]
    assert (last["step"], last["iteration"], last["staleness/max"]) == (60, 30, 29)


def test_each_collector_follows_a_curriculum_that_is_saved_and_loaded(tmp_path):
    with closing(curriculum_runner(paid, tmp_path, collectors={"count": 2, "max_staleness": 0})) as first:
        first.learn(6)
        first.load(tmp_path / "model_6.pt")
        first.learn(6)
        first.load(tmp_path / "model_6.pt")
        first.save(tmp_path / "again.pt")
    saved, later, again = (
        torch.load(tmp_path / f"{name}.pt")["curricula"] for name in ("model_6", "model_12", "again")
    )
    assert len(saved) == 2 and saved == again != later
    assert len(set(chosen(tmp_path))) == 20
    assert sorted(total / pay for pay, total in chosen(tmp_path)) == pytest.approx([2] * 12 + [3] * 8)


def test_a_collector_that_dies_with_its_curriculum_does_not_take_the_learner_along(tmp_path):
    def make_env(_number):
        def step(actions):
            return os._exit(1) if len(env.actions) == 7 else working(actions)

        env = Paid()
        working = env.step
        env.step = step
        return env

    collectors = {"count": 1, "max_staleness": 0, "max_restarts": 0}
    runner = curriculum_runner(make_env, tmp_path, collectors=collectors, save_interval=5)
    with closing(runner), pytest.raises(RunError, match="Collector 0 is lost"):
        runner.learn(20)
    earlier, last = (torch.load(tmp_path / f"model_{iteration}.pt") for iteration in (5, 7))
    assert len(saved_replays(tmp_path)[0]) == 7 * 2
    assert last["curricula"] == earlier["curricula"] != []


@pytest.mark.parametrize("moment", ["in a step", "after its transitions reached the buffer"])
def test_a_collector_that_dies_is_replaced_and_no_return_reaches_across_the_gap(moment, tmp_path, capsys):
    has_died = tmp_path / "has_died"

    def make_env(number):
        """The second collector dies once, in its second round."""
        if number == 0 or has_died.exists():
            return Clock()

        def die(*_):
            has_died.touch()
            os._exit(1)

        def die_after_appending(*_):
            append = DetachedReplayBuffer.append
            DetachedReplayBuffer.append = lambda *arguments: die(append(*arguments))

        return Faulty(3, die if moment == "in a step" else die_after_appending)

    algorithm = SMALL | {"n_steps": 2, "gamma": 0.5}
    with make(make_env, tmp_path / "run", algorithm, count=2, max_staleness=3) as runner:
        runner.learn(8)
    assert capsys.readouterr().out.count("Collector 1 is lost: its process is gone") == 1
    rows = metrics(tmp_path / "run")
    assert [row["staleness/max"] for row in rows] == [0, 1, 2, 3, 2, 3, 2, 3]
    assert [row["collectors/restarts"] for row in rows] == [0, 0, 1, 1, 1, 1, 1, 1]
    assert rows[-1]["Train/mean_episode_length"] == pytest.approx((8 * 2 + 4 * 3) / 12)
    # Of each collector's second environment: the time, the two-step return, the discount and the next time.
    stored = [[row[0], *row[2:]] for row in replay_rows(runner.alg.state_dict())]
    episode = [[0, 1.5, 0.25, 2], [1, 1.5, 0.25, 3], [2, 1, 0.5, 3]]
    assert stored[3::4] == [[0, 1.5, 0.25, 2], [1, 1, 0.5, 2], *episode, *episode]
    assert [row[0] for row in stored[1::4]] == [0, 1, 2, 0, 1, 2, 0, 1]


def test_only_losses_in_a_row_end_the_run_which_then_saves(tmp_path):
    lives = tmp_path / "lives"

    def make_env(_number):
        """The first two take two steps each, and the third dies at its first."""
        with lives.open("a") as file:
            file.write(".")
        return Faulty(3 if len(lives.read_text()) < 3 else 1, lambda *_: os._exit(1))

    with (
        make(make_env, tmp_path / "run", max_staleness=0, max_restarts=1) as runner,
        pytest.raises(RunError, match="Collector 0 is lost, after 1 restarts in a row"),
    ):
        runner.learn(20)
    assert lives.read_text() == "..."
    assert torch.load(tmp_path / "run/model_4.pt")["iter"] == 4
    assert len(saved_replays(tmp_path / "run")[0]) == 4 * 2


def test_a_replacement_goes_on_with_the_curriculum_of_the_last_checkpoint(tmp_path):
    has_died = tmp_path / "has_died"

    def make_env(_number):
        def step(actions):
            if len(env.actions) == 6 and not has_died.exists():
                has_died.touch()
                os._exit(1)
            return working(actions)

        env = Paid()
        working = env.step
        env.step = step
        return env

    with closing(curriculum_runner(make_env, tmp_path, collectors={"count": 1, "max_staleness": 0})) as runner:
        runner.learn(6)
        runner.learn(6)
    (state,) = torch.load(tmp_path / "model_12.pt")["curricula"]
    assert len(chosen(tmp_path)) == 10
    assert [result[-1] for result in state["behavior"]["results"]] == [total for _, total in chosen(tmp_path)]


@pytest.mark.parametrize(("fault", "error"), [("raises", OSError), ("hangs", KeyboardInterrupt)])
def test_a_run_saves_though_its_replacement_never_starts(fault, error, tmp_path):
    has_died = tmp_path / "has_died"
    learner = os.getpid()

    def make_env(_number):
        def step(actions):
            if len(env.actions) == 7:
                has_died.touch()
                os._exit(1)
            return working(actions)

        if has_died.exists() and fault == "raises":
            raise OSError("the simulator's licence is still held")
        if has_died.exists():
            os.kill(learner, signal.SIGINT)
            time.sleep(3600)
        env = Paid()
        working = env.step
        env.step = step
        return env

    runner = curriculum_runner(make_env, tmp_path, collectors={"count": 1, "max_staleness": 0}, save_interval=5)
    with closing(runner), pytest.raises(error):
        runner.learn(20)
    assert torch.load(tmp_path / "model_7.pt")["iter"] == 7
    assert len(saved_replays(tmp_path)[0]) == 7 * 2
