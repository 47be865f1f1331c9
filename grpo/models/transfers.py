"""Copies arrays to the device without waiting for it."""

from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`values` on the device. Unlike `torch.as_tensor(..., device=device)`, it does not wait for queued work."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=True)
