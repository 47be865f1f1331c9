"""A cache of tensors that is bounded in bytes."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from torch import Tensor

Tensors = dict[str, Tensor]


class TensorCache:
    """Named tensors by key. When it is full, those that were used longest ago go. A copy of it is empty."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: OrderedDict[Hashable, Tensors] = OrderedDict()
        self._bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorCache, (self._max_bytes,)

    def get(self, key: Hashable) -> Tensors | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def add(self, key: Hashable, tensors: Tensors) -> None:
        """Keeps the tensors of a key that it does not have."""
        self._entries[key] = tensors
        self._bytes += _size(tensors)
        while self._bytes > self._max_bytes:
            _, oldest = self._entries.popitem(last=False)
            self._bytes -= _size(oldest)


def _size(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
