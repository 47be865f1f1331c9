"""Scores a group with every reward, beside generation. A failure is never a score."""

import asyncio
import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from statistics import fmean
from typing import Any

from grpo.rewards.config import ScoringConfig
from grpo.rewards.functions import Outcome, Reward
from grpo.rewards.runners import ProcessRunner, Runner, ThreadRunner
from grpo.runtime.console import say, warn
from grpo.runtime.errors import RunError
from grpo.runtime.records import Response, Task

MAX_FAILURES_IN_A_ROW = 16
_CALLS_IN_THREADS = 32


class Tally:
    """Failures and `log_metric` values by split, since training groups go on being scored during an evaluation."""

    def __init__(self, rewards: Sequence[str]) -> None:
        self._rewards = rewards
        self._failures: dict[str, Counter[str]] = defaultdict(Counter)
        self._logged: dict[str, list[tuple[str, float]]] = defaultdict(list)

    def add(self, split: str, failures: Mapping[str, int], logged: Sequence[tuple[str, float]]) -> None:
        self._failures[split].update(failures)
        self._logged[split].extend(logged)

    def pop(self, split: str) -> tuple[Counter[str], list[tuple[str, float]]]:
        return self._failures.pop(split, Counter()), self._logged.pop(split, [])

    def take_metrics(self, split: str = "train") -> dict[str, float]:
        """Since the last call: the responses that each function failed on, and the means of `log_metric`."""
        failures, logged = self.pop(split)
        by_name = groupby(sorted(logged, key=itemgetter(0)), itemgetter(0))
        metrics = {name: fmean(value for _, value in pairs) for name, pairs in by_name}
        return metrics | {f"rewards/{name}/failures": failures[name] for name in self._rewards}


class Scorer:
    """The total is the weighted sum of the functions that apply. None means that a function does not apply.

    If any function fails on a response (raises, times out, gives NaN) the total is missing: leaving that
    function out would score the failure as zero.
    """

    def __init__(self, rewards: Sequence[Reward], config: ScoringConfig) -> None:
        self._rewards, self._timeout = rewards, config.timeout
        workers = min(os.cpu_count() or 1, 8) if config.workers is None else config.workers
        self._callers = ThreadPoolExecutor(workers or _CALLS_IN_THREADS, "grpo-reward")
        self._runners: dict[str, Runner] = dict.fromkeys((reward.name for reward in rewards), threads := ThreadRunner())
        self._to_close: list[Runner] = [threads]
        if workers:
            self._to_close.append(processes := ProcessRunner(rewards, workers))
            self._runners |= {name: processes for name in self._runners if name not in processes.refused}
            for name, reason in processes.refused.items():
                warn(f"The reward {name} runs in this process, where a timeout cannot stop it. {reason}")
            if copied := [one.name for one in rewards if not one.source and one.name not in processes.refused]:
                say(f"Worker processes run copies of {', '.join(copied)}. To share state, set scoring.workers to 0.")
        self._failures_in_a_row: Counter[str] = Counter()
        self.tally = Tally([reward.name for reward in rewards])
        self._reported: set[str] = set()

    async def score(
        self, task: Task, responses: Sequence[Response], trainer_state: Any, split: str = "train"
    ) -> list[Response]:
        is_chat = not isinstance(task.prompt, str)
        arguments = {
            **{column: [value] * len(responses) for column, value in task.columns.items()},
            "prompts": [task.prompt] * len(responses),
            "completions": [[{"role": "assistant", "content": one.text}] if is_chat else one.text for one in responses],
            "completion_ids": [response.ids.tolist() for response in responses],
            "trainer_state": trainer_state,
        }
        outcomes = await asyncio.gather(*(self._call(reward, arguments, split) for reward in self._rewards))
        return [self._scored(response, index, outcomes) for index, response in enumerate(responses)]

    def close(self) -> None:
        self._callers.shutdown(wait=False, cancel_futures=True)
        for runner in self._to_close:
            runner.close()

    async def _call(self, reward: Reward, arguments: dict[str, Any], split: str) -> Outcome:
        call = self._runners[reward.name].call
        outcome = await asyncio.wrap_future(self._callers.submit(call, reward, arguments, self._timeout))
        if outcome.failure:
            outcome.scores = [math.nan] * len(arguments["completions"])
        failed = sum(score is not None and not math.isfinite(score) for score in outcome.scores)
        self.tally.add(split, {reward.name: failed}, outcome.metrics)
        in_a_row = self._failures_in_a_row[reward.name] + 1 if failed == len(outcome.scores) else 0
        self._failures_in_a_row[reward.name] = in_a_row
        cause = outcome.failure or "it gave NaN or an infinite score"
        if in_a_row >= MAX_FAILURES_IN_A_ROW:
            raise RunError(f"The reward {reward.name} failed on {in_a_row} groups in a row. The last time, {cause}")
        if failed and reward.name not in self._reported:
            self._reported.add(reward.name)
            warn(f"The reward {reward.name} failed, so those responses are left out and counted. The cause: {cause}")
        return outcome

    def _scored(self, response: Response, index: int, outcomes: Sequence[Outcome]) -> Response:
        given = [(reward, outcome.scores[index]) for reward, outcome in zip(self._rewards, outcomes, strict=True)]
        weighted = [reward.weight * score for reward, score in given if score is not None]
        extras = (pair for outcome in outcomes for pair in outcome.extras.items())
        return replace(
            response,
            reward=_finite(sum(weighted)) if weighted else None,
            scores={reward.name: _finite(score) for reward, score in given},
            extras={column: _as_json(values[index]) for column, values in extras if index < len(values)},
        )


def _finite(score: float | None) -> float | None:
    return score if score is not None and math.isfinite(score) else None


def _as_json(value: Any) -> Any:
    """It goes into the logs, and into a checkpoint while its group waits to be trained on."""
    return json.loads(json.dumps(value, default=str))
