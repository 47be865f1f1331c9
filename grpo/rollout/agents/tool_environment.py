"""Environments in TRL's form: objects with `reset`, perhaps `get_reward`, and other methods that are tools."""

import asyncio
import copy
import inspect
import math
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

from grpo.data.rows import empty_prompt
from grpo.envs.config import EpisodesConfig
from grpo.records import Task
from grpo.rewards.images import columns_with_images, opened, prompt_with_images
from grpo.rollout.agents.env_runners import crash_with_traceback
from grpo.rollout.agents.images import holds_image, with_images_copied
from grpo.rollout.agents.interface import AgentContext, Attempt
from grpo.rollout.agents.observations import ObservationEncoder
from grpo.rollout.agents.sessions import EnvironmentCrashed, Session, Step
from grpo.rollout.agents.template import Template, assistant_message
from grpo.rollout.agents.tool_calls import Schemas, ToolCall
from grpo.rollout.agents.tool_process import ToolResult
from grpo.rollout.agents.tool_runner import ToolRunner
from grpo.rollout.agents.tools import ToolTurns
from grpo.runtime.console import warn
from grpo.runtime.event_loop import on_users_loop
from grpo.runtime.user_code import reported_if_longer

KIND_COLUMN = "environment"  # where a run has several kinds, it names each row's


@dataclass(frozen=True)
class EnvironmentKind:
    """One factory's environments. Pickled, it leaves behind those that it has made."""

    factory: Callable[[], Any]
    schemas: Schemas  # of the run's tools, and then of its methods
    idle: list[Any] = field(default_factory=list)

    def __reduce__(self) -> tuple[Any, ...]:
        return EnvironmentKind, (self.factory, self.schemas)


def tool_methods(environment: Any) -> dict[str, Callable[..., Any]]:
    """The methods that the policy may call, by the names in their schemas. No property is evaluated."""
    names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
    public = [name for name in names if not name.startswith("_") and name not in ("reset", "get_reward")]
    methods = [getattr(environment, name) for name in public]
    return {method.__name__: method for method in methods}


def kind_of(row: Mapping[str, Any], kinds: Mapping[str | None, Any]) -> Any:
    """The key in `kinds` that a row asks for. A run's only factory is under None."""
    return None if None in kinds else row.get(KIND_COLUMN)


class ToolEnvironments:
    """A `Responder` that gives each episode an object of its own, whose methods answer the policy's calls.

    An object is used again once its group has been scored, unless its episode crashed. Its plain methods run one at a
    time on the thread where rewards read it, and its `async` ones on the loop for users' coroutines.
    """

    def __init__(
        self,
        context: AgentContext,
        config: EpisodesConfig,
        kinds: Mapping[str | None, EnvironmentKind],
        runner: ToolRunner,
        observations: ObservationEncoder,
        template_variables: Mapping[str, Any],
        max_prompt_length: int | None,
    ) -> None:
        self._on_thread = context.on_thread
        self._config = config
        self._kinds = kinds
        self._runner = runner
        self._observations = observations
        self._max_prompt_length = max_prompt_length
        self._templates = {
            name: Template(context.tokenizer, context.stop_ids, kind.schemas, template_variables)
            for name, kind in kinds.items()
        }
        self._has_reported_overrun = False

    @asynccontextmanager
    async def session(self, attempt: Attempt) -> AsyncIterator[Session]:
        name = kind_of(attempt.task.columns, self._kinds)
        kind = self._kinds[name]
        template = self._templates[name]
        environment = kind.idle.pop() if kind.idle else await self._call(kind.factory)

        observation = await self._call(partial(_reset, environment, attempt.task, has_kind=name is not None))
        opening = await self._observations.opening(template, attempt.task, _first_observation(observation), gap="")
        if opening.prompt == empty_prompt():
            raise EnvironmentCrashed(
                "its row has no prompt and reset gave no text, so the policy would be told nothing. "
                "Name the column with the prompts in data.prompt_column, or return the task from reset."
            )
        if self._max_prompt_length and len(opening.ids) > self._max_prompt_length:
            raise EnvironmentCrashed(
                f"with what reset gave, its prompt has {len(opening.ids)} tokens, and may have "
                f"{self._max_prompt_length}. Raise data.max_prompt_length, or lower rollout.max_completion_length."
            )
        yield Session(
            template=template,
            opening=opening,
            step=self._steps(template, environment) if kind.schemas else partial(_only_turn, template),
            stop_ids=template.stop_ids,
            final_reward=partial(self._own_reward, environment),
            environment=environment,
        )
        attempt.until_scored.callback(kind.idle.append, environment)

    def close(self) -> None:
        self._runner.close()

    def _steps(self, template: Template, environment: Any) -> Callable[[Sequence[int]], Any]:
        """One episode's `Session.step`. As in TRL, the calls of the last turn allowed do not change the environment."""
        methods = tool_methods(environment)
        call_tool = self._runner.for_episode(methods)

        async def call(one: ToolCall) -> ToolResult:
            result = await call_tool(one)
            if one.name not in methods or holds_image(result.value):
                return result
            return result._replace(value=_as_text(result.value))

        turns = ToolTurns(template, call)
        numbers = count(1)

        async def step(ids: Sequence[int]) -> Step:
            if next(numbers) == self._config.max_turns:
                return await turns.step_without_calling(ids)
            return await turns.step(ids)

        return step

    async def _own_reward(self, environment: Any, _summed: float) -> float | None:
        if not hasattr(type(environment), "get_reward"):
            return None
        reward = await self._call(environment.get_reward)
        if reward is None:
            return None
        try:
            if math.isfinite(reward):
                return float(reward)
        except (TypeError, ValueError):
            pass
        raise EnvironmentCrashed(f"get_reward must give a finite number or None, and gave {reward!r:.200}")

    async def _call(self, work: Callable[[], Any]) -> Any:
        """Calls the user's code, plain or `async`. Whatever goes wrong is raised as `EnvironmentCrashed`."""

        def timed() -> Any:
            with reported_if_longer(self._config.timeout, self._report_overrun):
                return with_images_copied(work())

        clock = asyncio.timeout(None)
        try:
            result = await self._on_thread(timed)
            if not inspect.isawaitable(result):
                return result
            async with asyncio.timeout(self._config.timeout) as clock:
                return await on_users_loop(_awaited(result))
        except Exception:
            if clock.expired():
                raise EnvironmentCrashed(f"it took more than episodes.timeout = {self._config.timeout:g} s") from None
            raise crash_with_traceback() from None

    def _report_overrun(self) -> None:
        if not self._has_reported_overrun:
            self._has_reported_overrun = True
            warn(
                f"The environment has taken more than episodes.timeout = {self._config.timeout:g} s. "
                "Only an `async` method can be stopped, so the run waits for it."
            )


async def _awaited(result: Any) -> Any:
    try:
        return with_images_copied(await result)
    except SystemExit as exit:  # which would end the loop
        raise RuntimeError(f"it called exit({exit.code!r})") from exit


async def _only_turn(template: Template, ids: Sequence[int]) -> Step:
    return Step(assistant_message(template.words(ids), calls=[]), replies=[])


def _reset(environment: Any, task: Task, has_kind: bool) -> Any:
    """Calls `reset` with a copy of the task's row, or of the cells that it has parameters for."""
    cells = columns_with_images(task.columns, task.images)
    row = {name: opened(copy.deepcopy(cell)) for name, cell in cells.items()}
    row["prompt"] = prompt_with_images(row["prompt"], opened(list(task.images)))
    if has_kind:
        del row[KIND_COLUMN]
    parameters = inspect.signature(environment.reset).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        row = {name: cell for name, cell in row.items() if name in parameters}
    return environment.reset(**row)


def _first_observation(observation: Any) -> Any:
    if observation is None or holds_image(observation):
        return observation
    if isinstance(observation, str) or _are_text_parts(observation):
        return _as_text(observation)
    raise EnvironmentCrashed(f"reset must give text, images or None, and gave {observation!r:.200}")


def _as_text(value: Any) -> str:
    """What a method returned, as the policy reads it under TRL: its `str`, or the text in a list of content parts."""
    return "".join(part["text"] for part in value) if _are_text_parts(value) else str(value)


def _are_text_parts(value: Any) -> bool:
    def is_text(part: Any) -> bool:
        return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)

    return isinstance(value, list) and bool(value) and all(map(is_text, value))
