"""Linear layers through oneDNN. On x86 it is faster than the MKL that PyTorch calls, most of all on AMD's CPUs."""

import torch
from torch import Tensor

from grpo.models.hardware import best_precision

_NARROWEST = 128  # a call costs more than a plain one, which smaller matrices do not repay


def suits(weight: Tensor) -> bool:
    """Whether oneDNN can multiply by this weight, and is worth its overhead."""
    on_x86 = weight.is_cpu and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if not (on_x86 and torch.backends.mkldnn.is_available() and min(weight.shape) >= _NARROWEST):
        return False
    return weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and best_precision(weight.device) == "bf16")


def suits_training(weight: Tensor) -> bool:
    """Whether it also wins on many rows and an unpacked weight. With AVX2 alone, MKL is faster there in fp32."""
    return suits(weight) and (weight.dtype != torch.float32 or torch.backends.cpu.get_cpu_capability() == "AVX512")


def packed(weight: Tensor) -> Tensor:
    """A copy in the layout that the kernel reads, for a weight that serves many small products."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous())


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`nn.functional.linear` through oneDNN, with no gradient."""
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
