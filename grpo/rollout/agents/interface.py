"""What a rollout worker needs from an agent: given a task and an engine, one trajectory."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from grpo.records import Task, Trajectory
from grpo.rollout.engines.interface import NOTHING, Engine, Generation, Request, SamplingParams
from grpo.runtime.event_loop import OnThread, on_calling_thread


@dataclass(frozen=True)
class Attempt:
    """What an agent is given to make one trajectory of a group.

    A draft is the part of a response that is written so far. Checkpoints hold drafts, and so does the trainer when a
    Ray worker is lost. An agent that cannot go on from one, since it has other state too, ignores `draft` and
    `save_draft`, and so starts again.
    """

    engine: Engine
    task: Task
    sampling: SamplingParams
    seed: int
    group: int  # for `Request.group`
    group_seed: int  # the same for every attempt of the group
    draft: Generation
    save_draft: Callable[[Generation], None]
    until_scored: AsyncExitStack = field(default_factory=AsyncExitStack)  # closed once rewards have read the group


@dataclass(frozen=True)
class Failure:
    """Why an attempt broke down, through no fault of the policy's."""

    culprit: str  # as the subject of a sentence: "The environment"
    cause: str


@dataclass(frozen=True)
class AgentResult:
    """An attempt's trajectory, not yet scored. With a `failure` it is never scored."""

    trajectory: Trajectory
    metrics: Sequence[tuple[str, float]] = ()  # a step logs the mean of each name's values
    failure: Failure | None = None
    environment: Any = None  # for rewards alone: it is no part of the trajectory, which is stored


class Agent(Protocol):
    """Talks to an engine to make trajectories. One agent serves all of a worker's attempts, many at a time."""

    async def run(self, attempt: Attempt) -> AgentResult: ...

    def close(self) -> None:
        """Ends whatever it has started."""


@dataclass(frozen=True)
class AgentContext:
    """What an agent is told, when it is made, of the policy and of the place where it runs."""

    tokenizer: Any
    stop_ids: Collection[int]
    engine_is_local: bool  # that engine batches only the requests that arrive together
    processes: int | None  # `scoring.workers`: how many processes may run the user's functions
    has_calling_thread: bool = True  # whether `on_calling_thread` reaches the thread of `train()`; not on Ray
    on_thread: OnThread = on_calling_thread  # on Ray, the thread that stands in for it, where rewards run too


AgentFactory = Callable[[AgentContext], Agent]  # it must pickle, to reach a Ray worker


async def generate_to_end(
    engine: Engine,
    request: Request,
    draft: Generation = NOTHING,
    save_draft: Callable[[Generation], None] | None = None,
) -> Generation:
    """The whole response to a request, going on from `draft`.

    An engine aborts its requests when it takes new weights, or when a checkpoint wants their tokens. The request is
    then sent again with what it has so far, so one response can hold tokens of several versions.
    """
    while draft.finish_reason == "abort":
        rest = await engine.generate(replace(request, generated=tuple(draft.ids.tolist())))
        draft = draft.followed_by(rest)
        if save_draft:
            save_draft(draft)
    return draft
