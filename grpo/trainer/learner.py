"""One step of learning: a batch of groups in, the next version of the weights out."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from grpo.buffer import GroupBufferEntry
from grpo.models.forwards import checkpointed_layers, replaced
from grpo.models.hardware import working_memory
from grpo.models.policy import Policy
from grpo.runtime.console import warn
from grpo.runtime.errors import RunError, UserError
from grpo.trainer.batches import MiniBatch, mini_batch
from grpo.trainer.config import GRPOConfig, OptimConfig
from grpo.trainer.losses import policy_loss

MAX_SKIPS_IN_A_ROW = 3
_MAX_AUTO_TOKENS = 16384


def learning_rate(optim: OptimConfig, steps_done: int, max_steps: int) -> float:
    if steps_done < optim.warmup_steps:
        factor = steps_done / optim.warmup_steps
    else:
        progress = (steps_done - optim.warmup_steps) / (max_steps - optim.warmup_steps)
        falling = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        factor = falling[optim.lr_scheduler_type]
    return (optim.learning_rate or 0.0) * factor


class Learner:
    def __init__(self, policy: Policy, config: GRPOConfig, accelerator: Accelerator) -> None:
        self.policy, self._config, self._accelerator = policy, config, accelerator
        self._weights = {name: weight for name, weight in policy.named_parameters() if weight.requires_grad}
        # The starting values of what is trained. For an adapter that is the adapter alone, new or fine-tuned.
        self._reference = {name: weight.detach().clone() for name, weight in self._weights.items() if config.loss.beta}
        self._layers = checkpointed_layers(policy) if config.optim.activation_checkpointing else {}
        if config.optim.activation_checkpointing and not self._layers:
            raise UserError("optim.activation_checkpointing: this model does not mark its layers for it.")
        self._module, self.optimizer = accelerator.prepare(policy, self._adamw())
        self._skips = {"total": 0, "in_a_row": 0}

    @property
    def is_skipping(self) -> bool:
        """The last update was not finite, so the weights may have diverged."""
        return self._skips["in_a_row"] > 0

    @property
    def optimizer_bytes_to_come(self) -> int:
        """Adam's state is made at its first update."""
        return 0 if self.optimizer.state else 2 * sum(weight.nbytes for weight in self._weights.values())

    def weights_are_finite(self) -> bool:
        return all(weight.sum().isfinite() for weight in self._weights.values())

    def step(
        self, groups: Sequence[GroupBufferEntry], version: int, before_update: Callable[[], None] = lambda: None
    ) -> dict[str, float]:
        """Takes the weights from `version` to the next. Nothing changes until `before_update` is first called."""
        optim, loss = self._config.optim, self._config.loss
        rate = learning_rate(optim, version, self._config.max_steps)
        for parameter_group in self.optimizer.param_groups:
            parameter_group["lr"] = rate
        count, budget = optim.num_mini_batches, self._token_budget(groups)
        longest, skip_flat = self._config.rollout.max_completion_length, not loss.beta and not loss.entropy_coef
        batches = [mini_batch(groups[index::count], budget, longest, skip_flat) for index in range(count)]
        self._score_before_updates(batches)
        updates: dict[str, list[float]] = defaultdict(list)
        for batch in batches * optim.num_iterations:
            try:
                figures = self.accumulate_gradient(batch)
                before_update()
                figures["grad_norm"] = self._update(figures["loss"])
            finally:
                self.policy.zero_grad()
            for name, value in figures.items():
                updates[name].append(value)
        means = {name: sum(values) / len(values) for name, values in updates.items()}
        return {**means, "learning_rate": rate, "skipped_updates": self._skips["total"]}

    def accumulate_gradient(self, batch: MiniBatch) -> dict[str, float]:
        config = self._config
        losses, per_token = [], defaultdict(list)
        with self.policy.running(), replaced(self._layers):
            for piece in batch.pieces:
                scores = self._module(piece.batch, config.rollout.temperature, bool(config.loss.entropy_coef))
                loss, figures = policy_loss(piece.tokens(scores), batch.totals, config.loss)
                self._accelerator.backward(loss)
                losses.append(loss.detach())
                for name, values in {**figures, "entropy": scores.entropy.detach()}.items():
                    per_token[name].append(values.float())
        # For a response that had no pass, the surprise of its sampled tokens estimates the entropy.
        for response in batch.skipped:
            per_token["entropy"].append(-torch.as_tensor(response.logprobs[response.loss_mask], device=loss.device))
        means = {name: torch.cat(values).mean().item() for name, values in per_token.items()}
        return {"loss": torch.stack(losses).sum().item(), **means}

    def state_dict(self) -> dict[str, Any]:
        moments = {name: self.optimizer.state.get(weight, {}) for name, weight in self._weights.items()}
        return {
            "weights": self._weights,
            "optimizer": moments,
            "skips": self._skips,
            "reference": self._reference_sums(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The optimizer's settings stay those of the present config."""
        shapes = [{name: value.shape for name, value in held.items()} for held in (state["weights"], self._weights)]
        if shapes[0] != shapes[1]:
            raise UserError("The checkpoint holds other weights than this run trains. Use the same model and adapter.")
        if state["reference"] and self._reference and not np.allclose(state["reference"], self._reference_sums(), 1e-9):
            raise UserError("The KL reference is the model given, and the run started from another. Load it afresh.")
        for name, weight in self._weights.items():
            weight.detach().copy_(state["weights"][name])
            moments: dict[str, Tensor] = state["optimizer"][name]
            self.optimizer.state[weight] = {key: value.to(weight.device, copy=True) for key, value in moments.items()}
        self._skips = state["skips"]

    def _reference_sums(self) -> list[float]:
        return [weight.sum(dtype=torch.float64).item() for weight in self._reference.values()]

    def _adamw(self) -> torch.optim.Optimizer:
        optim, weights = self._config.optim, self._weights.values()
        groups = [
            {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": optim.weight_decay},
            {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, betas=(optim.adam_beta1, optim.adam_beta2), eps=optim.adam_epsilon, fused=True)

    def _token_budget(self, groups: Sequence[GroupBufferEntry]) -> int:
        optim, device = self._config.optim, self.policy.device
        if not self.policy.fast:
            return 0  # one response at a time
        if optim.tokens_per_micro_batch != "auto":
            return optim.tokens_per_micro_batch
        # Gradients and bf16 casts, Adam's state, and four tensors of a head chunk's size.
        to_come = 1.5 * sum(weight.nbytes for weight in self._weights.values()) + self.optimizer_bytes_to_come
        memory = working_memory(device, spoken_for=int(to_come) + 16 * self.policy.logits_per_chunk)
        fitting = memory // self.policy.activation_bytes_per_token(optim.activation_checkpointing)
        # Under a budget near the prompt's length, each response would compute the prompt again. RAM has the slack.
        floor = 2 * max(len(group.responses[0].prompt_ids) for group in groups) if device.type == "cpu" else 0
        return max(min(fitting, _MAX_AUTO_TOKENS), floor)

    @torch.no_grad()
    def _score_before_updates(self, batches: Sequence[MiniBatch]) -> None:
        temperature = self._config.rollout.temperature
        for batch in batches:
            for piece in batch.pieces:
                if self._reference:
                    arguments = (piece.batch, temperature)
                    piece.reference = torch.func.functional_call(self.policy, self._reference, arguments).logprobs
                if batch is not batches[0]:
                    piece.old = self.policy(piece.batch, temperature).logprobs

    def _update(self, loss: float) -> float:
        """Returns the gradient's norm before clipping."""
        limit = self._config.optim.max_grad_norm or math.inf
        norm = self._accelerator.clip_grad_norm_(self._weights.values(), limit).item()
        if math.isfinite(loss) and math.isfinite(norm):
            self.optimizer.step()
            self._skips["in_a_row"] = 0
            return norm
        self._skips = {name: count + 1 for name, count in self._skips.items()}
        if self._skips["in_a_row"] >= MAX_SKIPS_IN_A_ROW:
            raise RunError(
                f"The loss or gradient was not finite in {MAX_SKIPS_IN_A_ROW} updates in a row. None was applied, and "
                "the checkpoints are intact. Try a lower optim.learning_rate, or precision fp32."
            )
        warn(f"Skipped an update whose loss is {loss:.3g} and whose gradient norm is {norm:.3g}.")
        return norm
