"""Scores a group with every reward, beside generation. A failure is never a score."""

import asyncio
import inspect
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import replace
from statistics import fmean
from typing import Any

from grpo.records import Task, Trajectory
from grpo.rewards.arguments import GroupArguments, call_arguments
from grpo.rewards.config import ScoringConfig
from grpo.rewards.functions import Reward
from grpo.rewards.images import prompt_with_images
from grpo.rewards.runners import LocalRunner, ProcessRunner, Runner
from grpo.rewards.service import CallOutcome, Service
from grpo.rewards.text import as_json
from grpo.runtime.console import say, warn
from grpo.runtime.errors import RunError, UserError
from grpo.runtime.event_loop import OnThread, on_calling_thread
from grpo.runtime.phases import phase

MAX_FAILURES_IN_A_ROW = 16


class RolloutMetrics:
    """Collects the metrics of rollouts: each reward's failures, and the values that rewards and agents log.

    It keeps them by split, since training groups go on being scored during an evaluation.
    """

    def __init__(self, rewards: Sequence[str]) -> None:
        self._rewards = rewards
        self._failures: dict[str, Counter[str]] = defaultdict(Counter)
        self._logged: dict[str, list[tuple[str, float]]] = defaultdict(list)

    def add(self, split: str, failures: Mapping[str, int], logged: Sequence[tuple[str, float]]) -> None:
        self._failures[split].update(failures)
        self._logged[split].extend(logged)

    def pop(self, split: str) -> tuple[Counter[str], list[tuple[str, float]]]:
        """Removes and returns what was added, as `add` takes it."""
        return self._failures.pop(split, Counter()), self._logged.pop(split, [])

    def take_metrics(self, split: str = "train") -> dict[str, float]:
        """Since the last call: the responses that each function failed on, and the means of `log_metric`."""
        failures, logged = self.pop(split)
        values: dict[str, list[float]] = defaultdict(list)
        for name, value in logged:
            values[name].append(value)
        metrics = {name: fmean(values[name]) for name in sorted(values)}
        if "tools/call_frequency" in metrics:
            metrics.setdefault("tools/failure_frequency", 0.0)  # no call was made
        return metrics | {f"rewards/{name}/failures": failures[name] for name in self._rewards}


class Scorer:
    """Calls every reward on a group, each in its place, and gives each trajectory its scores and their total.

    The total is the weighted sum of the functions that apply. None means that a function does not apply.

    If any function fails on a response (raises, times out, gives NaN) the total is missing: leaving that
    function out would score the failure as zero.
    """

    def __init__(self, rewards: Sequence[Reward], config: ScoringConfig, side_thread: OnThread | None = None) -> None:
        """`side_thread` stands in for the calling thread where that is not ours, as in Ray. It has no signals."""
        self._rewards = rewards
        self.config = config
        # Copies, so that what they load is freed with this scorer.
        self._services = {one.name: copy(one.function) for one in rewards if isinstance(one.function, Service)}
        for name, service in self._services.items():
            service.open(name)
        self._to_close: list[ProcessRunner | Service] = [*self._services.values()]
        functions = [reward for reward in rewards if reward.name not in self._services]
        local = LocalRunner(functions, side_thread or on_calling_thread)
        self._runners: dict[str, Runner] = {reward.name: local for reward in functions}
        for_workers = [reward for reward in functions if _runs_in_workers(reward, config, has_signals=not side_thread)]
        beside_environments = [reward.name for reward in functions if reward.gets_environments]
        if beside_environments and config.workers:
            say(f"To get `environments`, these rewards stay in this process: {', '.join(beside_environments)}.")
        if for_workers:
            self._start_workers(for_workers, config.processes or 1)
        self._failures_in_a_row: Counter[str] = Counter()
        self._have_scored: set[str] = set()
        self._told_of_shape: set[str] = set()
        self.names = [reward.name for reward in rewards]
        self.metrics = RolloutMetrics(self.names)
        self._reported: set[str] = set()

    def _start_workers(self, rewards: Sequence[Reward], count: int) -> None:
        processes = ProcessRunner(rewards, count)
        self._to_close.append(processes)
        for name, reason in processes.refused.items():
            warn(f"The reward {name} runs in this process, where a timeout cannot stop it. {reason}")
        sent = [reward for reward in rewards if reward.name not in processes.refused]
        self._runners |= {reward.name: processes for reward in sent}
        copied = [reward.name for reward in sent if not reward.source]
        if copied:
            say(f"Worker processes run copies of {', '.join(copied)}, which do not share your script's state.")

    async def score(
        self,
        task: Task,
        trajectories: Sequence[Trajectory],
        trainer_state: Any,
        split: str = "train",
        environments: Sequence[Any] = (),
    ) -> list[Trajectory]:
        """One group's trajectories, with their rewards.

        Rewards get the task's columns, and each trajectory's own prompt, which is the one that the policy saw.
        `environments` are the episodes' objects, for the rewards that get them.
        A classifier's batches hold this group alone, so its rounding does not depend on what else has finished.
        """
        arguments = call_arguments(
            prompts=[prompt_with_images(one.prompt, one.sequences[0].images) for one in trajectories],
            completions=[one.text if one.messages is None else one.messages for one in trajectories],
            ids=[one.completion_ids.tolist() for one in trajectories],
            columns=task.columns,
            trainer_state=trainer_state,
            string_prompt=trajectories[0].string_prompt,
            extras=[one.extras for one in trajectories],
            images=task.images,
        )
        (scoring,) = self.start([replace(arguments, environments=environments)])
        with phase("rewards"):
            outcomes = await scoring
        for name, outcome in outcomes.items():
            self.metrics.add(split, {name: sum(map(is_failure, outcome.scores))}, outcome.metrics)
        return [self._scored(trajectory, index, outcomes) for index, trajectory in enumerate(trajectories)]

    def start(self, groups: Sequence[GroupArguments]) -> list[asyncio.Task[dict[str, CallOutcome]]]:
        """A task for each group, which gives every reward's outcome. A classifier batches across these groups."""
        conversations = [group.for_services for group in groups]
        batched = {
            name: asyncio.create_task(service.score(conversations))
            for name, service in self._services.items()
            if service.is_batched
        }

        async def call(reward: Reward, place: int) -> CallOutcome:
            if reward.name in batched:
                outcome = (await batched[reward.name])[place]
            elif reward.name in self._services:
                (outcome,) = await self._services[reward.name].score([conversations[place]])
            else:
                arguments = groups[place].for_function(reward)
                outcome = await self._runners[reward.name].score(reward, arguments, self.config.timeout)
            outcome.scores = outcome.scores or [math.nan] * len(conversations[place]["completions"])
            if outcome.wants_messages:
                self._explain_shape(reward.name, outcome)
            self._watch_failures(reward.name, outcome)
            return outcome

        async def call_all(place: int) -> dict[str, CallOutcome]:
            outcomes = await asyncio.gather(*(call(reward, place) for reward in self._rewards))
            return {reward.name: outcome for reward, outcome in zip(self._rewards, outcomes, strict=True)}

        return [asyncio.create_task(call_all(place)) for place in range(len(groups))]

    def close(self) -> None:
        for opened in self._to_close:
            opened.close()

    def _explain_shape(self, name: str, outcome: CallOutcome) -> None:
        """Advises a reward that reads a string as messages.

        The run goes on if the function has worked on other groups, or may have handled the error on purpose.
        """
        advice = (
            f"The reward {name} reads a string as if it were a list of messages. Rewards get strings where a "
            "row's prompt is a string. Use the string itself, or set data.chat to true to get messages."
        )
        if outcome.failure and name not in self._have_scored:
            raise UserError(f"{advice} On its first group {outcome.failure}")
        if name not in self._told_of_shape:
            self._told_of_shape.add(name)
            warn(advice if outcome.failure else f"{advice} It caught the error, and gave the whole group one score.")

    def _watch_failures(self, name: str, outcome: CallOutcome) -> None:
        """Reports a reward's first failure, and ends the run when it fails on group after group."""
        failed = list(map(is_failure, outcome.scores))
        if all(failed):
            self._failures_in_a_row[name] += 1
        else:
            self._failures_in_a_row[name] = 0
            self._have_scored.add(name)
        in_a_row = self._failures_in_a_row[name]
        cause = outcome.failure or "it gave NaN or an infinite score"
        if in_a_row >= MAX_FAILURES_IN_A_ROW:
            raise RunError(f"The reward {name} failed on {in_a_row} groups in a row. The last time, {cause}")
        if any(failed) and name not in self._reported:
            self._reported.add(name)
            warn(f"The reward {name} failed, so those responses are left out and counted. The cause: {cause}")

    def _scored(self, trajectory: Trajectory, index: int, outcomes: Mapping[str, CallOutcome]) -> Trajectory:
        taken = set(trajectory.extras)
        if trajectory.messages is not None:
            taken.add("messages")  # logs have them among the extras
        return replace(
            trajectory,
            reward=total(self._rewards, outcomes, index),
            scores={name: _finite(outcome.scores[index]) for name, outcome in outcomes.items()},
            extras=trajectory.extras | extras_of(outcomes, index, taken),
        )


def _runs_in_workers(reward: Reward, config: ScoringConfig, has_signals: bool) -> bool:
    """Unless the user says otherwise, a function that is named does, and one that is given from Python does not."""
    if reward.gets_environments:  # they may hold connections, which no other process can be sent
        return False
    if config.workers is None:
        return bool(reward.source) or not has_signals
    may_use_signals = not reward.is_built_in and not inspect.iscoroutinefunction(reward.function)
    return config.workers > 0 or (may_use_signals and not has_signals)


def total(rewards: Sequence[Reward], outcomes: Mapping[str, CallOutcome], index: int) -> float | None:
    """The weighted sum of one response's scores. None if no reward applies to it, or if any failed on it.

    A run on a teacher alone has no rewards. Its totals are 0, so that only an episode that failed is left out.
    """
    if not rewards:
        return 0.0
    given = ((reward.weight, outcomes[reward.name].scores[index]) for reward in rewards)
    weighted = [weight * score for weight, score in given if score is not None]
    return _finite(sum(weighted)) if weighted else None


def extras_of(outcomes: Mapping[str, CallOutcome], index: int, taken: Collection[str] = ()) -> dict[str, Any]:
    """What rewards gave `log_extra` for one response. A column that is `taken`, or repeated, is `REWARD/column`."""
    extras: dict[str, Any] = {}
    for name, outcome in outcomes.items():
        for column, values in outcome.extras.items():
            key = f"{name}/{column}" if column in taken or column in extras else column
            if index < len(values):
                extras[key] = as_json(values[index])  # for the logs and checkpoints
    return extras


def is_failure(score: float | None) -> bool:
    return score is not None and not math.isfinite(score)


def _finite(score: float | None) -> float | None:
    return score if score is not None and math.isfinite(score) else None
