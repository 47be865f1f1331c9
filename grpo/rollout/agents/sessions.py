"""The other side of an episode: what replies to the policy's turns."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol

from grpo.records import Ids, Image, Message, Prompt
from grpo.rollout.agents.interface import Attempt
from grpo.rollout.agents.template import Template


class Step(NamedTuple):
    """What came of one turn of the policy's."""

    turn: Message  # that turn, as a message
    replies: list[Message]  # none if the episode is over
    reward: float = 0.0
    call_failures: Sequence[bool] = ()  # for each tool call, whether it failed


class Opening(NamedTuple):
    """The prompt with which an episode begins."""

    prompt: Prompt
    ids: Ids
    images: tuple[Image, ...]
    tokens_spent: int = 0  # of `rollout.max_completion_length`


async def _as_summed(summed: float) -> float | None:
    return summed


class Session(NamedTuple):
    """The other side of one episode."""

    template: Template
    opening: Opening
    step: Callable[[Sequence[int]], Awaitable[Step]]  # takes the ids of the policy's turn
    stop_ids: frozenset[int] = frozenset()  # that end a turn, beside the run's
    final_reward: Callable[[float], Awaitable[float | None]] = _as_summed  # takes the sum of the steps' rewards
    environment: Any = None  # for rewards. It stays as the episode left it until `Attempt.until_scored` closes.


class Responder(Protocol):
    """Opens a session for each episode. One responder can be built on another, as tools are on an environment."""

    def session(self, attempt: Attempt) -> AbstractAsyncContextManager[Session]:
        """It and the session's calls may raise `EnvironmentCrashed`."""

    def close(self) -> None: ...


class EnvironmentCrashed(Exception):
    """The other side of an episode failed, which is no fault of the policy's."""
