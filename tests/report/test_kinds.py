"""The page for named held-out sets, a kept best step, distillation, and the runs on fixed data."""

import pytest

from tests.report.pages import Page, write_run


@pytest.fixture
def report(tmp_path):
    return lambda *runs: Page(tmp_path / "page.html", *runs)


def open_charts(page):
    """The titles of the charts in the open panels of curves."""
    panels = page.section("curves").split("<details")
    shown = "".join(panel for panel in panels if panel.startswith(' class="panel" open'))
    return [title for title in page.charts("curves") if f"<figcaption>{title}<" in shown]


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
    best = {"step": 1200, "metric": "hard/reward", "value": 0.375}
    run = write_run(tmp_path / "run", facts={"best": best}, load_best_model_at_end=is_loaded)
    if has_ended:
        (run / "final").mkdir()
    assert report(run).figures()["Best step"] == ["1,200", f"held-out hard/reward of 0.375{ending}"]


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
