"""Environments in TRL's form, beside TRL's own trainer, and tools in front of an environment."""

import asyncio
import copy
import io
import json
import math
import signal
from itertools import count

import numpy as np
import PIL.Image
import pytest
import torch
import trl
import yaml
from datasets import Dataset
from transformers import AutoModelForCausalLM

from grpo import GRPOConfig, GRPOTrainer
from grpo.cli import main
from grpo.envs import calculator
from grpo.learner.sharding.replicated import Replicated
from grpo.rollout.agents.template import Template
from grpo.runtime.errors import UserError
from tests.envs.tally import Silent, Tally, totals
from tests.envs.toys import Echo
from tests.evaluation.commands import error, results, write_rows
from tests.rollout.agents.scripted import save_scripted
from tests.rollout.agents.test_episodes import ECHO, RETURN, spans
from tests.rollout.agents.test_real_templates import real_tokenizer
from tests.rollout.agents.test_tools import FORMS, tool_tokenizer
from tests.runs import ROOT, assert_same_run, make_trainer, metrics, read_lines, rollouts, train
from tests.tiny import plain_logprobs, relative_error, take_gradient
from tests.tiny_vision import make_vlm, picture, plain_inputs

TALLY = f"{ROOT}/tests/envs/tally.py"
STARTS = [{"prompt": f"Count {start}.", "start": start} for start in (10, 20, 30, 40)]
LONG = {"rollout": {"max_completion_length": 400}}


@pytest.fixture(scope="module")
def adder(tmp_path_factory):
    """A model that calls `add` once, and then answers."""
    tokenizer = tool_tokenizer(FORMS["between tags"])
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "assistant:", "assistant{{ ':' if messages[-1].role == 'user' else '!' }}"
    )
    call = 'So<call>{"name": "add"}</call>'
    tokenizer.add_tokens([call])
    return save_scripted(tmp_path_factory.mktemp("adder"), tokenizer, {":": [call], "!": ["4"]})


@pytest.fixture(scope="module")
def qwen_caller(tmp_path_factory):
    """A model with Qwen 2.5's template that calls `add` in every turn."""
    tokenizer = copy.deepcopy(real_tokenizer("qwen2_5"))
    tokenizer.eos_token = "<|im_end|>"
    call = '\n{"name": "add", "arguments": {"step": 5}}\n'
    tokenizer.add_tokens([call])
    return save_scripted(
        tmp_path_factory.mktemp("qwen"), tokenizer, {"Ċ": ["<tool_call>", call, "</tool_call>", "<|im_end|>"]}
    )


def user(text):
    return [{"role": "user", "content": text}]


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize(
    ("factory", "rows", "tools"),
    [
        (Tally, [{"prompt": user("Go."), "start": start, "note": "a"} for start in (1, 2)], [calculator]),
        (
            {"tally": Tally, "silent": Silent},
            [{"prompt": user("Go."), "start": 7, "environment": name} for name in ("silent", "tally")],
            None,
        ),
        (lambda: Tally(), None, None),
    ],
    ids=["with tools", "a dict", "no data"],
)
def test_ids_rewards_and_what_rewards_get_are_trls(qwen_caller, tmp_path, factory, rows, tools):
    settings = {
        "max_steps": 1,
        "num_generations": 2,
        "per_device_train_batch_size": 4,
        "max_completion_length": 300,
        "max_tool_calling_iterations": 2,
        "reward_weights": [0.1],
        "shuffle_dataset": False,
        "save_strategy": "no",
        "gradient_checkpointing": False,
        "bf16": False,
        "use_cpu": True,
    }
    seen = []

    def look(prompts, completions, completion_ids, environments, **_):
        for prompt, messages, ids, environment in zip(prompts, completions, completion_ids, environments, strict=True):
            turns = [(turn["role"], turn.get("name"), turn["content"]) for turn in messages]
            seen.append((prompt, turns, ids, type(environment), environment.total, environment.row))
        return [environment.total for environment in environments]

    arguments = {"train_dataset": rows and Dataset.from_list(rows), "environment_factory": factory, "tools": tools}
    GRPOTrainer(qwen_caller, look, GRPOConfig.from_trl(output_dir=tmp_path, **settings), **arguments).train()
    ours = sorted(seen, key=repr)
    seen.clear()

    theirs = trl.GRPOTrainer(qwen_caller, look, trl.GRPOConfig(str(tmp_path / "trl"), **settings), **arguments)
    prompt_ids = []
    tokenize = theirs._tokenize_prompts

    def noted(prompts):
        tokenized = tokenize(prompts)
        prompt_ids.extend(tokenized[0])
        return tokenized

    theirs._tokenize_prompts = noted
    theirs.train()
    assert ours == sorted(seen, key=repr) and len(ours) == 4
    assert [row["prompt_ids"] for row in rollouts(tmp_path)] == prompt_ids
    logged = theirs.state.log_history[0]
    for name in ("reward", "rewards/Tally/mean", "rewards/look/mean", "tools/call_frequency"):
        assert metrics(tmp_path)[0][name] == pytest.approx(logged[name])
    assert logged["tools/call_frequency"] == 2


def put_calls_in_even_turns(monkeypatch, tokenizer, call):
    """Random weights write no call, so one is put into what is read of each turn with an even first token."""
    written = tokenizer.encode(f"<call>{json.dumps(call)}", add_special_tokens=False)
    read = Template.read_calls
    monkeypatch.setattr(
        Template, "read_calls", lambda self, ids, **options: read(self, ids if ids[0] % 2 else written, **options)
    )


def train_and_compare_with_plain(model, folder, monkeypatch, rewards, rows, arguments, engine, **episodes):
    """Takes one step, whose log-probs and gradient must be those of a plain pass over each whole episode."""
    gradients = []
    update = Replicated.update

    def noted(layout):
        gradients.append(torch.cat([weight.grad.flatten() for weight in layout.trained.values()]))
        return update(layout)

    monkeypatch.setattr(Replicated, "update", noted)
    rollout = {"max_completion_length": 200, "temperature": 0.7, "group_size": 6, **engine}
    episodes = {"max_turn_length": 5, "max_turns": 4, **episodes}
    data = {"max_prompt_length": 100}
    train(model, folder, rewards, rows, arguments, max_steps=1, rollout=rollout, episodes=episodes, data=data)
    plain = AutoModelForCausalLM.from_pretrained(model)
    rows = rollouts(folder)
    tokens = sum(sum(row["loss_mask"]) for row in rows)
    for row in rows:
        mask = np.array(row["loss_mask"], bool)
        logprobs = plain_logprobs(plain, row["prompt_ids"], row["completion_ids"], 0.7)[mask]
        assert logprobs.tolist() == pytest.approx(np.array(row["logprobs"])[mask], abs=2e-4)
        (-row["advantage"] * logprobs.sum() / tokens).backward()
    assert relative_error(gradients[0], take_gradient(plain)) < 2e-4
    return rows


@pytest.mark.parametrize("engine", ["local", "vllm"])
def test_episodes_that_begin_differently_train_as_in_plain_transformers(
    served_model, tmp_path, monkeypatch, engine, request
):
    numbers = count(100)

    class Numbered(Tally):
        def reset(self, **_):
            return super().reset(start=next(numbers))

    def start_in_prompt(prompts, **_):
        return [-int(prompt[-1]["content"][-4:-1]) / 2 for prompt in prompts]

    tokenizer = tool_tokenizer(FORMS["between tags"])
    put_calls_in_even_turns(monkeypatch, tokenizer, {"name": "add"})
    vllm = {"urls": [request.getfixturevalue("server")]} if engine == "vllm" else {}
    arguments = {"environment_factory": Numbered, "processing_class": tokenizer}
    rows = train_and_compare_with_plain(
        served_model, tmp_path, monkeypatch, start_in_prompt, STARTS, arguments, {"engine": engine, "vllm": vllm}
    )
    assert len({tuple(row["prompt_ids"]) for row in rows}) == len(rows)
    assert [row["reward"] for row in rows] == [1.5 * len(spans(row)[1::2]) for row in rows]
    assert len({row["reward"] for row in rows}) > 1


@pytest.mark.parametrize("env_factory", [None, Echo], ids=["in threads", "on the calling thread"])
def test_a_turn_with_calls_gets_their_results_and_any_other_goes_to_step(
    tiny_model, tmp_path, monkeypatch, env_factory
):
    def turns_played(environments):
        return [environment.turn for environment in environments]

    tokenizer = tool_tokenizer(FORMS["between tags"])
    put_calls_in_even_turns(monkeypatch, tokenizer, {"name": "calculator", "arguments": {"expression": "6*7"}})
    episodes = {"env": ECHO, "tools": ["grpo.envs:calculator"], "pool_size": 2}
    arguments = {"processing_class": tokenizer, "env_factory": env_factory}
    rows = train_and_compare_with_plain(
        tiny_model, tmp_path, monkeypatch, [RETURN, turns_played], STARTS, arguments, {}, **episodes
    )
    for row in rows:
        assert tokenizer.decode(row["prompt_ids"]).startswith("<s>tools:calculator<end>")
        turns = spans(row)[::2]
        codes = [sum(tokenizer.decode(turn, skip_special_tokens=True).encode()) for turn in turns]
        expected = [f"user:got {code}" if turn[0] % 2 else "tool:42" for turn, code in zip(turns, codes, strict=True)]
        replies = [tokenizer.decode(one).removeprefix("<end>") for one in spans(row)[1::2]]
        assert replies == [f"{reply}<end>assistant:" for reply in expected[:-1]]
        stepped = [code for turn, code in zip(turns, codes, strict=True) if turn[0] % 2]
        assert row["rewards"] == {"episode_return": sum(code % 7 for code in stepped), "turns_played": len(stepped)}
    assert any({"tool", "user"} <= {turn["role"] for turn in row["extras"]["messages"]} for row in rows)


def test_an_object_waits_for_its_groups_rewards_and_is_then_used_again(adder, tmp_path):
    made = []

    def make():
        made.append(Tally())
        return made[-1]

    arguments = {"environment_factory": make}
    train(adder, tmp_path, totals, STARTS, arguments, max_steps=3, episodes={"pool_size": 1}, **LONG)
    for row in rollouts(tmp_path):
        total = STARTS[row["prompt_id"]]["start"] + 3
        assert row["rewards"] == {"totals": total, "Tally": total / 2}
    assert 4 <= len(made) <= 8 and sum(one.resets for one in made) == 24


def test_a_config_names_the_class_for_a_dry_run_training_a_resume_and_an_evaluation(adder, tmp_path, capsys):
    settings = {
        "model": adder,
        "precision": "fp32",
        "data": {"path": write_rows(tmp_path / "rows.jsonl", [{"start": row["start"]} for row in STARTS])},
        "episodes": {"environment_factory": f"{TALLY}:Tally"},
        "rewards": [f"{TALLY}:totals"],
        "rollout": {"group_size": 2, "prompts_per_step": 2, "max_completion_length": 100},
    }
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings))

    def command(name, folder, *flags, config=tmp_path / "run.yaml"):
        assert not main([name, "--config", str(config), "--output_dir", str(tmp_path / folder), *flags])

    command("train", "dry", "--dry_run")
    assert "Start at" in capsys.readouterr().out
    command("train", "whole", "--max_steps", "2")
    for steps in "12":
        command("train", "broken", "--max_steps", steps, "--resume", "true")
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    assert {row["reward"] for row in rollouts(tmp_path / "whole")} == {1.5 * (start + 3) for start in (10, 20, 30, 40)}
    command("eval", "eval", config=tmp_path / "whole/config.yaml")
    assert json.loads((tmp_path / "eval/results.json").read_text())["rewards"] == {"totals": 28, "Tally": 14}
    logged = {"rollouts": str(tmp_path / "whole"), "rewards": [RETURN], "trusted": ["grpo.rewards:length"]}
    results("eval-reward", tmp_path / "again", **logged)
    assert {row["scores"][0] for row in read_lines(tmp_path / "again/scores.jsonl")} == {6.5, 11.5, 16.5, 21.5}


def test_a_resume_notices_a_change_in_a_class_given_from_python(adder, tmp_path, capsys):
    def scoring(score):
        class Fixed(Silent):
            def get_reward(self):
                return score

        return {"environment_factory": Fixed}

    for steps, score in enumerate((1, 1, 2), 1):
        train(adder, tmp_path, None, STARTS, scoring(score), max_steps=steps, resume=True, **LONG)
        assert ("the class Fixed" in " ".join(capsys.readouterr().out.split())) == (score == 2)


def test_reset_gets_a_rows_image_and_a_stream_serves_as_data(tmp_path):
    class Looker:
        def reset(self, image, **_):
            self.width = image.width
            return " Look."

        def get_reward(self):
            return self.width

    model, processor = make_vlm("smolvlm")
    rows = Dataset.from_list([{"prompt": "Why?", "image": picture()}] * 4).to_iterable_dataset()
    arguments = {"environment_factory": Looker, "processing_class": processor}
    train(model, tmp_path, None, rows, arguments, max_steps=1)
    for row in rollouts(tmp_path):
        assert row["reward"] == PIL.Image.open(io.BytesIO(picture())).width
        assert row["prompt_ids"] == plain_inputs(processor, row["prompt"], [picture()])["input_ids"][0].tolist()
        assert row["prompt"][0]["content"][-1]["text"] == "Why? Look."


def test_a_class_needs_neither_data_nor_rewards(adder, tmp_path):
    flags = ["--rollout.group_size", "2", "--rollout.max_completion_length", "100", "--data.eval_size", "2"]
    own = ["--episodes.environment_factory", f"{TALLY}:Tally", "--max_steps", "1"]
    assert not main(["train", "--model", adder, "--output_dir", str(tmp_path / "run"), *own, *flags])
    assert metrics(tmp_path / "run")[-1]["eval/reward"] == 1.5
    assert not main(["eval", "--model", str(tmp_path / "run"), "--output_dir", str(tmp_path / "eval"), *flags])
    responses = read_lines(tmp_path / "eval/responses.jsonl")
    assert [(row["prompt"], row["rewards"]) for row in responses] == [(user(" Start at 0."), {"Tally": 1.5})] * 4


def test_an_evaluation_does_not_take_blank_rows_for_the_data_of_a_run(adder, tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("Starts\nStart;note\n10;a\n20;b\n")
    settings = {"episodes": {"environment_factory": f"{TALLY}:Tally"}, "data": {"path": str(tmp_path / "rows.csv")}}
    train(adder, tmp_path / "run", None, None, max_steps=1, **settings, **LONG)
    assert {row["reward"] for row in rollouts(tmp_path / "run")} == {6.5, 11.5}
    assert "was trained on data" in " ".join(error(capsys, "eval", tmp_path / "a", model=str(tmp_path / "run")).split())
    logged = {"rollouts": str(tmp_path / "run"), "rewards": [RETURN], "trusted": ["grpo.rewards:length"]}
    results("eval-reward", tmp_path / "b", **logged)
    assert {row["scores"][0] for row in read_lines(tmp_path / "b/scores.jsonl")} == {6.5, 11.5}


def test_an_episode_that_would_be_told_nothing_has_no_reward(adder, tmp_path, capsys):
    rows = [{"question": "Why?"}, {"prompt": "Go."}]
    train(adder, tmp_path, totals, rows, {"environment_factory": Silent}, max_steps=1, **LONG)
    assert {(row["prompt_id"], row["reward"]) for row in rollouts(tmp_path)} - {(0, None)} == {(1, -1)}
    said = " ".join(capsys.readouterr().out.split())
    assert "1 of 2 rows of train_dataset have no prompt" in said and "reset gave no text" in said


@pytest.mark.parametrize(
    ("rows", "held_out", "trained"),
    [
        ([{"environment": name, "level": level} for name in "ab" for level in range(5)], None, 9),
        ([{"environment": name} for name in "ab" * 5], None, 9),
        ([{"environment": name} for name in "ab" * 5], [{"environment": "a"}], 10),
    ],
    ids=["a column through **", "rows that only choose", "a separate set"],
)
def test_holding_out_a_row_does_not_take_its_environment_out_of_training(adder, tmp_path, rows, held_out, trained):
    arguments = {"environment_factory": {"a": Tally, "b": Tally}, "eval_dataset": held_out}
    make_trainer(adder, tmp_path, totals, rows, arguments, data={"eval_size": 1}, max_steps=1, **LONG).train()
    assert json.loads((tmp_path / "run.json").read_text())["train_prompts"] == trained


def test_an_environment_with_no_reward_at_all_is_named(adder, tmp_path, capsys):
    factories = {"a": Tally, "b": Silent}
    make_trainer(adder, tmp_path, None, [{"environment": "a"}], {"environment_factory": factories})
    assert "Silent has no get_reward" in " ".join(capsys.readouterr().out.split())


def as_numbers(environments):
    return [float(one) for one in environments]


def with_default(completions, environments=(7,)):
    return [environments[0]] * len(completions)


@pytest.mark.parametrize(
    ("reward", "cells"), [(as_numbers, {"environments": 7}), (with_default, {})], ids=["a column", "a default"]
)
def test_with_a_text_environment_a_rewards_own_value_of_environments_stays(tiny_model, tmp_path, reward, cells):
    rows = [row | cells for row in STARTS]
    episodes = {"env": ECHO, "processes": True, "pool_size": 1, "max_turns": 1, "max_turn_length": 2}
    train(tiny_model, tmp_path, reward, rows, max_steps=1, episodes=episodes, **LONG)
    assert {row["reward"] for row in rollouts(tmp_path)} == {7}


def test_a_class_with_no_tool_plays_one_turn_under_any_template(tiny_model, tmp_path):
    class Quiz:
        async def reset(self, prompt):
            return [{"type": "text", "text": f" Not {prompt}"}]

        async def get_reward(self):
            return 2

    train(tiny_model, tmp_path, None, STARTS[:1], {"environment_factory": Quiz}, max_steps=1)
    found = {(row["prompt"][0]["content"], len(spans(row)), row["reward"]) for row in rollouts(tmp_path)}
    assert found == {("Count 10. Not Count 10.", 1, 2)}


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("reset", "OSError: no connection"),
        ("dict", "reset must give text, images or None"),
        ("long", "Raise data.max_prompt_length"),
        ("get_reward", "OSError: no connection"),
        ("nan", "get_reward must give a finite number"),
        ("hang", "more than episodes.timeout"),
    ],
)
def test_a_reset_or_get_reward_that_fails_is_a_missing_reward(adder, tmp_path, fault, cause, capsys):
    numbers = count()

    class Flaky(Silent):
        fault = None

        def reset(self, **_):
            assert not self.fault, "a broken one was used again"
            self.fault = fault if next(numbers) % 4 == 0 else None
            if self.fault == "reset":
                raise OSError("no connection")
            return {"dict": {"text": "Hi"}, "long": "Hi" * 100}.get(self.fault)

        async def get_reward(self):
            if self.fault == "get_reward":
                raise OSError("no connection")
            await asyncio.sleep(600 if self.fault == "hang" else 0)
            return math.nan if self.fault == "nan" else 3

    settings = {"episodes": {"timeout": 1 if fault == "hang" else 60}, "data": {"max_prompt_length": 100}, **LONG}
    train(adder, tmp_path, totals, STARTS, {"environment_factory": Flaky}, **settings)
    found = [(row["extras"]["end"], row["reward"]) for row in rollouts(tmp_path)]
    assert (found.count(("crash", None)), found.count(("done", 2))) == (4, 12)
    assert cause in " ".join(capsys.readouterr().out.split())


class Undocumented(Silent):
    def close(self):
        pass


class Alarmed(Silent):
    def reset(self, level):
        signal.alarm(0)


def alarmed_reward(completions, **_):
    return [signal.alarm(0) for _ in completions]


def reads_them(environments):
    return [0] * len(environments)


def add() -> int:
    """Has a method's name."""
    return 0


ON_RAY = {"rollout": {"ray": {"workers": 1, "gpus": 0}}}


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ({"environment_factory": Echo}, {}, "from no arguments"),
        ({"environment_factory": dict}, {}, "no method `reset`"),
        ({"environment_factory": Undocumented}, {}, "tool close needs type hints.*Each method of Undocumented"),
        ({"environment_factory": Alarmed}, {}, "Alarmed.reset needs 'level'"),
        ({"environment_factory": Silent}, {"rewards": None}, "no reward to train on"),
        ({"environment_factory": Tally, "tools": [add]}, {}, "both named add"),
        ({"environment_factory": Tally, "env_factory": Echo}, {}, "Give either"),
        ({"environment_factory": Tally}, {"episodes": {"processes": True}}, "episodes.processes is for episodes.env"),
        ({"environment_factory": Tally}, {"rows": None, "num_train_epochs": 1}, "no epochs to count"),
        ({"environment_factory": {"tally": Tally}}, {}, "the column 'environment'.*has only: prompt, answer"),
        ({"environment_factory": {"tally": Tally}}, {"rows": [{"environment": "a"}]}, "row 1: .* is 'a'.*: tally"),
        ({"environment_factory": Tally}, {"data": {"prompt_column": "promt"}}, "has no column 'promt'"),
        ({"environment_factory": {"tally": Tally}}, {"rows": None}, "needs data"),
        ({"environment_factory": Alarmed}, ON_RAY, "Alarmed uses signals"),
        ({"environment_factory": Tally}, ON_RAY | {"rewards": alarmed_reward}, "alarmed_reward .* uses signals"),
        ({"env_factory": Echo}, ON_RAY | {"rewards": reads_them}, "a Ray worker runs in other processes"),
        ({"env_factory": Echo}, {"episodes": {"processes": True}, "rewards": reads_them}, "in other processes"),
        ({"tools": [add]}, {"rewards": reads_them}, "needs 'environments'"),
    ],
)
def test_mistakes_are_named_before_the_weights_load(adder, tmp_path, no_weights, arguments, settings, message):
    with pytest.raises(UserError, match=message):
        make_trainer(adder, tmp_path, arguments=arguments, **settings)
