"""The ways in which a GRPO run fails quietly, read from its metrics and its settings.

Learning itself lowers the entropy, flattens groups and saturates rewards. So the checks judge a window of steps, and
where a symptom is also a sign of success they ask what the reward is doing.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from grpo.runtime.config import flatten

Row = Mapping[str, Any]

_GROUPS_IN_A_WINDOW, _SHORTEST_WINDOW = 40, 3
_NEARLY_ALL, _MOST = 0.9, 0.5
_ENTROPY_LEFT = 0.1
_GAP = 0.1  # five times bf16's rounding
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Diagnosis:
    name: str
    title: str
    evidence: str
    remedy: str
    first_step: int = 0
    last_step: int = 0


def diagnose(rows: Iterable[Row], config: Mapping[str, Any]) -> list[Diagnosis]:
    """What holds at the last row."""
    history = _History(config)
    for row in rows:
        history.add(row)
    return history.diagnoses()


def diagnose_whole_run(rows: Iterable[Row], config: Mapping[str, Any]) -> list[Diagnosis]:
    """What held at any row: once each, with the evidence on which it arose and the last step at which it held."""
    history, found = _History(config), dict[str, Diagnosis]()
    for row in rows:
        history.add(row)
        for one in history.diagnoses():
            found[one.name] = replace(found.get(one.name, one), last_step=one.last_step)
    return list(found.values())


def window(config: Mapping[str, Any]) -> int:
    """The number of steps that are judged together. Nothing is diagnosed sooner."""
    groups_per_step = flatten(config).get("rollout.prompts_per_step") or 1
    return max(_SHORTEST_WINDOW, math.ceil(_GROUPS_IN_A_WINDOW / groups_per_step))


class _History:
    """A check reads only windows of it, so that judging every step of a run takes linear time."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.settings = flatten(config)
        self.groups_per_step, self.window = self.settings.get("rollout.prompts_per_step") or 1, window(config)
        self.steps: list[Row] = []
        # The best evaluation and the latest, each with the number of steps before it.
        self.best: tuple[Row, int] | None = None
        self.latest: tuple[Row, int] | None = None

    def add(self, row: Row) -> None:
        if "reward" in row:
            self.steps.append(row)
        if row.get("eval/reward") is not None:
            self.latest = row, len(self.steps)
            if not self.best or row["eval/reward"] >= self.best[0]["eval/reward"]:
                self.best = self.latest

    def diagnoses(self) -> list[Diagnosis]:
        if len(self.steps) < self.window:
            return []
        step = self.steps[-1]["step"]
        return [replace(one, first_step=step, last_step=step) for check in _CHECKS for one in check(self)]

    @property
    def first(self) -> list[Row]:
        return self.steps[: self.window]

    @property
    def recent(self) -> list[Row]:
        return self.steps[-self.window :]

    @property
    def reward_names(self) -> list[str]:
        names = (name for name in self.steps[-1] if name.startswith("rewards/") and name.endswith("/failures"))
        return [name.removeprefix("rewards/").removesuffix("/failures") for name in names]

    def setting(self, key: str) -> str:
        return f"{key} (now {self.settings[key]})" if self.settings.get(key) is not None else key

    def has_risen(self, before: Sequence[Row], after: Sequence[Row]) -> bool:
        """The training reward, by two standard errors. The unit is the group, whose responses are not independent."""
        error = math.hypot(
            *(_mean(rows, "reward_std") / math.sqrt(len(rows) * self.groups_per_step) for rows in (before, after))
        )
        return _mean(after, "reward") - _mean(before, "reward") > 2 * error + _ROUNDING


def _flat_groups(run: _History) -> Iterator[Diagnosis]:
    if not (share := _mean(run.recent, "frac_reward_zero_std")) >= _NEARLY_ALL:
        return
    if run.has_risen(run.first, run.recent):
        remedy = (
            "The policy has settled. If its answers are right, stop, or give data.path harder prompts. If not, "
            f"lower {run.setting('optim.learning_rate')}."
        )
    else:
        remedy = (
            "The prompts are too hard or too easy, or the reward is too coarse. Give partial credit, or raise "
            f"{run.setting('rollout.group_size')} or {run.setting('rollout.temperature')}."
        )
    yield Diagnosis(
        "flat_groups",
        "Nearly all groups are flat",
        f"In {_span(run.recent)}, {share:.0%} of groups had equal rewards, which give no advantage. "
        f"The mean reward was {_mean(run.recent, 'reward'):.3g}.",
        f"{remedy} rollout.group_filter: not_flat replaces flat groups.",
    )


def _cut_off(run: _History) -> Iterator[Diagnosis]:
    share, lately = (
        _mean(rows, "completions/clipped_ratio") for rows in (run.recent, run.recent[-(run.window // 2) :])
    )
    if share > _MOST and lately > _MOST:  # a policy may be learning to finish in time
        yield Diagnosis(
            "cut_off",
            "Most responses are cut off",
            f"In {_span(run.recent)}, {share:.0%} of responses reached the length limit, and were scored unfinished.",
            f"Raise {run.setting('rollout.max_completion_length')}. If the model runs on past its answer, "
            "set rollout.stop_strings or check data.chat.",
        )


def _entropy_collapse(run: _History) -> Iterator[Diagnosis]:
    if len(run.steps) < 2 * run.window:
        return
    # At a high rate it is gone within the first window.
    start, now = _mean(run.steps[:_SHORTEST_WINDOW], "entropy"), _mean(run.recent, "entropy")
    before = run.steps[-2 * run.window : -run.window]
    if now < _ENTROPY_LEFT * start and not run.has_risen(before, run.recent):
        yield Diagnosis(
            "entropy_collapse",
            "The entropy is collapsing",
            f"It fell from {start:.3g} at the start to {now:.3g} in {_span(run.recent)}, and the reward has stopped "
            f"rising ({_mean(before, 'reward'):.3g}, then {_mean(run.recent, 'reward'):.3g}).",
            f"Unless the task is solved, lower {run.setting('optim.learning_rate')}, or raise "
            f"{run.setting('loss.entropy_coef')} or {run.setting('loss.beta')}.",
        )


def _drift(run: _History) -> Iterator[Diagnosis]:
    limit = _GAP / min(run.settings.get("rollout.temperature") or 1, 1)  # it divides the logits' rounding too
    if not (gap := _mean(run.recent, "sampling/logprob_gap")) > limit:
        return
    if (staleness := _mean(run.recent, "staleness/mean")) > 0:
        cause = f"Groups were {staleness:.1f} versions old on average."
        remedy = f"Lower {run.setting('rollout.max_staleness')} or {run.setting('optim.learning_rate')}."
    else:
        cause = "No group was stale, so the two compute the same weights differently."
        remedy = (
            f"Set {run.setting('precision')} to fp32. With vLLM, take any quantization out of "
            "rollout.vllm.extra_args, and use rollout.top_p or rollout.top_k only at a temperature of 1."
        )
    yield Diagnosis(
        "drift",
        "The sampler and the learner are drifting apart",
        f"In {_span(run.recent)} their log-probs differed by {gap:.2g} a token, past the {limit:.2g} "
        f"that rounding could explain. {cause}",
        remedy,
    )


def _constant_rewards(run: _History) -> Iterator[Diagnosis]:
    for name in run.reward_names:
        if (value := _only_value(run.recent, name)) is None:
            continue
        # One that used to vary may have been mastered, as a format is.
        if _only_value(run.first, name) == value or run.has_risen(run.recent, run.first):
            yield Diagnosis(
                f"constant_reward/{name}",
                f"The reward {name} is constant",
                f"It gave {value:.3g} to every response that it scored in {_span(run.recent)}, so it teaches nothing.",
                "Read some responses beside what it expects of them. Mend it, or take it out of rewards.",
            )


def _missing_rewards(run: _History) -> Iterator[Diagnosis]:
    recent, size = run.recent, run.settings.get("rollout.group_size") or 2
    earlier = run.steps[-run.window - 1] if len(run.steps) > run.window else {}
    dropped = (recent[-1].get("groups/dropped/unscored") or 0) - (earlier.get("groups/dropped/unscored") or 0)
    # A dropped group may have had one score.
    missing = _sum(recent, "rewards/missing") + dropped * (size - 1)
    share = missing / ((len(recent) * run.groups_per_step + dropped) * size)
    if share > _MOST:
        failures = {name: _sum(recent, f"rewards/{name}/failures") for name in run.reward_names}
        causes = ", ".join(f"{name} failed on {count:.0f}" for name, count in failures.items() if count)
        yield Diagnosis(
            "missing_rewards",
            "Most rewards are missing",
            f"In {_span(recent)}, at least {share:.0%} of responses had no reward, and {dropped} groups were dropped "
            f"for it: {causes or 'every function returned None for them'}.",
            f"The console gave the cause of the first failure. If it timed out, raise {run.setting('scoring.timeout')}."
            if causes
            else "None means that a function does not apply. Have those in rewards score a wrong answer low instead.",
        )
    for name in run.reward_names:
        if all(row.get(f"rewards/{name}/mean") is None for row in (*run.first, *recent)):
            yield Diagnosis(
                f"missing_rewards/{name}",
                f"The reward {name} is missing",
                f"It scored no response in {_span(recent)}.",
                "Check that the data has rows that it applies to, or take it out of rewards.",
            )


def _held_out_falls(run: _History) -> Iterator[Diagnosis]:
    if not (run.best and run.latest):
        return
    (best, start), (latest, end) = run.best, run.latest
    if not (span := min(run.window, (end - start) // 2)):
        return
    before, after = run.steps[start : start + span], run.steps[end - span : end]
    prompts = (latest.get("eval/completions/count") or 1) / (run.settings.get("rollout.num_generations_eval") or 1)
    error = math.hypot(*(row.get("eval/reward_std") or 0 for row in (best, latest))) / math.sqrt(prompts)
    # Three errors and not two, since the best of many evaluations is partly luck.
    if best["eval/reward"] - latest["eval/reward"] > 3 * error and run.has_risen(before, after):
        yield Diagnosis(
            "held_out_falls",
            "Training reward rises while held-out reward falls",
            f"From step {best['step']} to step {latest['step']} the held-out reward fell from "
            f"{best['eval/reward']:.3g} to {latest['eval/reward']:.3g}, while the training reward rose from "
            f"{_mean(before, 'reward'):.3g} to {_mean(after, 'reward'):.3g}.",
            "The policy is fitting these prompts, or a flaw in the reward. Give data.path more prompts, raise "
            f"{run.setting('loss.beta')}, or lower {run.setting('max_steps')}.",
        )


# Causes come before their symptoms.
_CHECKS: Sequence[Callable[[_History], Iterator[Diagnosis]]] = (
    _missing_rewards,
    _constant_rewards,
    _cut_off,
    _drift,
    _entropy_collapse,
    _flat_groups,
    _held_out_falls,
)


def _values(rows: Sequence[Row], name: str) -> list[float]:
    return [value for row in rows if (value := row.get(name)) is not None and math.isfinite(value)]


def _mean(rows: Sequence[Row], name: str) -> float:
    """NaN where there is none, with which every comparison is false."""
    return fmean(_values(rows, name) or [math.nan])


def _sum(rows: Sequence[Row], name: str) -> float:
    return sum(_values(rows, name))


def _only_value(rows: Sequence[Row], reward: str) -> float | None:
    means, deviations = (_values(rows, f"rewards/{reward}/{figure}") for figure in ("mean", "std"))
    # One that applies to few prompts has shown too little to be judged.
    if len(means) < len(rows) or max([max(means) - min(means), *deviations]) > _ROUNDING:
        return None
    return round(means[0], 8)


def _span(rows: Sequence[Row]) -> str:
    return f"steps {rows[0]['step']} to {rows[-1]['step']}"
