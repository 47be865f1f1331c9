"""A reward of ours that holds a model or connections, and so runs in the scorer's process, under limits of its own."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Arguments = Mapping[str, Any]  # the keywords of a call over one group


@dataclass
class Outcome:
    """What one call over one group gave. A `failure` is the cause of its NaN scores, or of there being none."""

    scores: list[float | None] = field(default_factory=list)
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    failure: str | None = None
    wants_messages: bool = False  # it read a string as messages, and either failed or hid the error


class Service(ABC):
    """Made and checked early. Until it is opened it is small, and can be sent to a Ray worker."""

    columns: Sequence[str] = ()  # those of the data that it reads
    model_name: str | None = None  # its Hub id or folder, or what its server calls it
    is_batched = False  # whether it gains from getting many groups in one call

    @abstractmethod
    def open(self, name: str) -> None:
        """`name` is the reward's."""

    @abstractmethod
    async def score(self, groups: Sequence[Arguments]) -> list[Outcome]: ...

    def close(self) -> None:  # noqa: B027
        """Frees what `open` took."""
