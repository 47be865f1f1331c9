"""Calls a reward function as TRL does, and turns whatever comes of it into an outcome."""

import asyncio
import inspect
import traceback
from collections.abc import Awaitable, Coroutine, Mapping
from functools import partial
from typing import Any

from grpo.rewards.functions import Reward, without_partial
from grpo.rewards.images import keywords_opened
from grpo.rewards.misreading import is_misreading, misreadings
from grpo.rewards.service import Arguments, CallOutcome

Called = CallOutcome | Coroutine[Any, Any, CallOutcome]  # the latter if the function is asynchronous


class Caller:
    """Calls one reward function, a group at a time. Only an interrupt is raised."""

    def __init__(self, reward: Reward) -> None:
        assert callable(reward.function)
        self._reward = reward
        self._function = reward.function
        self._fixed_keywords = _bound_names(reward.function) | _built_in_options(reward)
        self._watches_for_misreading = not reward.is_built_in

    def __call__(self, arguments: Arguments) -> Called:
        if not (self._watches_for_misreading and _has_strings(arguments)):
            return self._call(arguments)
        # A function that reads messages inside `try` would give its fallback score for the whole run, unnoticed.
        # Watching is slow, so only the first call with strings is watched.
        self._watches_for_misreading = False
        with misreadings() as raised:
            called = self._call(arguments)
        if raised and isinstance(called, CallOutcome) and len(set(called.scores)) == 1:
            called.wants_messages = True
        return called

    def _call(self, arguments: Arguments) -> Called:
        outcome = CallOutcome()
        offered = {
            **arguments,
            "completions": list(arguments["completions"]),  # they are counted afterwards
            "log_metric": lambda name, value: outcome.metrics.append((str(name), float(value))),
            "log_extra": lambda column, values: outcome.extras.setdefault(str(column), []).extend(values),
        }
        keywords = {
            name: value
            for name, value in offered.items()
            if name not in self._fixed_keywords and self._reward.accepts(name)
        }
        try:
            result = self._function(**(keywords_opened(keywords) | dict(self._reward.options)))
            if inspect.isawaitable(result):
                return _awaited(result, outcome, arguments)
            return _with_scores(result, outcome, arguments)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # such as SystemExit, or math-verify's timeout
            return _failure(error, arguments)


async def _awaited(result: Awaitable[Any], outcome: CallOutcome, arguments: Arguments) -> CallOutcome:
    task = asyncio.current_task()
    assert task
    try:
        return _with_scores(await result, outcome, arguments)
    except BaseException as error:
        if task.cancelling():  # by us; a CancelledError from within the function is its own failure
            raise
        return _failure(error, arguments)


def _bound_names(function: Any) -> set[str]:
    """The arguments that a `partial` has fixed, which a column of the same name must not replace."""
    function = inspect.unwrap(function, stop=lambda wrapper: isinstance(wrapper, partial))
    if not isinstance(function, partial):
        return set()
    by_position = list(inspect.signature(function.func).parameters)[: len(function.args)]
    return {*function.keywords, *by_position, *_bound_names(function.func)}


def _built_in_options(reward: Reward) -> set[str]:
    """The options of a built-in reward, which a column must not replace: `tags` is also a common name for a column."""
    if not reward.is_built_in:
        return set()
    defaults = getattr(without_partial(reward.function), "__kwdefaults__", None) or {}
    return {name for name, default in defaults.items() if default is not None}


def _with_scores(result: Any, outcome: CallOutcome, arguments: Arguments) -> CallOutcome:
    """`outcome` with the scores that the function returned, or a failure if there is not one for each completion."""
    count = len(arguments["completions"])
    if isinstance(result, str | Mapping) or not hasattr(result, "__len__") or len(result) != count:
        return CallOutcome(failure=f"it must return a list of {count} scores, and returned {result!r:.200}")
    outcome.scores = [None if score is None else float(score) for score in result]
    return outcome


def _failure(error: BaseException, arguments: Arguments) -> CallOutcome:
    return CallOutcome(
        failure=f"it raised:\n{''.join(traceback.format_exception(error)).rstrip()}",
        wants_messages=_has_strings(arguments) and is_misreading(error),
    )


def _has_strings(arguments: Arguments) -> bool:
    return any(isinstance(one, str) for one in arguments["completions"])
