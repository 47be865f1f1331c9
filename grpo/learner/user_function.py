"""A user's function that names the arguments which it wants: a loss, an advantage estimator or a group filter."""

import inspect
import traceback
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import cloudpickle
import torch

from grpo.models.memory import is_out_of_memory
from grpo.runtime.errors import RunError, UserError, brief


class UserFunction:
    """Calls a function with the arguments that it names, and says which function it was when that fails.

    Arguments go by name, so that more can be offered later without breaking a function.
    """

    def __init__(
        self, label: str, function: Callable[..., Any], offered: Collection[str], for_kwargs: Collection[str] = ()
    ) -> None:
        """`label` is what errors call it. If it takes `**kwargs`, it also gets those of `for_kwargs`."""
        self.label = label
        self._function = function
        if not callable(function):
            raise UserError(f"{label} must be a function, not {type(function).__name__}.")
        if inspect.iscoroutinefunction(function):
            raise UserError(f"{label} is async, which only a reward can be.")
        parameters = _parameters(function)
        named = [one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
        wanted = [one.name for one in named if one.name in offered]
        if any(one.kind == one.VAR_KEYWORD for one in parameters):
            wanted += [name for name in for_kwargs if name not in wanted]
        bound = function.keywords if isinstance(function, partial) else {}
        self.wanted = [name for name in wanted if name not in bound]
        unknown = [one.name for one in named if one.name not in offered and one.default is one.empty]
        if unknown or not self.wanted:
            problem = f"needs {unknown[0]!r}" if unknown else "names no argument"
            raise UserError(f"{label} {problem}. It can take, by name: {', '.join(offered)}.")

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        try:
            return self._function(**{name: arguments[name] for name in self.wanted})
        except RunError:  # of another user's function that it called, which has named itself
            raise
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                raise
            own_frames = error.__traceback__ and error.__traceback__.tb_next
            shown = "".join(traceback.format_exception(type(error), error, own_frames)).rstrip()
            raise RunError(f"{self.label} raised:\n{shown}") from error

    def __getstate__(self) -> dict[str, Any]:
        """Other ranks get rank 0's function, which may be a lambda."""
        try:
            return vars(self) | {"_function": cloudpickle.dumps(self._function)}
        except Exception as error:  # whatever the objects that it refers to raise
            raise UserError(
                f"{self.label} cannot be sent to the other ranks. Let it refer only to plain values, not to the "
                f"learner or an open file. {brief(error)}"
            ) from None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _function=cloudpickle.loads(state["_function"]))

    def wrong_result(self, expected: str, result: Any) -> RunError:
        shape = f"shape {list(result.shape)}: " if hasattr(result, "shape") else ""
        return RunError(f"{self.label} must return {expected}, and returned {shape}{result!r:.200}")


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    if isinstance(function, torch.nn.Module):
        function = function.forward
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # one written in C
        return []
