"""Cuts a stream into lists of a bounded size, so that it is never held whole."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def chunks_of(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """The items in order. A list ends with the item that brings the sum of its sizes to `limit`."""
    chunk = []
    size = 0
    for item in items:
        chunk.append(item)
        size += size_of(item)
        if size >= limit:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk
