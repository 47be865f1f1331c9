"""Notices a reward function that was written for messages and is given strings."""

import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from types import FrameType
from typing import Any

# What Python says to `text[0]["content"]` and `text[0].get("content")`, also where the text is empty.
_MISUSED_STRING = re.compile("string indices must be integers|string index out of range|'str' object has no attribute")
_CALLS_WATCHED = 5_000  # tracing slows a function, which reads its arguments early if at all


def is_misreading(error: BaseException) -> bool:
    """Whether an error comes from reading a string as a list of messages.

    Parsing a response can raise the same errors, so the code that raised it must also name a message's keys.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return _is_misuse_of_a_string(error) and any(map(_names_message_keys, frames[-1:]))


@contextmanager
def misreadings() -> Iterator[list[BaseException]]:
    """Collects the misreadings raised in the block, even if they are caught. Under a debugger it finds none."""
    found: list[BaseException] = []
    calls = count()

    def on_call(frame: FrameType, _event: str, _argument: Any) -> Any:
        if next(calls) == _CALLS_WATCHED:
            sys.settrace(None)
        return in_frame if _names_message_keys(frame) else None

    def in_frame(_frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception" and _is_misuse_of_a_string(argument[1]):
            found.append(argument[1])
        return in_frame

    if sys.gettrace():
        yield found
        return
    sys.settrace(on_call)
    try:
        yield found
    finally:
        if sys.gettrace() is on_call:
            sys.settrace(None)


def _is_misuse_of_a_string(error: BaseException) -> bool:
    return isinstance(error, TypeError | IndexError | AttributeError) and bool(_MISUSED_STRING.match(str(error)))


def _names_message_keys(frame: FrameType) -> bool:
    return any(key in frame.f_code.co_consts for key in ("content", "role"))
