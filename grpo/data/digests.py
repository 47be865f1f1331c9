"""Short names for contents, which are the same in every process."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import xxhash

from grpo.data.rows import Row, column_key

_ADDRESS = re.compile(r" at 0x[0-9a-f]{8,}(?=>)")


def prompt_key(prompt: Any, cells: Sequence[Any] = ()) -> int:
    """Equal for copies of a prompt, whatever their white space, and whether it is a string or one user's message.

    `cells` are the row's other values that make it a different problem.
    """
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    words = [(column_key(str(turn["role"])), str(turn.get("content")).split()) for turn in turns]
    return _number((words, ["" if cell is None else str(cell).strip() for cell in cells]))


def cells_key(row: Row, prompt_column: str) -> int:
    """Equal for rows that differ in their prompt alone."""
    others = ((str(name), value) for name, value in row.items() if name not in ("prompt", prompt_column))
    return _number(sorted((name, repr(value)) for name, value in others if value is not None))


def digest_of(values: Iterable[Any]) -> str:
    hasher = xxhash.xxh3_64()
    for value in values:
        hasher.update(_as_bytes(value))
    return hasher.hexdigest()


def _number(value: Any) -> int:
    """It fits an int64."""
    return xxhash.xxh3_64_intdigest(_as_bytes(value)) >> 1


def _as_bytes(value: Any) -> bytes:
    return _ADDRESS.sub("", repr(value)).encode(errors="backslashreplace")
