"""Rounds fp32 weights to bf16 or fp16 without bias.

Rounded to nearest, a weight shows no change until it has moved half a step of the grid, which takes dozens of updates.
Here each element has a threshold of its own, uniform over a step. So the share of elements that round up is the share
of a step that they have moved, and a value on the grid stays.

A threshold depends only on the tensor's name and the element's place in the whole tensor. So nothing is stored, and
every rank, shard and device gets the same bits. Changing the thresholds changes the policy of every checkpoint.
"""

import hashlib
import zlib
from functools import cache

import numpy as np
import torch
from torch import Tensor

_PERIOD = 1_048_573  # of the thresholds: a prime, so that no two rows of a matrix have the same
_CPU_CHUNK = 2**19  # its temporaries stay in the cache
_GPU_CHUNK = 2**23  # its kernels outlast their launches
_EXPONENT_BITS = 0x7F80_0000
_LAST_BF16_NAN = 0x7FFF_0000


def rounded(values: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """The whole tensor called `name`, in `dtype`. That is `values` itself if it has this dtype."""
    if values.dtype == dtype:
        return values
    result = torch.empty(values.shape, dtype=dtype, device=values.device)
    round_into(result, values, name)
    return result


@torch.no_grad()
def round_into(target: Tensor, values: Tensor, name: str, start: int = 0) -> None:
    """Writes `values` into `target`, which may be on another device.

    They are the elements from `start` on of the flattened tensor called `name`.
    """
    if target.dtype in (torch.float32, values.dtype):
        target.copy_(values)
        return
    if not target.is_contiguous():
        contiguous = target.contiguous()
        round_into(contiguous, values, name, start)
        target.copy_(contiguous)
        return
    round_chunk = _round_to_bf16 if target.dtype == torch.bfloat16 else _round_to_fp16
    thresholds = _thresholds(target.dtype, target.device)
    size = _chunk_size(target.device)
    place = zlib.crc32(name.encode()) + start
    for part, source in zip(target.view(-1).split(size), values.reshape(-1).split(size), strict=True):
        own_thresholds = thresholds.narrow(0, place % _PERIOD, len(part))
        round_chunk(part, source.to(target.device, torch.float32), own_thresholds)
        place += size


def _round_to_bf16(target: Tensor, values: Tensor, thresholds: Tensor) -> None:
    """bf16 is the upper half of fp32, and the threshold carries into it or does not."""
    bits = values.view(torch.int32).clamp(max=_LAST_BF16_NAN)  # a carry would turn CUDA's NaN into zero
    bits += thresholds
    bits >>= 16
    target.view(torch.int16).copy_(bits)


def _round_to_fp16(target: Tensor, values: Tensor, thresholds: Tensor) -> None:
    """fp16 has 1024 steps from one power of two to the next. Its subnormals keep the step of its lowest power."""
    power = (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp_(2.0**-14, 2.0**15)
    steps = torch.addcdiv(thresholds, values, power, value=1024).floor_()
    target.copy_(steps.mul_(power).div_(1024))


def _chunk_size(device: torch.device) -> int:
    return _CPU_CHUNK if device.type == "cpu" else _GPU_CHUNK


@cache
def _thresholds(dtype: torch.dtype, device: torch.device) -> Tensor:
    """A period and a chunk of them: 16-bit integers for bf16, and shares of a step for fp16.

    They come from a hash, since a library may change its random numbers.
    """
    period = np.frombuffer(hashlib.shake_128(b"thresholds").digest(2 * _PERIOD), "<u2")
    integers = torch.from_numpy(np.resize(period, _PERIOD + _chunk_size(device)).astype(np.int32)).to(device)
    if dtype == torch.bfloat16:
        return integers
    return (integers >> 3).float() / 2**13  # with more bits, a sum in fp32 could move a value that is on the grid
