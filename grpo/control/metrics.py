"""What a run measures between two rows of metrics, and the line that the console shows of a row."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from grpo.control.envs import Step
from grpo.curriculum.stream import Outcome
from grpo.runtime.progress import StepBar, figures

_LINE = {
    "Perf/total_fps": "{:.0f} steps/s",
    "Loss/critic": "critic loss {:.3g}",
    "Loss/actor": "actor loss {:.3g}",
    "Policy/alpha": "alpha {:.3g}",
    "Train/mean_reward": "return {:.1f}",
    "Train/mean_episode_length": "length {:.0f}",
    "eval/return": "eval return {:.1f}",
}


@dataclass
class Window:
    """One rank's figures since the last row."""

    sums: dict[str, Any] = field(default_factory=lambda: defaultdict(float))
    counts: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    episodes: list[list[float]] = field(default_factory=list)  # the return and length of each that ended
    staleness: int = 0

    def add(self, name: str, total: float | Tensor, count: int = 1) -> None:
        self.sums[name] += total
        self.counts[name] += count


class Meter:
    def __init__(self, num_envs: int, device: torch.device) -> None:
        self._window, self._outcomes = Window(), list[Outcome]()
        self._running = torch.zeros(num_envs, 2, device=device)  # each episode's return and length so far

    def count(self, step: Step, version: int, updated: Mapping[str, float], times: Mapping[str, float]) -> None:
        window, running = self._window, self._running
        running[:, 0] += step.transitions["rewards"].to(running.device)
        running[:, 1] += 1
        if (dones := step.transitions["dones"].to(running.device)).any():
            window.episodes += running[dones].tolist()
            running[dones] = 0
        self._outcomes += step.outcomes
        for name, values in step.logged:
            window.add(name, values.sum(), len(values))
        for name, value in updated.items():
            window.add(f"Policy/{name}" if name in ("alpha", "entropy") else f"Loss/{name}", value)
        for name, seconds in times.items():
            window.add(f"Perf/{name}", seconds)
        window.staleness = max(window.staleness, version - step.version)

    def take(self, _share: None = None) -> Window:
        window, self._window = self._window, Window()
        window.sums = {name: float(total) for name, total in window.sums.items()}
        return window

    def take_outcomes(self, _share: None = None) -> list[Outcome]:
        outcomes, self._outcomes = self._outcomes, []
        return outcomes


def means(windows: Sequence[Window]) -> dict[str, float]:
    whole = Window()
    for window in windows:
        for name, total in window.sums.items():
            whole.add(name, total, window.counts[name])
    return {name: total / whole.counts[name] for name, total in whole.sums.items() if whole.counts[name]}


def episode_means(episodes: Sequence[Sequence[float]]) -> dict[str, float]:
    names = "Train/mean_reward", "Train/mean_episode_length"
    return dict(zip(names, map(fmean, zip(*episodes, strict=True)), strict=False))


def show(bar: StepBar, row: Mapping[str, Any]) -> None:
    speed = row.get("Perf/total_fps")
    bar.show(row["step"], figures(row, _LINE), speed and 1 / speed)
