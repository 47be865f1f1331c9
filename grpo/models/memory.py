"""Tells a lack of memory from other failures, and keeps the heap from holding what is free."""

import ctypes
import platform

import torch

_M_MMAP_THRESHOLD = -3  # in malloc.h


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed, on a GPU or on the CPU, whose allocator raises a plain RuntimeError."""
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError)


def return_large_blocks() -> None:
    """Has glibc give a large block back to the system as soon as it is freed.

    It would keep those of up to 32 MB. The layers that a CPU rank gathers then leave holes as large as the model.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)
