"""A reward as GRPO sees it: by the advantages that it gives within a group, against those of the truth."""

from array import array
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from grpo.buffer.advantages import group_advantages
from grpo.evaluation.statistics import best_of_n, doublings, mean_and_interval

_ROUNDING = 1e-9  # the advantage of a reward that equals its group's mean


class Groups:
    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._wrong, self._signed = array("i"), array("i")
        # By the group's size; for each group and each n: the true score of the reward's pick, then of the ideal one.
        self._best: dict[int, array[float]] = defaultdict(lambda: array("d"))

    def add(self, scores: list[float], truth: list[float]) -> None:
        if len(scores) < 2:  # training drops such a group
            self._counts["dropped"] += 1
            return
        ours, theirs = _signs(scores), _signs(truth)
        is_flat, truth_is_flat = not ours.any(), not theirs.any()
        self._counts.update(flat=is_flat, truth_flat=truth_is_flat, noise=truth_is_flat and not is_flat)
        self._wrong.append(int((ours * theirs < 0).sum()))
        self._signed.append(int(np.count_nonzero(theirs)))
        for n in doublings(len(scores)):
            self._best[len(scores)].extend([best_of_n(scores, truth, n), best_of_n(truth, truth, n)])

    def figures(self) -> dict[str, Any] | None:
        if not (groups := len(self._wrong)):
            return None
        wrong, interval = mean_and_interval(self._wrong, self._signed)
        return {
            "groups": groups,
            "dropped": self._counts["dropped"],
            "wrong_sign": wrong,
            "wrong_sign_interval": interval and np.clip(interval, 0, 1).tolist(),
            "flat": self._counts["flat"] / groups,
            "truth_flat": self._counts["truth_flat"] / groups,
            "noise": self._counts["noise"] / groups,
            "best_of_n": [self._best_of(n) for n in doublings(max(self._best))],
        }

    def _best_of(self, n: int) -> dict[str, Any]:
        """A smaller group gives all that it has. Leaving it out would bend the curve."""
        picks = (
            np.reshape(values, (-1, len(doublings(size)), 2))[:, doublings(size).index(min(n, size))]
            for size, values in self._best.items()
        )
        picked, ideal = np.concatenate(list(picks)).T
        mean, interval = mean_and_interval(picked)
        return {"n": n, "truth": mean, "truth_interval": interval, "ideal": ideal.mean().item()}


def _signs(rewards: list[float]) -> np.ndarray:
    advantages = np.array(group_advantages(rewards))
    return np.sign(advantages) * (np.abs(advantages) > _ROUNDING)
