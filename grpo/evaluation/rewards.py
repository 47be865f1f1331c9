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
from grpo.evaluation.display import progress, show_rewards
from grpo.evaluation.examples import StoredGroup, open_examples
from grpo.evaluation.folder import SCORES, EvaluationFolder, digests_of_rewards
from grpo.evaluation.ranking import Ranking
from grpo.evaluation.runs import policy_prompted_as_trained
from grpo.evaluation.sampling import STATE
from grpo.rewards.arguments import GroupArguments, call_arguments
from grpo.rewards.functions import Reward, resolve_rewards
from grpo.rewards.scorer import Scorer, extras_of, is_failure, total
from grpo.rewards.service import Outcome
from grpo.runtime.console import say
from grpo.runtime.errors import RunError
from grpo.runtime.event_loop import BackgroundLoop

_TEXTS_AT_A_TIME = 128  # enough for a classifier to find texts of like length, and little to lose to an interrupt


@dataclass(frozen=True)
class _Roles:
    measured: Sequence[Reward]
    compared: Sequence[Reward]
    trusted: Sequence[Reward]

    @property
    def name(self) -> str:
        return self.measured[0].name if len(self.measured) == 1 else " + ".join(one.name for one in self.measured)

    @property
    def others(self) -> list[Reward]:
        return [*(self.measured if len(self.measured) > 1 else []), *self.compared]


def evaluate_reward(config: EvalRewardConfig) -> dict[str, Any]:
    """Returns what it writes to `results.json`."""
    config = policy_prompted_as_trained(config)
    folder = EvaluationFolder(config, "eval-reward")
    parts = (config.measured, config.compare, config.trusted)
    rewards = resolve_rewards([one for part in parts for one in part], precision=config.precision)
    in_order = iter(rewards)
    roles = _Roles(*(list(islice(in_order, len(part))) for part in parts))
    examples = open_examples(config, rewards, folder)
    with folder.claimed(examples.digests | digests_of_rewards(rewards)):
        examples.prepare(folder)
        if (done := folder.units_done(SCORES, lambda row: row["failed"])) < examples.count:
            names = ", ".join(one.name for one in rewards)
            say(f"Scoring {examples.count - done} examples of {examples.name} with {names}.")
            with (
                folder.appending(SCORES) as append,
                closing(Scorer(rewards, config.scoring)) as scorer,
                progress(done, examples.count) as advance,
                BackgroundLoop() as loop,
            ):

                def save(example: Example, outcomes: dict[str, Outcome]) -> None:
                    append([_row(example, outcomes, roles)])
                    advance()

                for chunk in in_chunks(islice(examples, done, None)):
                    loop.run(score_chunk(scorer, chunk, save))
        results = folder.write_results(_results((row for _, row in read_json(folder.path / SCORES)), roles))
    show_rewards(results)
    say(f"The results and every score are in {folder.path}.")
    return results


def in_chunks(examples: Iterable[Example]) -> Iterator[list[Example]]:
    chunk, texts = [], 0
    for example in examples:
        chunk.append(example)
        if (texts := texts + len(example.completions)) >= _TEXTS_AT_A_TIME:
            yield chunk
            chunk, texts = [], 0
    if chunk:
        yield chunk


async def score_chunk(
    scorer: Scorer, chunk: list[Example], save: Callable[[Example, dict[str, Outcome]], None]
) -> None:
    tasks = scorer.start(list(map(_arguments, chunk)))
    try:
        for example, task in zip(chunk, tasks, strict=True):
            save(example, await task)
    finally:
        for task in tasks:
            task.cancel()


def _arguments(example: Example) -> GroupArguments:
    return call_arguments(
        prompt=example.prompt,
        completions=example.completions,
        ids=example.completion_ids,
        columns=example.columns,
        trainer_state=STATE,
        string_prompt=example.string_prompt if isinstance(example, StoredGroup) else None,
        extras=example.extras if isinstance(example, StoredGroup) else (),
    )


def _row(example: Example, outcomes: Mapping[str, Outcome], roles: _Roles) -> Row:
    places = range(len(example.completions))
    return {
        "id": example.id,
        "subset": example.subset,
        "form": example.form,
        "scores": [total(roles.measured, outcomes, place) for place in places],
        "truth": [total(roles.trusted, outcomes, place) for place in places] if roles.trusted else example.truth,
        "rewards": {name: outcome.scores for name, outcome in outcomes.items()},
        "failed": any(is_failure(score) for outcome in outcomes.values() for score in outcome.scores),
        "extras": [extras_of(outcomes, place) for place in places],
        "prompt": example.prompt,
        "completions": example.completions,
    }


def _results(rows: Iterator[Row], roles: _Roles) -> dict[str, Any]:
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
        raise RunError(f"No example has scores from {roles.name}{' and the trusted reward' * bool(roles.trusted)}.")
    comparisons = [
        {"first": first, "second": second, **rankings[first].less(rankings[second])}
        for first, second in combinations(rankings, 2)
    ]
    return {"reward": roles.name, **main, "others": figures, "comparisons": comparisons}
