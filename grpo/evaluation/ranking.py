"""How one reward ranked the examples, added up a row at a time."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from grpo.data.rows import Row
from grpo.evaluation.groups import Groups
from grpo.evaluation.pairs import Pairs
from grpo.evaluation.rewardbench import RewardBench2, rewardbench_sections
from grpo.evaluation.statistics import mean_and_interval, share_interval
from grpo.rewards.text import as_text

_WORST_MISTAKES = 10
_EXCERPT = 1000


class Ranking:
    """`rewards` are the names of those that make up the score."""

    def __init__(self, rewards: Sequence[str]) -> None:
        self._truncation_keys = [f"{name}/truncated" for name in rewards]
        self._all, self._subsets = Counter[str](), defaultdict[str, Counter[str]](Counter)
        self._wins = array("b")  # for each row that has a preference
        self._pairs, self._groups, self._second_bench = Pairs(), Groups(), RewardBench2()
        self._mistakes: list[dict[str, Any]] = []
        self.has_scores = False

    def add(self, row: Row, scores: Sequence[float | None]) -> None:
        known = [place for place, truth in enumerate(row["truth"]) if truth is not None]
        scored = [place for place in known if scores[place] is not None]
        values, truth = (np.array([given[place] for place in scored], np.float64) for given in (scores, row["truth"]))
        self.has_scores |= bool(scored)
        self._pairs.add(values, truth, [len(as_text(row["completions"][place])) for place in scored])
        if row["form"] in ("scores", "group"):
            self._groups.add(values.tolist(), truth.tolist())
        elif row["form"] == "lists":
            self._second_bench.add(row, scores)
        if len({row["truth"][place] for place in known}) < 2:
            outcome = "no_preference"
        else:
            outcome = "failures" if scored != known else self._compare(row, scored, values, truth == truth.max())
            self._wins.append(outcome == "wins")
        cut = sum(any(extras.get(key) is True for key in self._truncation_keys) for extras in row["extras"])
        for counts in [self._all, self._subsets[row["subset"]]] if row["subset"] else [self._all]:
            counts.update({outcome: 1, "truncations": cut})

    def figures(self) -> dict[str, Any]:
        subsets = {name: _accuracy(counts) for name, counts in self._subsets.items()}
        accuracies = {name: one["accuracy"] for name, one in subsets.items() if one["accuracy"] is not None}
        return {
            **_accuracy(self._all),
            "subsets": subsets,
            "rewardbench": rewardbench_sections(accuracies),
            "rewardbench2": self._second_bench.scores(),
            **self._pairs.figures(),
            "groups": self._groups.figures(),
            "worst_mistakes": self._mistakes,
        }

    def less(self, other: "Ranking") -> dict[str, Any]:
        """The difference in accuracy, paired by example."""
        differences = np.subtract(self._wins, other._wins)
        mean, interval = mean_and_interval(differences)
        only = {"only_first_wins": int((differences > 0).sum()), "only_second_wins": int((differences < 0).sum())}
        return {"difference": mean, "difference_interval": interval, **only}

    def _compare(self, row: Row, places: list[int], values: np.ndarray, is_best: np.ndarray) -> str:
        """Each chosen response must beat the rest. Of scored candidates that are equally good, one is enough."""
        best, rest = np.flatnonzero(is_best), np.flatnonzero(~is_best)
        better = best[values[best].argmin() if row["form"] == "lists" else values[best].argmax()]
        worse = rest[values[rest].argmax()]
        if (margin := float(values[better] - values[worse])) < 0:
            texts = row["prompt"], row["completions"][places[better]], row["completions"][places[worse]]
            excerpts = zip(("prompt", "better", "worse"), (as_text(text)[:_EXCERPT] for text in texts), strict=True)
            self._mistakes.append({"id": row["id"], "subset": row["subset"], "margin": margin, **dict(excerpts)})
            self._mistakes = sorted(self._mistakes, key=lambda mistake: mistake["margin"])[:_WORST_MISTAKES]
        return "wins" if margin > 0 else "losses" if margin < 0 else "ties"


def _accuracy(counts: Counter[str]) -> dict[str, Any]:
    outcomes = {name: counts[name] for name in ("wins", "ties", "losses", "failures")}
    rows = sum(outcomes.values())
    accuracy = counts["wins"] / rows if rows else None
    return {
        "accuracy": accuracy,
        "accuracy_interval": share_interval(accuracy or 0, rows),
        "examples": rows,
        **outcomes,
        "truncations": counts["truncations"],
        "no_preference": counts["no_preference"],
    }
