"""Reward functions get the shape that the row had, whatever the model sees."""

import json
import shutil

import pytest
import torch
import yaml

from grpo.cli import main
from grpo.records import Task
from grpo.rewards.config import RewardConfig, ScoringConfig
from grpo.rewards.functions import Reward, resolve_rewards
from grpo.rewards.scorer import Scorer
from grpo.rewards.service import CallOutcome, Service
from grpo.runtime.errors import UserError
from grpo.runtime.event_loop import BackgroundLoop
from tests.evaluation.commands import results, write_rows
from tests.promises.store import STORED
from tests.rewards.scoring import score_group
from tests.runs import make_trainer, read_lines, rollouts, train
from tests.tiny import make_trajectory, response_to

MESSAGES = [{"role": "user", "content": "Why?"}]
SYSTEM = {"role": "system", "content": "Be brief."}
ECHO = """
def low_ids(prompts, completions, completion_ids, log_extra, **_):
    log_extra("got", [list(pair) for pair in zip(prompts, completions)])
    return [-sum(ids) / len(ids) / 260 for ids in completion_ids]
"""


def echo(prompts, completions, completion_ids, log_extra, **_):
    log_extra("got", list(zip(prompts, completions, strict=True)))
    return [sum(ids) for ids in completion_ids]


def answer(row):
    return [{"role": "assistant", "content": row["completion"]}]


@pytest.mark.parametrize("chat", ["auto", True])
def test_the_model_sees_the_template_and_functions_the_rows_shape(tiny_model, tmp_path, chat):
    rows = [{"prompt": "Why?"}, {"prompt": MESSAGES}]
    data = {"chat": chat, "system_prompt": SYSTEM["content"]}
    trainer = train(tiny_model, tmp_path, echo, rows, data=data, max_steps=1)
    templated = trainer.processing_class.apply_chat_template([SYSTEM, *MESSAGES], add_generation_prompt=True)
    assert {row["prompt_id"] for row in rollouts(tmp_path)} == {0, 1}
    for row in rollouts(tmp_path):
        assert row["prompt_ids"] == templated["input_ids"]
        if chat == "auto" and row["prompt_id"] == 0:
            assert row["extras"]["got"] == ["Why?", row["completion"]]
            assert row["string_prompt"] == "Why?"
        else:
            assert row["extras"]["got"] == [[SYSTEM, *MESSAGES], answer(row)]
            assert row["string_prompt"] is None


def test_a_string_ends_with_the_prefill_and_stays_a_string_after_a_resume(tiny_model, tmp_path):
    for steps in (1, 2):
        train(tiny_model, tmp_path, echo, [{"prompt": "Why?"}], data={"prefill": " So"}, max_steps=steps, resume=True)
    assert {(row["step"], row["extras"]["got"][0]) for row in rollouts(tmp_path)} == {(1, "Why? So"), (2, "Why? So")}


def test_evaluations_give_functions_the_same_shape(tiny_model, tmp_path):
    (tmp_path / "size.py").write_text("def size(completions): return [len(one) for one in completions]")
    rewards = [f"{tmp_path}/size.py:size"]
    data = {"path": write_rows(tmp_path / "rows.jsonl", [{"prompt": "Why?"}])}
    rollout = {"group_size": 4, "max_completion_length": 8}
    results("eval", tmp_path / "eval", model=tiny_model, rewards=rewards, data=data, rollout=rollout)
    responses = read_lines(tmp_path / "eval/responses.jsonl")
    lengths = [len(row["completion"]) for row in responses]
    assert [row["reward"] for row in responses] == lengths != [1] * 4
    results("eval-reward", tmp_path / "again", rollouts=str(tmp_path / "eval"), rewards=rewards, trusted=rewards)
    assert read_lines(tmp_path / "again/scores.jsonl")[0]["scores"] == lengths


def test_a_reward_model_or_judge_gets_the_conversation():
    class Echo(Service):
        def open(self, name):
            pass

        async def score(self, groups):
            return [CallOutcome([1], extras={"service": [[*one["prompts"], *one["completions"]]]}) for one in groups]

    task = Task(0, [SYSTEM, *MESSAGES], None, {}, string_prompt="Why?")
    scorer = Scorer([Reward("service", Echo()), Reward("function", echo)], ScoringConfig())
    with BackgroundLoop() as loop:
        (response,) = loop.run(scorer.score(task, [response_to(task)], None))
    assert response.extras == {"service": [[SYSTEM, *MESSAGES], answer({"completion": ""})], "got": ["Why?", ""]}


@pytest.mark.parametrize(
    "reward",
    [
        lambda completions: [len(one[0]["content"]) for one in completions],
        lambda prompts: [len(one[-1].get("content")) for one in prompts],
    ],
)
def test_a_reward_that_reads_a_string_as_messages_is_told_at_once(tiny_model, tmp_path, reward):
    with pytest.raises(UserError, match=r"reads a string as if it were a list of messages.*set data.chat to true"):
        make_trainer(tiny_model, tmp_path, reward).train()
    assert not rollouts(tmp_path)


def test_a_worker_tells_it_too(tmp_path):
    (tmp_path / "old.py").write_text("def old(completions): return [len(one[0]['content']) for one in completions]")
    scorer = Scorer(resolve_rewards([RewardConfig(function=f"{tmp_path}/old.py:old")]), ScoringConfig(workers=1))
    with BackgroundLoop() as loop, pytest.raises(UserError, match=r"set data\.chat to true"):
        loop.run(scorer.score(Task(0, "Why?", None, {}), [make_trajectory([1], [2])], None))
    scorer.close()


def test_a_reward_that_hides_the_error_is_told_too(capsys):
    def hides_it(completions):
        try:
            return [len(one[0]["content"]) for one in completions]
        except Exception:
            return [0] * len(completions)

    def takes_both(completions):
        try:
            return [len(one[0]["content"]) for one in completions]
        except TypeError:
            return list(map(len, completions))

    assert [one.reward for one in score_group([hides_it, takes_both], ["a", "bb"])] == [1, 2]
    said = " ".join(capsys.readouterr().out.split())
    assert "hides_it reads a string as if it were a list of messages" in said
    assert "takes_both" not in said


def test_a_response_that_breaks_a_parser_is_an_ordinary_failure():
    (response,) = score_group([lambda completions: [json.loads(one)["answer"] for one in completions]], ['"seven"'])
    assert response.reward is None


@pytest.fixture
def released(tmp_path, monkeypatch):
    """What the release stored, whose string prompts were given to rewards as messages."""
    shutil.unpack_archive(STORED / "1004eb5.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    yield tmp_path
    torch.set_num_threads(threads)


def test_a_run_that_had_messages_keeps_them_through_every_resume(released):
    (released / "reward.py").write_text(ECHO)
    shutil.copy("full/config.yaml", "mine.yaml")
    assert yaml.safe_load((released / "mine.yaml").read_text())["data"]["chat"] == "auto"
    for steps in ("3", "4"):
        assert main(["train", "--config", "mine.yaml", "--resume", "true", "--max_steps", steps]) == 0
    resumed = [row for row in rollouts(released / "full") if row["step"] > 2]
    assert {row["step"] for row in resumed} == {3, 4}
    for row in resumed:
        assert row["extras"]["got"] == [[{"role": "user", "content": f"Q{row['prompt_id']}"}], answer(row)]
