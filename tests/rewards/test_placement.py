"""Where reward functions run."""

import asyncio
import os
import signal
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from grpo.records import Task
from grpo.rewards import runners
from grpo.rewards.config import RewardConfig, ScoringConfig
from grpo.rewards.functions import resolve_rewards
from grpo.rewards.scorer import Scorer
from grpo.runtime.event_loop import BackgroundLoop, on_calling_thread
from grpo.runtime.run_folder import RunFolder
from tests.rewards.scoring import score_group
from tests.runs import low_ids, make_trainer, rollouts
from tests.tiny import make_trajectory

DEFAULT = {"workers": None}
VERIFY = """
from math_verify import parse, verify
def right(completions):
    try:
        return [float(verify(parse("4"), parse(text))) for text in completions]
    except Exception:
        return [0.0] * len(completions)
"""


def scores(*args, **settings):
    return [response.reward for response in score_group(*args, **settings)]


def score_groups(function, count, **settings):
    async def score_all(scorer):
        groups = (scorer.score(Task(0, "", None, {}), [make_trajectory([1], [2])], None) for _ in range(count))
        return [group[0].reward for group in await asyncio.gather(*groups)]

    with closing(Scorer(resolve_rewards([function]), ScoringConfig(**settings))) as scorer, BackgroundLoop() as loop:
        return loop.run(score_all(scorer))


@pytest.mark.parametrize("is_main_thread", [True, False])
def test_a_function_shares_the_state_and_the_thread_of_its_caller(tiny_model, tmp_path, is_main_thread):
    def script():
        with closing(sqlite3.connect(":memory:")) as database:
            state = {"bonus": 1}

            def looked_up(completions):
                try:
                    return [database.execute("select 10").fetchone()[0] + state["bonus"]] * len(completions)
                except sqlite3.Error:
                    return [0] * len(completions)

            trainer = make_trainer(tiny_model, tmp_path, looked_up, scoring=DEFAULT, max_steps=1)
            state["bonus"] = 2
            trainer.train()
            state["bonus"] = 3
            return trainer.evaluate([{"prompt": "Why?"}])["eval_reward"]

    with ThreadPoolExecutor(1) as other:
        assert (script() if is_main_thread else other.submit(script).result()) == 13
    assert {row["reward"] for row in rollouts(tmp_path)} == {12}


def test_only_named_functions_go_to_workers_unless_the_user_asks(tmp_path):
    (tmp_path / "named.py").write_text("import os\ndef named(): return [os.getpid()]")
    functions = [RewardConfig(function=f"{tmp_path}/named.py:named"), lambda: [os.getpid()]]
    for workers, expected in {None: [False, True], 0: [True, True], 1: [False, False]}.items():
        (response,) = score_group(functions, ["a"], workers=workers)
        assert [process == os.getpid() for process in response.scores.values()] == expected


def test_a_function_sees_the_whole_history_and_a_worker_its_last_row(tiny_model, tmp_path):
    (tmp_path / "named.py").write_text("def there(prompts, trainer_state): return [len(trainer_state.log_history)] * 4")

    def here(trainer_state):
        return [len(trainer_state.log_history)] * 4

    rewards = [here, RewardConfig(function=f"{tmp_path}/named.py:there")]
    make_trainer(tiny_model, tmp_path / "run", rewards, scoring=DEFAULT, max_steps=3).train()
    assert rollouts(tmp_path / "run")[-1]["rewards"] == {"here": 2, "there": 1}


def test_math_verify_has_its_signals_without_workers(tmp_path):
    (tmp_path / "verified.py").write_text(VERIFY)
    assert scores([RewardConfig(function=f"{tmp_path}/verified.py:right")], ["4", "5"], workers=0) == [1, 0]


def test_an_overrun_is_reported_while_it_lasts_and_its_score_kept(monkeypatch):
    reported = threading.Event()
    warnings = []
    monkeypatch.setattr(runners, "warn", lambda text: (warnings.append(text), reported.set()))
    assert score_groups(lambda: [float(reported.wait(60))], 2, timeout=0.01) == [1, 1]
    assert len(warnings) == 1
    assert "longer than scoring.timeout" in warnings[0]


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_async_functions_run_side_by_side_on_one_loop(is_wrapped):
    barrier = asyncio.Barrier(4)

    async def meets_the_others():
        await barrier.wait()
        return [1]

    function = (lambda: meets_the_others()) if is_wrapped else meets_the_others
    for _call_of_train in range(2):
        assert score_groups(function, 4) == [1] * 4


def test_a_coroutine_is_cancelled_at_its_timeout():
    cancelled = threading.Event()

    async def hangs():
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    assert score_groups(hangs, 1, timeout=0.5) == [None]
    assert cancelled.wait(60)


@pytest.mark.parametrize("error", [SystemExit, StopIteration, asyncio.CancelledError, BaseException])
def test_whatever_a_function_raises_is_a_missing_reward(error):
    def plain():
        raise error

    async def asynchronous():
        raise error

    assert scores([plain], ["a"]) == scores([asynchronous], ["a"]) == [None]


def test_a_function_may_run_an_event_loop_of_its_own():
    assert scores([lambda: asyncio.run(asyncio.sleep(0, [7]))], ["a"]) == [7]


def test_a_function_changes_only_its_own_arguments_and_gets_what_cannot_be_copied():
    lock = threading.Lock()

    def empties(choices, handle):
        choices[0].clear()
        return [handle[0] is lock]

    functions = [empties, lambda choices: [10 * len(choices[0])]]
    assert scores(functions, ["a"], {"choices": [1, 2], "handle": lock}) == [21]


def test_a_function_may_use_up_its_completions():
    assert scores([lambda completions: [len(completions.pop(0)) for _ in range(2)]], ["a", "bc"]) == [1, 2]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_logged_column_is_the_same_wherever_the_function_runs(workers):
    def logs(log_extra):
        log_extra("count", np.array([3]))
        log_extra("pairs", [{(1, 2): 3}])
        return [0]

    (response,) = score_group([logs], ["a"], workers=workers)
    assert response.extras == {"count": 3, "pairs": "{(1, 2): 3}"}


def test_ctrl_c_stops_the_run_though_the_function_swallows_it(tiny_model, tmp_path):
    def swallows(completion_ids, trainer_state):
        try:
            if trainer_state.global_step == 1:
                signal.raise_signal(signal.SIGINT)
            return low_ids(completion_ids)
        except BaseException:
            return [0] * len(completion_ids)

    with pytest.raises(KeyboardInterrupt):
        make_trainer(tiny_model, tmp_path, swallows, max_steps=3).train()
    assert RunFolder(tmp_path).checkpoints.steps() == [1]
    assert {row["step"] for row in rollouts(tmp_path)} == {1}


def test_an_alarm_that_a_function_leaves_behind_is_cancelled():
    def leaves_it():
        signal.alarm(1000)
        sys.exit()

    pytests_own = signal.setitimer(signal.ITIMER_REAL, 0)
    scores([leaves_it], ["a"])
    assert signal.setitimer(signal.ITIMER_REAL, *pytests_own) == (0, 0)


def test_the_engines_work_passes_the_rewards_that_wait():
    order = []

    async def queue_up(loop):
        rewards = [asyncio.create_task(on_calling_thread(lambda: order.append("reward"))) for _ in range(2)]
        await asyncio.sleep(0)
        loop.submit(order.append, "delivery")
        return rewards

    with BackgroundLoop() as loop:
        loop.run(asyncio.wait(loop.start(queue_up(loop)).result()))
    assert order == ["delivery", "reward", "reward"]
