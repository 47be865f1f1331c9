"""Where tools and environments run, and what rewards and logs get of them."""

import asyncio
import json
import os
import signal
import sqlite3
import threading
import time
from datetime import date

import numpy as np
import pytest

from grpo.rewards.text import reply_text
from tests.envs import tools as toy_tools
from tests.envs.toys import Chatter
from tests.rollout.agents import scripted
from tests.rollout.agents.test_episodes import RETURN, settings, spans
from tests.rollout.agents.test_tools import FORMS, tool_tokenizer
from tests.runs import make_trainer, metrics, rollouts, train

BY_DEFAULT = {"scoring": {"workers": None}, "max_steps": 1}
EPISODES = 8


def train_calling(folder, names, rewards=None, tools=None, episodes=(), **more):
    """The policy calls each of `names` in its first turn, and stops at its second. Returns what a reward got of it."""
    tokenizer = tool_tokenizer(FORMS["between tags"])
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "assistant:", "assistant{{ ':' if messages[-1].role == 'user' else '!' }}"
    )
    calls = "So" + "".join(f"<call>{json.dumps({'name': name})}</call>" for name in names)
    tokenizer.add_tokens([calls])
    model = scripted.save_scripted(folder / "model", tokenizer, {":": [calls], "!": ["4"]})
    results = []

    def note(completions, **_):
        results.extend([turn["content"] for turn in one if turn["role"] == "tool"] for one in completions)
        return [0.0] * len(completions)

    more = BY_DEFAULT | {"rollout": {"max_completion_length": 400}, "episodes": dict(episodes)} | more
    train(model, folder / "run", rewards or note, arguments={"tools": tools}, **more)
    return results


def test_a_tool_from_python_has_its_signals_connection_and_closure_and_rewards_get_its_object(tmp_path):
    database = sqlite3.connect(":memory:")
    seen = []

    def query() -> dict:
        """Counts."""
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        seen.append(threading.current_thread())
        return {"rows": database.execute("select 6 * 7").fetchall(), "day": date(2020, 1, 2), "seen": numbers}

    def append() -> int:
        """Changes what `query` returned."""
        numbers.append(0)
        return 0

    numbers = []
    results = train_calling(tmp_path, ["query", "append"], tools=[query, append])
    assert seen == [threading.current_thread()] * EPISODES
    assert sorted(len(found.pop("seen")) for found, _ in results) != [EPISODES] * EPISODES
    assert results == [[{"rows": [(42,)], "day": date(2020, 1, 2)}, 0]] * EPISODES
    row = rollouts(tmp_path / "run")[0]
    assert row["extras"]["messages"][1]["content"] == {"rows": [[42]], "day": "2020-01-02", "seen": []}
    told = tool_tokenizer("").decode(spans(row)[1])
    assert 'tool:{"rows": [[42]], "day": "2020-01-02", "seen": []}<end>tool:0<end>' in told


def test_calls_and_failures_are_counted_and_a_tools_first_exception_is_printed(tmp_path, capsys):
    def divide() -> float:
        """Fails."""
        return 1 / 0

    def dawdle() -> str:
        """Takes longer than it may."""
        time.sleep(0.02)
        return "late"

    names = ["divide", "dawdle", "dawdle", "unheard_of", "dawdle"]
    results = train_calling(tmp_path, names, tools=[divide, dawdle], episodes={"timeout": 0.01})
    assert results[0][:2] == ["Error: ZeroDivisionError: division by zero", "late"]
    step = metrics(tmp_path / "run")[0]
    assert (step["tools/call_frequency"], step["tools/failure_frequency"]) == (5, pytest.approx(2 / 5))
    printed = capsys.readouterr().out
    assert printed.count("return 1 / 0") == printed.count("The tool dawdle has run for longer") == 1


def test_the_policy_reads_numpys_numbers_as_numbers():
    assert reply_text({"count": np.int64(3), "rows": np.arange(2)}) == '{"count": 3, "rows": [0, 1]}'


def test_without_calls_both_frequencies_are_zero(tmp_path):
    train_calling(tmp_path, [], tools=[toy_tools.locate])
    step = metrics(tmp_path / "run")[0]
    assert step["tools/call_frequency"] == step["tools/failure_frequency"] == 0


def test_async_tools_run_side_by_side(tmp_path):
    everyone = asyncio.Barrier(EPISODES)

    async def meet() -> int:
        """Returns once every episode is here."""
        return await everyone.wait()

    assert sorted(train_calling(tmp_path, ["meet"], tools=[meet])) == [[place] for place in range(EPISODES)]


@pytest.mark.slow
def test_tools_in_a_config_have_signals_and_enforced_timeouts(tmp_path):
    tools = [f"{toy_tools.__file__}:{name}" for name in ("locate", "hang", "crash")]
    names = ["locate", "locate", "hang", "crash", "locate"]
    rollout = {"max_completion_length": 400, "group_size": 2, "prompts_per_step": 1}
    results = train_calling(tmp_path, names, episodes={"tools": tools, "timeout": 5}, rollout=rollout)
    assert len(results) == 2
    for first, second, hung, crashed, last in results:
        assert os.getpid() != first.process == second.process != last.process
        assert (hung, crashed) == ("Error: the tool took too long.", "Error: the tool crashed.")


@pytest.mark.slow
@pytest.mark.parametrize("tool", [toy_tools.locate, f"{toy_tools.__file__}:locate"], ids=["from Python", "named"])
def test_workers_that_are_asked_for_run_tools_and_a_reward_in_another_gets_the_object(tmp_path, tool):
    def process(completions, **_):
        return [one[1]["content"].process for one in completions]

    train_calling(tmp_path, ["locate"], process, [tool], scoring={"workers": 1})
    (found,) = {row["reward"] for row in rollouts(tmp_path / "run")}
    assert found not in (None, os.getpid())


class Ledger(Chatter):
    """Its connection works only on the thread that made it."""

    def __init__(self, scenario, seed):
        self.database = sqlite3.connect(":memory:")
        self.closes = 0

    def reset(self, seed=None):
        return str(self.database.execute("select 1").fetchone())

    def step(self, reply):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return "And?", *self.database.execute("select 3").fetchone(), False, {}

    def close(self):
        self.database.close()
        self.closes += 1


def test_an_environment_in_a_config_can_grade_with_math_verify(tiny_model, tmp_path):
    (tmp_path / "quiz.py").write_text("""
from math_verify import parse, verify

class Quiz:
    def __init__(self, scenario, seed): ...
    def reset(self, seed=None): ...
    def close(self): ...

    def step(self, reply):
        try:
            return "", float(verify(parse("1/2"), parse("0.5"))), True, {}
        except Exception:
            return "", 0.0, True, {}
""")
    train(tiny_model, tmp_path / "run", RETURN, **BY_DEFAULT | settings(env=f"{tmp_path}/quiz.py:Quiz", pool_size=3))
    assert [row["reward"] for row in rollouts(tmp_path / "run")] == [1] * EPISODES


def test_an_environment_from_python_runs_on_the_calling_thread_and_is_closed_after_an_interrupt(tiny_model, tmp_path):
    made = []

    def factory(scenario, seed):
        made.append(Ledger(scenario, seed))
        return made[-1]

    def interrupted(scenario, seed):
        env = factory(scenario, seed)
        env.step = lambda _: signal.raise_signal(signal.SIGINT)
        return env

    options = BY_DEFAULT | settings(env=None, pool_size=3, max_turns=2)
    train(tiny_model, tmp_path / "whole", RETURN, arguments={"env_factory": factory}, **options)
    assert [row["reward"] for row in rollouts(tmp_path / "whole")] == [6] * EPISODES
    trainer = make_trainer(tiny_model, tmp_path / "cut", RETURN, arguments={"env_factory": interrupted}, **options)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert [env.closes for env in made] == [1] * 6


@pytest.mark.parametrize("is_old", [False, True])
def test_a_resumed_runs_rewards_get_results_as_they_did_before(tmp_path, monkeypatch, is_old):
    def count() -> list:
        """Counts."""
        return [1, 2]

    with monkeypatch.context() as patch:
        if is_old:  # its checkpoint says nothing of them
            patch.setattr("grpo.rollout.agents.plan.AgentPlan.state_dict", lambda _: None)
        train_calling(tmp_path, ["count"], tools=[count])
    for steps in (2, 3):
        results = train_calling(tmp_path, ["count"], tools=[count], max_steps=steps, resume=True)
        assert results == [["[1, 2]" if is_old else [1, 2]]] * EPISODES
