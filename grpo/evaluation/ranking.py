"""The figures of `grpo eval-reward`: how well one reward's scores agree with the truth, added up a row at a time.

The truth is a number for each response: a preference data set's label, or a trusted reward's score.
"""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from grpo.buffer.advantages import group_advantages
from grpo.data.rows import Row
from grpo.evaluation.rewardbench import RewardBench2, rewardbench_sections
from grpo.evaluation.statistics import best_of_n, doublings, mean_and_interval, share_interval
from grpo.rewards.text import as_text

_WORST_MISTAKES = 10
_EXCERPT_CHARACTERS = 1000
_CONFIDENCE_BINS = 5  # from 0.5 to 1
_ROUNDING = 1e-9  # the advantage of a reward that equals its group's mean


class Ranking:
    """All the figures of one score, which is the weighted sum of the rewards named in `rewards`."""

    def __init__(self, rewards: Sequence[str]) -> None:
        self.has_scores = False
        self._truncation_keys = [f"{name}/truncated" for name in rewards]
        self._counts = Counter[str]()
        self._counts_by_subset = defaultdict[str, Counter[str]](Counter)
        self._wins = array("b")  # 1 or 0, for each row that has a preference
        self._mistakes: list[dict[str, Any]] = []
        self._pairs = _PairFigures()
        self._groups = _GroupFigures()
        self._rewardbench2 = RewardBench2()

    def add(self, row: Row, given: Sequence[float | None]) -> None:
        """Takes a row of `scores.jsonl`, and the score that was given to each of its responses."""
        known = [index for index, truth in enumerate(row["truth"]) if truth is not None]
        scored = [index for index in known if given[index] is not None]
        scores = np.array([given[index] for index in scored], np.float64)
        truth = np.array([row["truth"][index] for index in scored], np.float64)
        texts = [as_text(row["completions"][index]) for index in scored]
        if scored:
            self.has_scores = True
        self._pairs.add(scores, truth, lengths=[len(text) for text in texts])
        if row["form"] in ("scores", "group"):
            self._groups.add(scores.tolist(), truth.tolist())
        elif row["form"] == "lists":
            self._rewardbench2.add(row, given)

        if len({row["truth"][index] for index in known}) < 2:
            outcome = "no_preference"
        else:
            outcome = self._compare(row, texts, scores, truth) if scored == known else "failures"
            self._wins.append(outcome == "wins")
        counts = {outcome: 1, "truncations": sum(map(self._was_truncated, row["extras"]))}
        self._counts.update(counts)
        if row["subset"]:
            self._counts_by_subset[row["subset"]].update(counts)

    def figures(self) -> dict[str, Any]:
        subsets = {name: _accuracy(counts) for name, counts in self._counts_by_subset.items()}
        accuracies = {name: one["accuracy"] for name, one in subsets.items() if one["accuracy"] is not None}
        return {
            **_accuracy(self._counts),
            "subsets": subsets,
            "rewardbench": rewardbench_sections(accuracies),
            "rewardbench2": self._rewardbench2.scores(),
            **self._pairs.figures(),
            "groups": self._groups.figures(),
            "worst_mistakes": self._mistakes,
        }

    def difference_from(self, other: "Ranking") -> dict[str, Any]:
        """This accuracy less the other's, paired by example."""
        differences = np.subtract(self._wins, other._wins)
        mean, interval = mean_and_interval(differences)
        return {
            "difference": mean,
            "difference_interval": interval,
            "only_first_wins": int((differences > 0).sum()),
            "only_second_wins": int((differences < 0).sum()),
        }

    def _was_truncated(self, extras: Row) -> bool:
        return any(extras.get(key) is True for key in self._truncation_keys)

    def _compare(self, row: Row, texts: list[str], scores: np.ndarray, truth: np.ndarray) -> str:
        """Whether a row counts among the wins, the ties or the losses. A loss is noted as a mistake."""
        best = np.flatnonzero(truth == truth.max())
        rest = np.flatnonzero(truth != truth.max())
        # Each of a list of chosen responses must beat the rest. Of others that are equally good, one is enough.
        must_all_win = row["form"] == "lists"
        better = best[scores[best].argmin() if must_all_win else scores[best].argmax()]
        worse = rest[scores[rest].argmax()]
        margin = float(scores[better] - scores[worse])
        if margin > 0:
            return "wins"
        if margin < 0:
            self._note_mistake(row, margin, better=texts[better], worse=texts[worse])
            return "losses"
        return "ties"

    def _note_mistake(self, row: Row, margin: float, better: str, worse: str) -> None:
        self._mistakes.append(
            {
                "id": row["id"],
                "subset": row["subset"],
                "margin": margin,
                "prompt": as_text(row["prompt"])[:_EXCERPT_CHARACTERS],
                "better": better[:_EXCERPT_CHARACTERS],
                "worse": worse[:_EXCERPT_CHARACTERS],
            }
        )
        self._mistakes.sort(key=lambda mistake: mistake["margin"])
        del self._mistakes[_WORST_MISTAKES:]


def _accuracy(counts: Counter[str]) -> dict[str, Any]:
    outcomes = {name: counts[name] for name in ("wins", "ties", "losses", "failures")}
    examples = sum(outcomes.values())
    accuracy = _ratio(counts["wins"], examples)
    return {
        "accuracy": accuracy,
        "accuracy_interval": share_interval(accuracy or 0, examples),
        "examples": examples,
        **outcomes,
        "truncations": counts["truncations"],
        "no_preference": counts["no_preference"],
    }


class _PairFigures:
    """Length bias and calibration, over every pair of responses of which one is truly better."""

    def __init__(self) -> None:
        self._sums = defaultdict[str, float](float)
        # Sums over the pairs in each bin of confidence.
        self._pairs = np.zeros(_CONFIDENCE_BINS)
        self._confidence = np.zeros(_CONFIDENCE_BINS)
        self._credit = np.zeros(_CONFIDENCE_BINS)

    @np.errstate(all="ignore")  # a function may give scores whose squares overflow
    def add(self, scores: np.ndarray, truth: np.ndarray, lengths: Sequence[int]) -> None:
        better, worse = np.nonzero(np.greater.outer(truth, truth))
        characters = np.array(lengths, np.float64)
        margin = scores[better] - scores[worse]
        longer_by = characters[better] - characters[worse]
        terms = {
            "pairs": np.ones_like(margin),
            "right": margin > 0,
            "longer": longer_by > 0,
            "shorter": longer_by < 0,
            "longer_and_right": (longer_by > 0) & (margin > 0),
            "shorter_and_right": (longer_by < 0) & (margin > 0),
            "leaning": np.sign(margin) * np.sign(longer_by),  # 1 if the longer scored higher, -1 if the shorter did
            "products": margin * longer_by,
            "margin_squares": margin**2,
            "length_squares": longer_by**2,
        }
        for name, values in terms.items():
            self._sums[name] += float(values.sum())

        confidence = 1 / (1 + np.exp(-np.abs(margin)))  # Bradley-Terry
        credit = (np.sign(margin) + 1) / 2  # 1 if right, 0 if wrong, and a half for a tie
        bins = np.minimum((confidence - 0.5) * 2 * _CONFIDENCE_BINS, _CONFIDENCE_BINS - 1).astype(int)
        self._pairs += np.bincount(bins, minlength=_CONFIDENCE_BINS)
        self._confidence += np.bincount(bins, weights=confidence, minlength=_CONFIDENCE_BINS)
        self._credit += np.bincount(bins, weights=credit, minlength=_CONFIDENCE_BINS)

    def figures(self) -> dict[str, Any]:
        sums = self._sums
        unequal = sums["longer"] + sums["shorter"]
        bins = [
            {"pairs": int(pairs), "confidence": float(confidence / pairs), "accuracy": float(credit / pairs)}
            for pairs, confidence, credit in zip(self._pairs, self._confidence, self._credit, strict=True)
            if pairs
        ]
        miscalibration = float(np.abs(self._confidence - self._credit).sum())
        return {
            "pairwise_accuracy": _ratio(sums["right"], sums["pairs"]),
            "length_bias": {
                "reward_prefers_longer": _ratio((unequal + sums["leaning"]) / 2, unequal),
                "truth_prefers_longer": _ratio(sums["longer"], unequal),
                "accuracy_if_better_is_longer": _ratio(sums["longer_and_right"], sums["longer"]),
                "accuracy_if_better_is_shorter": _ratio(sums["shorter_and_right"], sums["shorter"]),
                "correlation": _ratio(sums["products"], math.sqrt(sums["margin_squares"] * sums["length_squares"])),
            },
            "calibration": {"error": _ratio(miscalibration, sums["pairs"]), "bins": bins},
        }


class _GroupFigures:
    """A reward as GRPO sees it: by the advantages that it gives within a group, against those of the truth."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._sizes = Counter[int]()
        # For each group, its advantages that have the wrong sign, and those that have a sign by the truth.
        self._wrong_signs = array("i")
        self._true_signs = array("i")
        # By (a group's size, n): the true score of each such group's best of n, by the reward and ideally.
        self._picked: dict[tuple[int, int], array[float]] = defaultdict(lambda: array("d"))
        self._ideal: dict[tuple[int, int], array[float]] = defaultdict(lambda: array("d"))

    def add(self, scores: list[float], truth: list[float]) -> None:
        size = len(scores)
        if size < 2:  # training drops such a group
            self._counts["dropped"] += 1
            return
        self._sizes[size] += 1
        signs = _signs_of_advantages(scores)
        true_signs = _signs_of_advantages(truth)
        is_flat = not signs.any()
        is_truly_flat = not true_signs.any()
        self._counts.update(flat=is_flat, truth_flat=is_truly_flat, noise=is_truly_flat and not is_flat)
        self._wrong_signs.append(int((signs * true_signs < 0).sum()))
        self._true_signs.append(int(np.count_nonzero(true_signs)))
        for n in doublings(size):
            self._picked[size, n].append(best_of_n(scores, truth, n))
            self._ideal[size, n].append(best_of_n(truth, truth, n))

    def figures(self) -> dict[str, Any] | None:
        groups = len(self._wrong_signs)
        if not groups:
            return None
        wrong, interval = mean_and_interval(self._wrong_signs, counts=self._true_signs)
        return {
            "groups": groups,
            "dropped": self._counts["dropped"],
            "wrong_sign": wrong,
            "wrong_sign_interval": np.clip(interval, 0, 1).tolist() if interval else None,
            "flat": self._counts["flat"] / groups,
            "truth_flat": self._counts["truth_flat"] / groups,
            "noise": self._counts["noise"] / groups,
            "best_of_n": [self._best_of(n) for n in doublings(max(self._sizes))],
        }

    def _best_of(self, n: int) -> dict[str, Any]:
        """One point of the best-of-n curve. A group smaller than n gives all that it has, or the curve would bend."""
        picked = array("d")
        ideal = array("d")
        for size in self._sizes:
            picked += self._picked[size, min(n, size)]
            ideal += self._ideal[size, min(n, size)]
        mean, interval = mean_and_interval(picked)
        return {"n": n, "truth": mean, "truth_interval": interval, "ideal": float(np.mean(ideal))}


def _signs_of_advantages(rewards: list[float]) -> np.ndarray:
    advantages = np.array(group_advantages(rewards))
    return np.where(np.abs(advantages) <= _ROUNDING, 0, np.sign(advantages))


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
