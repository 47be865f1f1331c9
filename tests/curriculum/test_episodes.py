"""SAC's side of a curriculum, with many environments."""

import gc
import json
import subprocess
import sys
from collections import Counter

import numpy as np
import psutil
import pytest

from grpo.curriculum.background import pooled
from grpo.curriculum.config import ControlCurriculumConfig
from grpo.curriculum.episodes import EpisodeStream
from grpo.curriculum.stream import TaskStream
from grpo.runtime.errors import RunError

UNIT = {"x": {"min_value": 0, "max_value": 1}}
QUICK = {"warmup_steps": 4, "num_mc": 16, "raw_samples": 16, "num_restarts": 1}


def stream(num_envs, parameters=UNIT, **settings):
    return EpisodeStream(ControlCurriculumConfig(parameters=parameters, **settings), num_envs, seed=0)


def test_a_rare_success_is_remembered_among_many_environments():
    one = stream(1024, sampler="learnability")
    points = np.linspace(0, 1, 1024)[:, None]
    successes = np.zeros(1024)
    successes[:100:10] = 1  # the newest 900 episodes all fail
    one.observe(points, successes)
    assert (one.take(4096) < 0.3).mean() > 0.7


@pytest.mark.parametrize(("learnability", "kept"), [({}, 4 * 64), ({"capacity": 16}, 16), ({"capacity": 100}, 100)])
def test_only_the_default_capacity_follows_the_environments(learnability, kept):
    one = stream(64, sampler="learnability", learnability=learnability)
    one.observe(np.linspace(0, 1, 512)[:, None], np.ones(512))
    assert len(one.state_dict()["behavior"]["results"]) == kept


def test_arrays_hold_the_same_tasks_as_dicts_up_to_the_ends_of_the_ranges():
    parameters = {"n": {"min_value": -1, "max_value": 1, "integer": True}, "g": {"min_value": 3, "max_value": 3}}
    space = stream(1, parameters | {"x": {"min_value": 2, "max_value": 4}}).space
    points = space.rounded(np.array([[0.0] * 3, [0.4] * 3, [1.0] * 3]))
    columns = {name: values.tolist() for name, values in space.columns_at(points).items()}
    assert columns == {"g": [3, 3, 3], "n": [-1, 0, 1], "x": [2, 2.8, 4]}
    assert points == pytest.approx(np.array([space.point_of(space.task_at(point)) for point in points]))


def test_tasks_drawn_ahead_are_each_given_their_repeats():
    one = stream(64, num_repeat=4)
    counts = Counter(one.take(1).item() for _ in range(32))
    assert list(counts.values()) == [4] * 8


def test_a_loaded_stream_goes_on_with_the_same_tasks():
    original = stream(64, sampler="learnability")
    points = original.take(100)
    original.observe(points, 1.0 * (points[:, 0] < 0.3))
    original.take(3)
    loaded = stream(64, sampler="learnability")
    loaded.load_state_dict(json.loads(json.dumps(original.state_dict())))
    assert loaded.take(200) == pytest.approx(original.take(200))


def test_the_state_of_a_task_stream_loads():
    """That is what the release's SAC saved."""
    released = TaskStream(ControlCurriculumConfig(parameters=UNIT, num_repeat=2), seed=0)
    (task,) = released.take(1)
    loaded = stream(1, num_repeat=2)
    loaded.load_state_dict(released.state_dict())
    assert loaded.take(1).item() == task["x"]


def test_nearby_episodes_are_pooled_along_the_parameter_in_which_they_differ():
    attempts = np.array([[0.5, y, 10 * y] for y in (0.9, 0.1, 0.6, 0.2, 1.0, 0.5)])
    assert pooled(attempts, 3) == pytest.approx(np.array([[0.5, 0.15, 1.5], [0.5, 0.55, 5.5], [0.5, 0.95, 9.5]]))


@pytest.mark.slow
def test_a_fit_in_the_background_is_taken_up_at_its_step_and_again_after_a_load():
    def share_near_the_gain():
        return (abs(one.take(1024) - 0.3) < 0.1).mean()

    others = set(psutil.Process().children())
    one = stream(1024, sampler="active", exploration=0, fit_steps=3, active_learning=QUICK)
    started = set(psutil.Process().children()) - others
    generator = np.random.default_rng(0)
    for round_ in range(6):
        points = one.take(1024)
        rates = 0.15 * round_ * np.exp(-(((points[:, 0] - 0.3) / 0.1) ** 2))
        one.observe(points, 1.0 * (generator.random(1024) < rates))
    saved = one.state_dict()
    assert len(saved["behavior"]["results"]) == 6 * 16

    for _ in range(3):
        one.count_step()
        assert share_near_the_gain() == pytest.approx(0.2, abs=0.05)
    one.count_step()
    assert share_near_the_gain() > 0.6

    tasks = []
    for _ in range(2):
        one.load_state_dict(saved)
        tasks.append(one.take(1024))
    assert (tasks[0] == tasks[1]).all() and (abs(tasks[0] - 0.3) < 0.1).mean() > 0.6

    (worker,) = (child for child in started if "serve" in child.cmdline())
    worker.kill()
    one.load_state_dict(saved)
    with pytest.raises(RunError, match="could not fit its model: its process ended"):
        one.count_step()


def test_the_process_that_fits_ends_with_its_stream():
    others = set(psutil.Process().children())
    one = stream(1, sampler="active")
    started = set(psutil.Process().children()) - others
    del one
    gc.collect()
    assert started and not any(child.is_running() for child in started)


def test_a_fit_under_way_does_not_hold_up_the_exit():
    program = """if True:
        import psutil
        from grpo.curriculum.background import _Fitter

        fitter = _Fitter()
        (worker,) = (child for child in psutil.Process().children() if "serve" in child.cmdline())
        worker.suspend()  # as in a fit that never ends
        assert not fitter.submit(None).done()
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
