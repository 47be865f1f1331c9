import asyncio
import math
import os
import subprocess
import sys
import threading
import time
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from grpo.records import Task
from grpo.rewards.config import RewardConfig, ScoringConfig
from grpo.rewards.functions import resolve_rewards
from grpo.rewards.runners import ProcessRunner
from grpo.rewards.scorer import Scorer
from tests.tiny import make_trajectory

CHAT = [{"role": "user", "content": "hi"}]


def score(rewards, weights=None, prompt="hi", groups=("007",), **settings):
    """Scores three responses for each answer in `groups`. Returns them, and the scorer's metrics."""
    responses = [
        replace(make_trajectory([1], [index, 9]), prompt=prompt, text=text) for index, text in enumerate("abc")
    ]
    tasks = [Task(0, prompt, np.array([1], np.int32), {"answer": answer}) for answer in groups]

    async def score_all(scorer):
        return await asyncio.gather(*(scorer.score(task, responses, SimpleNamespace(global_step=5)) for task in tasks))

    with closing(Scorer(resolve_rewards(rewards, weights), ScoringConfig(**settings))) as scorer:
        return [one for group in asyncio.run(score_all(scorer)) for one in group], scorer.metrics.take_metrics()


def totals(*args, **settings):
    return [response.reward for response in score(*args, **settings)[0]]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("prompt", ["hi", CHAT])
def test_trls_calling_convention(prompt, workers):
    def echo(prompts, completions, completion_ids, answer, trainer_state, log_metric, log_extra, **others):
        log_metric("step seen", trainer_state.global_step)
        log_extra(
            "seen", [[*row, list(others)] for row in zip(prompts, completions, completion_ids, answer, strict=True)]
        )
        return np.array([1, 2, 3])

    responses, metrics = score([echo], prompt=prompt, workers=workers)
    completion = "b" if prompt == "hi" else [{"role": "assistant", "content": "b"}]
    assert responses[1].extras == {"seen": [prompt, completion, [1, 9], "007", []]}
    assert ([one.reward for one in responses], metrics["step seen"]) == ([1, 2, 3], 5)


@pytest.mark.parametrize("workers", [0, 1])
def test_weights_async_functions_and_none(workers):
    async def sometimes(**_):
        await asyncio.sleep(0)
        return [1.0, None, None]

    responses, _ = score([sometimes, lambda: [10, 20, None], lambda: [None] * 3], [2, 0.5, 1], workers=workers)
    assert [one.reward for one in responses] == [7, 10, None]
    assert responses[0].scores == {"sometimes": 1, "<lambda>": 10, "<lambda>_3": None}


@pytest.mark.parametrize(
    ("faulty", "expected", "cause"),
    [
        (lambda: 1 / 0, [None] * 3, "ZeroDivisionError"),
        (lambda: [0, math.nan, math.inf], [1, None, None], "NaN"),
        (lambda: [0, 0], [None] * 3, "a list of 3 scores"),
        (lambda: 0.5, [None] * 3, "a list of 3 scores"),
        (lambda: ["yes"] * 3, [None] * 3, "ValueError"),
        (lambda: sys.exit(), [None] * 3, "SystemExit"),
        (lambda: os._exit(9), [None] * 3, "status 9"),
    ],
)
def test_a_failure_is_missing_counted_and_shown(faulty, expected, cause, capsys):
    responses, metrics = score([faulty, lambda: [1, 1, 1]], workers=1)
    assert [one.reward for one in responses] == expected
    assert metrics["rewards/<lambda>/failures"] == expected.count(None)
    assert cause in capsys.readouterr().out


def test_a_hang_is_cut_off_and_its_cpu_freed(tmp_path):
    def hangs(answer):
        if answer[0] == "hang":
            helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
            (tmp_path / "pids").write_text(f"{os.getpid()} {helper.pid}")
            return [9**9**9**9]
        hung = [
            psutil.Process(pid) for pid in map(int, (tmp_path / "pids").read_text().split()) if psutil.pid_exists(pid)
        ]
        return [sum(process.status() != psutil.STATUS_ZOMBIE for process in hung)] * 3

    assert totals([hangs], groups=["hang", "count survivors"], workers=1, timeout=2) == [None] * 3 + [0] * 3


def test_groups_are_scored_side_by_side(tmp_path):
    def meets_the_other(answer):
        (tmp_path / answer[0]).touch()
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.01)
        return [1] * 3

    assert totals([meets_the_other], groups=["a", "b"], workers=2) == [1] * 6


def test_a_function_that_cannot_be_pickled_runs_in_this_process(capsys):
    lock, parent = threading.Lock(), os.getpid()
    assert totals([lambda: [lock.locked()] * 3, lambda: [os.getpid() != parent] * 3], workers=1) == [1] * 3
    assert "<lambda> runs in this process" in capsys.readouterr().out


def test_a_file_with_options_and_a_neighbour(tmp_path):
    (tmp_path / "neighbour_of_rewards.py").write_text("BASE = 4")
    code = "from neighbour_of_rewards import BASE\ndef mine(completions, extra): return [BASE + extra] * 3"
    (tmp_path / "mine.py").write_text(code)
    assert totals([RewardConfig(function=f"{tmp_path}/mine.py:mine", weight=2, options={"extra": 1})]) == [10] * 3


def test_a_later_process_runs_the_file_as_it_was_and_says_if_it_cannot(tmp_path):
    (tmp_path / "edited.py").write_text(
        "import os, pathlib\n"
        "here = pathlib.Path(__file__)\n"
        "assert not here.with_name('full').exists(), 'out of memory'\n"
        "def reward(answer):\n"
        "    if answer[0] == 'score': return [1] * 3\n"
        "    here.with_name(answer[0]).write_text('def reward(): return [2] * 3')\n"
        "    os._exit(1)\n"
    )
    rewards = resolve_rewards([RewardConfig(function=f"{tmp_path}/edited.py:reward")])
    with closing(ProcessRunner(rewards)) as runner:
        answers = ("edited.py", "score", "full", "score")
        outcomes = [runner.call(rewards[0], {"completions": [""] * 3, "answer": [one]}, 60) for one in answers]
    assert outcomes[1].scores == [1] * 3
    assert "out of memory" in outcomes[3].failure
