"""An episode's messages, whose tool results can reach a reward's process whatever their classes."""

import io
import pickle
from collections.abc import Collection, Iterable, Mapping
from copy import deepcopy
from typing import Any

import cloudpickle

from grpo.rewards.text import as_logged
from grpo.rollout.agents.tool_worker import Tool


class Transcript(list[dict[str, Any]]):
    """Copied or unpickled, it is a plain list. Plain pickle would miss a class from a script, or from a tool's file."""

    def __init__(self, messages: Iterable[dict[str, Any]], tools: Collection[Tool]) -> None:
        super().__init__(messages)
        self._tools = tools

    def __deepcopy__(self, memo: dict[int, Any]) -> list[dict[str, Any]]:
        return deepcopy(list(self), memo)

    def __reduce__(self) -> tuple[Any, ...]:
        tools_by_module = {tool.function.__module__: tool.portable() for tool in self._tools if tool.source}
        try:
            pickled = cloudpickle.dumps(list(self))
        except Exception:  # a result holds a lock or a connection
            pickled = pickle.dumps(as_logged(list(self)))
        return _load, (pickled, tools_by_module)


class _Unpickler(pickle.Unpickler):
    """Imports a tool's file only if a result is of one of its classes, since importing may open a database."""

    tools_by_module: Mapping[str, Tool]

    def find_class(self, module: str, name: str) -> Any:
        if module in self.tools_by_module:
            self.tools_by_module[module].imported()
        return super().find_class(module, name)


def _load(pickled: bytes, tools_by_module: Mapping[str, Tool]) -> list[dict[str, Any]]:
    unpickler = _Unpickler(io.BytesIO(pickled))
    unpickler.tools_by_module = tools_by_module
    return unpickler.load()
