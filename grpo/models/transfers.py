"""Arrays on their way to the device."""

from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Unlike `torch.as_tensor(..., device=device)`, it does not wait for the work that a GPU has queued."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=True)
