"""What a call of a reward takes and gives, and the interface of the rewards that are not functions."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Arguments = Mapping[str, Any]  # the keywords of a call over one group


@dataclass
class CallOutcome:
    """What one reward gave for one group. A `failure` is the cause of its NaN scores, or of there being none."""

    scores: list[float | None] = field(default_factory=list)
    metrics: list[tuple[str, float]] = field(default_factory=list)  # from `log_metric`
    extras: dict[str, list[Any]] = field(default_factory=dict)  # from `log_extra`
    failure: str | None = None
    wants_messages: bool = False  # it read a string as messages, and either failed or hid the error


class Service(ABC):
    """A reward that holds a model or connections: a classifier or a judge.

    It runs in the scorer's process, under limits of its own. Making one checks its settings. Until it is opened it is
    small, and can be sent to a Ray worker.
    """

    columns: Sequence[str] = ()  # those of the data that it reads
    model_name: str | None = None  # its Hub id or folder, or what its server calls it
    base_name: str | None = None  # that of the model under it, if it is an adapter
    is_batched = False  # whether it gains from getting many groups in one call

    @abstractmethod
    def open(self, name: str) -> None:
        """Loads what scoring needs. `name` is the reward's name in the logs."""

    @abstractmethod
    async def score(self, groups: Sequence[Arguments]) -> list[CallOutcome]:
        """An outcome for each group, in order."""

    def bytes_on(self, gpu: Any) -> int:
        """What it will hold on the GPU of this torch device, once it is open."""
        return 0

    def check_takes_images(self) -> None:  # noqa: B027
        """Raises a `UserError` if it would score a prompt with images as if it had none."""

    def close(self) -> None:  # noqa: B027
        """Frees what `open` took."""
