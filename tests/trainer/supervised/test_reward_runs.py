"""`grpo train-reward` from the command to its uses."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from grpo.cli import main
from tests.evaluation.commands import error, results
from tests.manual.pages import blocks_of
from tests.reward_models import write_rows
from tests.rewards.scoring import rewards_of
from tests.runs import ROOT, metrics


def polite_pairs(numbers):
    """The better response says please, and is the longer in half of them."""
    fillers = [("", " it is"), (" it is", "")]
    return [
        {
            "prompt": f"Say {number}.",
            "chosen": f"{number}{fillers[number % 2][0]} please",
            "rejected": f"{number}{fillers[number % 2][1]} hurry!",
        }
        for number in numbers
    ]


@pytest.fixture
def train(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "train.jsonl", polite_pairs(range(40)))
    write_rows(tmp_path / "test.jsonl", polite_pairs(range(100, 120)))

    def run(flags):
        shared = "--data.path train.jsonl --precision fp32 --batch_size 4 --optim.learning_rate 0.01"
        assert main(["train-reward", "--model", tiny_model, *shared.split(), *flags.split()]) == 0

    return run


@pytest.mark.parametrize("flags", ["", "--lora.rank 4"], ids=["full", "lora"])
def test_it_learns_and_reports_what_eval_reward_finds_of_final(train, tmp_path, caplog, flags):
    train(f"--data.eval_path test.jsonl {flags}")
    first, *_, last = metrics(Path("runs/reward"))
    found = results("eval-reward", tmp_path / "eval", model="runs/reward/final", data={"path": "test.jsonl"})
    assert first["eval/accuracy"] < 0.9 < last["eval/accuracy"] == found["accuracy"]
    assert {name: last[f"eval/length_bias/{name}"] for name in found["length_bias"]} == pytest.approx(
        found["length_bias"], abs=1e-4
    )
    assert {"loss", "accuracy", "margin"} <= last.keys()
    assert "LOAD REPORT" not in caplog.text


@pytest.mark.parametrize("flags", ["", "--lora.rank 4"], ids=["full", "lora"])
def test_a_resumed_run_ends_with_the_same_weights(train, flags):
    train(f"--output_dir whole --max_steps 3 {flags}")
    train(f"--output_dir resumed --max_steps 1 {flags}")
    train(f"--output_dir resumed --max_steps 3 --resume true {flags}")
    whole, resumed = (load_file(next(Path(name).glob("final/*.safetensors"))) for name in ("whole", "resumed"))
    assert whole.keys() == resumed.keys()
    assert all(weight.equal(resumed[name]) for name, weight in whole.items())


def test_the_manuals_code_loads_an_adapter(train, tiny_model):
    train("--max_steps 2 --lora.rank 4")
    (code,) = blocks_of(ROOT / "docs/reward-models.md", "py")
    names = {}
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_model), names)
    as_reward = rewards_of(["4."], prompt="What is 2 + 2?", classifier={"model": "runs/reward/final"})
    assert [names["score"]] == pytest.approx(as_reward, abs=1e-4)


def test_a_run_or_a_checkpoint_given_as_a_model_is_told_from_one(train, tmp_path, capsys):
    train("--max_steps 1")
    advice = {"runs/reward": "Its model is runs/reward/final", "runs/reward/checkpoints/step-1": "`grpo export --model"}
    for folder, expected in advice.items():
        assert expected in error(capsys, "eval-reward", tmp_path / "eval", model=folder, data={"path": "test.jsonl"})
        assert main(["train-reward", "--model", folder, "--data.path", "test.jsonl", "--output_dir", "next"]) == 2
        assert expected in capsys.readouterr().err


def test_an_adapter_whose_base_has_gone_names_that_base(train, tiny_model, tmp_path, capsys):
    shutil.copytree(tiny_model, "base")
    train("--model ./base --max_steps 1 --lora.rank 4")
    shutil.move("base", "moved")
    said = error(capsys, "eval-reward", tmp_path / "eval", model="runs/reward/final", data={"path": "test.jsonl"})
    assert "Cannot load 'base', the base of the adapter" in said
