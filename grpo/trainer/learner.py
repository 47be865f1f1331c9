"""One step of learning: a batch of groups in, the next version of the weights out."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from grpo.algorithms.custom_loss import custom_loss
from grpo.algorithms.losses import policy_loss
from grpo.buffer import GroupBufferEntry
from grpo.learner.config import OptimConfig
from grpo.models.accumulation import accumulating_layers
from grpo.models.forwards import Forwards, checkpointed_layers, replaced
from grpo.models.hardware import working_memory
from grpo.models.stash import Stash
from grpo.models.truncation import Truncation
from grpo.models.weights import whole_shape
from grpo.runtime.console import warn
from grpo.runtime.errors import RunError, UserError
from grpo.runtime.phases import phase
from grpo.runtime.ranks import Ranks
from grpo.trainer.batches import MiniBatch, Piece, mini_batch, padded
from grpo.trainer.config import RunConfig
from grpo.trainer.layout import Layout
from grpo.trainer.loss_scale import LossScale
from grpo.trainer.memory import MemoryGuard

MAX_SKIPS_IN_A_ROW = 3
_MAX_AUTO_TOKENS = 16384
_CPU_ACTIVATION_BYTES = 5 * 2**28


def learning_rate(optim: OptimConfig, steps_done: int, max_steps: int) -> float:
    if steps_done < optim.warmup_steps:
        factor = steps_done / optim.warmup_steps
    else:
        progress = (steps_done - optim.warmup_steps) / (max_steps - optim.warmup_steps)
        falling = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        factor = falling[optim.lr_scheduler_type]
    return (optim.learning_rate or 0.0) * factor


class Learner:
    """Each rank has one. The leader's is given the batch, and hands the others their shares."""

    def __init__(
        self,
        layout: Layout,
        config: RunConfig,
        ranks: Ranks,
        starting_sums: Sequence[float] = (),
        truncation: Truncation | None = None,
    ) -> None:
        """`starting_sums` tell one KL reference from another. The sampler's log-probs are taken after `truncation`."""
        self.layout, self.policy, self._config, self._ranks = layout, layout.policy, config, ranks
        self._starting_sums = list(starting_sums)
        self._truncation = truncation
        self._custom = custom = custom_loss(config.loss)
        self._needs_reference = bool(config.loss.beta or (custom and custom.needs_reference))
        self._needs_entropy = bool(config.loss.entropy_coef or (custom and custom.needs_entropy))
        if self._needs_reference:
            layout.keep_reference()
        self._layers = checkpointed_layers(self.policy) if config.optim.activation_checkpointing else {}
        if config.optim.activation_checkpointing and not self._layers:
            raise UserError("optim.activation_checkpointing: this model does not mark its layers for it.")
        is_alone = ranks.count == 1 and not layout.zero_stage
        self._tunes_for_cpu = is_alone and self.policy.fast and self.policy.device.type == "cpu"
        self._skips = {"total": 0, "in_a_row": 0}
        self._loss_scale = LossScale() if self.policy.compute_dtype == torch.float16 else None
        self._before_update: Callable[[], None] = lambda: None
        # Other ranks would be waiting inside a collective, and ZeRO would hold part of a gradient.
        self._memory = MemoryGuard(is_alone, self.policy.zero_grad)
        ranks.serve(self)

    @property
    def is_skipping(self) -> bool:
        """The last update was not finite, so the weights may have diverged."""
        return self._skips["in_a_row"] > 0

    def step(
        self, groups: Sequence[GroupBufferEntry], version: int, before_update: Callable[[], None] = lambda: None
    ) -> dict[str, float]:
        """Takes the weights from `version` to the next. Nothing changes until `before_update` is first called."""
        optim, loss, self._before_update = self._config.optim, self._config.loss, before_update
        rate, count = learning_rate(optim, version, self._config.max_steps), optim.num_mini_batches
        skip_flat = not (loss.beta or loss.entropy_coef or self._custom)
        rules = self._config.rollout.max_completion_length, skip_flat, loss.mask_truncated_completions
        shares = [mini_batch(groups[index::count], *rules).shares(self._ranks.count) for index in range(count)]
        orders = [(own, rate, self._loss_scale) for own in zip(*shares, strict=True)]
        updates = self._ranks.each(self._learn, orders)[0]
        for figures in updates:
            self._count_skip(figures)
        means = {name: sum(figures[name] for figures in updates) / len(updates) for name in updates[0]}
        if self._loss_scale:
            means["loss_scale"] = self._loss_scale.value
        return {**means, "learning_rate": rate, "skipped_updates": self._skips["total"]}

    def accumulate_gradient(self, batch: MiniBatch, pieces: Sequence[Piece]) -> dict[str, float]:
        """Returns the figures of all ranks together."""
        config, layout = self._config, self.layout
        losses, sums, counts = [], defaultdict[str, Any](float), Counter[str]()
        keeping = self._keeper_of_activations(pieces)
        with self.policy.running(), replaced({**self._layers, **self._accumulating_layers()}):
            for piece in pieces:
                with layout.accumulating(is_last=piece is pieces[-1]):
                    with phase("forward"):
                        with keeping():
                            scores = layout.module(
                                piece.batch,
                                temperature=config.rollout.temperature,
                                entropy_grad=self._needs_entropy,
                                head_chunks=piece.head_chunks,
                                truncation=self._truncation if piece.old is None else None,
                            )
                        loss, figures = policy_loss(piece.tokens(scores), batch.totals, config.loss, self._custom)
                    # Ranks average their gradients. A loss that is not finite spoils them, so that all ranks skip.
                    with phase("backward"):
                        layout.backward(loss * (self._ranks.count + 0 * loss.detach()))
                losses.append(loss.detach())
                for name, values in {**figures, "entropy": scores.entropy.detach()}.items():
                    sums[name] += values.sum(dtype=torch.float32)
                    counts[name] += len(values)
        # For a response that had no pass, the surprise of its sampled tokens estimates the entropy.
        # Under top-k or top-p it would fall short, since the surprising tokens are never sampled.
        is_truncated = config.rollout.top_k or config.rollout.top_p < 1
        for response in [] if is_truncated else batch.skipped:
            sums["entropy"] -= float(response.logprobs[response.loss_mask].sum())
            counts["entropy"] += int(response.loss_mask.sum())
        own = [(torch.stack(losses).sum().item(), 0), *((sums[name].item(), counts[name]) for name in sums)]
        (total_loss, _), *totals = np.sum(self._ranks.all_gather(own), axis=0).tolist()
        means = {name: total / max(count, 1) for name, (total, count) in zip(sums, totals, strict=True)}
        return {"loss": total_loss, **means}

    def state_dict(self) -> dict[str, Any]:
        saved = {name: self.layout.saved(name) for name in self.layout.trained}
        return {
            "weights": {name: weight for name, (weight, _) in saved.items()},
            "optimizer": {name: moments for name, (_, moments) in saved.items()},
            "skips": self._skips,
            "loss_scale": asdict(self._loss_scale) if self._loss_scale else None,
            "reference": self._starting_sums,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The optimizer's settings stay those of the present config."""
        theirs, ours = (
            {name: whole_shape(one) for name, one in held.items()} for held in (state["weights"], self.layout.trained)
        )
        if theirs != ours:
            raise UserError("The checkpoint holds other weights than this run trains. Use the same model and adapter.")
        if (
            state["reference"]
            and self._starting_sums
            and not np.allclose(state["reference"], self._starting_sums, 1e-9)
        ):
            raise UserError("The KL reference is the model given, and the run started from another. Load it afresh.")
        for name in ours:
            self.layout.restore(name, state["weights"][name], state["optimizer"][name])
        self._skips = state["skips"]
        if self._loss_scale and state.get("loss_scale"):
            self._loss_scale = LossScale(**state["loss_scale"])

    def _learn(self, share: tuple[Sequence[MiniBatch], float, LossScale | None]) -> list[dict[str, float]]:
        """Returns each update's figures. The loss scale is the leader's, which alone reads a checkpoint."""
        batches, rate, self._loss_scale = share
        for parameter_group in self.layout.optimizer.param_groups:
            parameter_group["lr"] = rate
        work = [(batch, self._pieces(batch)) for batch in batches]
        all_pieces = [pieces for _, pieces in work]
        with phase("forward"), replaced(self._accumulating_layers()):  # so that these passes round as the next do
            self._memory.run(partial(self._score_before_updates, all_pieces), all_pieces)
        updates = []
        for batch, pieces in work * self._config.optim.num_iterations:
            update = partial(self._update, batch, pieces, all_pieces)
            updates.append(self._with_loss_scale(update, self._loss_scale) if self._loss_scale else update())
        return updates

    def _update(self, batch: MiniBatch, pieces: list[Piece], all_pieces: Sequence[list[Piece]]) -> dict[str, float]:
        try:
            figures = self._memory.run(partial(self.accumulate_gradient, batch, pieces), all_pieces)
            self._before_update()
            with phase("optimizer"):
                return {**figures, "grad_norm": self.layout.update()}
        finally:
            self.policy.zero_grad()

    def _with_loss_scale(self, update: Callable[[], dict[str, float]], scale: LossScale) -> dict[str, float]:
        """Repeats an update that overflows, at lower scales. If none helps, the scale was not at fault, and stays."""
        while True:
            self.layout.loss_scale = scale.value
            figures = update()
            if math.isfinite(figures["grad_norm"]):
                self._loss_scale = scale.after_update()
                return figures
            if not math.isfinite(figures["loss"]) or not scale.can_fall:
                return figures
            scale = scale.after_overflow()

    def _pieces(self, batch: MiniBatch) -> list[Piece]:
        """ZeRO needs as many on every rank, and stage 3 as many calls of the head in each."""
        pieces = batch.pieces(min(self._token_budget(batch), self._memory.budget))
        chunks = self._ranks.all_gather([self.policy.head_chunks(piece.batch) for piece in pieces])
        pieces = padded(pieces, max(1, *map(len, chunks)))  # with all masked, Adam is still owed its zero gradient
        if self.layout.is_sharded:
            for piece, counts in zip(pieces, zip_longest([1], *chunks, fillvalue=1), strict=True):
                piece.head_chunks = max(counts)
        return pieces

    def _accumulating_layers(self) -> Forwards:
        """Found at each step, since a callback may freeze some."""
        return accumulating_layers(self.policy) if self._tunes_for_cpu else {}

    def _keeper_of_activations(self, pieces: Sequence[Piece]) -> Callable[[], AbstractContextManager[None]]:
        if not self._tunes_for_cpu:
            return nullcontext
        return Stash(self._bytes_per_token * max(len(piece.batch.tree.ids) for piece in pieces), self.policy).filling

    @property
    def _bytes_per_token(self) -> int:
        return self.policy.activation_bytes_per_token(self._config.optim.activation_checkpointing, self._tunes_for_cpu)

    def _token_budget(self, batch: MiniBatch) -> int:
        optim, device = self._config.optim, self.policy.device
        if not self.policy.fast:
            return 0  # one response at a time
        if optim.tokens_per_micro_batch != "auto":
            return optim.tokens_per_micro_batch
        head = 3 * self.policy.head_chunk_bytes  # a chunk's logits, their gradient, and the head's own
        to_come = self.layout.gradient_bytes + self.layout.optimizer_bytes_to_come + head
        memory = working_memory(device, to_come, _CPU_ACTIVATION_BYTES)
        fitting = memory // self._bytes_per_token
        # Under a budget near the prompt's length, each response would compute the prompt again. RAM has the slack.
        floor = 2 * max((len(one.prompt_ids) for one in batch.responses), default=0) if device.type == "cpu" else 0
        return max(min(fitting, _MAX_AUTO_TOKENS), floor)

    @torch.no_grad()
    def _score_before_updates(self, batches: Sequence[Sequence[Piece]]) -> None:
        for pieces in batches:
            for piece in pieces:
                arguments = piece.batch, self._config.rollout.temperature, False, piece.head_chunks
                if self._needs_reference:
                    piece.reference = self.layout.reference_scores(*arguments).logprobs
                if pieces is not batches[0]:
                    piece.keep_as_old(self.policy(*arguments, truncation=self._truncation))

    def _count_skip(self, figures: dict[str, float]) -> None:
        if math.isfinite(norm := figures["grad_norm"]):
            self._skips["in_a_row"] = 0
            return
        self._skips = {name: count + 1 for name, count in self._skips.items()}
        if self._skips["in_a_row"] >= MAX_SKIPS_IN_A_ROW:
            raise RunError(
                f"The loss or gradient was not finite in {MAX_SKIPS_IN_A_ROW} updates in a row. None was applied, and "
                "the checkpoints are intact. Try a lower optim.learning_rate, or precision fp32."
            )
        warn(f"Skipped an update whose loss is {figures['loss']:.3g} and whose gradient norm is {norm:.3g}.")
