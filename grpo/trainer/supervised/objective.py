"""The seam between the trainer of fixed data sets and what it trains."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from grpo.learner.learner import Learner
from grpo.models.source import ModelSource
from grpo.records import Prompt, Sample


@dataclass(frozen=True)
class TrainingExample:
    """What a batch is counted in: a conversation, or the ranked responses to a prompt. It must pickle."""

    samples: tuple[Sample, ...]
    prompt: Prompt  # as the data has it. Examples with the same prompt are held out together.
    details: Any = None  # what the objective's loss or evaluation needs beside the samples


class Objective(Protocol):
    """What a fixed data set is read as, and what is learned from it. Making one loads no weights."""

    algorithm: ClassVar[str]  # what `run.json` calls it
    model: ModelSource  # what the learner is to load
    max_length: int | None  # the most tokens in a sample, as the model has it. `data.max_length` may lower it.

    def __init__(self, config: Any) -> None:
        """Takes the settings of its command."""

    def read(self, path: str, split: str) -> Iterator[TrainingExample]:
        """The examples of a data set, one at a time. A bad row raises a `UserError` that names its place."""

    def batch(self, examples: Sequence[TrainingExample]) -> tuple[list[Sample], Callable[..., Any]]:
        """The samples of one update, and a loss for `Learner.forward_backward` whose sum is the batch's mean loss."""

    def evaluate(self, learner: Learner, examples: Iterable[TrainingExample]) -> dict[str, Any]:
        """The metrics of a held-out set, `loss` among them."""
