"""Calls a reward function as TRL does, and turns whatever comes of it into an outcome."""

import asyncio
import inspect
import re
import traceback
from collections.abc import Awaitable, Coroutine, Mapping
from functools import partial
from typing import Any

from grpo.rewards.functions import Reward
from grpo.rewards.service import Arguments, Outcome

# What Python says to `text[0]["content"]` and `text[0].get("content")`, also where the text is empty.
_MISUSED_STRING = re.compile("string indices must be integers|string index out of range|'str' object has no attribute")


def call_function(reward: Reward, arguments: Arguments) -> Outcome | Coroutine[Any, Any, Outcome]:
    """Returns a coroutine if the function does. Only an interrupt is raised."""
    assert callable(reward.function)
    outcome = Outcome()
    bound = _bound_names(reward.function) | _built_in_options(reward)
    offered = {
        **arguments,
        "log_metric": lambda name, value: outcome.metrics.append((str(name), float(value))),
        "log_extra": lambda column, values: outcome.extras.setdefault(str(column), []).extend(values),
    }
    keywords = {name: value for name, value in offered.items() if name not in bound and reward.accepts(name)}
    try:
        result = reward.function(**{**keywords, **reward.options})
        if inspect.isawaitable(result):
            return _awaited(result, outcome, arguments)
        return _with_scores(result, outcome, arguments)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # such as SystemExit, or math-verify's timeout
        return _failure(error, arguments)


async def _awaited(result: Awaitable[Any], outcome: Outcome, arguments: Arguments) -> Outcome:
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
    """Such as `tag_count`'s `tags`, which is also a common name for a column."""
    defaults = getattr(getattr(reward.function, "func", reward.function), "__kwdefaults__", None) or {}
    return {name for name, default in defaults.items() if default is not None} if reward.is_built_in else set()


def _with_scores(result: Any, outcome: Outcome, arguments: Arguments) -> Outcome:
    count = len(arguments["completions"])
    if isinstance(result, str | Mapping) or not hasattr(result, "__len__") or len(result) != count:
        return Outcome(failure=f"it must return a list of {count} scores, and returned {result!r:.200}")
    outcome.scores = [None if score is None else float(score) for score in result]
    return outcome


def _failure(error: BaseException, arguments: Arguments) -> Outcome:
    got_strings = any(isinstance(one, str) for one in arguments["completions"])
    return Outcome(
        failure=f"it raised:\n{''.join(traceback.format_exception(error)).rstrip()}",
        wants_messages=got_strings and _read_string_as_messages(error),
    )


def _read_string_as_messages(error: BaseException) -> bool:
    """Whether it misused a string in code that names a message's keys. Parsing a response can raise the same errors."""
    if not _MISUSED_STRING.match(str(error)):
        return False
    *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
    return any(key in frame.f_code.co_consts for key in ("content", "role"))
