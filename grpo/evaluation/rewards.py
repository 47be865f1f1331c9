"""`grpo eval-reward`: scores examples with the scorer that training uses, then reports how well they were ranked."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import combinations, islice
from typing import Any

from grpo.data.json_files import read_json
from grpo.data.preferences import Example
from grpo.data.rows import Row
from grpo.evaluation.config import EvalRewardConfig
from grpo.evaluation.digests import digests_of_rewards
from grpo.evaluation.display import progress, show_rewards
from grpo.evaluation.examples import Examples, StoredGroup, open_examples
from grpo.evaluation.folder import SCORES, EvaluationFolder
from grpo.evaluation.ranking import Ranking
from grpo.evaluation.runs import policy_prompted_as_trained
from grpo.evaluation.sampling import STATE
from grpo.records import Image, Prompt
from grpo.rewards.arguments import GroupArguments, call_arguments
from grpo.rewards.functions import Reward, resolve_rewards
from grpo.rewards.scorer import Scorer, extras_of, is_failure, total
from grpo.rewards.service import CallOutcome
from grpo.runtime.chunks import chunks_of
from grpo.runtime.console import say
from grpo.runtime.errors import RunError
from grpo.runtime.event_loop import BackgroundLoop
from grpo.runtime.thumbnails import logged_images, write_thumbnails

_TEXTS_AT_A_TIME = 128  # enough for a classifier to find texts of like length, and little to lose to an interrupt


@dataclass(frozen=True)
class _Roles:
    """An evaluation's rewards, by the part that each plays."""

    measured: Sequence[Reward]  # their weighted sum is what is measured
    compared: Sequence[Reward]  # each is measured beside it
    trusted: Sequence[Reward]  # their weighted sum is the truth, where the examples have none

    @classmethod
    def resolve(cls, config: EvalRewardConfig) -> "_Roles":
        # In one call, so that no two rewards have the same name.
        rewards = resolve_rewards([*config.measured, *config.compare, *config.trusted], precision=config.precision)
        first_compared = len(config.measured)
        first_trusted = first_compared + len(config.compare)
        return cls(
            measured=rewards[:first_compared],
            compared=rewards[first_compared:first_trusted],
            trusted=rewards[first_trusted:],
        )

    @property
    def rewards(self) -> list[Reward]:
        return [*self.measured, *self.compared, *self.trusted]

    @property
    def name(self) -> str:
        """The name of what is measured."""
        return " + ".join(reward.name for reward in self.measured)

    @property
    def others(self) -> list[Reward]:
        """The rewards that also get figures of their own: the terms of a measured sum, and those compared."""
        if len(self.measured) > 1:
            return [*self.measured, *self.compared]
        return list(self.compared)


def evaluate_reward(config: EvalRewardConfig) -> dict[str, Any]:
    """Runs `grpo eval-reward`, and returns what it writes to `results.json`."""
    config = policy_prompted_as_trained(config)
    folder = EvaluationFolder(config, "eval-reward")
    roles = _Roles.resolve(config)
    examples = open_examples(config, roles.rewards, folder)
    with folder.claimed(examples.digests | digests_of_rewards(roles.rewards)):
        examples.prepare(folder)
        _score_remaining(examples, roles, config, folder)
        rows = (row for _, row in read_json(folder.path / SCORES))
        results = folder.write_results(_results(rows, roles))
    show_rewards(results)
    say(f"The results and every score are in {folder.path}.")
    return results


def _score_remaining(examples: Examples, roles: _Roles, config: EvalRewardConfig, folder: EvaluationFolder) -> None:
    """Adds a row to `scores.jsonl` for each example that it does not yet hold."""
    done = folder.units_done(SCORES, has_failed=lambda row: row["failed"])
    if done >= examples.count:
        return
    names = ", ".join(reward.name for reward in roles.rewards)
    say(f"Scoring {examples.count - done} examples of {examples.name} with {names}.")
    with (
        folder.appending(SCORES) as append,
        closing(Scorer(roles.rewards, config.scoring)) as scorer,
        progress(done, examples.count) as advance,
        BackgroundLoop() as loop,
    ):

        def save(example: Example, outcomes: dict[str, CallOutcome]) -> None:
            write_thumbnails(folder.path, _images(example))
            append([_row(example, outcomes, roles)])
            advance()

        for chunk in in_chunks(islice(examples, done, None)):
            loop.run(score_chunk(scorer, chunk, save))


def in_chunks(examples: Iterable[Example]) -> Iterator[list[Example]]:
    """The examples in lists that are each scored at once."""
    return chunks_of(examples, lambda example: len(example.completions), _TEXTS_AT_A_TIME)


async def score_chunk(
    scorer: Scorer, chunk: list[Example], save: Callable[[Example, dict[str, CallOutcome]], None]
) -> None:
    """Scores the examples side by side, and saves them in order."""
    tasks = scorer.start(list(map(_arguments, chunk)))
    try:
        for example, task in zip(chunk, tasks, strict=True):
            save(example, await task)
    finally:
        for task in tasks:
            task.cancel()


def _arguments(example: Example) -> GroupArguments:
    return call_arguments(
        prompts=_prompts(example),
        completions=example.completions,
        ids=example.completion_ids,
        columns=example.columns,
        trainer_state=STATE,
        string_prompt=example.string_prompt if isinstance(example, StoredGroup) else None,
        extras=example.extras if isinstance(example, StoredGroup) else (),
        images=_images(example),
    )


def _prompts(example: Example) -> Sequence[Prompt]:
    """One for each completion."""
    return example.prompts if isinstance(example, StoredGroup) else [example.prompt] * len(example.completions)


def _images(example: Example) -> Sequence[Image]:
    return example.images if isinstance(example, StoredGroup) else ()


def _row(example: Example, outcomes: Mapping[str, CallOutcome], roles: _Roles) -> Row:
    """An example's row of `scores.jsonl`."""
    indices = range(len(example.completions))
    return {
        "id": example.id,
        "subset": example.subset,
        "form": example.form,
        "scores": [total(roles.measured, outcomes, index) for index in indices],
        "truth": [total(roles.trusted, outcomes, index) for index in indices] if roles.trusted else example.truth,
        "rewards": {name: outcome.scores for name, outcome in outcomes.items()},
        "failed": any(is_failure(score) for outcome in outcomes.values() for score in outcome.scores),
        "extras": [extras_of(outcomes, index) for index in indices],
        "prompt": example.prompt,
        **logged_images(_images(example)),
        "completions": example.completions,
    }


def _results(rows: Iterator[Row], roles: _Roles) -> dict[str, Any]:
    """What `results.json` holds, from the rows of `scores.jsonl`."""
    rankings = {roles.name: Ranking([one.name for one in roles.measured])}
    rankings |= {one.name: Ranking([one.name]) for one in roles.others}
    for row in rows:
        rankings[roles.name].add(row, row["scores"])
        for reward in roles.others:
            scores = row["rewards"][reward.name]
            rankings[reward.name].add(row, [None if score is None else reward.weight * score for score in scores])
    figures = {name: ranking.figures() for name, ranking in rankings.items()}
    main = figures.pop(roles.name)
    if not rankings[roles.name].has_scores:
        needed = f"{roles.name} and the trusted reward" if roles.trusted else roles.name
        raise RunError(f"No example has scores from {needed}.")
    comparisons = [
        {"first": first, "second": second, **rankings[first].difference_from(rankings[second])}
        for first, second in combinations(rankings, 2)
    ]
    return {"reward": roles.name, **main, "others": figures, "comparisons": comparisons}
