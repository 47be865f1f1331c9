"""The page for named held-out sets, a kept best step, distillation, and the runs on fixed data."""

import json

import pytest

from grpo.cli import main
from grpo.report.views import shown
from grpo.runtime.numbers import told_apart
from tests.evaluation.commands import write_rows
from tests.report.pages import Page, write_run
from tests.runs import ROWS, metrics, train
from tests.tiny import make_model, make_tokenizer


@pytest.fixture
def report(tmp_path):
    return lambda *runs: Page(tmp_path / "page.html", *runs)


def open_charts(page):
    """The titles of the charts in the open panels of curves."""
    panels = page.section("curves").split("<details")
    opened = "".join(panel for panel in panels if panel.startswith(' class="panel" open'))
    return [title for title in page.charts("curves") if f"<figcaption>{title}<" in opened]


def test_each_named_set_has_its_figure_and_its_open_curve(report, tmp_path):
    def measured(easy, hard):
        counts = {"eval/easy/completions/count": 20, "eval/hard/completions/count": 6}
        return {"eval/easy/reward": easy, "eval/hard/reward": hard, **counts}

    rows = [{"step": 0, **measured(0.5, 0.25)}, {"step": 1, "reward": 0.5, **measured(0.75, 0.125)}]
    page = report(write_run(tmp_path / "run", rows, rollout={"num_generations_eval": 2}))
    figures = page.figures()
    assert figures["Held-out reward on easy"] == ["0.5 → 0.75", "mean of 10 prompts, at steps 0 and 1"]
    assert figures["Held-out reward on hard"] == ["0.25 → 0.125", "mean of 3 prompts, at steps 0 and 1"]
    assert "Held-out reward" not in figures
    assert open_charts(page) == ["reward", "eval/easy/reward", "eval/hard/reward"]
    assert "held-out reward on hard" in page.section("diagnoses")
    assert "on easy" not in page.section("diagnoses")


@pytest.mark.parametrize(
    ("is_loaded", "has_ended", "ending"), [(True, True, "; it is in final/"), (True, False, ""), (False, True, "")]
)
def test_the_best_step_is_said_to_be_in_final_only_if_it_is(report, tmp_path, is_loaded, has_ended, ending):
    best = {"step": 1200, "metric": "eval/hard/reward", "value": 0.375}
    run = write_run(tmp_path / "run", facts={"best": best}, load_best_model_at_end=is_loaded)
    if has_ended:
        (run / "final").mkdir()
    assert report(run).figures()["Best step"] == ["1,200", f"eval/hard/reward of 0.375{ending}"]


def test_a_student_that_moves_away_from_its_teacher_is_not_shown_as_healthy(report, tmp_path):
    def page_of(name, distances):
        rows = [{"step": step, "reward": None, "teacher/kl": one} for step, one in enumerate(distances, 1)]
        rows[0]["eval/teacher/kl"] = distances[0]
        rows[-1]["eval/teacher/kl"] = distances[-1]
        for row in (rows[0], rows[-1]):
            row["eval/reward"] = None
        return report(write_run(tmp_path / name, rows, loss={"teacher": "large"}, rollout={"prompts_per_step": 20}))

    assert "diagnosis healthy" in page_of("closer", [6, 5, 4, 3, 2, 1]).section("diagnoses")
    further = page_of("further", [1, 2, 3, 4, 5, 6]).section("diagnoses")
    assert "diagnosis healthy" not in further
    assert "held-out KL to the teacher rose from 1 to 6" in further
    assert "the KL to the teacher rose from 2 to 5 in training" in further


def ends(folder, metric):
    """A metric's first and last value, as the head of the page writes them."""
    logged = [row[metric] for row in metrics(folder) if row.get(metric) is not None]
    return " → ".join(told_apart([logged[0], logged[-1]], digits=4))


def run_command(command, model, folder, *flags):
    """Two steps, with an evaluation after each, of which the best becomes `final/`."""
    settings = "--max_steps 2 --eval_steps 1 --batch_size 2 --precision fp32 --optim.learning_rate 0.01"
    words = ["--model", model, "--output_dir", str(folder), "--load_best_model_at_end", *settings.split(), *flags]
    assert main([command, *words]) == 0
    return folder


def test_a_run_with_a_teacher_alone_shows_no_reward(report, tiny_model, tmp_path):
    make_model(seed=1).save_pretrained(tmp_path / "teacher")
    make_tokenizer().save_pretrained(tmp_path / "teacher")
    run = tmp_path / "run"
    train(tiny_model, run, [], data={"eval_size": 2}, loss={"teacher": str(tmp_path / "teacher")})
    page = report(run)
    figures = page.figures()
    assert list(figures) == ["Held-out KL to the teacher", "KL to the teacher", "Response length", "Training time"]
    assert figures["Held-out KL to the teacher"][0] == ends(run, "eval/teacher/kl")
    assert open_charts(page)[:2] == ["teacher/kl", "eval/teacher/kl"]
    assert "flat" not in page.section("fates") + page.section("diagnoses")
    assert all(one["has_no_rewards"] for group in page.collections()[0]["groups"] for one in group["responses"])


def test_an_sft_run_shows_the_loss_of_each_set_and_shares_no_chart_with_grpo(report, tiny_model, trained, tmp_path):
    rows = [{"prompt": row["prompt"], "completion": row["answer"]} for row in ROWS]
    sets = {"a": write_rows(tmp_path / "a.jsonl", rows[:1]), "b": write_rows(tmp_path / "b.jsonl", rows[1:3])}
    data = {"path": write_rows(tmp_path / "train.jsonl", rows[3:]), "eval_path": sets}
    (tmp_path / "sft.yaml").write_text(json.dumps({"data": data, "metric_for_best_model": "b/loss"}))
    run = run_command("sft", tiny_model, tmp_path / "run", "--config", str(tmp_path / "sft.yaml"))
    page = report(run)
    figures = page.figures()
    assert "SFT · " in page.text
    assert [figures[f"Held-out loss on {name}"][0] for name in sets] == [
        ends(run, f"eval/{name}/loss") for name in sets
    ]
    assert figures["Training loss"][0] == ends(run, "loss")
    best = min(metrics(run)[1:], key=lambda row: row["eval/b/loss"])
    assert figures["Best step"] == [str(best["step"]), f"eval/b/loss of {shown(best['eval/b/loss'])}; it is in final/"]
    assert open_charts(page)[:4] == ["loss", "eval/a/loss", "eval/b/loss", "entropy"]
    assert {"whole step", "data", "learn"} <= page.table("time").keys()
    assert "overlaps" not in page.section("time")
    assert not any(map(page.section, ("diagnoses", "fates", "groups")))
    assert report(run, trained).section("curves").count("<figcaption>loss<") == 2


def test_a_reward_models_run_shows_its_accuracy(report, tiny_model, tmp_path):
    rows = [{"prompt": row["prompt"], "chosen": "Yes.", "rejected": row["answer"]} for row in ROWS]
    flags = ["--data.path", write_rows(tmp_path / "pairs.jsonl", rows), "--data.eval_size", "3"]
    run = run_command("train-reward", tiny_model, tmp_path / "run", *flags)
    page = report(run)
    figures = page.figures()
    assert "Reward model · " in page.text
    for title, metric in (("Held-out", "eval/"), ("Training", "")):
        assert figures[f"{title} accuracy"][0] == ends(run, f"{metric}accuracy")
        assert figures[f"{title} loss"][0] == ends(run, f"{metric}loss")
    assert "Best step" in figures
    assert open_charts(page)[:5] == ["accuracy", "eval/accuracy", "loss", "eval/loss", "margin"]
