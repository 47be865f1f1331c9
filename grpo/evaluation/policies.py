"""`grpo eval`: a policy's mean reward and pass@k, alone or beside a baseline."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from grpo.data.rows import Row
from grpo.data.splits import open_table_to_measure
from grpo.evaluation.config import EvalConfig
from grpo.evaluation.display import show_policies
from grpo.evaluation.folder import (
    BASELINE_RESPONSES,
    RESPONSES,
    EvaluationFolder,
    digest,
    digest_of_model,
    digests_of_rewards,
)
from grpo.evaluation.sampling import Subject, read_groups
from grpo.evaluation.statistics import doublings, mean_and_interval, pass_at_k, share_interval
from grpo.rewards.functions import resolve_rewards, wanted_columns
from grpo.rollout.episodes.assembly import Episodes
from grpo.runtime.console import say
from grpo.runtime.errors import RunError, UserError


def evaluate_policy(config: EvalConfig) -> dict[str, Any]:
    """Returns what it writes to `results.json`."""
    folder = EvaluationFolder(config, "eval")
    rewards = resolve_rewards(config.rewards, config.reward_weights, config.precision)
    if config.pass_reward not in (None, *(names := [reward.name for reward in rewards])):
        raise UserError(f"pass_reward = {config.pass_reward!r} is none of the rewards: {', '.join(names)}.")
    episodes = Episodes(config.episodes)
    table = open_table_to_measure(config.data, [*wanted_columns(rewards), *episodes.columns_wanted])
    for reward in rewards:
        reward.check([*table.columns, *episodes.columns_added], table.name)
    models = {RESPONSES: config.model} | ({BASELINE_RESPONSES: config.baseline} if config.baseline else {})
    subjects = {log: Subject(name, config, config.data, table, episodes) for log, name in models.items()}
    shared = set.intersection(*({task.prompt_id for task in one.tasks} for one in subjects.values()))
    if not shared:
        raise UserError("No prompt is short enough for both policies.")
    inputs = {f"the files of {models[log]}": digest_of_model(one.name) for log, one in subjects.items()}
    with folder.claimed({"the data": digest(table.rows.items()), **inputs, **digests_of_rewards(rewards)}):
        measures = []
        for log, subject in subjects.items():
            subject.tasks = [task for task in subject.tasks if task.prompt_id in shared]
            subject.sample(rewards, folder, log)
            measures.append(_Measures(subject, read_groups(folder.path / log), config))
        results = {**measures[0].figures(), "data": table.name, "prompts_too_long": len(table.rows) - len(shared)}
        if config.baseline:
            results |= {"baseline": measures[1].figures(), "difference": measures[0].less(measures[1])}
        results = folder.write_results(results)
    show_policies(results)
    say(f"The results and every response are in {folder.path}.")
    return results


class _Measures:
    """Each measure's value on each prompt. A missing reward is left out, and so is a prompt with fewer than k left."""

    def __init__(self, subject: Subject, groups: Iterable[list[Row]], config: EvalConfig) -> None:
        self._subject, self._counts = subject, Counter[str]()
        self._ks = sorted(set(config.k)) or doublings(config.rollout.group_size)
        self._values: dict[str, dict[int, float]] = {name: {} for name in ("reward", *(f"pass@{k}" for k in self._ks))}
        self._parts: dict[str, list[float]] = defaultdict(list)
        for group in groups:
            self._add(group, config)
        if not self._values["reward"]:
            raise RunError(f"No response of {subject.name} got a reward, so there is nothing to report.")

    def figures(self) -> dict[str, Any]:
        subject, responses = self._subject, self._counts["responses"]
        figures: dict[str, Any] = {"model": subject.name, "engine": subject.engine, "precision": subject.precision}
        for name, by_prompt in self._values.items():
            mean, interval = mean_and_interval(list(by_prompt.values()))
            if name != "reward" and mean is not None:
                interval = share_interval(mean, len(by_prompt))
            figures |= {name: mean, f"{name}_interval": interval}
        return figures | {
            "rewards": {name: fmean(means) for name, means in self._parts.items()},
            "prompts": len(subject.tasks),
            "responses": responses,
            "failures": self._counts["failures"],
            "mean_length": self._counts["tokens"] / responses,
            "clipped_ratio": self._counts["clipped"] / responses,
        }

    def less(self, other: "_Measures") -> dict[str, Any]:
        """Paired by prompt."""
        differences: dict[str, Any] = {}
        for name, ours in self._values.items():
            theirs = other._values[name]
            mean, interval = mean_and_interval([ours[prompt] - theirs[prompt] for prompt in ours if prompt in theirs])
            differences |= {name: mean, f"{name}_interval": interval}
        return differences

    def _add(self, group: list[Row], config: EvalConfig) -> None:
        prompt, totals = group[0]["prompt_id"], _present(row["reward"] for row in group)
        self._counts.update(
            responses=len(group),
            failures=len(group) - len(totals),
            tokens=sum(len(row["completion_ids"]) for row in group),
            clipped=sum(row["finish_reason"] == "length" for row in group),
        )
        if totals:
            self._values["reward"][prompt] = fmean(totals)
        parts = {name: _present(row["rewards"][name] for row in group) for name in group[0]["rewards"]}
        for name, scores in parts.items():
            if scores:
                self._parts[name].append(fmean(scores))
        deciding = parts[config.pass_reward] if config.pass_reward else totals
        passes = sum(score >= config.pass_threshold - 1e-9 for score in deciding)  # 0.7 + 0.2 + 0.1 is under 1
        for k in self._ks:
            if k <= len(deciding):
                self._values[f"pass@{k}"][prompt] = pass_at_k(len(deciding), passes, k)


def _present(scores: Iterable[float | None]) -> list[float]:
    return [score for score in scores if score is not None]
