"""How the trained weights and Adam's state lie over the ranks. Here each has all of them: one process, or DDP."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from grpo.models.policy import Policy, TokenScores
from grpo.models.weights import Named, Weights
from grpo.runtime.ranks import Ranks
from grpo.trainer.config import GRPOConfig, OptimConfig


class Layout(Weights):
    """Every rank calls the methods of a pass together. The leader alone calls the others, which tell the rest."""

    zero_stage = 0

    def __init__(self, policy: Policy, config: GRPOConfig, accelerator: Accelerator, ranks: Ranks) -> None:
        super().__init__(policy)
        self._accelerator, self._ranks, self._max_grad_norm = accelerator, ranks, config.optim.max_grad_norm
        self._reference: Named = {}
        ranks.serve(self)
        self.optimizer, self.module = self._prepare(config)

    @classmethod
    def check(cls, config: GRPOConfig) -> None:
        """Refuses, before any weights load, what this layout cannot train."""

    @property
    def optimizer_bytes_to_come(self) -> int:
        """Adam's state is made at its first update."""
        return 0 if self.optimizer.state else 2 * sum(weight.nbytes for weight in self.trained.values())

    def keep_reference(self) -> None:
        """The present values of what is trained. For an adapter that is the adapter alone, new or fine-tuned."""
        self._reference = {name: weight.detach().clone() for name, weight in self.trained.items()}

    def reference_scores(self, *arguments: Any) -> TokenScores:
        return torch.func.functional_call(self.policy, self._reference, arguments)

    @contextmanager
    def accumulating(self, is_last: bool) -> Iterator[None]:
        """Surrounds a micro-batch's forward and backward passes."""
        with nullcontext() if is_last else self._accelerator.no_sync(self.module):
            yield

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def update(self) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, nothing changes."""
        norm = torch.nn.utils.clip_grad_norm_(self.trained.values(), self._max_grad_norm or math.inf).item()
        if math.isfinite(norm):
            self.optimizer.step()
        return norm

    def free_memory(self) -> None:
        self._ranks.call(self._free_memory)

    def saved(self, name: str) -> tuple[Any, dict[str, Any]]:
        """A weight and Adam's state for it, whole and in fp32, as tensors or as functions that give them."""
        return self.trained[name], self.optimizer.state.get(self.trained[name], {})

    def restore(self, name: str, weight: Tensor, moments: Named) -> None:
        # A copy, since pickling a view of a mapped file would send all of the file.
        self._ranks.call(self._restore, name, weight.clone(), {key: value.clone() for key, value in moments.items()})

    def model_to_save(self) -> Any:
        return self.policy.model

    def _prepare(self, config: GRPOConfig) -> tuple[torch.optim.Optimizer, Any]:
        self.policy.to(self._accelerator.device)
        return self._adamw(config.optim), self._accelerator.prepare(self.policy)

    def _adamw(self, optim: OptimConfig) -> torch.optim.Optimizer:
        weights = self.trained.values()
        groups = [
            {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": optim.weight_decay},
            {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        betas = optim.adam_beta1, optim.adam_beta2
        return torch.optim.AdamW([one for one in groups if one["params"]], 0, betas, optim.adam_epsilon, fused=True)

    def _free_memory(self) -> None:
        super().free_memory()

    def _restore(self, name: str, value: Tensor, moments: Named) -> None:
        weight = self.trained[name]
        weight.detach().copy_(value)
        self.optimizer.state[weight] = {key: moment.to(weight.device) for key, moment in moments.items()}
