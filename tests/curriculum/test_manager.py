import json
import math
from collections import Counter
from statistics import fmean

import numpy as np
import pytest
import torch

from benchmarks.frontier import learn
from grpo.curriculum import ActiveLearningSettings, ParameterRange, TaskManager, TaskSettings
from grpo.curriculum.space import Space
from grpo.runtime.errors import UserError

UNIT = {"x": {"min_value": 0, "max_value": 1}}
QUICK = {"warmup_steps": 2, "num_mc": 16, "raw_samples": 16, "num_restarts": 1}
SAMPLERS = {"uniform": {}, "learnability": {"learnability": {}}, "active": {"active_learning": QUICK}}


def manager(**settings):
    return TaskManager({"walk": {"parameters": UNIT, **settings}})


def xs(tasks):
    return np.array([task["x"] for task in tasks])


def play(one, rounds, performance=lambda x, _: x, count=2):
    for round_ in range(rounds):
        one.update("walk", [(task, performance(task["x"], round_)) for task in one.get_tasks("walk", count)])


def test_each_behaviour_keeps_its_own_ranges_and_is_matched_by_its_whole_name():
    fast = TaskSettings(parameters={"Speed": ParameterRange(min_value=5, max_value=6)})
    both = TaskManager({"walk": {"parameters": {"Speed": {"min_value": -1, "max_value": 0}}}, "walk_fast": fast})
    for name, low in [("walk", -1), ("walk?team=0", -1), ("walk_fast", 5), ("walk_fast?team=1", 5)]:
        speeds = sorted(task["Speed"] for task in both.get_tasks(name, 400))
        assert speeds == pytest.approx(np.linspace(low, low + 1, 400), abs=0.1)
        assert low <= speeds[0] and speeds[-1] <= low + 1
    with pytest.raises(UserError, match=r"no behaviour 'walker'. There are: walk, walk_fast"):
        both.get_tasks("walker", 1)
    assert both.update("walk", [({"Speed": 0}, 1.0)]) == (False, False)


def test_integers_are_equally_likely_and_a_fixed_parameter_stays():
    parameters = {"n": {"min_value": -1, "max_value": 1, "integer": True}, "g": {"min_value": 3, "max_value": 3}}
    tasks = manager(parameters=parameters).get_tasks("walk", 3000)
    assert Counter(task["n"] for task in tasks) == pytest.approx({-1: 1000, 0: 1000, 1: 1000}, abs=90)
    assert {(type(task["n"]), task["g"]) for task in tasks} == {(int, 3)}


def test_tasks_to_evaluate_on_cover_each_range_evenly():
    tasks = Space({name: ParameterRange(min_value=0, max_value=8) for name in "ab"}).spread(4)
    assert sorted(task["a"] for task in tasks) == sorted(task["b"] for task in tasks) == [1, 3, 5, 7]


@pytest.mark.parametrize(("sampler", "distinct"), [("uniform", 2), ("learnability", 2), ("active", 3)])
def test_the_list_is_repeated_and_an_active_batch_is_whole(sampler, distinct):
    one = manager(num_repeat=2, num_batch=3, **SAMPLERS[sampler])
    for _ in range(4):
        tasks = one.get_tasks("walk", 2)
        assert len(tasks) == 2 * distinct and tasks[:distinct] == tasks[distinct:] and tasks[0] is not tasks[distinct]
        one.update("walk", [(task, task["x"]) for task in tasks])
    assert len(one.get_tasks("walk", 50)) == 100


def test_there_is_one_refit_a_round_on_the_mean_of_the_repeats(monkeypatch):
    from grpo.curriculum import active

    fitted, model = [], active.SingleTaskGP
    monkeypatch.setattr(active, "SingleTaskGP", lambda x, y: fitted.append((x.tolist(), y.tolist())) or model(x, y))
    one, answers = manager(num_repeat=2, num_batch=2, exploration=0, active_learning=QUICK | {"capacity": 4}), []
    for number in range(13):
        answers.append(one.update("walk", [({"x": number % 2 / 4}, number)]))
        one.get_tasks("walk", 1)
    assert answers == [(number % 4 == 3, False) for number in range(13)]
    assert [y for _, y in fitted] == [[[1], [2], [5], [6]], [[5], [6], [9], [10]]]
    assert fitted[1][0] == [[0, 0], [0.25, 0], [0, 0.5], [0.25, 0.5]]
    assert one.update("walk", [({"x": 0}, 0)] * 10) == (True, False)  # 23 results: five rounds, and three over
    assert one.update("walk", [({"x": 0}, 0)]) == (True, False)


def test_repeats_are_averaged_when_more_tasks_than_a_round_were_asked_for():
    one = manager(num_repeat=2, num_batch=2, learnability={})
    tasks = one.get_tasks("walk", 4)
    one.update("walk", zip(tasks, range(8), strict=True))
    assert [row[1:] for row in one.state_dict()["behaviors"]["walk"]["results"]] == [[0, 2], [0, 3], [1, 4], [1, 5]]


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_restored_manager_proposes_what_the_original_would(sampler, tmp_path):
    settings = {"walk": {"parameters": UNIT, "num_batch": 2, **SAMPLERS[sampler]}}
    original = TaskManager(settings, state_path=tmp_path / "original.json")
    play(original, 3)
    original.update("walk", [({"x": 0.5}, 7.0)])  # half a round
    (tmp_path / "copy.json").write_bytes((tmp_path / "original.json").read_bytes())
    restored = TaskManager(settings, True, state_path=tmp_path / "copy.json")
    proposals = []
    for number, one in enumerate([original, restored, TaskManager(settings)]):
        torch.manual_seed(number)
        play(one, 1)
        proposals.append(one.get_tasks("walk", 4))
    assert proposals[0] == proposals[1] != proposals[2]


def test_a_state_that_is_absent_damaged_or_another_is_refused_and_none_is_overwritten(tmp_path):
    settings, path = {"walk": {"parameters": UNIT}}, tmp_path / "state.json"
    for where in (None, path):
        with pytest.raises(UserError, match="there is no state"):
            TaskManager(settings, True, state_path=where)
    TaskManager(settings, state_path=path).get_tasks("walk", 1)
    with pytest.raises(UserError, match="Pass restore=True"):
        TaskManager(settings, state_path=path)
    with pytest.raises(UserError, match="and this one has"):
        TaskManager({"walk": {"parameters": {"x": {"min_value": 0, "max_value": 2}}}}, True, state_path=path)
    newer = json.dumps(json.loads(path.read_text()) | {"format_version": 99})
    for text, message in [(newer, "Upgrade grpo"), (newer[:20], "is damaged"), ("[]", "is damaged")]:
        path.write_text(text)
        with pytest.raises(UserError, match=message):
            TaskManager(settings, True, state_path=path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parameters": {}}, "'walk' has no parameters"),
        ({"parameters": {"x": {"min_value": 2, "max_value": 1}}}, "parameters.x: min_value 2 is above max_value 1"),
        ({"parameters": {"x": {"min_value": 0}}}, "parameters.x.max_value: Field required"),
        ({"parameters": {"x": {"min_value": 0, "max_value": 1.5, "integer": True}}}, "whole numbers"),
        ({"active_learning": {}, "num_batch": 200}, "must hold two rounds"),
        ({"num_repeats": 2}, "Did you mean num_repeat"),
        ({"active_learning": {}, "learnability": {}}, "say which"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        manager(**settings)


def test_a_section_chooses_its_sampler_unless_one_is_named():
    assert TaskSettings(active_learning=ActiveLearningSettings()).sampler == "active"
    assert TaskSettings(active_learning=None).sampler == "uniform"
    assert TaskSettings(**TaskSettings().model_dump()).sampler == "uniform"


@pytest.mark.parametrize("bad", [({"x": 0.5}, math.nan), ({"x": 0.5}, None), ({"y": 0.5}, 1.0), ({"x": 50}, 1.0), 1.0])
def test_a_bad_result_is_refused_with_those_beside_it(bad):
    one = manager(learnability={})
    before = one.state_dict()
    with pytest.raises(UserError, match=r"has no result|x must be a number from 0 to 1|must be a pair"):
        one.update("walk", [({"x": 0.1}, 1.0), bad])
    assert one.state_dict() == before


@pytest.mark.parametrize(("worst", "best"), [(0, 1), (1, 2), (-1600, -200)])
def test_learnability_draws_in_proportion_to_p_times_one_less_p(worst, best):
    one = manager(exploration=0.25, learnability={"capacity": 1001, "bandwidth": 0.02})
    one.update("walk", [({"x": x}, worst + (best - worst) * x) for x in np.linspace(0, 1, 1001)])
    drawn = xs(task for _ in range(20) for task in one.get_tasks("walk", 500))
    # With p = x, the density 6x(1 - x) has the distribution function 3x^2 - 2x^3.
    for x in (0.1, 0.25, 0.5, 0.8):
        assert (drawn < x).mean() == pytest.approx(0.25 * x + 0.75 * (3 * x**2 - 2 * x**3), abs=0.012)


def test_the_active_sampler_goes_where_performance_rises_and_not_where_it_is_high():
    one = manager(num_batch=12, exploration=0, active_learning={"warmup_steps": 6})
    play(one, 6, lambda x, round_: 3 * x + 0.2 * round_ * math.exp(-(((x - 0.3) / 0.1) ** 2)), count=12)
    before = torch.random.get_rng_state()
    with torch.inference_mode():
        assert np.median(xs(one.get_tasks("walk", 12))) == pytest.approx(0.3, abs=0.06)
    assert torch.random.get_rng_state().equal(before)


def test_the_active_sampler_survives_results_that_are_all_equal():
    one = manager(exploration=0, active_learning=QUICK)
    play(one, 4, lambda *_: 0.0)
    assert all(0 <= x <= 1 for x in xs(one.get_tasks("walk", 3)))


@pytest.mark.slow
def test_the_active_sampler_follows_a_moving_frontier_and_beats_uniform():
    active, uniform = ([learn(sampler, seed) for seed in range(10)] for sampler in ("active", "uniform"))
    # About one seed in twenty loses the frontier, and which one depends on the CPU's rounding.
    best_uniform = max(skill for skill, _ in uniform)
    assert sum(skill > best_uniform for skill, _ in active) >= 8
    assert fmean(skill for skill, _ in active) > 1.5 * fmean(skill for skill, _ in uniform)
    assert fmean(distance for _, distance in active) < 0.7 * fmean(distance for _, distance in uniform)
