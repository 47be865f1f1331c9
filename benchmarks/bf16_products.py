"""Products of bf16 matrices at the speed of fp32, for a CPU on which PyTorch's own are 4 to 40 times slower."""

import warnings
from functools import cache, partial
from typing import Any

import torch


@cache
def emulate() -> torch.library.Library:
    """From now on they are summed in fp32 and rounded once, as bf16 instructions and GPUs do it."""
    library = torch.library.Library("aten", "IMPL")
    for name in ("mm", "addmm", "bmm"):
        kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
        with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
            library.impl(name, partial(_in_fp32, kernel), "CPU", with_keyset=True)
    return library


def _in_fp32(kernel: Any, keys: Any, *matrices: torch.Tensor, **options: Any) -> torch.Tensor:
    if matrices[0].dtype != torch.bfloat16:
        return kernel.call_boxed(keys, *matrices, **options)
    return kernel.call_boxed(keys, *(matrix.float() for matrix in matrices), **options).bfloat16()
