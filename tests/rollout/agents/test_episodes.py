import os
from functools import partial
from itertools import groupby

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from grpo.cli import main
from grpo.envs import calculator
from grpo.learner.sharding.replicated import Replicated
from grpo.rollout.agents.template import Template
from grpo.rollout.engines.local.batch import Batch
from grpo.runtime.errors import RunError, UserError
from tests.envs.toys import Echo
from tests.evaluation.commands import results, write_rows
from tests.ranks.launching import launcher, make_project, run
from tests.rollout.agents.test_tools import FORMS, tool_tokenizer
from tests.runs import ROOT, ROWS, assert_same_run, make_trainer, metrics, read_lines, rollouts, train
from tests.tiny import make_tokenizer, plain_logprobs, relative_error, take_gradient

RETURN = "grpo.rewards:episode_return"
ECHO = "tests.envs.toys:Echo"


def settings(rollout=(), **episodes):
    return {
        "episodes": {"env": ECHO, "max_turn_length": 5, "pool_size": 8, **episodes},
        "rollout": {"max_completion_length": 160, "temperature": 0.7, **dict(rollout)},
    }


def spans(row):
    pairs = zip(row["loss_mask"], row["completion_ids"], strict=True)
    return [[token for _, token in span] for _, span in groupby(pairs, lambda pair: pair[0])]


@pytest.mark.parametrize("engine", ["local", "vllm"])
def test_log_probs_and_gradient_equal_a_plain_pass_over_each_whole_episode(
    served_model, tmp_path, monkeypatch, engine, request
):
    gradients, update = [], Replicated.update

    def noted(layout):
        gradients.append(torch.cat([weight.grad.flatten() for weight in layout.trained.values()]))
        return update(layout)

    monkeypatch.setattr(Replicated, "update", noted)
    vllm = {"urls": [request.getfixturevalue("server")]} if engine == "vllm" else {}
    train(served_model, tmp_path, RETURN, max_steps=1, **settings({"engine": engine, "vllm": vllm}))
    model, rows, tokenizer = AutoModelForCausalLM.from_pretrained(served_model), rollouts(tmp_path), make_tokenizer()
    tokens = sum(sum(row["loss_mask"]) for row in rows)
    for row in rows:
        mask = np.array(row["loss_mask"], bool)
        logprobs = plain_logprobs(model, row["prompt_ids"], row["completion_ids"], 0.7)[mask]
        assert logprobs.tolist() == pytest.approx(np.array(row["logprobs"])[mask], abs=2e-4)
        (-row["advantage"] * logprobs.sum() / tokens).backward()
        turns, replies = spans(row)[::2], spans(row)[1::2]
        codes = [sum(tokenizer.decode(turn, skip_special_tokens=True).encode()) for turn in turns]
        assert [tokenizer.decode(one) for one in replies] == [
            f"<end>user:got {code}<end>assistant:" for code in codes[:-1]
        ]
        assert row["reward"] == sum(code % 7 for code in codes) and len(turns) > 1
        assert tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True).input_ids == row["prompt_ids"]
    assert relative_error(gradients[0], take_gradient(model)) < 2e-4
    again = [tokenizer.encode(tokenizer.decode(spans(row)[0]), add_special_tokens=False) for row in rows]
    assert again != [spans(row)[0] for row in rows], "tokenizing again would not have shown"


TWENTY_TURNS = settings({"max_completion_length": 700}, env="tests.envs.toys:Chatter", max_turns=20)


def assert_each_token_was_read_about_once(folder):
    """Less than once, since a group shares its prompt. The held-out episodes do not count."""
    tokens = sum(len(row["prompt_ids"]) + len(row["completion_ids"]) for row in rollouts(folder))
    assert metrics(folder)[-1]["episodes/turns"] == 20
    assert 0.85 < metrics(folder)[-1]["rollout/tokens_computed"] / tokens < 1


def test_an_episode_of_twenty_turns_reads_each_token_once(tiny_model, tmp_path):
    train(tiny_model, tmp_path, RETURN, max_steps=1, data={"eval_size": 2}, **TWENTY_TURNS)
    assert_each_token_was_read_about_once(tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two ranks need two GPUs, or none")
def test_an_episode_stays_on_the_rank_that_has_its_cache(tiny_model, tmp_path):
    arguments = make_project(tmp_path, tiny_model, rewards=[RETURN], max_steps=1, **TWENTY_TURNS)
    run([*launcher("zero3"), *arguments], tmp_path, env={**os.environ, "PYTHONPATH": str(ROOT)})
    assert_each_token_was_read_about_once(tmp_path / "run")


def test_a_group_shares_its_seed_turns_are_batched_and_a_run_repeats(tiny_model, tmp_path, monkeypatch):
    sizes, decode = [], Batch._decode
    monkeypatch.setattr(Batch, "_decode", lambda self: sizes.append(len(self.running)) or decode(self))
    train(tiny_model, tmp_path / "whole", RETURN, **settings(pool_size=6))
    assert sizes[0] == 6
    openings = {(row["group_id"], row["prompt"][-1]["content"].split()[-1]) for row in rollouts(tmp_path / "whole")}
    assert len(openings) == len({opening for _, opening in openings}) == 4
    for steps in (1, 2):
        train(tiny_model, tmp_path / "broken", RETURN, max_steps=steps, resume=True, **settings(pool_size=6))
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_rewards_get_the_messages_and_reset_the_rows_seed_and_columns(tiny_model, tmp_path):
    def roles(prompts, completions, env_reward, log_extra, **_):
        log_extra("roles", ["".join(turn["role"][0] for turn in [*prompts[0], *one]) for one in completions])
        return env_reward

    rows = [{"prompt": "Q", "Seed": "41", "answer": "!"}]
    train(
        tiny_model, tmp_path, roles, rows, {"env_factory": Echo}, max_steps=1, **settings(env=None, columns=["answer"])
    )
    for row in rollouts(tmp_path):
        assert (row["prompt"][0]["content"], row["extras"]["roles"]) == ("Q\n\n41!", "ua" * len(spans(row)[::2]))


@pytest.mark.parametrize(
    ("end", "limits"),
    [
        ("turns", settings(max_turns=1)),
        ("time", settings(max_seconds=1e-9)),
        ("tokens", settings({"max_completion_length": 30})),
    ],
)
def test_a_limit_ends_an_episode_which_keeps_its_reward(tiny_model, tmp_path, end, limits):
    train(tiny_model, tmp_path, RETURN, max_steps=1, **limits)
    found = {
        (row["extras"]["end"], row["finish_reason"], len(spans(row)), row["reward"] is None)
        for row in rollouts(tmp_path)
    }
    assert (found, metrics(tmp_path)[0][f"episodes/end/{end}"]) == ({(end, "length", 1, False)}, 1)


@pytest.mark.parametrize("fault", ["reset", "raise", "nan", "hang", "die"])
def test_a_crashed_environment_is_a_missing_reward(tiny_model, tmp_path, fault, capsys):
    limits = (
        {"timeout": 1, "pool_size": 2}
        if fault == "hang"
        else {"processes": True, "pool_size": 1}
        if fault == "die"
        else {}
    )
    env = f"{ROOT}/tests/envs/toys.py:Echo"
    train(tiny_model, tmp_path, RETURN, max_steps=1, **settings(env=env, scenario=fault, **limits))
    if fault != "reset":  # only those that met the fault
        assert {len(spans(row)) for row in rollouts(tmp_path) if row["reward"] is None} == {3}
    found = {(row["extras"]["end"], row["reward"] is None, row["advantage"] is None) for row in rollouts(tmp_path)}
    assert found == {("done", False, False), ("crash", True, True)}
    assert metrics(tmp_path)[0]["grad_norm"] > 0
    assert capsys.readouterr().out.count("The environment failed") == 1


def test_an_environment_that_always_fails_stops_the_run_with_its_traceback(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(Echo, "reset", lambda *_, **__: 1 / 0)
    with pytest.raises(RunError, match=r"(?s)16 groups in a row.*ZeroDivisionError"):
        train(tiny_model, tmp_path, RETURN, **settings())


@pytest.mark.parametrize("is_from_python", [False, True])
@pytest.mark.parametrize(("pool_size", "needed"), [(None, 8), (3, 3)])
def test_environments_are_made_only_as_needed(tiny_model, tmp_path, monkeypatch, is_from_python, pool_size, needed):
    """Each of two steps has eight episodes."""
    made = []
    closed = []
    make = Echo.__init__
    monkeypatch.setattr(Echo, "__init__", lambda env, *arguments: made.append(env) or make(env, *arguments))
    monkeypatch.setattr(Echo, "close", lambda env: closed.append(env))
    options = settings(env=None if is_from_python else ECHO, pool_size=pool_size, max_turns=2)
    train(tiny_model, tmp_path, RETURN, arguments={"env_factory": Echo if is_from_python else None}, **options)
    assert len(made) == needed
    assert sorted(map(id, closed)) == sorted(map(id, made))


def test_an_environment_that_cannot_be_made_is_refused_if_it_is_the_first_and_else_a_crash(tiny_model, tmp_path):
    def make_all_but(bad_seed, scenario, seed):
        return Echo(scenario, 1 / (seed - bad_seed))

    options = settings(env=None, max_turns=1) | {"max_steps": 1}
    with pytest.raises(UserError, match=r"cannot be made from a scenario and a seed\. ZeroDivisionError"):
        train(tiny_model, tmp_path / "first", RETURN, arguments={"env_factory": partial(make_all_but, 0)}, **options)
    train(tiny_model, tmp_path / "third", RETURN, arguments={"env_factory": partial(make_all_but, 2)}, **options)
    assert [row["reward"] for row in rollouts(tmp_path / "third")].count(None) == 1


def test_tools_are_in_the_prompt_and_their_replies_are_masked(tiny_model, tmp_path, monkeypatch):
    """Random weights write no call, so one is put into what is read of each turn with an even first token."""
    tokenizer, read = tool_tokenizer(FORMS["between tags"]), Template.read_calls
    call = tokenizer.encode(
        '<call>{"name": "calculator", "arguments": {"expression": "6*7"}}', add_special_tokens=False
    )
    monkeypatch.setattr(
        Template, "read_calls", lambda self, ids, **options: read(self, ids if ids[0] % 2 else call, **options)
    )
    arguments = {"tools": [calculator], "processing_class": tokenizer}
    train(tiny_model, tmp_path, arguments=arguments, **settings(env=None, max_turns=3))
    for row in (rows := rollouts(tmp_path)):
        assert tokenizer.decode(row["prompt_ids"]).startswith("<s>tools:calculator<end>")
        assert {tokenizer.decode(one) for one in spans(row)[1::2]} <= {"<end>tool:42<end>assistant:"}
        assert row["extras"]["end"] == ("done" if spans(row)[-1][0] % 2 else "turns")
    assert {len(spans(row)) for row in rows} == {1, 3, 5}


def test_grpo_eval_plays_episodes(tiny_model, tmp_path):
    data = {"path": write_rows(tmp_path / "rows.jsonl", ROWS[:2])}
    found = results("eval", tmp_path / "out", model=tiny_model, data=data, rewards=[RETURN], **settings())
    said = [row["extras"]["messages"][::2] for row in read_lines(tmp_path / "out/responses.jsonl")]
    assert found["reward"] == pytest.approx(
        np.mean([sum(sum(one["content"].encode()) % 7 for one in turns) for turns in said])
    )


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (settings(env="nowhere:Game"), "episodes.env: cannot import nowhere"),
        (settings(env=None), "need episodes.env or episodes.tools"),
        (settings(columns=["level"]), "has no 'level'"),
        (
            settings(env=None, tools=["os:getcwd"]) | {"rewards": "grpo.rewards:length"},
            "tool getcwd|no place for tools",
        ),
        (settings() | {"data": {"chat": False}}, "data.chat cannot be false"),
        ({}, "needs 'env_reward'"),
    ],
)
def test_mistakes_are_named_before_the_weights_load(tiny_model, tmp_path, no_weights, mistake, message):
    with pytest.raises(UserError, match=message):
        make_trainer(tiny_model, tmp_path, **{"rewards": RETURN} | mistake)


@pytest.mark.slow
def test_the_doors_recipe_runs(tmp_path):
    flags = [
        "--max_steps",
        "1",
        "--data.eval_size",
        "4",
        "--rollout.prompts_per_step",
        "2",
        "--output_dir",
        str(tmp_path),
    ]
    assert main(["train", "--config", str(ROOT / "recipes/doors.yaml"), *flags]) == 0
    assert metrics(tmp_path)[-1]["episodes/turns"] > 1
    assert metrics(tmp_path)[-1]["sampling/logprob_gap"] < 0.05
