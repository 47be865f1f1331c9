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


class ActivationArena:
    """An arena of `size` bytes into which the activations of a forward pass are copied.

    Pages that are never written cost nothing. What does not fit stays where it is.
    """

    def __init__(self, size: int, model: torch.nn.Module) -> None:
        trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        if trim:
            trim(0)  # glibc holds on to the engine's cache and its snapshot of the weights
        self.size = size
        self._block = torch.empty(size, dtype=torch.uint8)
        self._weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
        self.used = 0

    @contextmanager
    def filling(self) -> Iterator[None]:
        """A block for one forward pass, which fills the arena anew. The last one's backward pass must be over."""
        self.used = 0
        keep = partial(self._keep, {})
        with torch.autograd.graph.saved_tensors_hooks(pack_hook=keep, unpack_hook=lambda fetch: fetch()):
            yield

    def _keep(self, copies: dict[tuple[StorageWeakRef, int], Tensor], tensor: Tensor) -> Callable[[], Tensor]:
        """Keeps a tensor for the backward pass. Returns the function that gives it back."""
        remake = getattr(tensor.grad_fn, "remake", None)
        if remake:  # cheap to compute from what its own layer keeps
            return partial(remake, tensor.grad_fn)
        storage = tensor.untyped_storage()
        size = storage.nbytes()
        # Several layers may keep views of one storage. Its address would not do as a key: that is soon another's.
        key = (StorageWeakRef(storage), tensor._version)
        if key not in copies:
            if size not in _SIZES or self.used + size > len(self._block) or storage.data_ptr() in self._weights:
                return tensor.detach().detach
            as_bytes = self._block.new_empty(0).set_(storage)
            copies[key] = self._block[self.used : self.used + size].copy_(as_bytes)
            self.used += size + -size % _ALIGNMENT
        copy = copies[key].view(tensor.dtype)
        return partial(copy.as_strided, tensor.shape, tensor.stride(), copy.storage_offset() + tensor.storage_offset())
