"""A user's loss, advantage estimator or group filter: found early, given what it names, and named when it fails."""

import inspect
import traceback
from collections.abc import Collection, Mapping
from typing import Any

from grpo.models.memory import is_out_of_memory
from grpo.rewards.functions import find_function
from grpo.runtime.errors import RunError, UserError


class UserFunction:
    """Arguments go by name, so that more can be offered later without breaking a function."""

    def __init__(self, setting: str, source: str, offered: Collection[str]) -> None:
        self._label = f"{setting}: {source}"
        self._function, _ = find_function(source, setting)
        if inspect.iscoroutinefunction(self._function):
            raise UserError(f"{self._label} is async, which only a reward can be.")
        try:
            parameters = inspect.signature(self._function).parameters.values()
        except ValueError:  # one written in C
            parameters = inspect.Signature().parameters.values()
        named = [one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
        self.wanted = [one.name for one in named if one.name in offered]
        unknown = [one.name for one in named if one.name not in offered and one.default is one.empty]
        if unknown or not self.wanted:
            problem = f"needs {unknown[0]!r}" if unknown else "names no argument"
            raise UserError(f"{self._label} {problem}. It can take, by name: {', '.join(offered)}.")

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        try:
            return self._function(**{name: arguments[name] for name in self.wanted})
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                raise
            own_frames = error.__traceback__ and error.__traceback__.tb_next
            shown = "".join(traceback.format_exception(type(error), error, own_frames)).rstrip()
            raise RunError(f"{self._label} raised:\n{shown}") from error

    def wrong_result(self, expected: str, result: Any) -> RunError:
        shape = f"shape {list(result.shape)}: " if hasattr(result, "shape") else ""
        return RunError(f"{self._label} must return {expected}, and returned {shape}{result!r:.200}")
