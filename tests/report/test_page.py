"""What the page holds, against the logs and arithmetic."""

import json
import shutil
import subprocess
import sys
import tracemalloc
from collections import Counter
from statistics import fmean

import pytest

from grpo.cli import main
from grpo.report.groups import collections
from grpo.report.runs import open_runs
from tests.evaluation.commands import write_rows
from tests.report.long_run import write_long_run
from tests.report.pages import Page, response, write_run
from tests.runs import metrics, read_lines, rollouts


@pytest.fixture
def report(tmp_path):
    return lambda *runs: Page(tmp_path / "page.html", *runs)


def test_a_real_run_has_every_metric_response_and_choice(report, trained):
    page, (_, *steps) = report(trained), metrics(trained)
    curves = page.charts("curves")
    assert curves.keys() == steps[-1].keys() - {"step"}
    assert curves["reward"][0]["y"] == pytest.approx([row["reward"] for row in steps], rel=1e-5)
    assert (curves["reward"][0]["x"], curves["eval/reward"][0]["x"]) == ([1, 2, 3, 4], [0, 4])
    assert "step 4 of 4" in page.text and page.table("fates")["trained"] == ["8", "100.0%"]
    (found,) = page.collections()
    shown = [(one["text"], one["reward"], one["advantage"]) for group in found["groups"] for one in group["responses"]]
    assert shown == [(one["completion"], one["reward"], one["advantage"]) for one in rollouts(trained)]
    assert found["is_whole"] and len(found["groups"]) == 8
    levels = Counter(one["parameters"]["level"] for one in read_lines(trained / "curriculum.jsonl"))
    assert page.charts("curriculum")["level: share of the choices"][0]["z"] == [[levels[n] / 8] for n in range(3)]


def test_a_running_run_is_read_up_to_its_torn_lines_and_damage_is_named(report, trained, tmp_path, capsys):
    folder = shutil.copytree(trained, tmp_path / "running", ignore=shutil.ignore_patterns("final", "checkpoints"))
    for log in ("metrics.jsonl", "curriculum.jsonl", "rollouts/step-000004.jsonl"):
        (folder / log).write_bytes((folder / log).read_bytes()[:-9])
    page = report(folder)
    assert "step 3 of 4" in page.text and "damaged" not in page.text + capsys.readouterr().out
    lines = (folder / "metrics.jsonl").read_bytes().split(b"\n")
    (folder / "metrics.jsonl").write_bytes(b"\n".join([*lines[:2], b"\0\xff", *lines[3:]]))
    page = report(folder)
    assert page.charts("curves")["reward"][0]["x"] == [1, 3]
    assert all("metrics.jsonl, line 3 is damaged" in said for said in (page.text, capsys.readouterr().out))


def test_a_run_with_no_step_yet_has_a_page(report, tmp_path):
    (write_run(tmp_path / "new", max_steps=9) / "metrics.jsonl").unlink()
    text = report(tmp_path / "new").text
    assert "step 0 of 9" in text and "too few steps to judge" in text


def test_runs_are_overlaid_with_what_differs(report, tmp_path):
    first = write_run(
        tmp_path / "a/run", [{"step": 1, "reward": 1, "kl": 3}], seed=0, loss={"beta": 0.1, "type": "dapo"}
    )
    second = write_run(tmp_path / "b/run", [{"step": 1, "reward": 2, "kl": None}], seed=0, loss={"beta": 0.0})
    page = report(first, second, first)
    lines = {title: [(one["name"], one["y"]) for one in traces] for title, traces in page.charts("curves").items()}
    assert lines == {"reward": [("a/run", [1]), ("b/run", [2])], "kl": [("a/run", [3])]}
    assert page.table("settings") == {"loss.beta": ["0.1", "0.0"], "loss.type": ["dapo", ""]}


def test_a_long_curve_is_averaged_and_keeps_its_spike(report, tmp_path):
    rows = [{"step": step, "grad_norm": 99 if step == 7 else 1} for step in range(1, 2001)]
    least, greatest, mean = report(write_run(tmp_path / "run", rows)).charts("curves")["grad_norm"]
    assert (mean["x"][:2], mean["y"][:3], greatest["y"][:3]) == ([3, 8], [1, 103 / 5, 1], [1, 99, 1])
    assert set(least["y"]) == {1}


def test_time_is_split_into_phases_with_none_counted_twice(report, tmp_path):
    times = {"rollout": 6, "learn": 3, "sampler_idle": 4, "rollout/prefill": 1, "rollout/decode": 4.5}
    row = {"step_time": 10, **{f"time/{name}": seconds for name, seconds in times.items()}}
    page = report(write_run(tmp_path / "run", [{"step": 0}, *({"step": step, **row} for step in range(1, 11))]))
    layers = {one["name"]: one["y"][0] for one in page.charts("time")["Seconds in each step"]}
    assert layers == {"rollout/prefill": 1, "rollout/decode": 4.5, "rollout/other": 0.5, "learn": 3, "other": 1}
    assert page.table("time")["rollout"] == ["0:01:00", "6 s", "60.0%"]
    assert page.table("time")["sampler_idle (overlaps the above)"] == ["40 s", "4 s", "40.0%"]


@pytest.mark.parametrize(("rewards", "waited", "beside"), [(1, 1, None), (5, 2, "3 s")])
def test_rewards_that_run_beside_other_work_add_nothing_to_the_step(report, tmp_path, rewards, waited, beside):
    times = {"rollout": 7, "rollout/prefill": 1, "rollout/decode": 4, "rollout/rewards": rewards}
    times |= {"learn": 3, "learn/forward": 3, "learn/rewards": 2, "evaluation": 20}
    row = {"step": 1, "step_time": 10, **{f"time/{name}": seconds for name, seconds in times.items()}}
    page = report(write_run(tmp_path / "run", [{"step": 0, "time/evaluation": 30}, row]))
    layers = {one["name"]: one["y"][0] for one in page.charts("time")["Seconds in each step"]}
    assert (sum(layers.values()), layers["rollout/rewards"]) == (10, waited)
    table = page.table("time")
    assert table.get("rollout/rewards (overlaps the above)", [None])[0] == beside
    assert (table["learn/rewards (overlaps the above)"][0], table["evaluation (between steps)"][0]) == ("2 s", "50 s")


def test_the_head_says_what_each_figure_is_of_and_takes_no_starting_score_for_a_result(report, tmp_path):
    rows = [{"step": 0, "eval/reward": 0.5, "eval/completions/count": 48}]
    rows += [{"step": step, "reward": 1000 + step / 100} for step in range(1, 13)]
    config = {"max_steps": 20, "rollout": {"num_generations_eval": 2}}
    page = report(write_run(tmp_path / "begun", rows, **config))
    assert "step 12 of 20, not finished" in page.text
    assert page.figures() == {
        "Held-out reward before training": ["0.5", "mean of 24 prompts, at step 0; not measured since"],
        "Training reward": ["1000 → 1000.1", "mean of the first and last 5 steps"],
    }
    rows[10] |= {"eval/reward": 0.75, "eval/completions/count": 48}
    page = report(write_run(tmp_path / "later", rows, **config))
    assert page.figures()["Held-out reward"] == ["0.5 → 0.75", "mean of 24 prompts, at steps 0 and 10"]


@pytest.mark.parametrize(
    ("after", "said"),
    [(0.5, "nothing found."), (0.4, "fell from 0.5 to 0.4, which may be noise"), (0, "held-out reward has fallen")],
)
def test_only_a_run_whose_reward_did_not_fall_is_green(report, tmp_path, after, said):
    spread = {"eval/reward_std": 0.5, "eval/completions/count": 20}
    rows = [{"step": 0, "eval/reward": 0.5, **spread}, *({"step": step, "reward": 0.3} for step in range(1, 6))]
    rows[-1] |= {"eval/reward": after, **spread}
    section = report(write_run(tmp_path / "run", rows, rollout={"prompts_per_step": 8})).section("diagnoses")
    assert said in section and ("healthy" in section) == (after == 0.5)


def test_the_advice_fits_the_run_as_it_is_now(report, tmp_path):
    rows = [{"step": step, "reward": 0, "frac_reward_zero_std": 0.75 if step == 1 else 1} for step in range(1, 8)]
    early = report(write_run(tmp_path / "early", rows[:5], rollout={"prompts_per_step": 8})).section("diagnoses")
    late = report(write_run(tmp_path / "late", rows, rollout={"prompts_per_step": 8})).section("diagnoses")
    assert "not_flat" in early and "not_flat" not in late
    assert "steps 1 to 5, 95%" in late and "steps 3 to 7, 100%" in late


def test_a_curve_keeps_small_changes_of_a_large_value(report, tmp_path):
    rows = [{"step": 1, "reward": 1_000_000.25}, {"step": 2, "reward": 1_000_004.5}]
    assert report(write_run(tmp_path / "run", rows)).charts("curves")["reward"][0]["y"] == [1_000_000.25, 1_000_004.5]


def test_a_large_group_keeps_its_best_and_worst_and_what_the_filters_seek(report, tmp_path):
    responses = [response(1, "Q", "x", (index + 32) % 128) for index in range(128)]  # the best is the 96th
    responses[30]["reward"] = None
    responses[31]["finish_reason"] = "length"
    (group,) = report(write_run(tmp_path / "run", responses=responses)).collections()[0]["groups"]
    assert {one["reward"] for one in group["responses"]} == {*range(31), None, 63, *range(97, 128)}
    assert group["left_out"] == 64


def test_fates_come_from_running_totals(report, tmp_path):
    names = "groups/started", "groups/trained", "groups/dropped/stale", "groups/held", "frac_reward_zero_std"
    rows = [dict(zip(("step", *names), row, strict=True)) for row in [(1, 9, 4, 1, 4, 0.5), (2, 16, 8, 4, 4, 0.25)]]
    page = report(write_run(tmp_path / "run", rows))
    layers = {one["name"]: one["y"] for one in page.charts("fates")["Groups that ended in each step"]}
    assert layers == {"trained, rewards differ": [2, 3], "trained, flat": [2, 1], "dropped/stale": [1, 3]}
    assert page.table("fates")["dropped/stale"] == page.table("fates")["held"] == ["4", "25.0%"]


def test_a_curriculum_shows_how_each_choice_went(report, tmp_path):
    outcomes = [(1, 1.0), (1, 0.0), (1, None), (3, 0.25)]
    rows = [{"step": 1, "parameters": {"level": level}, "performance": value} for level, value in outcomes]
    write_rows(write_run(tmp_path / "run") / "curriculum.jsonl", rows)
    grids = [traces[0]["z"] for traces in report(tmp_path / "run").charts("curriculum").values()]
    assert grids == [[[0.75], [0], [0.25]], [[0.5], [None], [0.25]]]


def test_an_evaluation_beside_its_baseline_finished_and_not(report, evaluated, tmp_path):
    logs = "responses.jsonl", "baseline_responses.jsonl"
    model, baseline = (fmean(one["reward"] for one in read_lines(evaluated / log)) for log in logs)
    page = report(evaluated)
    shown = [float(cell.split()[0]) for cell in page.table("results")["reward"]]
    assert shown == pytest.approx([model, baseline, model - baseline], abs=1e-4)
    assert [len(one["groups"]) for one in page.collections()] == [7, 7]
    folder = shutil.copytree(evaluated, tmp_path / "running", ignore=shutil.ignore_patterns("results.json", logs[1]))
    (folder / logs[0]).write_bytes((folder / logs[0]).read_bytes()[:-9])
    page = report(folder)
    assert "not finished" in page.text and "(27 scores" in page.charts("results")["Scores"][0]["name"]


def test_a_rewards_evaluation(report, ranked):
    page = report(ranked)
    assert page.figures() == {"Reward": ["stated"], "Accuracy": ["0.75"], "Examples": ["4"]}
    (bars,) = page.charts("results")["Results, with 95% intervals"]
    assert dict(zip(bars["x"], bars["y"], strict=True)) == {"accuracy": 0.75, "easy": 1, "&lt;i&gt;hard": 0.5}
    assert page.table("results")["accuracy"] == ["0.75 [0.3006, 0.9544]"]  # Wilson's, for 3 of 4
    assert list(page.table("results", -1).values()) == [["-6", "Q", "1 <b>good", "7 <b>bad"]] and "<b>" not in page.text
    assert [(one["reward"], one["truth"]) for one in page.collections()[0]["groups"][3]["responses"]] == [
        (1, 1),
        (7, 0),
    ]


@pytest.mark.slow
def test_sac_beside_grpo_shares_no_chart(report, controlled, trained):
    page, (_, *rows) = report(controlled, trained), metrics(controlled)
    (returns,) = page.charts("curves")["eval/return"]
    assert (returns["x"], returns["y"][1]) == ([0, 30], pytest.approx(rows[-1]["eval/return"], rel=1e-5))
    assert page.section("curves").count("<figcaption>staleness/max<") == 2
    share = sum(10 * row["Perf/learning_time"] for row in rows) / rows[-1]["train_time"]
    assert page.table("time")["learn"][2] == f"{share:.1%}"


def test_long_texts_and_large_groups_are_cut_and_say_so(report, tmp_path):
    long = "a" * 3000 + "b" * 1234 + "\ud83d" * 3000
    responses = [response(1, "Q", long if index == 0 else "x", 0) for index in range(70)]
    (group,) = report(write_run(tmp_path / "run", responses=responses, model="\ud83d")).collections()[0]["groups"]
    assert group["responses"][0]["text"] == long.replace("b" * 1234, "\n[... 1,234 characters left out ...]\n")
    assert (len(group["responses"]), group["left_out"]) == (64, 6)


@pytest.mark.parametrize("logged", [7, [1, 2], {"a": 1}])
def test_a_rewards_own_column_named_messages_is_not_an_episode(report, tmp_path, logged):
    responses = [response(1, "Q", "said", 0, extras={"messages": logged})]
    (group,) = report(write_run(tmp_path / "run", responses=responses)).collections()[0]["groups"]
    assert group["responses"][0]["text"] == "said"


def test_a_tools_result_of_zero_is_shown(report, tmp_path):
    messages = [{"role": "assistant", "content": "2 - 2", "tool_calls": []}, {"role": "tool", "content": 0}]
    responses = [response(1, "Q", "said", 0, extras={"messages": messages})]
    (group,) = report(write_run(tmp_path / "run", responses=responses)).collections()[0]["groups"]
    assert group["responses"][0]["text"] == "assistant: 2 - 2\n\ntool: 0"


@pytest.mark.slow
def test_ten_thousand_steps_stay_under_20_mb_and_span_the_run(report, tmp_path):
    write_long_run(tmp_path / "run", groups=2, tokens=1500)
    page = report(tmp_path / "run")
    assert page.path.stat().st_size < 20e6
    (found,) = page.collections()
    steps = [int(group["title"].split()[1].rstrip(",")) for group in found["groups"]]
    assert (steps[0], steps[-1], found["is_whole"]) == (1, 10_000, False)
    assert {(step - 1) // 500 for step in steps} == set(range(20))


@pytest.mark.slow
def test_memory_does_not_grow_with_the_rollouts(tmp_path, monkeypatch):
    monkeypatch.setattr("grpo.report.groups._BYTES", 500_000)  # tracing is slow
    peaks = []
    for groups in (10, 80):  # 2.5 and 20 MB in a step
        write_long_run(tmp_path / str(groups), groups, tokens=1000, steps=2)
        tracemalloc.start()
        collections(open_runs([tmp_path / str(groups)]))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def test_the_command_writes_into_the_run_without_loading_torch(tmp_path):
    folder = write_run(tmp_path / "run", [{"step": 1, "reward": 1}])
    code = "import sys; from grpo.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "report", folder], check=True)
    assert "step 1" in (folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("nowhere", "nowhere is not a folder"),
        (".", "These inside it are: damaged, newer, run"),
        ("damaged", "run.json is damaged"),
        ("newer", "Upgrade grpo"),
        ("unknown", "run.json is damaged, or another program's"),
        ("run --output run/metrics.jsonl", "exists, and is not a report"),
        ("run --output newer", "is a folder"),
        ("run --output run/run.json/page.html", "Cannot write"),
    ],
)
def test_mistakes_get_one_message_and_destroy_nothing(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "run", [{"step": 1}])
    (write_run(tmp_path / "damaged") / "run.json").write_text("{")
    (write_run(tmp_path / "newer") / "run.json").write_text(json.dumps({"format_version": 99}))
    (write_run(tmp_path / "unknown") / "run.json").write_text(json.dumps({"format_version": 1}))
    assert main(["report", *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert metrics(tmp_path / "run") == [{"step": 1}]
