"""Scores a group with every reward, beside generation. A failure is never a score."""

import asyncio
import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from statistics import fmean
from typing import Any

from grpo.rewards.config import ScoringConfig
from grpo.rewards.functions import Reward
from grpo.rewards.runners import ProcessRunner, Runner, ThreadRunner
from grpo.rewards.service import Arguments, Outcome, Service
from grpo.rewards.text import as_messages
from grpo.runtime.console import say, warn
from grpo.runtime.errors import RunError
from grpo.runtime.phases import phase
from grpo.runtime.records import Prompt, Response, Task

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
        # Copies, so that what they load is freed with this scorer.
        self._services = {one.name: copy(one.function) for one in rewards if isinstance(one.function, Service)}
        for name, service in self._services.items():
            service.open(name)
        functions = [reward for reward in rewards if reward.name not in self._services]
        workers = min(os.cpu_count() or 1, 8) if config.workers is None else config.workers
        self._callers = ThreadPoolExecutor(workers or _CALLS_IN_THREADS, "grpo-reward")
        self._runners: dict[str, Runner] = dict.fromkeys((one.name for one in functions), threads := ThreadRunner())
        self._to_close: list[Runner | Service] = [threads, *self._services.values()]
        if workers and functions:
            self._to_close.append(processes := ProcessRunner(functions, workers))
            self._runners |= {name: processes for name in self._runners if name not in processes.refused}
            for name, reason in processes.refused.items():
                warn(f"The reward {name} runs in this process, where a timeout cannot stop it. {reason}")
            if copied := [one.name for one in functions if not one.source and one.name not in processes.refused]:
                say(f"Worker processes run copies of {', '.join(copied)}. To share state, set scoring.workers to 0.")
        self._failures_in_a_row: Counter[str] = Counter()
        self.names = [reward.name for reward in rewards]
        self.tally = Tally(self.names)
        self._reported: set[str] = set()

    async def score(
        self, task: Task, responses: Sequence[Response], trainer_state: Any, split: str = "train"
    ) -> list[Response]:
        """A classifier's batches hold this group alone, so its rounding does not depend on what else has finished."""
        texts, ids = (
            [one.extras.get("messages", one.text) for one in responses],
            [one.ids.tolist() for one in responses],
        )
        arguments = dict(call_arguments(task.prompt, texts, ids, task.columns, trainer_state))
        if "env_reward" in responses[0].extras:
            arguments["env_reward"] = [one.extras["env_reward"] for one in responses]
        (called,) = self.start([arguments])
        with phase("rewards"):
            outcomes = await called
        for name, outcome in outcomes.items():
            self.tally.add(split, {name: sum(map(is_failure, outcome.scores))}, outcome.metrics)
        return [self._scored(response, index, outcomes) for index, response in enumerate(responses)]

    def start(self, groups: Sequence[Arguments]) -> list[asyncio.Task[dict[str, Outcome]]]:
        """A task for each group, which gives every reward's outcome. A classifier batches across these groups."""
        batched = {
            name: asyncio.create_task(one.score(groups)) for name, one in self._services.items() if one.is_batched
        }

        async def call(reward: Reward, place: int) -> Outcome:
            if reward.name in batched:
                outcome = (await batched[reward.name])[place]
            elif reward.name in self._services:
                (outcome,) = await self._services[reward.name].score([groups[place]])
            else:
                job = self._callers.submit(self._runners[reward.name].call, reward, groups[place], self._timeout)
                outcome = await asyncio.wrap_future(job)
            outcome.scores = outcome.scores or [math.nan] * len(groups[place]["completions"])
            self._watch_failures(reward.name, outcome)
            return outcome

        async def call_all(place: int) -> dict[str, Outcome]:
            outcomes = await asyncio.gather(*(call(reward, place) for reward in self._rewards))
            return {reward.name: outcome for reward, outcome in zip(self._rewards, outcomes, strict=True)}

        return [asyncio.create_task(call_all(place)) for place in range(len(groups))]

    def close(self) -> None:
        self._callers.shutdown(wait=False, cancel_futures=True)
        for runner in self._to_close:
            runner.close()

    def _watch_failures(self, name: str, outcome: Outcome) -> None:
        failed = list(map(is_failure, outcome.scores))
        in_a_row = self._failures_in_a_row[name] = self._failures_in_a_row[name] + 1 if all(failed) else 0
        cause = outcome.failure or "it gave NaN or an infinite score"
        if in_a_row >= MAX_FAILURES_IN_A_ROW:
            raise RunError(f"The reward {name} failed on {in_a_row} groups in a row. The last time, {cause}")
        if any(failed) and name not in self._reported:
            self._reported.add(name)
            warn(f"The reward {name} failed, so those responses are left out and counted. The cause: {cause}")

    def _scored(self, response: Response, index: int, outcomes: Mapping[str, Outcome]) -> Response:
        return replace(
            response,
            reward=total(self._rewards, outcomes, index),
            scores={name: _finite(outcome.scores[index]) for name, outcome in outcomes.items()},
            extras=response.extras | extras_of(outcomes, index),
        )


def call_arguments(
    prompt: Prompt, completions: Sequence[Prompt], ids: Any, columns: Mapping[str, Any], trainer_state: Any
) -> Arguments:
    return {
        **{column: [value] * len(completions) for column, value in columns.items()},
        "prompts": [prompt] * len(completions),
        "completions": [one if isinstance(prompt, str) else as_messages(one, "assistant") for one in completions],
        "completion_ids": ids,
        "trainer_state": trainer_state,
    }


def total(rewards: Sequence[Reward], outcomes: Mapping[str, Outcome], index: int) -> float | None:
    given = ((reward.weight, outcomes[reward.name].scores[index]) for reward in rewards)
    weighted = [weight * score for weight, score in given if score is not None]
    return _finite(sum(weighted)) if weighted else None


def extras_of(outcomes: Mapping[str, Outcome], index: int) -> dict[str, Any]:
    extras = (pair for outcome in outcomes.values() for pair in outcome.extras.items())
    return {column: _as_json(values[index]) for column, values in extras if index < len(values)}


def is_failure(score: float | None) -> bool:
    return score is not None and not math.isfinite(score)


def _finite(score: float | None) -> float | None:
    return score if score is not None and math.isfinite(score) else None


def _as_json(value: Any) -> Any:
    """It goes into the logs, and into a checkpoint while its group waits to be trained on."""
    return json.loads(json.dumps(value, default=str))
