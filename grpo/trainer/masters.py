"""The fp32 weights that the optimizer updates, on one process or under DDP."""

import torch

from grpo.models.policy import Policy
from grpo.models.precision import cast_model
from grpo.models.rounding import round_into
from grpo.models.weights import Named


class Masters:
    """In fp32 they are the policy's own weights. In bf16 or fp16, where a small update would vanish, they are copies.

    Between updates, each trained weight of the policy is its master rounded without bias.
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
