"""No sharding: each rank has all the weights and all of Adam's state. That is one process, or DDP."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from grpo.learner.config import LearnerSettings
from grpo.learner.launch import Launch
from grpo.learner.sharding.interface import Sharding, make_optimizer
from grpo.learner.sharding.masters import Masters
from grpo.models.policy import Policy
from grpo.models.quantization import check_bitsandbytes
from grpo.models.weights import Named


class Replicated(Sharding):
    """The ranks' gradients are summed once, at the update.

    torch's DDP wrapper is not used: it wants a gradient in its weight's dtype, and so would sum in half precision.
    """

    name = "DDP"

    def __init__(self, policy: Policy, config: LearnerSettings, launch: Launch) -> None:
        super().__init__(policy, config, launch)
        self._max_grad_norm = config.optim.max_grad_norm or math.inf
        self._loss_scale = 1.0
        self._masters = Masters(policy, launch.device)
        self.optimizer = make_optimizer(self._masters.weights, config.optim)
        self.module = policy
        if self._ranks.count > 1:
            _copy_from_leader([*self._masters.weights.values(), *self.frozen.values(), *policy.buffers()])
            self.write_policy()

    @classmethod
    def check(cls, config: LearnerSettings) -> None:
        if config.optim.optimizer == "adamw_8bit":
            check_bitsandbytes("optim.optimizer = adamw_8bit")

    @property
    def gradient_bytes(self) -> int:
        """The gradient is fp32. While a tensor is added to, what is added exists in half precision and in fp32."""
        sizes = [weight.numel() for weight in self.trained.values()]
        return 4 * sum(sizes) + 6 * max(sizes)

    def backward(self, loss: Tensor, scale: float = 1.0) -> None:
        self._loss_scale = scale
        (loss * scale).backward()

    def discard_gradient(self) -> None:
        self.policy.zero_grad()

    def update(self) -> float:
        self._take_edits()
        masters = self._masters.weights.values()
        self._masters.take_gradients()
        try:
            if self._ranks.count > 1:
                self._sum_gradients_over_ranks()
            gradients = [master.grad for master in masters if master.grad is not None]
            if gradients and self._loss_scale != 1:
                torch._foreach_div_(gradients, self._loss_scale)
            norm = torch.nn.utils.clip_grad_norm_(masters, self._max_grad_norm).item()
            if math.isfinite(norm):
                self.optimizer.step()
                self.write_policy()
        finally:
            self.optimizer.zero_grad()
        return norm

    def span(self, name: str) -> range:
        return range(self.trained[name].numel())

    def saved(self, name: str) -> tuple[Tensor, Named]:
        state = self.optimizer.state.get(self._masters.weights[name], {})
        moments = {key: torch.as_tensor(value) for key, value in state.items()}  # 8-bit Adam's step is an int
        return self._masters.with_edits(name).detach(), moments

    def restore(self, name: str, master: Tensor, moments: Named) -> None:
        own = self._masters.weights[name]
        own.detach().copy_(master)
        self.optimizer.state[own] = {key: moment.to(own.device) for key, moment in moments.items()}
        if self.is_8bit and moments:
            self.optimizer.state[own]["step"] = int(moments["step"])

    def write_policy(self) -> None:
        self._masters.write_policy(*self.trained)

    def model_to_save(self) -> Any:
        return self.policy.model

    def _take_edits(self) -> None:
        """Copies what the user changed in the policy to the masters, which the update would otherwise write over it.

        Rank 0's edits count, since callbacks run there alone.
        """
        masters = self._masters
        for name in self._ranks.all_gather(masters.edited(*self.trained))[0]:
            masters.weights[name].detach().copy_(masters.with_edits(name))
            if self._ranks.count > 1:
                _copy_from_leader([masters.weights[name]])
            masters.write_policy(name)

    def _sum_gradients_over_ranks(self) -> None:
        """A weight that no rank used keeps no gradient, so that Adam passes over it as it would in one process."""
        masters = self._masters.weights
        used_here = {name for name, master in masters.items() if master.grad is not None}
        used = set().union(*self._ranks.all_gather(used_here))
        pending = []
        for name, master in masters.items():
            if name not in used:
                continue
            if master.grad is None:
                master.grad = torch.zeros_like(master)
            pending.append(dist.all_reduce(master.grad, async_op=True))
        for work in pending:
            work.wait()


def _copy_from_leader(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        received = tensor.data.contiguous()
        dist.broadcast(received, 0)
        tensor.data.copy_(received)
