"""`grpo eval`: a policy's mean reward and pass@k, alone or beside a baseline."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from grpo.data.rows import Row
from grpo.data.saved_splits import has_split
from grpo.evaluation.config import EvalConfig
from grpo.evaluation.digests import digest, digest_of_model, digests_of_rewards
from grpo.evaluation.display import show_policies
from grpo.evaluation.folder import BASELINE_RESPONSES, RESPONSES, EvaluationFolder
from grpo.evaluation.runs import check_needs_no_data, count_trained_on, open_prompts, prompted_as_trained, run_of
from grpo.evaluation.sampling import Subject, can_see, read_groups
from grpo.evaluation.statistics import doublings, mean_and_interval, pass_at_k, share_interval
from grpo.rewards.functions import resolve_rewards, wanted_columns
from grpo.rollout.agents.choice import plan_agent
from grpo.runtime.console import say, warn
from grpo.runtime.errors import RunError, UserError


def evaluate_policy(config: EvalConfig) -> dict[str, Any]:
    """Samples and scores the policy, and its baseline if it has one. Returns what it writes to `results.json`.

    Named sets are all checked first. Each is then an evaluation of its own in `output_dir/NAME`, and the results are
    returned by name.
    """
    if not isinstance(config.data.eval_path, dict):
        return _PolicyEvaluation(config).run()
    folder = EvaluationFolder(config, "eval")
    folder.check_holds_no_rows()
    evaluations = {
        name: _PolicyEvaluation(config.model_copy(update={"data": data, "output_dir": str(folder.path / name)}))
        for name, data in config.data.by_held_out_set.items()
    }
    results = {}
    for name, evaluation in evaluations.items():
        say(f"The held-out set {name}", "bold")
        results[name] = evaluation.run()
    return results


class _PolicyEvaluation:
    """The evaluation on one set of prompts. Making it checks the settings, data and rewards, and writes nothing."""

    def __init__(self, config: EvalConfig) -> None:
        config = prompted_as_trained(config)
        episodes = plan_agent(config.episodes)
        has_rows = any((config.data.path, config.data.eval_path, config.data.mixture))
        config = config.model_copy(update={"data": episodes.settle_data(config.data, has_rows)})
        folder = EvaluationFolder(config, "eval")
        rewards = resolve_rewards(config.rewards, config.reward_weights, config.precision, episodes.settle_rewards)
        names = [reward.name for reward in rewards]
        if config.pass_reward not in (None, *names):
            raise UserError(f"pass_reward = {config.pass_reward!r} is none of the rewards: {', '.join(names)}.")
        scene = episodes.columns_wanted
        run = _run_that_held_out(config)
        if run and not has_rows:
            check_needs_no_data(config.data, run)
        wanted = [*wanted_columns(rewards), *scene]
        table = open_prompts(config.data, wanted, scene, run, folder, partial(can_see, config.model, config))
        rewards = episodes.rewards_for(rewards, table)
        episodes.check_columns(rewards, table)

        models = {RESPONSES: config.model}  # by the file that takes each one's responses
        if config.baseline:
            models[BASELINE_RESPONSES] = config.baseline
        subjects = {log: Subject(name, config, config.data, table, episodes) for log, name in models.items()}
        shared = set.intersection(*({task.prompt_id for task in one.tasks} for one in subjects.values()))
        if not shared:
            raise UserError("No prompt is short enough for both policies.")

        if subjects[RESPONSES].has_images:
            for reward in rewards:
                reward.check_takes_images()

        inputs = {f"the files of {models[log]}": digest_of_model(one.name) for log, one in subjects.items()}
        inputs["the data"] = digest(table.rows.items())
        inputs |= subjects[RESPONSES].digests_of_images()
        inputs |= {f"the chat template of {models[log]}": one.digest_of_template() for log, one in subjects.items()}
        inputs |= digests_of_rewards(rewards, episodes.code_sources)
        trained_on = {log: count_trained_on(name, table.subset(shared), scene) for log, name in models.items()}
        for log, count in trained_on.items():
            if count:
                warn(f"{count} of these {len(shared)} prompts are in the data that {models[log]} was trained on.")

        for subject in subjects.values():
            subject.tasks = [task for task in subject.tasks if task.prompt_id in shared]
            if config.run and run and not has_split(run):  # that run's rewards were written for messages
                subject.give_messages()
        self._config = config
        self._folder = folder
        self._rewards = rewards
        self._subjects = subjects
        self._inputs = inputs
        self._trained_on = trained_on
        self._facts = {"data": table.name, "prompts_too_long": len(table.rows) - len(shared)}

    def run(self) -> dict[str, Any]:
        """Samples, scores, and writes and shows the results."""
        config = self._config
        folder = self._folder
        with folder.claimed(self._inputs):
            measures = []
            for log, subject in self._subjects.items():
                subject.sample(self._rewards, folder, log)
                measures.append(_Measures(subject, read_groups(folder.path / log), config, self._trained_on[log]))
            results = measures[0].figures() | self._facts
            if config.baseline:
                results |= {"baseline": measures[1].figures(), "difference": measures[0].minus(measures[1])}
            results = folder.write_results(results)
        show_policies(results)
        say(f"The results and every response are in {folder.path}.")
        return results


def _run_that_held_out(config: EvalConfig) -> Path | None:
    """The training run whose held-out prompts are to be used, if there is one."""
    if not config.run:
        return run_of(config.model) or run_of(config.baseline or config.model)
    run = run_of(config.run)
    if not run:
        raise UserError(f"run: {config.run} is not the folder of a training run.")
    return run


class _Measures:
    """Each measure's value on each prompt. A missing reward is left out, and so is a prompt with fewer than k left."""

    def __init__(
        self, subject: Subject, groups: Iterable[list[Row]], config: EvalConfig, trained_on: int | None
    ) -> None:
        self._subject = subject
        self._trained_on = trained_on
        self._counts = Counter[str]()
        self._ks = sorted(set(config.k)) or doublings(config.rollout.group_size)
        self._values: dict[str, dict[int, float]] = {name: {} for name in ("reward", *(f"pass@{k}" for k in self._ks))}
        self._parts: dict[str, list[float]] = defaultdict(list)
        for group in groups:
            self._add(group, config)
        if not self._values["reward"]:
            raise RunError(f"No response of {subject.name} got a reward, so there is nothing to report.")

    def figures(self) -> dict[str, Any]:
        subject = self._subject
        responses = self._counts["responses"]
        figures: dict[str, Any] = {"model": subject.name, "engine": subject.engine, "precision": subject.precision}
        for name, by_prompt in self._values.items():
            mean, interval = mean_and_interval(list(by_prompt.values()))
            if name != "reward" and mean is not None:
                interval = share_interval(mean, len(by_prompt))
            figures |= {name: mean, f"{name}_interval": interval}
        return figures | {
            "rewards": {name: fmean(means) for name, means in self._parts.items()},
            "prompts": len(subject.tasks),
            "prompts_trained_on": self._trained_on,
            "responses": responses,
            "failures": self._counts["failures"],
            "mean_length": self._counts["tokens"] / responses,
            "clipped_ratio": self._counts["clipped"] / responses,
        }

    def minus(self, other: "_Measures") -> dict[str, Any]:
        """The mean differences from another policy's measures, paired by prompt."""
        differences: dict[str, Any] = {}
        for name, ours in self._values.items():
            theirs = other._values[name]
            mean, interval = mean_and_interval([ours[prompt] - theirs[prompt] for prompt in ours if prompt in theirs])
            differences |= {name: mean, f"{name}_interval": interval}
        return differences

    def _add(self, group: list[Row], config: EvalConfig) -> None:
        prompt = group[0]["prompt_id"]
        totals = _present(row["reward"] for row in group)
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
