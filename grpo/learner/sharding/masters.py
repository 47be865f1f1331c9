"""The fp32 weights that the optimizer updates, on one process or under DDP."""

from itertools import compress

import torch
from torch import Tensor

from grpo.models.policy import Policy
from grpo.models.precision import cast_model
from grpo.models.rounding import round_into, rounded
from grpo.models.weights import Named


class Masters:
    """The fp32 form of each trained weight.

    In fp32 they are the policy's own weights. In bf16 or fp16, where a small update would vanish, they are copies.
    Between updates, each trained weight of the policy is its master rounded without bias, unless the user edits it.
    """

    def __init__(self, policy: Policy, device: torch.device) -> None:
        """Takes a policy whose trained weights are fp32, and leaves it on `device` in its own precision."""
        self._trained: Named = {name: weight for name, weight in policy.named_parameters() if weight.requires_grad}
        self._are_copies = policy.compute_dtype != torch.float32
        self.weights = self._trained
        if self._are_copies:
            for weight in self._trained.values():
                weight.data = weight.data.to(device, torch.float32).contiguous()
            self.weights = {name: torch.nn.Parameter(weight.data) for name, weight in self._trained.items()}
            cast_model(policy.model, policy.compute_dtype)
            for weight in self._trained.values():
                weight.grad_dtype = torch.float32  # micro-batches add up in it
        policy.to(device)
        self._checksums = {name: _checksum(weight) for name, weight in self._trained.items() if self._are_copies}

    def take_gradients(self) -> None:
        """Moves the policy's gradients here."""
        if self._are_copies:
            for name, weight in self._trained.items():
                self.weights[name].grad = weight.grad
                weight.grad = None

    def write_policy(self, *names: str) -> None:
        """Rounds these masters into the policy's weights, in place."""
        if self._are_copies:
            for name in names:
                round_into(self._trained[name], self.weights[name], name)
                self._checksums[name] = _checksum(self._trained[name])

    def edited(self, *names: str) -> list[str]:
        """Those of these weights that have changed in the policy since they were written. The host waits once."""
        if not self._are_copies:
            return []
        written = torch.stack([self._checksums[name] for name in names])
        now = torch.stack([_checksum(self._trained[name]).to(written.device) for name in names])
        return list(compress(names, (now != written).tolist()))

    def with_edits(self, name: str) -> Tensor:
        """The master itself, or if the policy's weight was edited, a copy that has the elements that changed."""
        master = self.weights[name]
        if not self.edited(name):
            return master
        weight = self._trained[name].to(master.device)  # either may be waiting in host memory
        is_unchanged = rounded(master.detach(), weight.dtype, name) == weight
        return torch.where(is_unchanged, master, weight).detach()


def _checksum(weight: Tensor) -> Tensor:
    """The sum of its bits, left on its device. One read of the weight is far quicker than rounding its master again."""
    bits = weight.detach().reshape(-1).view(torch.uint8)
    is_aligned = len(bits) % 8 == 0 and bits.storage_offset() % 8 == 0
    return (bits.view(torch.int64) if is_aligned else bits).sum()
