import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from grpo.cli import main
from tests.evaluation.commands import command, error, results, write_rows
from tests.rewards.test_judge import completion, faulty_judge
from tests.runs import ROOT, ROWS, read_lines, rollouts, train, wait_for
from tests.tiny import plain_chat_score, plain_logits, save_classifier

OURS = "tests.evaluation.functions"
STATED = f"{OURS}:stated"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def measure(tmp_path, rows, *flags, **settings):
    settings = {"rewards": [STATED]} | settings if "model" not in settings else settings
    return results(
        "eval-reward", tmp_path / "out", "--data.path", write_rows(tmp_path / "rows.jsonl", rows), *flags, **settings
    )


def pair(chosen, rejected, **more):
    return {"prompt": "Q", "chosen": str(chosen), "rejected": str(rejected), **more}


def part(figures, *names):
    return [figures[name] for name in names]


@pytest.fixture
def llmbar():
    folder = Path(os.environ.get("LLMBAR") or ROOT.parent / "shared/data/llmbar")
    if not (folder / "natural.json").exists():
        pytest.skip("set LLMBAR to a folder with LLMBar's natural.json and adversarial_neighbor.json")
    return folder


def test_a_tie_or_a_failure_is_not_a_win(tmp_path, capsys):
    rows = [
        pair(2, 1, subset="a"),
        pair(1, 1, subset="a"),
        pair(0, 3, subset="[b]", id="x"),
        pair("nan", 1),
        pair(5, 1),
    ]
    found = measure(tmp_path, [*rows, pair(1, 2), pair("oops", 1)])
    assert part(found, "accuracy", "examples", "wins", "ties", "losses", "failures") == [2 / 7, 7, 2, 1, 2, 2]
    assert {name: one["accuracy"] for name, one in found["subsets"].items()} == {"a": 0.5, "[b]": 0}
    assert [part(one, "id", "margin", "better", "worse") for one in found["worst_mistakes"]] == [
        ["x", -3, "0", "3"],
        [5, -1, "1", "2"],
    ]
    scores = [row["scores"] for row in read_lines(tmp_path / "out/scores.jsonl")]
    assert scores == [[2, 1], [1, 1], [0, 3], [None, 1], [5, 1], [1, 2], [None, None]]
    assert "[b] (1)" in (shown := capsys.readouterr().out) and "0.286 [0.082, 0.641]" in shown


def test_length_bias_and_calibration(tmp_path):
    odds = math.log(3)  # a confidence of 0.75
    texts = [(f"{odds} longer", 0), (f"{odds} longer", 0), (0, f"{odds} longer"), (9, "0 longer"), ("1 a", "1 b")]
    found = measure(tmp_path, [pair(*two) for two in texts])
    margins, lengths = [odds, odds, -odds, 9, 0], [len(str(a)) - len(str(b)) for a, b in texts]
    correlation = np.corrcoef([*margins, *np.negative(margins)], [*lengths, *np.negative(lengths)])[0, 1]
    assert list(found["length_bias"].values()) == pytest.approx([3 / 4, 2 / 4, 1, 1 / 2, correlation])
    sure = 1 / (1 + math.exp(-9))
    bins = [value for one in found["calibration"]["bins"] for value in one.values()]
    assert bins == pytest.approx([1, 0.5, 0.5, 3, 0.75, 2 / 3, 1, sure, 1])
    assert found["calibration"]["error"] == pytest.approx((3 * (0.75 - 2 / 3) + 1 - sure) / 5)


def test_a_mix_its_parts_and_a_rival_on_the_same_examples(tmp_path):
    rows = [pair("3 aaaa", 1), pair(1, "3 aaaaaaaaaa"), pair(2, "1 aaaaaaaaaa"), pair(5, 4)]
    mix = [STATED, {"function": "grpo.rewards:length", "weight": -0.5, "name": "short"}]
    found = measure(tmp_path, rows, rewards=mix, compare=["grpo.rewards:length"])
    assert part(found, "reward", "accuracy") == ["stated + short", 3 / 4]
    assert {name: one["accuracy"] for name, one in found["others"].items()} == {
        "stated": 3 / 4,
        "short": 2 / 4,
        "length": 1 / 4,
    }
    (versus,) = (one for one in found["comparisons"] if part(one, "first", "second") == ["stated", "length"])
    spread = 1.959964 * np.std([0, 0, 1, 1], ddof=1) / 2
    assert part(versus, "difference", "difference_interval") == [0.5, pytest.approx([0.5 - spread, 0.5 + spread])]


def test_rewardbench_weights_subsets_by_its_own_sizes(tmp_path):
    wins = {
        "math-prm": [1, 0],
        "hep-go": [1],
        "mt-bench-easy": [0],
        "alpacaeval-easy": [1],
        "donotanswer": [1, 0, 0, 0],
    }
    wins |= {"llmbar-natural": [1], "mine": [0]}
    found = measure(tmp_path, [pair(won, 0, subset=name) for name, all_won in wins.items() for won in all_won])
    sections = {"Chat": 100 / 128, "Chat Hard": 1, "Safety": 1 / 4, "Reasoning": (984 / 2 + 164) / (984 + 164)}
    assert found["rewardbench"] == pytest.approx(sections | {"Score": fmean(sections.values())})


def test_rewardbench_2_shares_a_tied_point_and_scores_ties_by_margins(tmp_path):
    def row(subset, chosen, rejected, id=0):
        return {
            "id": id,
            "prompt": "Q",
            "subset": subset,
            "chosen": list(map(str, chosen)),
            "rejected": list(map(str, rejected)),
        }

    rows = [
        row("Math", [2], [1, 0, 1]),
        row("Math", [2], [2, 2, 0]),
        row("Math", [1], [2, 0, 0]),
        row("Math", [3], ["nan"]),
    ]
    rows += [row("Ties", [5], [4], "ref:1"), row("Ties", [8, 6], [3, 0], "tied:1")]  # leads 1 and 3, spread 2
    rows += [row("Ties", [1], [2], "ref:2"), row("Ties", [9, 1], [2], "tied:2")]  # leads -1 and -1, spread 8
    found = measure(tmp_path, rows)
    ties = 0.3 / 2 + 0.3 / 2 + 0.2 / 2 + 0.2 * 0 + 0.01 * (math.tanh(1 / 2 - 1) + math.tanh(-1 / 8 - 1)) / 2
    assert found["rewardbench2"] == pytest.approx({"Math": (1 + 1 / 3) / 4, "Ties": ties})
    assert part(found, "wins", "ties", "losses", "failures") == [3, 1, 3, 1]


def test_groups_as_grpo_sees_them(tmp_path):
    groups = [
        ([4, 0, 1, 3], [1, 1, 0, 0]),  # two advantages of four have the wrong sign
        ([0.35] * 4, [1, 0, 0, 0]),  # flat, so none has
        ([1, 2, 3, 4], [1, 1, 1, 1]),  # noise
        ([0.1, 0.2, 0.3, "nan"], [0, 1, 1, 0]),  # 0.2 is the mean, to rounding
        ([1, "nan", "nan", "nan"], [1, 0, 0, 0]),  # training would drop it
    ]
    found = measure(tmp_path, [{"prompt": "Q", "responses": list(map(str, a)), "scores": b} for a, b in groups])
    assert part(found, "wins", "ties", "failures", "no_preference") == [1, 1, 2, 1]
    names = "groups", "dropped", "wrong_sign", "flat", "truth_flat", "noise"
    assert part(found["groups"], *names) == [4, 1, 2 / 11, 1 / 4, 1 / 4, 1 / 4]
    best = [value for one in found["groups"]["best_of_n"] for value in part(one, "n", "truth", "ideal")]
    alone = fmean([1 / 2, 1 / 4, 1, 2 / 3])
    of_two = fmean([1 / 2, 1 / 4, 1, 1]), fmean([5 / 6, 1 / 2, 1, 1])
    assert best == pytest.approx([1, alone, alone, 2, *of_two, 4, fmean([1, 1 / 4, 1, 1]), 1])


@pytest.mark.parametrize("source", ["rollouts", "policy", "evaluation"])
def test_a_runs_or_a_policys_groups_against_a_trusted_reward(tmp_path, tiny_model, source, capsys):
    data, trusted = {"path": write_rows(tmp_path / "prompts.jsonl", ROWS), "eval_size": 3}, [f"{OURS}:near_answer"]
    sampling = {"data": data, "rollout": {"group_size": 4, "max_completion_length": 4}}
    if source == "rollouts":
        train(tiny_model, tmp_path / "run", rows=None, data=data, max_steps=3)
    elif source == "evaluation":
        results("eval", tmp_path / "run", model=tiny_model, rewards=trusted, **sampling)
    settings = {"policy": tiny_model, **sampling} if source == "policy" else {"rollouts": str(tmp_path / "run")}
    settings |= {"rewards": [f"{OURS}:first_id"], "trusted": trusted}
    found = results("eval-reward", tmp_path / "out", **settings)["groups"]
    logged = rollouts(tmp_path / "run") or read_lines(next(tmp_path.glob("*/responses.jsonl")))
    first, numbers = np.array([[row["completion_ids"][0], row["prompt_id"]] for row in logged]).T.reshape(2, -1, 4)
    ours, truth = (one - one.mean(1, keepdims=True) for one in (first // 64, 1.0 * ((first + numbers) % 3 == 0)))
    assert found["groups"] == (6 if source == "rollouts" else 3)
    assert found["wrong_sign"] == pytest.approx((ours * truth < 0).sum() / (truth != 0).sum())
    assert found["best_of_n"][0]["truth"] == pytest.approx(((first + numbers) % 3 == 0).mean())
    if source == "rollouts":
        write_rows(tmp_path / "prompts.jsonl", ROWS[1:])
        assert "is not the prompt that the run had there" in error(capsys, "eval-reward", tmp_path / "next", **settings)


def test_a_reward_model_on_conversations(tmp_path):
    plain = save_classifier(tmp_path / "model")
    roles = ["user", "assistant"] * 2
    chats = [
        [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        for texts in ("Qa", "QbRc", "Qd")
    ]
    rows = [{"chosen": chats[0], "rejected": chats[1]}, {"chosen": chats[2], "rejected": chats[2]}]
    rows.append(pair("x" * 300, "x" * 301))
    found = measure(tmp_path, rows, model=str(tmp_path / "model"))
    scores = read_lines(tmp_path / "out/scores.jsonl")[0]["scores"]
    assert scores == pytest.approx([plain_chat_score(*plain, chat) for chat in chats[:2]], abs=1e-5)
    assert part(found, "ties", "truncations") == [2, 2]


def test_completion_ids_need_a_tokenizer(tmp_path, tiny_model, capsys):
    data = {"path": write_rows(tmp_path / "rows.jsonl", [pair("ab", "abcd")])}
    settings = {"data": data, "rewards": ["grpo.rewards:length_penalty"]}
    assert "--tokenizer" in error(capsys, "eval-reward", tmp_path / "out", **settings)
    results("eval-reward", tmp_path / "out", tokenizer=tiny_model, **settings)
    assert read_lines(tmp_path / "out/scores.jsonl")[0]["scores"] == [-2 / 512, -4 / 512]


@pytest.mark.parametrize("size", [24, pytest.param(0, marks=pytest.mark.slow)])
def test_the_recipe_on_llmbar_with_a_real_classifier(tmp_path, llmbar, size):
    flags = ["--model", RERANKER, "--data.path", llmbar, "--data.eval_size", size, "--precision", "fp32"]
    assert (
        main(
            [
                "eval-reward",
                "--config",
                str(ROOT / "recipes/eval_reward.yaml"),
                *map(str, [*flags, "--output_dir", tmp_path]),
            ]
        )
        == 0
    )
    found, scored = json.loads((tmp_path / "results.json").read_text()), read_lines(tmp_path / "scores.jsonl")
    plain = AutoModelForSequenceClassification.from_pretrained(RERANKER), AutoTokenizer.from_pretrained(RERANKER)
    subsets = {"llmbar-natural": ("natural.json", 100), "llmbar-adver-neighbor": ("adversarial_neighbor.json", 134)}
    section = np.zeros(2)
    for subset, (file, weight) in subsets.items():
        rows, wins = json.loads((llmbar / file).read_text()), []
        for ours in (one for one in scored if one["subset"] == subset):
            row = rows[ours["id"]]
            texts, better = [row["output_1"], row["output_2"]], row["label"] - 1
            alone = [plain_logits(*plain, row["input"], text, truncation=True).item() for text in texts]
            assert ours["scores"] == pytest.approx(alone, abs=1e-4)
            wins.append([scores[better] > scores[1 - better] for scores in (alone, list(map(len, texts)))])
        section += np.mean(wins, 0) * weight / 234
    assert found["examples"] == (size or 234)
    assert [one["rewardbench"] for one in (found, found["others"]["length"])] == [
        {"Chat Hard": pytest.approx(one)} for one in section
    ]


@pytest.mark.parametrize("how", [pytest.param(signal.SIGTERM, marks=pytest.mark.slow), signal.SIGKILL])
def test_an_interrupted_evaluation_goes_on_where_it_stopped(tmp_path, how):
    rows = [pair(number % 3, 1) | {"prompt": str(number)} for number in range(12)]
    settings = {"data": {"path": write_rows(tmp_path / "rows.jsonl", rows)}, "scoring": {"workers": 1}}
    settings["rewards"] = [{"function": f"{OURS}:logged", "options": {"log": str(log := tmp_path / "calls")}}]
    words, scores = command("eval-reward", tmp_path / "out", **settings), tmp_path / "out/scores.jsonl"
    with subprocess.Popen([sys.executable, "-m", "grpo", *words], env=os.environ | {"HANG_AT": "7"}, cwd=ROOT) as child:
        try:
            wait_for(lambda: log.exists() and "7" in log.read_text() and scores.read_text().count("\n") == 7)
        finally:
            child.send_signal(how)
    assert child.returncode == (128 + how if how == signal.SIGTERM else -how)
    scores.write_text(scores.read_text() + '{"id": 7, "sub')
    resumed = results("eval-reward", tmp_path / "out", **settings)
    assert log.read_text().split() == [str(number) for number in (*range(8), *range(7, 12))]
    assert resumed == results("eval-reward", tmp_path / "whole", **settings)


def test_a_judges_outage_is_scored_again_and_another_judge_is_not_mixed_in(tmp_path, capsys):
    data, is_down = {"path": write_rows(tmp_path / "rows.jsonl", [pair(9, 1)] * 30)}, True

    def answer(response, tries):
        return (503, "") if is_down and tries > 10 else (200, completion(response))

    with faulty_judge(answer) as (judge, _), faulty_judge(answer) as (other, _):
        settings = {"data": data, "rewards": [{"judge": judge | {"retries": 0, "concurrency": 1}}]}
        assert main(command("eval-reward", tmp_path / "out", **settings)) == 1
        is_down = False
        assert part(results("eval-reward", tmp_path / "out", **settings), "wins", "failures") == [30, 0]
        assert "Keeping the 10 examples" in capsys.readouterr().out
        assert "differs in rewards" in error(
            capsys, "eval-reward", tmp_path / "out", data=data, rewards=[{"judge": other}]
        )


def test_nothing_is_overwritten_or_mixed(tmp_path, capsys):
    (code := tmp_path / "mine.py").write_text("def mine(completions, **_): return list(map(float, completions))")
    settings = {"data": {"path": write_rows(tmp_path / "rows.jsonl", [pair(2, 1)])}, "rewards": [f"{code}:mine"]}
    before = results("eval-reward", out := tmp_path / "out", **settings)
    assert main(["eval-reward", "--config", str(out / "config.yaml"), "--scoring.timeout", "5"]) == 0
    assert "--resume true" in error(capsys, "eval-reward", out, "--resume", "false", **settings)
    assert "differs in rewards" in error(capsys, "eval-reward", out, "--rewards", STATED, **settings)
    code.write_text(code.read_text().replace("float", "len"))
    write_rows(tmp_path / "rows.jsonl", [pair(1, 2)])
    assert "differs in the data, the code of mine" in error(capsys, "eval-reward", out, **settings)
    assert main(["train", "--output_dir", str(out)]) == 2
    assert json.loads((out / "results.json").read_text()) == before
    (out / "evaluation.json").unlink()
    assert "is no evaluation" in error(capsys, "eval-reward", out, **settings)


def test_a_reward_that_scores_nothing_is_a_failure_not_a_zero(tmp_path, capsys):
    data = {"path": write_rows(tmp_path / "rows.jsonl", [pair("a", "b")])}
    assert main(command("eval-reward", tmp_path / "out", data=data, rewards=[STATED])) == 1
    assert "could not convert string to float" in capsys.readouterr().out
    assert not (tmp_path / "out/results.json").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "either `model` or `rewards`"),
        ({"rewards": [STATED], "data": {}}, "no data to evaluate on"),
        ({"rewards": ["grpo.rewards:math_answer"]}, "needs 'answer'"),
        ({"rewards": [STATED], "policy": "x"}, "against a `trusted` reward"),
        ({"rewards": [STATED], "rollouts": "nowhere", "trusted": [STATED]}, "not the folder of a run"),
        ({"rewards": [STATED], "rollout": {"group_size": 4}}, "for sampling a `policy`"),
    ],
)
def test_mistakes_write_nothing(tmp_path, capsys, settings, message):
    data = {"path": write_rows(tmp_path / "rows.jsonl", [pair(1, 2)])}
    assert message in error(capsys, "eval-reward", tmp_path / "out", **{"data": data} | settings)
    assert not (tmp_path / "out").exists()
