"""Hashes of prompts, rows and other contents, which are the same in every process."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import xxhash

from grpo.data.messages import role_of, text_in
from grpo.data.rows import Row

_ADDRESS = re.compile(r" at 0x[0-9a-f]{8,}(?=>)")  # in an object's repr, where it differs between processes


def prompt_key(prompt: Any, cells: Sequence[Any] = (), pictures: Sequence[str] = ()) -> int:
    """The hash by which a run knows a prompt.

    Copies have the same, whatever their white space, and whether they are a string or one user's message. `cells` are
    the row's other values that make it a different problem, and `pictures` are the keys of its images.
    """
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    words = [(role_of(turn), text_in(turn.get("content")).split()) for turn in turns]
    texts = ["" if cell is None else str(cell).strip() for cell in cells]
    return _hash((words, [*texts, *pictures]))


def cells_key(row: Row, prompt_column: str) -> int:
    """The hash of a row without its prompt."""
    others = ((str(name), value) for name, value in row.items() if name not in ("prompt", prompt_column))
    return _hash(sorted((name, repr(value)) for name, value in others if value is not None))


def digest_of(values: Iterable[Any]) -> str:
    """The hash of a series of values, in hexadecimal."""
    hasher = xxhash.xxh3_64()
    for value in values:
        hasher.update(_as_bytes(value))
    return hasher.hexdigest()


def _hash(value: Any) -> int:
    """A hash of 63 bits, which fits an int64."""
    return xxhash.xxh3_64_intdigest(_as_bytes(value)) >> 1


def _as_bytes(value: Any) -> bytes:
    return _ADDRESS.sub("", repr(value)).encode(errors="backslashreplace")
