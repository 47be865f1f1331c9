"""Runs with several held-out sets. The reference for each set is a run that has that set alone."""

import json

import pytest
from datasets import Dataset, DatasetDict
from transformers import TrainerCallback

from grpo.cli import main
from grpo.runtime.errors import UserError
from tests.evaluation.commands import write_rows
from tests.runs import ROWS, assert_same_run, make_trainer, metrics, read_lines, rollouts, train

REWARD = ["tests.runs:low_ids"]
SETS = {
    "easy": [{"prompt": f"Easy {number}"} for number in range(6)],
    "hard": [{"prompt": f"Hard {number}!"} for number in range(9)],
}


def logged(folder, metric):
    return [row[metric] for row in metrics(folder) if metric in row]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    paths = {name: write_rows(folder / f"{name}.jsonl", rows) for name, rows in SETS.items()}
    return {"path": write_rows(folder / "train.jsonl", ROWS), "eval_path": paths, "eval_size": 3}


@pytest.fixture(scope="module")
def run(tiny_model, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "run"
    train(tiny_model, folder, REWARD, None, data=data)
    return folder


def test_each_set_scores_what_it_would_alone(tiny_model, run, data, tmp_path):
    for name, path in data["eval_path"].items():
        train(tiny_model, tmp_path / name, REWARD, None, data=data | {"eval_path": path})
        alone = logged(tmp_path / name, "eval/reward")
        assert len(alone) == 2
        assert logged(run, f"eval/{name}/reward") == pytest.approx(alone)
    assert logged(run, "eval/easy/reward") != logged(run, "eval/hard/reward")
    assert logged(run, "eval/reward") == []
    facts = json.loads((run / "run.json").read_text())
    assert (facts["eval_prompts"], facts["eval_sets"]) == (6, {"easy": 3, "hard": 3})


def test_a_resume_is_exact_and_tells_of_a_changed_set(tiny_model, run, data, tmp_path, capsys):
    whole = tmp_path / "whole"
    parts = tmp_path / "parts"
    train(tiny_model, whole, REWARD, None, data=data, eval_steps=1)
    train(tiny_model, parts, REWARD, None, data=data, eval_steps=1, max_steps=1)
    make_trainer(tiny_model, parts, REWARD, None, data=data, eval_steps=1).train(resume_from_checkpoint=True)
    assert_same_run(whole, parts)
    assert "held-out set changes" not in capsys.readouterr().out

    added = write_rows(tmp_path / "added.jsonl", [ROWS[0], {"prompt": "New"}])
    more = data | {"eval_path": data["eval_path"] | {"added": added}}
    make_trainer(tiny_model, parts, REWARD, None, data=more, max_steps=3).train(resume_from_checkpoint=True)
    assert "the held-out set changes" in capsys.readouterr().out
    assert logged(parts, "eval/added/completions/count") == [1], "a prompt that was trained on is measured"


def test_python_gives_the_sets_and_gets_transformers_names(tiny_model, tmp_path):
    class Listener(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            heard.update(metrics)

    heard = {}
    sets = DatasetDict(easy=Dataset.from_list(ROWS[:2]), hard=Dataset.from_list(ROWS[2:3]))
    trainer = train(tiny_model, tmp_path, arguments={"eval_dataset": sets, "callbacks": [Listener]})
    assert {row["prompt_id"] for row in rollouts(tmp_path)} == {3, 4, 5, 6}
    easy = logged(tmp_path, "eval/easy/reward")[-1]
    hard = logged(tmp_path, "eval/hard/reward")[-1]
    assert (heard["eval_easy_reward"], heard["eval_hard_reward"]) == (easy, hard)
    assert trainer.evaluate().items() >= {"eval_easy_reward": easy, "eval_hard_reward": hard}.items()
    assert trainer.evaluate("hard")["eval_reward"] == hard
    given = trainer.evaluate({"a": ROWS[:2], "b": ROWS[2:3]}, "test")
    assert (given["test_a_reward"], given["test_b_reward"]) == (easy, hard)
    with pytest.raises(UserError, match=r"no held-out set named 'other'\. Its named sets: easy, hard"):
        trainer.evaluate("other")


def test_a_set_that_lacks_a_rewards_column_is_refused_at_the_start(tiny_model, tmp_path):
    def reward(answer, **_):
        return list(map(float, answer))

    with pytest.raises(UserError, match=r"needs 'answer', which eval_dataset\['hard'\] does not have"):
        make_trainer(tiny_model, tmp_path, reward, arguments={"eval_dataset": {"a": ROWS[:1], "hard": SETS["hard"]}})


def evaluate(run, folder, *flags):
    return main(["eval", "--config", str(run / "config.yaml"), "--output_dir", str(folder), *flags])


def test_grpo_eval_measures_the_rows_that_the_run_held_out_of_each_set(tiny_model, data, tmp_path, capsys):
    paths = {name: write_rows(tmp_path / f"{name}.jsonl", rows) for name, rows in SETS.items()}
    run = tmp_path / "run"
    trainer = train(tiny_model, run, REWARD, None, data=data | {"eval_path": paths}, max_steps=1)
    held_out = {
        name: {task.prompt[-1]["content"] for task in tasks}
        for name, tasks in trainer._plan.inputs.held_out_sets.items()
    }
    for name, rows in SETS.items():  # of which a fresh choice would take others
        write_rows(tmp_path / f"{name}.jsonl", [*({"prompt": f"More {number}"} for number in range(200)), *rows])

    def measured(folder):
        return {row["prompt"][-1]["content"] for row in read_lines(folder / "responses.jsonl")}

    assert evaluate(run, tmp_path / "all") == 0
    assert {name: measured(tmp_path / "all" / name) for name in SETS} == held_out
    assert evaluate(run, tmp_path / "one", "--data.eval_path", paths["hard"]) == 0
    assert measured(tmp_path / "one") == held_out["hard"]
    assert evaluate(run, tmp_path / "one") == 2
    assert "holds another evaluation" in capsys.readouterr().err


def test_grpo_eval_checks_every_set_before_it_samples_one(run, data, tmp_path, capsys):
    sets = json.dumps({"easy": data["eval_path"]["easy"], "lost": str(tmp_path / "lost.jsonl")})
    assert evaluate(run, tmp_path / "out", "--data.eval_path", sets) == 2
    assert "There is no file" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
