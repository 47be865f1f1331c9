"""The seam between the training loop and what it trains by: GRPO on rollouts, or an objective on a fixed data set."""

import re
from collections.abc import Callable, Mapping, Sized
from typing import Any, Protocol, TypeVar

Batch = TypeVar("Batch")
Evaluation = dict[str, dict[str, Any]]  # the metrics of each held-out set, by its name. A lone set's name is empty.


class Method(Protocol[Batch]):
    """What a run does in a step and in an evaluation. It lasts for one call of `train()`."""

    collection_metric: str  # under which the time of `collect` is logged

    @property
    def held_out(self) -> Mapping[str, Sized]:
        """The held-out sets, by name."""

    def start(self) -> Mapping[str, str]:
        """Starts what it needs, so that no step's time includes that. Returns the versions of what it started."""

    def collect(self) -> Batch:
        """The next step's batch. A signal may abandon it."""

    def learn(self, batch: Batch, before_update: Callable[[], None]) -> dict[str, float]:
        """Takes the weights one step on. Nothing changes until `before_update` is first called."""

    def record(self, batch: Batch, learned: dict[str, float]) -> dict[str, Any]:
        """Counts the batch as trained on, and writes its logs. Returns the step's metrics."""

    def count_tokens(self, batch: Batch) -> int:
        """For `tokens_per_second`."""

    def before_evaluation(self) -> float:
        """Returns the seconds of the next step's work that this did early."""

    def evaluate(self) -> Evaluation: ...

    def before_save(self) -> None:
        """Brings what a checkpoint will hold up to date."""


def logged_names(evaluation: Evaluation) -> dict[str, Any]:
    """The metrics as `metrics.jsonl` has them: `eval/METRIC`, or `eval/SET/METRIC`."""
    return _flat(evaluation, "eval", "/")


def log_prefix(name: str) -> str:
    """What the logged metrics of a held-out set begin with."""
    return f"eval/{name}/" if name else "eval/"


def sets_in(row: Mapping[str, Any], metric: str) -> list[str]:
    """The names of the held-out sets for which a logged row has this metric."""
    if f"eval/{metric}" in row:
        return [""]
    found = (re.fullmatch(f"eval/([^/]+)/{re.escape(metric)}", name) for name in row)
    return [match[1] for match in found if match]


def trl_names(evaluation: Evaluation, prefix: str = "eval") -> dict[str, Any]:
    """The metrics as TRL has them: `eval_METRIC`, or `eval_SET_METRIC`."""
    return _flat(evaluation, prefix, "_")


def _flat(evaluation: Evaluation, prefix: str, separator: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, metrics in evaluation.items():
        lead = f"{prefix}{separator}{name}" if name else prefix
        flat |= {f"{lead}{separator}{metric}": value for metric, value in metrics.items()}
    return flat
