import json
import shutil
from itertools import combinations
from statistics import fmean

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from grpo.cli import main
from grpo.cli.eval import read_config
from tests.evaluation.commands import error, results, write_rows
from tests.runs import ROOT, ROWS, metrics, read_lines, train
from tests.servers import CPU_VLLM
from tests.tiny import make_tokenizer

OURS = "tests.evaluation.functions"


@pytest.fixture
def settings(tmp_path):
    data = {"path": write_rows(tmp_path / "prompts.jsonl", ROWS)}
    return {"data": data, "rewards": [f"{OURS}:is_even"], "rollout": {"group_size": 6, "max_completion_length": 4}}


def assert_greedy(model, responses):
    for row in responses:
        prompt = make_tokenizer().apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False)
        logits = model(input_ids=torch.tensor([prompt + row["completion_ids"]])).logits
        assert logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == row["completion_ids"]


def test_mean_reward_and_pass_at_k_leave_missing_rewards_out(tmp_path, tiny_model, settings):
    found = results("eval", tmp_path / "out", model=tiny_model, **settings | {"rewards": [f"{OURS}:even_unless_high"]})
    saved = read_lines(tmp_path / "out/responses.jsonl")
    firsts = np.reshape([row["completion_ids"][0] for row in saved], (7, 6))
    groups = [[first % 2 == 0 for first in group if first <= 208] for group in firsts[1:].tolist()]
    assert 6 < found["failures"] == 42 - sum(map(len, groups))
    means = list(map(fmean, groups))
    spread = 1.959964 * np.std(means, ddof=1) / 6**0.5
    assert found["reward_interval"] == pytest.approx([fmean(means) - spread, fmean(means) + spread])
    for k in (1, 2, 4):
        chances = [fmean(map(any, combinations(group, k))) for group in groups if len(group) >= k]
        low, high = found[f"pass@{k}_interval"]
        assert low < found[f"pass@{k}"] == pytest.approx(fmean(chances)) and found[f"pass@{k}"] <= high


def test_one_reward_of_a_mix_can_decide_a_pass(tmp_path, tiny_model, settings):
    settings |= {"model": tiny_model, "rewards": [f"{OURS}:is_even", f"{OURS}:first_id"], "k": [1]}
    found = results("eval", tmp_path / "out", pass_reward="first_id", pass_threshold=2, **settings)
    firsts = np.array([row["completion_ids"][0] for row in read_lines(tmp_path / "out/responses.jsonl")])
    assert found["pass@1"] == pytest.approx((firsts >= 128).mean())
    assert found["rewards"] == pytest.approx({"is_even": (firsts % 2 == 0).mean(), "first_id": (firsts // 64).mean()})


@pytest.mark.parametrize("rank", [0, 4])
def test_a_checkpoint_a_final_folder_and_a_run_give_the_trained_policy(tmp_path, tiny_model, settings, rank):
    data, run = settings["data"] | {"eval_size": 4}, tmp_path / "run"
    train(tiny_model, run, [f"{OURS}:first_id"], None, data=data, lora={"rank": rank}, optim={"learning_rate": 0.1})
    trained = (AutoPeftModelForCausalLM if rank else AutoModelForCausalLM).from_pretrained(run / "final")
    renamed = shutil.copytree(run / "checkpoints/step-2", tmp_path / "best")
    settings["rollout"] |= {"temperature": 0, "group_size": 1}
    for number, model in enumerate([renamed, run / "final", run]):
        results("eval", out := tmp_path / f"out-{number}", model=str(model), baseline=tiny_model, **settings)
        assert_greedy(trained, read_lines(out / "responses.jsonl"))
    assert read_lines(out / "responses.jsonl") != read_lines(out / "baseline_responses.jsonl")
    flags = [
        "--config",
        run / "config.yaml",
        "--rollout.group_size",
        1,
        "--output_dir",
        tmp_path / "same",
    ]
    assert main(["eval", *map(str, flags)]) == 0
    assert json.loads((tmp_path / "same/results.json").read_text())["reward"] == metrics(run)[-1]["eval/reward"]


def test_a_flag_that_names_data_wins_over_a_runs_held_out_set(tmp_path, capsys):
    (run := tmp_path / "run.yaml").write_text("max_steps: 1\ndata: {path: a.csv, eval_path: b.csv, eval_size: 1}")
    assert read_config(["--config", str(run)]).data.to_measure[0] == "b.csv"
    data = read_config(["--config", str(run), "--data.path", "c.csv"]).data
    assert (data.to_measure, data.eval_size, capsys.readouterr().out) == (("c.csv", "auto"), None, "")
    run.write_text("max_steps: 1\ndata: {path: a.csv}")
    read_config(["--config", str(run)])
    assert "the prompts that it trained on" in capsys.readouterr().out


def test_two_policies_are_paired_by_prompt(tmp_path, tiny_model, served_model, settings):
    found = results("eval", tmp_path / "out", model=tiny_model, baseline=served_model, **settings)
    ours, theirs = (
        np.reshape([row["reward"] for row in read_lines(tmp_path / "out" / log)], (7, 6)).mean(1)
        for log in ("responses.jsonl", "baseline_responses.jsonl")
    )
    mean, spread = (ours - theirs).mean(), 1.959964 * (ours - theirs).std(ddof=1) / 7**0.5
    assert found["baseline"]["reward"] == pytest.approx(theirs.mean())
    assert found["difference"]["reward_interval"] == pytest.approx([mean - spread, mean + spread])
    assert spread > 0


def test_an_evaluation_cut_off_within_a_group_resumes_to_the_same_responses(tmp_path, tiny_model, settings, capsys):
    whole = results("eval", tmp_path / "out", model=tiny_model, **settings)
    lines = (log := tmp_path / "out/responses.jsonl").read_text().splitlines(keepends=True)
    log.write_text("".join(lines[:15])[:-20])
    assert results("eval", tmp_path / "out", model=tiny_model, **settings) == whole
    assert log.read_text() == "".join(lines)
    assert "Keeping the 2 groups" in capsys.readouterr().out
    assert "differs in seed" in error(capsys, "eval", tmp_path / "out", model=tiny_model, seed=1, **settings)


@pytest.mark.parametrize("is_attached", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_checkpoint_through_vllm(tmp_path, served_model, settings, is_attached, request):
    lora = {"rank": 0 if is_attached else 4}
    train(served_model, tmp_path / "run", optim={"learning_rate": 0.1}, lora=lora)
    vllm = {"urls": [request.getfixturevalue("server")]} if is_attached else {"executable": CPU_VLLM}
    settings["rollout"] |= {"engine": "vllm", "vllm": vllm, "temperature": 0, "group_size": 2}
    found = results("eval", tmp_path / "out", model=str(tmp_path / "run/checkpoints/step-2"), **settings)
    assert (found["engine"], found["responses"]) == ("vllm", 14)
    trained = (AutoModelForCausalLM if is_attached else AutoPeftModelForCausalLM).from_pretrained(
        tmp_path / "run/final"
    )
    assert_greedy(trained, read_lines(tmp_path / "out/responses.jsonl"))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"k": [7]}, "pass@7 needs that many"),
        ({"pass_reward": "other"}, "none of the rewards: is_even"),
        ({"baseline": "./nowhere"}, "no folder ./nowhere"),
        ({"rewards": []}, "rewards: List should have at least 1"),
    ],
)
def test_mistakes_write_nothing(tmp_path, tiny_model, settings, capsys, mistake, message):
    assert message in error(capsys, "eval", tmp_path / "out", model=tiny_model, **settings | mistake)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_sentiment_recipe_raises_its_held_out_reward(tmp_path):
    flags = [
        "--max_steps",
        "8",
        "--optim.learning_rate",
        "5e-5",
        "--data.eval_size",
        "64",
        "--output_dir",
        str(tmp_path),
    ]
    assert main(["train", "--config", str(ROOT / "recipes/sentiment.yaml"), *flags]) == 0
    first, *_, last = metrics(tmp_path)
    assert last["eval/reward"] > first["eval/reward"] + 0.15
    assert 0 < last["kl"] < 1
