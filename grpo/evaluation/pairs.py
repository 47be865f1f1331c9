"""Length bias and calibration, over every pair of responses of which one is better."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

_BINS = 5  # of confidence, from 0.5 to 1


class Pairs:
    def __init__(self) -> None:
        self._sums = defaultdict[str, float](float)
        self._bins = np.zeros((3, _BINS))  # pairs, and their sums of confidence and of being right

    @np.errstate(all="ignore")  # a function may give scores whose squares overflow
    def add(self, scores: np.ndarray, truth: np.ndarray, lengths: Sequence[int]) -> None:
        is_better = np.greater.outer(truth, truth)
        margin, longer_by = (np.subtract.outer(one, one)[is_better] for one in (scores, np.array(lengths, np.float64)))
        terms = {
            "pairs": np.ones_like(margin),
            "right": margin > 0,
            "longer": longer_by > 0,
            "shorter": longer_by < 0,
            "longer_and_right": (longer_by > 0) & (margin > 0),
            "shorter_and_right": (longer_by < 0) & (margin > 0),
            "leaning": np.sign(margin) * np.sign(longer_by),
            "products": margin * longer_by,
            "margin_squares": margin**2,
            "length_squares": longer_by**2,
        }
        for name, values in terms.items():
            self._sums[name] += float(values.sum())
        confidence = 1 / (1 + np.exp(-np.abs(margin)))  # Bradley-Terry
        bins = np.minimum((confidence - 0.5) * 2 * _BINS, _BINS - 1).astype(int)
        self._bins += [np.bincount(bins, weights, _BINS) for weights in (None, confidence, (np.sign(margin) + 1) / 2)]

    def figures(self) -> dict[str, Any]:
        sums, (pairs, confidence, right) = self._sums, self._bins
        unequal = sums["longer"] + sums["shorter"]
        bins = [
            {"pairs": int(count), "confidence": float(stated / count), "accuracy": float(found / count)}
            for count, stated, found in zip(pairs, confidence, right, strict=True)
            if count
        ]
        return {
            "pairwise_accuracy": _ratio(sums["right"], sums["pairs"]),
            "length_bias": {
                "reward_prefers_longer": _ratio((unequal + sums["leaning"]) / 2, unequal),
                "truth_prefers_longer": _ratio(sums["longer"], unequal),
                "accuracy_if_better_is_longer": _ratio(sums["longer_and_right"], sums["longer"]),
                "accuracy_if_better_is_shorter": _ratio(sums["shorter_and_right"], sums["shorter"]),
                "correlation": _ratio(sums["products"], math.sqrt(sums["margin_squares"] * sums["length_squares"])),
            },
            "calibration": {"error": _ratio(float(np.abs(confidence - right).sum()), sums["pairs"]), "bins": bins},
        }


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
