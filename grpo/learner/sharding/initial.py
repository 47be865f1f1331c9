"""The weights as they were loaded, from which each rank takes its shard."""

import torch
import torch.distributed as dist
from torch import Tensor

from grpo.models.deferred import DeferredTensor, copy_span, set_values
from grpo.models.policy import Policy
from grpo.models.precision import cast_model


class InitialWeights:
    """Takes the weights out of a policy. Its parameters are left empty, on the device and in its precision.

    A weight that is still in its file is read from there. Any other is rank 0's, as are the buffers: a model that came
    loaded, or a new adapter, may differ among the ranks.
    """

    def __init__(self, policy: Policy, device: torch.device) -> None:
        self._device = device
        self._weights: dict[str, Tensor] = {}
        for name, weight in policy.named_parameters():
            self._weights[name] = weight.data
            set_values(weight, torch.empty(0, dtype=weight.dtype, device=device))
        cast_model(policy.model, policy.compute_dtype)
        for buffer in policy.buffers():
            buffer.data = self._leaders(buffer)

    def shape(self, name: str) -> torch.Size:
        return self._weights[name].shape

    def move_into(self, target: Tensor, name: str, start: int = 0) -> None:
        """Fills `target` with the flattened weight from `start` on, and drops the weight. All ranks call it."""
        weight = self._weights.pop(name)
        copy_span(target, weight if isinstance(weight, DeferredTensor) else self._leaders(weight), start)

    def whole(self, name: str, dtype: torch.dtype) -> Tensor:
        """All of a weight, on the device. All ranks call it together."""
        values = torch.empty(self.shape(name), dtype=dtype, device=self._device)
        self.move_into(values, name)
        return values

    def _leaders(self, tensor: Tensor) -> Tensor:
        received = tensor.data.to(self._device).contiguous()
        dist.broadcast(received.view(-1).view(torch.uint8), 0)
        return received
