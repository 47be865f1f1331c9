"""Each diagnosis on a real run made to have its fault; then the edges, on rows whose figures are plain to see."""

import math
import re
from statistics import fmean

import pytest
import yaml

from grpo import GRPOConfig
from grpo.cli import main
from grpo.evaluation.diagnoses import diagnose_whole_run, judge
from grpo.evaluation.history import History
from grpo.runtime.config import flatten
from tests.runs import ROWS, low_ids, metrics, rollouts, train
from tests.servers import TEMPERATURE

# Windows of five steps. Half of the tokens end a response, so few are cut off.
ROLLOUT = {"prompts_per_step": 8, "group_size": 4, "max_completion_length": 4, "stop_token_ids": list(range(0, 260, 2))}
SETTINGS = flatten(GRPOConfig().model_dump()).keys()


@pytest.fixture
def found_in(tiny_model, tmp_path, capsys):
    """Trains, and checks that the console and the report each say once what is found, naming real settings."""

    def run(rewards=low_ids, rollout=(), rate=1e-4, max_steps=6, model=tiny_model, **settings):
        settings |= {"rollout": ROLLOUT | dict(rollout), "optim": {"learning_rate": rate}, "max_steps": max_steps}
        train(model, tmp_path, rewards, **settings)
        found = diagnose_whole_run(metrics(tmp_path), yaml.safe_load((tmp_path / "config.yaml").read_text()))
        console = capsys.readouterr().out
        assert console.count("Diagnosis: ") == len(found)
        assert main(["report", str(tmp_path)]) == 0
        page = (tmp_path / "report.html").read_text()
        assert ("nothing found" in page) == (not found)
        for one in found:
            assert f"{one.title}. {one.evidence}\n  {one.remedy}\n" in console
            assert page.count(f"<p>{one.evidence}</p>") == 1
            assert set(re.findall(r"\w+(?:\.\w+)+", re.sub(r"\(now .*?\)", "", one.remedy))) <= SETTINGS
        return {one.name: one for one in found}

    return run


@pytest.mark.slow
def test_a_run_with_no_fault_has_no_diagnosis(found_in):
    assert found_in(max_steps=10, data={"eval_size": 2}) == {}


def test_responses_that_are_cut_off(found_in, tmp_path):
    found = found_in(rollout={"stop_token_ids": []})
    share = fmean(one["finish_reason"] == "length" for one in rollouts(tmp_path) if one["step"] <= 5)
    assert list(found) == ["cut_off"]
    assert f"In steps 1 to 5, {share:.0%} of responses" in found["cut_off"].evidence
    assert "rollout.max_completion_length (now 4)" in found["cut_off"].remedy


@pytest.mark.slow
def test_a_reward_that_only_the_prompt_decides_leaves_groups_flat(found_in):
    def by_prompt(answer, **_):
        return list(map(float, answer))

    found = found_in(by_prompt)
    assert list(found) == ["flat_groups"]
    assert "100% of groups" in found["flat_groups"].evidence and "rollout.group_size" in found["flat_groups"].remedy


@pytest.mark.slow
def test_rewards_that_are_constant_or_never_apply_beside_one_that_works(found_in):
    def stuck(completions, **_):
        return [0.35] * len(completions)

    def unused(completions, **_):
        return [None] * len(completions)

    found = found_in([low_ids, stuck, unused])
    assert list(found) == ["missing_rewards/unused", "constant_reward/stuck"]
    assert "It gave 0.35 to every response" in found["constant_reward/stuck"].evidence


@pytest.mark.slow
def test_a_reward_that_mostly_fails(found_in, tmp_path):
    def shaky(completion_ids, **_):
        return [ids[0] if ids[0] % 3 == 0 else math.nan for ids in completion_ids]

    found = found_in(shaky)
    assert list(found) == ["missing_rewards"]
    failures = sum(row["rewards/shaky/failures"] for row in metrics(tmp_path)[:5])
    assert f"shaky failed on {failures}." in found["missing_rewards"].evidence


@pytest.mark.slow
def test_a_rate_that_collapses_the_entropy(found_in):
    assert "optim.learning_rate (now 0.1)" in found_in(rate=0.1, max_steps=20)["entropy_collapse"].remedy


@pytest.mark.slow
def test_stale_groups_at_a_high_rate_drift(found_in, served_model, server):
    rollout = {"max_staleness": 3, "temperature": TEMPERATURE, "vllm": {"urls": [server]}}
    assert "rollout.max_staleness (now 3)" in found_in(model=served_model, rollout=rollout, rate=0.01)["drift"].remedy


@pytest.mark.slow
def test_a_reward_whose_gains_are_losses_on_the_held_out_set(found_in):
    def two_faced(completion_ids, sign, **_):
        return [sign[0] * score for score in low_ids(completion_ids)]

    rows, held_out = [row | {"sign": 1} for row in ROWS], [row | {"sign": -1} for row in ROWS * 6]
    found = found_in(two_faced, rate=0.01, max_steps=8, rows=rows, arguments={"eval_dataset": held_out})
    assert list(found) == ["held_out_falls"]
    assert found["held_out_falls"].evidence.startswith("From step 0 to step 8")


@pytest.mark.slow
def test_rewards_that_both_fall_in_a_short_run(found_in):
    def fading(completion_ids, trainer_state, **_):
        return [score / 10 + (trainer_state.global_step < 2) for score in low_ids(completion_ids)]

    found = found_in(fading, max_steps=4, data={"eval_size": 3})
    assert list(found) == ["reward_falls", "held_out_falls"]
    assert "optim.learning_rate (now 0.0001)" in found["held_out_falls"].remedy


CONFIG = {"rollout": {"prompts_per_step": 8, "group_size": 4, "temperature": 1.0}}
HEALTHY = {"reward": 0.5, "reward_std": 0.5, "entropy": 1.0, "rewards/f/mean": 0.5, "rewards/f/std": 0.5}


def steps(*stretches):
    """Five rows for each."""
    rows = [HEALTHY | {"rewards/f/failures": 0} | changes for changes in stretches for _ in range(5)]
    return [row | {"step": step} for step, row in enumerate(rows, 1)]


def diagnose(rows, config):
    """What holds at the last row."""
    return judge(History(config, rows))


def names(rows, **rollout):
    return [one.name for one in diagnose(rows, {"rollout": CONFIG["rollout"] | rollout})]


@pytest.mark.parametrize(
    ("stretches", "expected"),
    [
        ([{"frac_reward_zero_std": 0.875}], []),
        ([{"frac_reward_zero_std": 0.9375}], ["flat_groups"]),
        ([{"completions/clipped_ratio": 0.5}], []),
        ([{"completions/clipped_ratio": 0.51}], ["cut_off"]),
        ([{"sampling/logprob_gap": 0.09}], []),
        ([{"sampling/logprob_gap": 0.11}], ["drift"]),
        ([{"rewards/missing": 16}], []),
        ([{"rewards/missing": 17}], ["missing_rewards"]),
        # Of 40 + n groups of four, at least 3n responses had no reward: over half from n = 81.
        ([{"groups/dropped/unscored": 500}, {"groups/dropped/unscored": 580}], []),
        ([{"groups/dropped/unscored": 500}, {"groups/dropped/unscored": 581}], ["missing_rewards"]),
        ([{}, {"entropy": 0.11}], []),
        ([{}, {"entropy": 0.09}], ["entropy_collapse"]),
        ([{}, {"entropy": 0.09, "reward": 0.8}], []),
        ([{}, {"rewards/f/mean": 1.0, "rewards/f/std": 0, "reward": 0.8}], []),
        ([{}, {"rewards/f/mean": 1.0, "rewards/f/std": 0, "reward": 0.45}], []),
        ([{}, {"rewards/f/mean": 0.0, "rewards/f/std": 0, "reward": 0.1}], ["constant_reward/f"]),
        # Four standard errors of the difference are 4 x 0.5 x sqrt(2 / 40) = 0.447.
        ([{}, {"reward": 0.06}], []),
        ([{}, {"reward": 0.05}], ["reward_falls"]),
        ([{"reward": 0.1}, {"reward": 0.9}, {}, {"reward": 0.1}], ["reward_falls"]),
        ([{"entropy": None}, {"entropy": math.nan, "sampling/logprob_gap": math.inf, "reward": None}], []),
    ],
)
def test_the_edge_of_each(stretches, expected):
    assert names(steps(*stretches)) == expected


@pytest.mark.parametrize(
    ("end", "setting"),
    [
        ("turns", "episodes.max_turns"),
        ("tokens", "rollout.max_completion_length"),
        ("time", "episodes.max_seconds"),
        (None, "episodes.max_turn_length"),
    ],
)
def test_episodes_that_are_cut_off_are_told_which_limit_to_raise(end, setting):
    ends = {f"episodes/end/{one}": 0.6 if one == end else 0.1 for one in ("turns", "tokens", "time", "crash")}
    (found,) = diagnose(steps({"completions/clipped_ratio": 0.8, "episodes/turns": 2, **ends}), CONFIG)
    assert found.remedy.startswith(f"Raise {setting}")


def test_a_policy_that_is_learning_to_finish_in_time_is_left_alone():
    shares = [0.781, 0.578, 0.5, 0.438, 0.281]  # the quickstart's, whose mean is 0.516
    rows = [row | {"completions/clipped_ratio": share} for row, share in zip(steps({}), shares, strict=True)]
    assert names(rows) == []


def test_the_window_and_the_gap_follow_the_settings():
    rows = steps({"sampling/logprob_gap": 0.15})
    assert (names(rows[:4]), names(rows)) == ([], ["drift"])
    assert names(rows[:3], prompts_per_step=64) == ["drift"]
    assert names(rows, temperature=0.5) == []
    assert "precision" in diagnose(rows, CONFIG)[0].remedy  # nothing was stale


@pytest.mark.parametrize(
    ("held_out", "reward", "advice"), [(0.4, 0.9, None), (0.38, 0.9, "data.path"), (0.38, 0.6, "optim.learning_rate")]
)
def test_a_held_out_fall_past_the_noise_is_overfitting_only_if_the_training_reward_rose(held_out, reward, advice):
    """Three standard errors of the difference are 3 x 0.5 x sqrt(2 / 99) = 0.213."""
    rows, spread = (
        steps({"reward": 0.1}, {}, {"reward": reward}),
        {"eval/reward_std": 0.5, "eval/completions/count": 400},
    )
    rows[4] |= {"eval/reward": 0.6, **spread}
    rows[-1] |= {"eval/reward": held_out, **spread}
    rows.insert(0, {"step": 0, "eval/reward": 0.1, **spread})
    found = diagnose(rows, {"rollout": CONFIG["rollout"] | {"num_generations_eval": 4}})
    assert [(one.name, advice in one.remedy) for one in found] == ([("held_out_falls", True)] if advice else [])


@pytest.mark.parametrize("length", [1, 4, 10])
def test_a_held_out_reward_that_fell_to_nothing_is_told_in_a_run_of_any_length(length):
    """Two standard errors of the difference are 2 x 0.5 / sqrt(7) = 0.38."""
    rows = [{"step": 0, "eval/reward": 0.5, "eval/reward_std": 0.5, "eval/completions/count": 8}]
    rows += steps({}, {})[:length]
    rows[-1] |= {"eval/reward": 0.0, "eval/reward_std": 0.0, "eval/completions/count": 8}
    (found,) = diagnose(rows, CONFIG | {"optim": {"learning_rate": 5e-3}})
    assert found.evidence == f"From step 0 to step {length} the held-out reward fell from 0.5 to 0 on 8 prompts."
    assert "lower optim.learning_rate (now 0.005)" in found.remedy


def test_each_named_set_is_judged_by_its_own_noise():
    """Both fall by 0.2. Two standard errors are 2 x 0.5 x sqrt(2 / 99) = 0.14 on 100 prompts, and 0.53 on 8."""

    def measured(reward):
        figures = {"reward": reward, "reward_std": 0.5}
        sets = {"small": figures | {"completions/count": 8}, "large": figures | {"completions/count": 100}}
        return {f"eval/{name}/{metric}": value for name, own in sets.items() for metric, value in own.items()}

    rows = [{"step": 0, **measured(0.6)}, *steps({})]
    rows[-1] |= measured(0.4)
    (found,) = diagnose(rows, CONFIG)
    assert (found.name, found.title) == ("held_out_falls/large", "The held-out reward on large has fallen")
    assert found.evidence == "From step 0 to step 5 the held-out reward fell from 0.6 to 0.4 on 100 prompts."


def test_a_teacher_makes_flat_groups_and_a_low_entropy_no_fault():
    distilling = CONFIG | {"loss": {"teacher": "large"}}
    flat = steps({"frac_reward_zero_std": 1.0})
    assert (names(flat), diagnose(flat, distilling)) == (["flat_groups"], [])
    no_rewards = [{"step": step, "reward": None, "entropy": 1 / step**2} for step in range(1, 11)]
    assert diagnose(no_rewards, distilling) == []
    assert [one.name for one in diagnose(steps({}, {"entropy": 0.01}), distilling)] == ["entropy_collapse"]


def test_one_held_out_response_shows_no_fall():
    alone = {"eval/reward_std": 0.0, "eval/completions/count": 1}
    rows = [{"step": 0, "eval/reward": 0.51, **alone}, *steps({})]
    rows[-1] |= {"eval/reward": 0.5, **alone}
    assert names(rows) == []


def test_a_collapse_is_blamed_on_the_training_and_not_on_the_prompts_or_the_reward():
    nothing = {"reward": 0.0, "reward_std": 0.0, "rewards/f/mean": 0.0, "rewards/f/std": 0.0}
    found = diagnose(steps({}, nothing | {"frac_reward_zero_std": 1.0}), CONFIG)
    assert [one.name for one in found] == ["constant_reward/f", "flat_groups", "reward_falls"]
    assert all("lower optim.learning_rate" in one.remedy for one in found)
    assert found[-1].evidence == "Its mean was 0.5 in steps 1 to 5, and 0 in steps 6 to 10."


def test_a_training_reward_may_fall_by_a_curriculum_or_by_the_luck_of_single_prompts():
    rows = steps({"reward": 0.9}, {"reward": 0.1})
    assert names(rows) == ["reward_falls"]
    assert diagnose(rows, CONFIG | {"curriculum": {"sampler": "learnability"}}) == []
    rewards = [1, 1, 0, 1, 1, 0, 1, 1, 0, 1, 0, 0, 1, 0, 1, 0]
    rows = [{"step": step, "reward": reward, "reward_std": 0} for step, reward in enumerate(rewards, 1)]
    assert names(rows, prompts_per_step=1) == []


def test_a_run_that_ends_before_its_first_window_is_told_of_its_flat_groups(found_in):
    found = found_in(lambda answer, **_: list(map(float, answer)), rollout={"prompts_per_step": 2}, max_steps=2)
    assert list(found) == ["flat_groups"] and "In steps 1 to 2, 100% of groups" in found["flat_groups"].evidence


def test_nothing_but_flat_groups_is_told_after_sixteen_or_where_the_logs_end():
    rows = steps({"frac_reward_zero_std": 1.0})
    assert (names(rows[:1]), names(rows[:2])) == ([], ["flat_groups"])
    assert [one.name for one in diagnose_whole_run(rows[:1], CONFIG)] == ["flat_groups"]


@pytest.mark.parametrize(
    ("share", "group_filter", "named"),
    [(0.95, "none", ["not_flat"]), (0.95, "not_flat", ["max_resamples"]), (1, "none", []), (1, "not_flat", [])],
)
def test_a_filter_is_advised_only_where_it_would_find_other_groups(share, group_filter, named):
    rows = steps({"frac_reward_zero_std": share, "group_filter/overruled": 7})
    (found,) = diagnose(rows, {"rollout": CONFIG["rollout"] | {"group_filter": group_filter}})
    assert re.findall("not_flat|max_resamples", found.remedy) == named


def test_drift_is_not_met_with_settings_that_are_already_so():
    config = {"precision": "fp32", "rollout": CONFIG["rollout"] | {"engine": "local"}}
    (found,) = diagnose(steps({"sampling/logprob_gap": 0.2}), config)
    assert "fp32" not in found.remedy and "vllm" not in found.remedy.lower()


def test_a_fault_that_has_passed_keeps_its_first_evidence_and_its_last_step():
    rows = steps({}, {"completions/clipped_ratio": 1.0}, {})
    rows = [{"completions/clipped_ratio": 0.0} | row for row in rows]
    (found,) = diagnose_whole_run(rows, CONFIG)
    assert (found.first_step, found.last_step) == (8, 10) and "steps 4 to 8, 60%" in found.evidence
    assert diagnose(rows, CONFIG) == []
