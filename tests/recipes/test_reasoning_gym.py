"""The reasoning-gym recipe, with the real package."""

import runpy
import sys
from fractions import Fraction

import pytest
import reasoning_gym
from reasoning_gym.factory import DATASETS

from grpo.cli import main
from tests.rollout.agents.scripted import save_scripted
from tests.runs import ROOT, metrics, read_lines, rollouts
from tests.tiny import make_tokenizer

SCRIPT = str(ROOT / "recipes/reasoning_gym_tasks.py")


@pytest.fixture
def write_rows(tmp_path, monkeypatch):
    """Runs the script in a user's folder, and returns its variables."""
    monkeypatch.chdir(tmp_path)
    assert main(["recipes"]) == 0

    def write(*words):
        monkeypatch.setattr(sys, "argv", [SCRIPT, *words])
        return runpy.run_path(SCRIPT, run_name="__main__")

    return write


@pytest.mark.parametrize(
    ("said", "answer", "full_marks", "flags"),
    [("It is 4.", "It is 4.", 1 / 8, []), ("3? <answer> 4 </answer>", "4", 1.0, ["--data.chat", "true"])],
)
def test_the_rewards_are_the_tasks_own_scores(write_rows, tmp_path, said, answer, full_marks, flags):
    write_rows("chain_sum", "{size: 12, seed: 3, max_terms: 2, max_digits: 1}")
    dataset = reasoning_gym.create_dataset("chain_sum", size=12, seed=3, max_terms=2, max_digits=1)
    scores = {entry["question"]: dataset.score_answer(answer, entry) for entry in dataset}
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([said])
    model = save_scripted(tmp_path / "model", tokenizer, {":": [said]})
    small = "--max_steps 1 --data.eval_size 2 --rollout.group_size 2 --rollout.prompts_per_step 10 --scoring.workers 1"
    assert main(["train", "--config", "recipes/reasoning_gym.yaml", "--model", model, *small.split(), *flags]) == 0

    logged = rollouts(tmp_path / "runs/reasoning_gym")
    asked = [next(question for question in scores if question in str(row["prompt"])) for row in logged]
    assert [row["reward"] for row in logged] == [scores[question] for question in asked]
    assert {row["reward"] for row in logged} == {0.0, full_marks}
    held_out = scores.keys() - set(asked)
    assert len(held_out) == 2
    assert metrics(tmp_path / "runs/reasoning_gym")[0]["eval/reward"] == sum(map(scores.get, held_out)) / 2


def typed(value):
    """The value with the type of everything in it, since 1 equals 1.0, True and Fraction(1)."""
    if isinstance(value, dict):
        return dict, [typed(item) for item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [typed(item) for item in value]
    return type(value), value


def test_the_entries_of_every_task_reach_its_scorer_as_they_were_made(write_rows, tmp_path, monkeypatch):
    # These have fractions or NumPy's scalars in only some entries.
    sizes = {"gsm_symbolic": 15, "codeio": 15, "knights_knaves": 15}
    names = DATASETS.keys() - {"composite"}
    assert len(names) > 100
    for name in names:
        dataset_type = DATASETS[name][0]
        made = []
        scored = []

        def make(dataset, index, original=dataset_type.__getitem__, made=made):
            made.append(original(dataset, index))
            return made[-1]

        monkeypatch.setattr(dataset_type, "__getitem__", make)
        monkeypatch.setattr(dataset_type, "score_answer", lambda _, answer, entry, scored=scored: scored.append(entry))
        recipe = write_rows(name, f"{{size: {sizes.get(name, 1)}}}")
        for row in read_lines(tmp_path / "reasoning_gym.jsonl"):
            recipe["score_answer"](["4"], [row["settings"]], [row["entry"]])
        assert scored and typed(scored) == typed(made), name


@pytest.mark.parametrize(
    ("words", "cause"),
    [(["sums"], "'sums' not registered"), (["gcd", "{digits: 2}"], "digits"), (["gcd", "{min_value: 0}"], "min_value")],
)
def test_a_wrong_task_or_option_is_named(write_rows, capsys, words, cause):
    with pytest.raises(SystemExit, match="2"):
        write_rows(*words)
    assert cause in capsys.readouterr().err


def test_a_rows_entry_is_read_and_never_run(write_rows, tmp_path):
    read_entry = write_rows("gcd", "{size: 1}")["read_entry"]
    assert read_entry("{(1, 2): [Fraction(-1, 3), np.int64(4)]}") == {(1, 2): [Fraction(-1, 3), 4]}
    with pytest.raises(KeyError, match="open"):
        read_entry("open('made', 'w')")
    assert not (tmp_path / "made").exists()
