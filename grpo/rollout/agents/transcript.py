"""An episode's messages, whose tool results can reach a reward's process whatever their classes."""

import io
import pickle
from collections.abc import Collection, Iterable, Mapping
from copy import deepcopy
from typing import Any

import cloudpickle

from grpo.rewards.text import as_logged
from grpo.rollout.agents.tool_process import Tool


class Transcript(list[dict[str, Any]]):
    """A list of messages that pickles results whose classes are a script's, or a tool file's, as a list would not.

    Copied or unpickled, it is a plain list.
    """

    def __init__(self, messages: Iterable[dict[str, Any]], tools: Collection[Tool]) -> None:
        super().__init__(messages)
        self._tools = tools

    def __deepcopy__(self, memo: dict[int, Any]) -> list[dict[str, Any]]:
        return deepcopy(list(self), memo)

    def __reduce__(self) -> tuple[Any, ...]:
        sources_by_module = {tool.function.__module__: (tool.source, tool.code) for tool in self._tools if tool.source}
        try:
            pickled = cloudpickle.dumps(list(self))
        except Exception:  # a result holds a lock or a connection
            pickled = pickle.dumps(as_logged(list(self)))
        return _load, (pickled, sources_by_module)


class _Unpickler(pickle.Unpickler):
    """Imports a tool's file only if a result is of one of its classes, since importing may open a database."""

    sources_by_module: Mapping[str, tuple[str, bytes | None]]

    def find_class(self, module: str, name: str) -> Any:
        if module in self.sources_by_module:
            Tool.imported(*self.sources_by_module[module])
        return super().find_class(module, name)


def _load(pickled: bytes, sources_by_module: Mapping[str, tuple[str, bytes | None]]) -> list[dict[str, Any]]:
    unpickler = _Unpickler(io.BytesIO(pickled))
    unpickler.sources_by_module = sources_by_module
    return unpickler.load()
