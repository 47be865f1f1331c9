"""How the trained weights and Adam's state lie over the ranks. Here each has all of them: one process, or DDP."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor

from grpo.learner.config import OptimConfig
from grpo.models.policy import Policy
from grpo.models.quantization import check_bitsandbytes
from grpo.models.scores import TokenScores
from grpo.models.weights import Named, Weights
from grpo.runtime.errors import UserError
from grpo.runtime.ranks import Ranks
from grpo.trainer.config import RunConfig
from grpo.trainer.masters import Masters


class Layout(Weights):
    """Every rank calls the methods of a pass together. The leader alone calls the others, which tell the rest."""

    zero_stage = 0
    loss_scale = 1.0  # `backward` multiplies by it, and `update` divides

    def __init__(self, policy: Policy, config: RunConfig, accelerator: Accelerator, ranks: Ranks) -> None:
        super().__init__(policy)
        self._accelerator, self._ranks, self._max_grad_norm = accelerator, ranks, config.optim.max_grad_norm
        self._reference: Named = {}
        self._is_8bit = config.optim.optimizer == "adamw_8bit"
        # torch's DDP wants a gradient in its weight's dtype, and so would add up the ranks' in half precision.
        self._reduces_gradients = ranks.count > 1 and policy.compute_dtype != torch.float32
        ranks.serve(self)
        self.optimizer, self.module = self._prepare(config)

    @classmethod
    def check(cls, config: RunConfig) -> None:
        """Refuses, before any weights load, what this layout cannot train."""
        if config.optim.optimizer == "adamw_8bit":
            check_bitsandbytes("optim.optimizer = adamw_8bit")

    @property
    def optimizer_bytes_to_come(self) -> int:
        """Adam's state is made at its first update."""
        count = sum(weight.numel() for weight in self.trained.values())
        return 0 if self.optimizer.state else (2 if self._is_8bit else 8) * count

    @property
    def gradient_bytes(self) -> int:
        """They are fp32. While one is added to, what is added exists in half precision and in fp32."""
        sizes = [weight.numel() for weight in self.trained.values()]
        return 4 * sum(sizes) + 6 * max(sizes)

    def keep_reference(self) -> None:
        """The present values of what is trained. For an adapter that is the adapter alone, new or fine-tuned."""
        self._reference = {name: weight.detach().clone() for name, weight in self.trained.items()}

    def reference_scores(self, *arguments: Any) -> TokenScores:
        """Not by `functional_call`, which leaves its stand-in behind in a module that has two names."""
        own = {name: weight.data for name, weight in self.trained.items()}
        try:
            self._point_at(self._reference)
            return self.policy(*arguments)
        finally:
            self._point_at(own)

    @contextmanager
    def accumulating(self, is_last: bool) -> Iterator[None]:
        """Surrounds a micro-batch's forward and backward passes."""
        with nullcontext() if is_last or self._reduces_gradients else self._accelerator.no_sync(self.module):
            yield

    def backward(self, loss: Tensor) -> None:
        (loss * self.loss_scale).backward()

    def update(self) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, nothing changes."""
        self._take_edits()
        masters = self._masters.weights.values()
        self._masters.take_gradients()
        try:
            self._finish_gradients()
            norm = torch.nn.utils.clip_grad_norm_(masters, self._max_grad_norm or math.inf).item()
            if math.isfinite(norm):
                self.optimizer.step()
                self._masters.write_policy(*self.trained)
        finally:
            self.optimizer.zero_grad()
        return norm

    def free_memory(self) -> None:
        self._ranks.call(self._free_memory)

    def saved(self, name: str) -> tuple[Any, dict[str, Any]]:
        """A weight, whole and in fp32, and Adam's state for it, as tensors or as functions that give them."""
        master = self._masters.weights[name]
        state = self.optimizer.state.get(master, {})
        if self._is_8bit:  # its step is an int, and its code books are shared, which safetensors refuses
            state = {key: torch.as_tensor(value).clone for key, value in state.items()}
        return self._masters.with_edits(name), state

    def restore(self, name: str, weight: Tensor, moments: Named) -> None:
        if moments and (was_8bit := "state1" in moments) != self._is_8bit:
            raise UserError(f"The run being resumed has optim.optimizer = adamw{'_8bit' * was_8bit}. It cannot change.")
        # A copy, since pickling a view of a mapped file would send all of the file.
        self._ranks.call(self._restore, name, weight.clone(), {key: value.clone() for key, value in moments.items()})

    def model_to_save(self) -> Any:
        return self.policy.model

    def _prepare(self, config: RunConfig) -> tuple[torch.optim.Optimizer, Any]:
        self._masters = Masters(self.policy, self._accelerator.device)
        optimizer = self._adamw(self._masters.weights, config.optim)
        if not self._reduces_gradients:
            return optimizer, self._accelerator.prepare(self.policy)
        _copy_from_leader([*self._masters.weights.values(), *self.frozen.values(), *self.policy.buffers()])
        self._masters.write_policy(*self.trained)
        return optimizer, self.policy

    def _take_edits(self) -> None:
        """Or the update would round the masters over them. The leader's count, since callbacks run there alone."""
        masters = self._masters
        for name in self._ranks.all_gather(masters.edited(*self.trained))[0]:
            masters.weights[name].detach().copy_(masters.with_edits(name))
            if self._ranks.count > 1:
                _copy_from_leader([masters.weights[name]])
            masters.write_policy(name)

    def _finish_gradients(self) -> None:
        """Leaves the masters with the mean over the ranks, without the loss scale."""
        masters = self._masters.weights.values()
        divisor = self.loss_scale
        if self._reduces_gradients:
            _sum_gradients_over_ranks(masters)
            divisor *= self._ranks.count
        gradients = [master.grad for master in masters if master.grad is not None]
        if gradients and divisor != 1:
            torch._foreach_div_(gradients, divisor)

    def _adamw(self, named: Named, optim: OptimConfig) -> torch.optim.Optimizer:
        weights = named.values()
        groups = [
            {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": optim.weight_decay},
            {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        arguments = (
            [one for one in groups if one["params"]],
            0,
            (optim.adam_beta1, optim.adam_beta2),
            optim.adam_epsilon,
        )
        if self._is_8bit:
            from bitsandbytes.optim import AdamW8bit

            return AdamW8bit(*arguments)
        return torch.optim.AdamW(*arguments, fused=True)

    def _point_at(self, values: Named) -> None:
        for name, weight in self.trained.items():
            weight.data = values[name]

    def _free_memory(self) -> None:
        super().free_memory()

    def _restore(self, name: str, value: Tensor, moments: Named) -> None:
        master = self._masters.weights[name]
        master.detach().copy_(value)
        self._masters.write_policy(name)
        self.optimizer.state[master] = {key: moment.to(master.device) for key, moment in moments.items()}
        if self._is_8bit and moments:
            self.optimizer.state[master]["step"] = int(moments["step"])


def _copy_from_leader(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        received = tensor.data.contiguous()
        dist.broadcast(received, 0)
        tensor.data.copy_(received)


def _sum_gradients_over_ranks(weights: Iterable[Tensor]) -> None:
    pending = []
    for weight in weights:
        if weight.grad is None:  # another rank's passes may have used it
            weight.grad = torch.zeros_like(weight)
        pending.append(dist.all_reduce(weight.grad, async_op=True))
    for work in pending:
        work.wait()
