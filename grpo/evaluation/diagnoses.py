"""The ways in which a GRPO run fails quietly, read from its metrics and its settings.

Learning itself lowers the entropy, flattens groups and saturates rewards. So the checks judge a window of steps, and
where a symptom is also a sign of success they ask what the reward is doing.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from grpo.evaluation.history import ROUNDING, SHORTEST_WINDOW, HeldOutHistory, History, Row, mean, values
from grpo.runtime.numbers import counted, significant, told_apart

_NEARLY_ALL = 0.9
_MOST = 0.5
_ENTROPY_LEFT = 0.1
_LOGPROB_GAP = 0.1  # five times bf16's rounding
_FLAT_IN_A_ROW = 16  # the groups after which a run that has had no others is told so
_FEWEST_GROUPS = 8  # at each end of a fall in the training reward
_LIMITS_OF_EPISODES = {
    "tokens": "rollout.max_completion_length",
    "turns": "episodes.max_turns",
    "time": "episodes.max_seconds",
}


@dataclass(frozen=True)
class Diagnosis:
    """One thing that is wrong with a run, how that shows, and what to do. `name` identifies it from step to step."""

    name: str
    title: str
    evidence: str
    remedy: str
    first_step: int = 0
    last_step: int = 0
    later: "Diagnosis | None" = None  # as it was at `last_step`, if by then it called for another remedy


_Check = Callable[[History], Iterator[Diagnosis]]


def diagnose_whole_run(rows: Sequence[Row], config: Mapping[str, Any]) -> list[Diagnosis]:
    """The diagnoses that held at any row: each once, with its first evidence and the last step at which it held."""
    run = History(config)
    found: dict[str, Diagnosis] = {}
    for row in rows:
        run.add(row)
        for one in judge(run, is_over=row is rows[-1]):
            first = found.get(one.name, one)
            later = None if one.remedy == first.remedy else one
            found[one.name] = replace(first, last_step=one.last_step, later=later)
    return list(found.values())


def judge(run: History, is_over: bool = False) -> list[Diagnosis]:
    """The diagnoses that hold now. `is_over` says that no more steps will come, even short of `max_steps`."""
    if not run.steps:
        return []
    step = run.steps[-1]["step"]
    checks: list[_Check] = [_reward_falls, _held_out_falls]
    if run.has_a_window:
        checks = [*_CHECKS_OF_A_WINDOW, *checks]
    elif is_over or step == run.settings.get("max_steps") or _has_only_flat_groups(run):
        checks = [_flat_groups, *checks]
    return [replace(one, first_step=step, last_step=step) for check in checks for one in check(run)]


def doubts(run: History) -> Iterator[str]:
    """Falls too small for a diagnosis, which still keep a run from being called healthy."""
    for held_out in run.held_out.values():
        rewards = values(held_out.scored, "reward")
        if rewards and rewards[-1] < rewards[0] - ROUNDING:
            before, after = told_apart([rewards[0], rewards[-1]])
            yield f"the held-out reward{held_out.on_set} fell from {before} to {after}, which may be noise"
        distances = values(held_out.evaluations, "teacher/kl")
        if run.has_teacher_alone and distances and distances[-1] > distances[0] + ROUNDING:
            before, after = told_apart([distances[0], distances[-1]])
            yield f"the held-out KL to the teacher{held_out.on_set} rose from {before} to {after}, which may be noise"
    early, late = run.ends(0, len(run.steps))
    if run.has_teacher_alone and mean(late, "teacher/kl") > mean(early, "teacher/kl") + ROUNDING:
        before, after = told_apart([mean(early, "teacher/kl"), mean(late, "teacher/kl")])
        yield f"the KL to the teacher rose from {before} to {after} in training, which may be noise"
    if run.has_fallen(early, late):
        before, after = _written_rewards(early, late)
        cause = "the curriculum's choice of prompts" if _chooses_prompts(run) else "noise"
        yield f"the mean training reward fell from {before} to {after}, which may be {cause}"


def _has_only_flat_groups(run: History) -> bool:
    return len(run.steps) * run.groups_per_step >= _FLAT_IN_A_ROW and mean(run.steps, "frac_reward_zero_std") == 1


def _flat_groups(run: History) -> Iterator[Diagnosis]:
    share = mean(run.recent, "frac_reward_zero_std")
    if run.has_teacher or not share >= _NEARLY_ALL:  # with a teacher, a flat group still teaches
        return
    early, late = run.ends(0, len(run.steps))
    if run.has_fallen(run.best_window or early, late):
        remedy = f"The policy has settled on worse answers than it gave before. {_train_more_gently(run)}"
    elif run.has_risen(early, late):
        remedy = (
            "The policy has settled. If its answers are right, stop, or give data.path harder prompts. If not, "
            f"lower {run.setting('optim.learning_rate')}."
        )
    else:
        remedy = (
            "The prompts are too hard or too easy, or the reward is too coarse. Give partial credit, or raise "
            f"{run.setting('rollout.group_size')} or {run.setting('rollout.temperature')}."
        )
    if share < 1:  # or a filter would find no group to put in a flat one's place
        group_filter = run.settings.get("rollout.group_filter", "none")
        if group_filter == "none":
            remedy += " rollout.group_filter: not_flat replaces flat groups."
        elif sum(values(run.recent, "group_filter/overruled")):
            remedy += f" The filter would replace more of them with a higher {run.setting('rollout.max_resamples')}."
    yield Diagnosis(
        name="flat_groups",
        title="Nearly all groups are flat",
        evidence=f"In {_span(run.recent)}, {share:.0%} of groups had equal rewards, which give no advantage. "
        f"The mean reward was {significant(mean(run.recent, 'reward'), 3)}.",
        remedy=remedy,
    )


def _cut_off(run: History) -> Iterator[Diagnosis]:
    share = mean(run.recent, "completions/clipped_ratio")
    lately = mean(run.recent[-(run.window // 2) :], "completions/clipped_ratio")
    if share > _MOST and lately > _MOST:  # a policy may be learning to finish in time
        yield Diagnosis(
            name="cut_off",
            title="Most responses are cut off",
            evidence=f"In {_span(run.recent)}, {share:.0%} of responses reached a limit, and were scored unfinished.",
            remedy=f"Raise {run.setting(_limit_reached(run, share))}. If the model runs on past its answer, "
            "set rollout.stop_strings or check data.chat.",
        )


def _limit_reached(run: History, share_cut_off: float) -> str:
    """The setting that cut off most responses. An episode that was cut off and met no limit had a long last turn."""
    if not values(run.recent, "episodes/turns"):
        return "rollout.max_completion_length"
    shares = {setting: mean(run.recent, f"episodes/end/{end}") for end, setting in _LIMITS_OF_EPISODES.items()}
    shares["episodes.max_turn_length"] = share_cut_off - sum(shares.values())
    return max(shares, key=shares.__getitem__)


def _entropy_collapse(run: History) -> Iterator[Diagnosis]:
    if len(run.steps) < 2 * run.window:
        return
    # The first few steps alone, since at a high learning rate the entropy is gone within the first window.
    start = mean(run.steps[:SHORTEST_WINDOW], "entropy")
    now = mean(run.recent, "entropy")
    if run.has_teacher_alone:  # the teacher's own entropy may be that low
        return
    if now < _ENTROPY_LEFT * start and not run.has_risen(run.previous, run.recent):
        before, after = _written_rewards(run.previous, run.recent)
        yield Diagnosis(
            name="entropy_collapse",
            title="The entropy is collapsing",
            evidence=f"It fell from {start:.3g} at the start to {now:.3g} in {_span(run.recent)}, "
            f"and the reward has not risen by more than its noise ({before}, then {after}).",
            remedy=f"Unless the task is solved, lower {run.setting('optim.learning_rate')}, or raise "
            f"{run.setting('loss.entropy_coef')} or {run.setting('loss.beta')}.",
        )


def _drift(run: History) -> Iterator[Diagnosis]:
    temperature = run.settings.get("rollout.temperature") or 1
    limit = _LOGPROB_GAP / min(temperature, 1)  # a low temperature magnifies the logits' rounding
    gap = mean(run.recent, "sampling/logprob_gap")
    if not gap > limit:
        return
    staleness = mean(run.recent, "staleness/mean")
    if staleness > 0:
        cause = f"Groups were {staleness:.1f} versions old on average."
        remedy = f"Lower {run.setting('rollout.max_staleness')} or {run.setting('optim.learning_rate')}."
    else:
        cause = "No group was stale, so the two compute the same weights differently."
        remedy = " ".join(_ways_to_compute_alike(run)) or "No setting explains that, so it may be a fault of grpo's."
    yield Diagnosis(
        name="drift",
        title="The sampler and the learner are drifting apart",
        evidence=f"In {_span(run.recent)} their log-probs differed by {gap:.2g} a token, past the {limit:.2g} "
        f"that rounding could explain. {cause}",
        remedy=remedy,
    )


def _ways_to_compute_alike(run: History) -> Iterator[str]:
    if run.settings.get("rollout.vllm.extra_args"):
        yield "Take any quantization out of rollout.vllm.extra_args."
    if run.settings.get("precision") != "fp32":
        yield f"Set {run.setting('precision')} to fp32."
    if run.settings.get("rollout.engine") != "local":
        yield f"If vLLM samples, see whether the gap stays with {run.setting('rollout.engine')} set to local."


def _constant_rewards(run: History) -> Iterator[Diagnosis]:
    for name in run.reward_names:
        value = _only_value(run.recent, name)
        if value is None:
            continue
        if _only_value(run.first, name) == value:
            remedy = "Read some responses beside what it expects of them. "
            if len(run.reward_names) > 1:
                remedy += "Mend it, or take it out of rewards."
            else:
                remedy += "Mend it, or if it is right, give data.path prompts that the policy solves some of the time."
        elif run.has_fallen(run.first, run.recent):
            remedy = f"It varied before the training reward fell. {_train_more_gently(run)}"
        else:
            continue  # it may have been mastered, as a format is
        yield Diagnosis(
            name=f"constant_reward/{name}",
            title=f"The reward {name} is constant",
            evidence=f"It gave {significant(value, 3)} to every response that it scored in {_span(run.recent)}, "
            "so it teaches nothing.",
            remedy=remedy,
        )


def _missing_rewards(run: History) -> Iterator[Diagnosis]:
    recent = run.recent
    size = run.settings.get("rollout.group_size") or 2
    earlier = run.steps[-run.window - 1] if len(run.steps) > run.window else {}
    dropped = (recent[-1].get("groups/dropped/unscored") or 0) - (earlier.get("groups/dropped/unscored") or 0)
    # A dropped group may have had one score.
    missing = sum(values(recent, "rewards/missing")) + dropped * (size - 1)
    share = missing / ((len(recent) * run.groups_per_step + dropped) * size)
    if share > _MOST:
        failures = {name: sum(values(recent, f"rewards/{name}/failures")) for name in run.reward_names}
        causes = ", ".join(f"{name} failed on {count:.0f}" for name, count in failures.items() if count)
        if causes:
            timeout = run.setting("scoring.timeout")
            remedy = f"The console gave the cause of the first failure. If it timed out, raise {timeout}."
        else:
            remedy = "None means that a function does not apply. "
            remedy += "Have those in rewards score a wrong answer low instead."
        yield Diagnosis(
            name="missing_rewards",
            title="Most rewards are missing",
            evidence=f"In {_span(recent)}, at least {share:.0%} of responses had no reward, "
            f"and {dropped} groups were dropped for it: {causes or 'every function returned None for them'}.",
            remedy=remedy,
        )
    for name in run.reward_names:
        if all(row.get(f"rewards/{name}/mean") is None for row in (*run.first, *recent)):
            yield Diagnosis(
                name=f"missing_rewards/{name}",
                title=f"The reward {name} is missing",
                evidence=f"It scored no response in {_span(recent)}.",
                remedy="Check that the data has rows that it applies to, or take it out of rewards.",
            )


def _reward_falls(run: History) -> Iterator[Diagnosis]:
    early, late = run.ends(0, len(run.steps))
    early = run.best_window or early
    if _chooses_prompts(run) or len(late) * run.groups_per_step < _FEWEST_GROUPS:
        return
    # Four standard errors and not two, since every step is judged, and against the luckiest of many windows.
    if run.has_fallen(early, late, errors=4):
        before, after = _written_rewards(early, late)
        yield Diagnosis(
            name="reward_falls",
            title="The training reward has fallen",
            evidence=f"Its mean was {before} in {_span(early)}, and {after} in {_span(late)}.",
            remedy="Unless the prompts have become harder or the reward stricter, "
            f"training is undoing what the policy knew. {_train_more_gently(run)}",
        )


def _held_out_falls(run: History) -> Iterator[Diagnosis]:
    for held_out in run.held_out.values():
        if held_out.scored:
            yield from _one_set_falls(run, held_out)


def _one_set_falls(run: History, held_out: HeldOutHistory) -> Iterator[Diagnosis]:
    latest = held_out.scored[-1]
    # Three standard errors under the best and not two, since the best of many evaluations is partly luck.
    if held_out.has_fallen(held_out.best, latest, errors=3):
        earlier = held_out.best
    elif held_out.has_fallen(held_out.scored[0], latest, errors=2):
        earlier = held_out.scored[0]
    else:
        return
    high, low = told_apart([earlier["reward"], latest["reward"]])
    name = f"held_out_falls/{held_out.name}" if held_out.name else "held_out_falls"
    fall = f"From step {earlier['step']} to step {latest['step']} the held-out reward fell from {high} to {low}"
    prompts = held_out.prompts(latest)
    if prompts:
        fall += f" on {counted(prompts, 'prompt')}"
    early, late = run.ends_between(earlier, latest)
    if run.has_risen(early, late):
        before, after = _written_rewards(early, late)
        yield Diagnosis(
            name=name,
            title=f"Training reward rises while held-out reward{held_out.on_set} falls",
            evidence=f"{fall}, while the training reward rose from {before} to {after}.",
            remedy="The policy is fitting these prompts, or a flaw in the reward. Give data.path more prompts, raise "
            f"{run.setting('loss.beta')}, or lower {run.setting('max_steps')}.",
        )
    else:
        yield Diagnosis(
            name=name,
            title=f"The held-out reward{held_out.on_set} has fallen",
            evidence=f"{fall}.",
            remedy=f"Training has made the policy worse. {_train_more_gently(run)}",
        )


# Causes come before their symptoms.
_CHECKS_OF_A_WINDOW: Sequence[_Check] = (
    _missing_rewards,
    _constant_rewards,
    _cut_off,
    _drift,
    _entropy_collapse,
    _flat_groups,
)


def _train_more_gently(run: History) -> str:
    return f"Start again with a lower {run.setting('optim.learning_rate')}, or a higher {run.setting('loss.beta')}."


def _chooses_prompts(run: History) -> bool:
    """Whether a curriculum seeks prompts that are not yet solved, which lowers the training reward by design."""
    return run.settings.get("curriculum.sampler", "uniform") != "uniform"


def _written_rewards(before: Sequence[Row], after: Sequence[Row]) -> list[str]:
    """The mean rewards of two windows, with enough digits to tell them apart."""
    return told_apart([mean(before, "reward"), mean(after, "reward")])


def _only_value(rows: Sequence[Row], reward: str) -> float | None:
    """The score that a reward gave to every response in `rows`, or None if it varied."""
    means = values(rows, f"rewards/{reward}/mean")
    deviations = values(rows, f"rewards/{reward}/std")
    # One that applies to few prompts has shown too little to be judged.
    if len(means) < len(rows) or max([max(means) - min(means), *deviations]) > ROUNDING:
        return None
    return round(means[0], 8)


def _span(rows: Sequence[Row]) -> str:
    return f"steps {rows[0]['step']} to {rows[-1]['step']}" if len(rows) > 1 else f"step {rows[0]['step']}"
