"""What a run measures between two rows of metrics, and the line that the console shows of a row."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpo.buffer.ring import Ring
from grpo.control.envs import EnvStep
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


class EpisodeTotals(NamedTuple):
    """An episode that has ended."""

    total_reward: float
    length: float


@dataclass
class Window:
    """One rank's figures since the last row."""

    sums: dict[str, Any] = field(default_factory=lambda: defaultdict(float))
    counts: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    episodes: list[EpisodeTotals] = field(default_factory=list)
    staleness: int = 0

    def add(self, name: str, total: float | Tensor, count: int = 1) -> None:
        self.sums[name] = self.sums[name] + total  # not in place, since a sum may move from the host to a GPU
        self.counts[name] += count


class Meter:
    """Counts one rank's steps into a `Window`, which keeps the last `episodes`. Only `take` waits for the device."""

    def __init__(self, num_envs: int, episodes: int, device: torch.device) -> None:
        self._window = Window()
        self._outcomes: list[Outcome] = []
        self._running = torch.zeros(num_envs, 2, device=device)  # each episode's return and length so far
        self._ended = Ring(max(episodes, num_envs), 2, device)

    def count(self, step: EnvStep, version: int, losses: Mapping[str, Tensor], times: Mapping[str, float]) -> None:
        """Counts an iteration: its step, what its update returned, and its seconds. `version` is the learner's."""
        window = self._window
        running = self._running
        if step.new_envs:
            running[list(step.new_envs)] = 0
        running[:, 0] += step.transitions["rewards"].to(running.device)
        running[:, 1] += 1
        dones = step.transitions["dones"].to(running.device)
        self._ended.append(running, dones)
        running.masked_fill_(dones[:, None], 0)
        self._outcomes += step.outcomes
        for name, values in step.logged:
            window.add(name, values.sum(), len(values))
        for name, value in losses.items():
            window.add(f"Policy/{name}" if name in ("alpha", "entropy") else f"Loss/{name}", value)
        for name, seconds in times.items():
            window.add(f"Perf/{name}", seconds)
        window.staleness = max(window.staleness, version - step.version)

    def count_wait(self, seconds: float) -> None:
        """Counts as learning the time that the device took to catch up with the host."""
        self._window.add("Perf/learning_time", seconds, count=0)

    def take(self, _share: None = None) -> Window:
        """Closes the window, and starts another."""
        window = self._window
        self._window = Window()
        window.episodes = [EpisodeTotals(*episode) for episode in self._ended.drain().tolist()]
        window.sums = {name: float(total) for name, total in window.sums.items()}
        return window

    def take_outcomes(self, _share: None = None) -> list[Outcome]:
        """The curriculum's outcomes since the last call."""
        outcomes = self._outcomes
        self._outcomes = []
        return outcomes


def means(windows: Sequence[Window]) -> dict[str, float]:
    """The mean of each figure over all the windows."""
    whole = Window()
    for window in windows:
        for name, total in window.sums.items():
            whole.add(name, total, window.counts[name])
    return {name: total / whole.counts[name] for name, total in whole.sums.items() if whole.counts[name]}


def episode_means(episodes: Sequence[EpisodeTotals]) -> dict[str, float]:
    if not episodes:
        return {}
    return {
        "Train/mean_reward": fmean(episode.total_reward for episode in episodes),
        "Train/mean_episode_length": fmean(episode.length for episode in episodes),
    }


def show(bar: StepBar, row: Mapping[str, Any]) -> None:
    speed = row.get("Perf/total_fps")
    bar.show(row["step"], figures(row, _LINE), seconds_per_step=1 / speed if speed else None)
