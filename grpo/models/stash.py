"""One block of memory for what the backward pass keeps, used again by each micro-batch.

Left among a CPU's short-lived tensors, those activations fragment the heap, and a step takes a fifth more memory.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

# Smaller tensors do no harm. Larger ones, such as logits, are mapped apart from the heap.
_SIZES = range(2**16, 2**25)
_ALIGNMENT = 64


class Stash:
    """Pages that are never written cost nothing. What does not fit stays where it is."""

    def __init__(self, size: int, model: torch.nn.Module) -> None:
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)  # glibc holds on to the engine's cache and its snapshot of the weights
        self._block = torch.empty(size, dtype=torch.uint8)
        self._weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
        self.used = 0

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Surrounds a forward pass. The last one's backward pass must be over."""
        self.used = 0
        with torch.autograd.graph.saved_tensors_hooks(partial(self._keep, {}), lambda fetch: fetch()):
            yield

    def _keep(self, copies: dict[tuple[StorageWeakRef, int], Tensor], tensor: Tensor) -> Callable[[], Tensor]:
        if remake := getattr(tensor.grad_fn, "remake", None):  # cheap to compute from what its own layer keeps
            return partial(remake, tensor.grad_fn)
        storage = tensor.untyped_storage()
        # Several layers may keep views of one storage. Its address would not do: that is soon another's.
        size, key = storage.nbytes(), (StorageWeakRef(storage), tensor._version)
        if key not in copies:
            if size not in _SIZES or self.used + size > len(self._block) or storage.data_ptr() in self._weights:
                return tensor.detach().detach
            copies[key] = self._block[self.used : self.used + size].copy_(self._block.new_empty(0).set_(storage))
            self.used += size + -size % _ALIGNMENT
        copy = copies[key].view(tensor.dtype)
        return partial(copy.as_strided, tensor.shape, tensor.stride(), copy.storage_offset() + tensor.storage_offset())
