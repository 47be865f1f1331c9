"""A loss as the learner takes it: a function from named tensors to a loss for each token."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpo.learner.user_function import UserFunction
from grpo.models.memory import is_out_of_memory
from grpo.models.packing import MicroBatch, examples_of, scored_tokens
from grpo.models.scores import Scores
from grpo.models.transfers import upload
from grpo.records import Sample
from grpo.runtime.errors import RunError, UserError, brief

FROM_THE_MODEL = ("logprobs", "entropy", "log_kept", "sample_index")
FROM_A_CLASSIFIER = ("scores", "sample_index")


@dataclass(frozen=True)
class ScoreGradient:
    """The gradient of a loss with respect to N tokens' scores. It is all that the model's backward pass needs."""

    logprobs: Tensor  # [N]
    entropy: Tensor | None = None  # None if the loss does not depend on it

    def linear_loss(self, scores: Scores) -> Tensor:
        """A loss that has this gradient."""
        loss = (self.logprobs * scores.logprobs).sum()
        if self.entropy is not None:
            loss = loss + (self.entropy * scores.entropy).sum()
        return loss


@dataclass(frozen=True)
class LossValue:
    """What a loss made of a micro-batch's N tokens."""

    losses: Tensor  # [N]
    metrics: dict[str, Tensor]
    gradient: ScoreGradient
    is_differentiable: bool  # false if the losses are constants, whose gradient is 0


class Loss:
    """Calls a loss function on one example at a time, so that it cannot depend on how the samples were packed.

    An example is one sample, unless several name the same `example`.
    A function that names `sample_index` gets a whole micro-batch at once, which launches fewer kernels.
    """

    def __init__(self, function: Callable[..., Any], samples: Sequence[Sample], of_classifier: bool = False) -> None:
        """Refuses a function that names an argument which these samples do not all have."""
        arrays = dict.fromkeys(name for sample in samples for name in sample.arrays)
        name = getattr(function, "__name__", type(function).__name__)
        offered = FROM_A_CLASSIFIER if of_classifier else FROM_THE_MODEL
        self.differentiable = ("scores",) if of_classifier else ("logprobs", "entropy")
        self._function = UserFunction(
            f"The loss {name}", function, [*offered, *arrays], for_kwargs=[*self.differentiable, *arrays]
        )
        self.label = self._function.label
        self._arrays = [name for name in self._function.wanted if name not in offered]
        self.wants_log_kept = "log_kept" in self._function.wanted and not of_classifier
        for index, sample in enumerate(samples):
            for name in self._arrays:
                if name not in sample.arrays:
                    raise UserError(f"Sample {index} has no array {name!r}, which others have. {self.label} takes it.")

    @torch.enable_grad()
    def __call__(self, batch: MicroBatch, scores: Scores) -> LossValue:
        """Differentiates the loss as far as the scores, and leaves the model's own graph alone."""
        logprobs = scores.logprobs.detach().requires_grad_()
        entropy = scores.entropy.detach().requires_grad_()
        given = {
            "logprobs": logprobs,
            "scores": logprobs,
            "entropy": entropy,
            "log_kept": getattr(scores, "log_kept", torch.zeros_like(logprobs)),
        }
        lengths = [scored_tokens(sample) for sample in batch.samples]
        for name in self._arrays:
            given[name] = upload(_scored_values(batch.samples, name, lengths), logprobs.device)
        if "sample_index" in self._function.wanted:
            given["sample_index"] = upload(np.repeat(np.arange(len(lengths)), lengths), logprobs.device)
            lengths = [sum(lengths)]
        else:
            lengths = [sum(lengths[index] for index in example) for example in examples_of(batch.samples)]

        parts = {name: given[name].split(lengths) for name in self._function.wanted}
        losses = []
        metrics = defaultdict(list)
        for index, length in enumerate(lengths):
            # Copies, which the function may change in place.
            result = self._function({name: values[index].clone() for name, values in parts.items()})
            own_losses, own_metrics = self._checked(result, length)
            losses.append(own_losses)
            for name, values in own_metrics.items():
                metrics[name].append(values.detach().flatten())

        joined = torch.cat(losses)
        of_logprobs, of_entropy = self._differentiate(joined, logprobs, entropy)
        return LossValue(
            losses=joined.detach(),
            metrics={name: torch.cat(values) for name, values in metrics.items()},
            gradient=ScoreGradient(torch.zeros_like(logprobs) if of_logprobs is None else of_logprobs, of_entropy),
            is_differentiable=joined.requires_grad,
        )

    def _differentiate(self, losses: Tensor, *scores: Tensor) -> Sequence[Tensor | None]:
        """The gradient of the losses' sum for each of `scores`; None where they do not depend on it."""
        if not losses.requires_grad:
            return [None] * len(scores)
        for leaf in _leaves(losses):
            if not any(leaf is own for own in scores):
                raise RunError(
                    f"{self.label} depends on a tensor of shape {list(leaf.shape)} that needs a gradient. Only "
                    f"{' and '.join(self.differentiable)} get one: detach anything else."
                )
        try:
            return torch.autograd.grad(losses.sum(), scores, allow_unused=True)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise RunError(f"{self.label} cannot be differentiated. {brief(error)}") from error

    def _checked(self, result: Any, length: int) -> tuple[Tensor, Mapping[str, Tensor]]:
        has_metrics = isinstance(result, tuple) and len(result) == 2
        losses, metrics = result if has_metrics else (result, {})
        if not isinstance(losses, Tensor) or losses.shape != (length,):
            raise self._function.wrong_result(f"a tensor with a loss for each of the {length} tokens", losses)
        if not isinstance(metrics, Mapping) or not all(isinstance(values, Tensor) for values in metrics.values()):
            raise self._function.wrong_result("its metrics as a dict of tensors", metrics)
        if "entropy" in metrics:
            raise RunError(f"{self.label} reports a metric called 'entropy', as the learner does. Rename it.")
        return losses, metrics


def _leaves(tensor: Tensor) -> Iterator[Tensor]:
    """The tensors to which a backward pass from this one would give a gradient."""
    pending: list[Any] = [tensor.grad_fn]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            yield node.variable
        pending += [earlier for earlier, _ in node.next_functions]


def _scored_values(samples: Sequence[Sample], name: str, lengths: Sequence[int]) -> np.ndarray:
    """An array's entries for the ids whose mask is on, sample after sample."""
    if all(sample.arrays[name].ndim == 0 for sample in samples):
        values = np.repeat([sample.arrays[name] for sample in samples], lengths)
    else:
        values = np.concatenate([_for_each_id(sample, name)[sample.loss_mask] for sample in samples])
    if values.dtype.kind == "f":
        return values.astype(np.float32, copy=False)
    return values if values.dtype == np.bool_ else values.astype(np.int64, copy=False)


def _for_each_id(sample: Sample, name: str) -> np.ndarray:
    array = sample.arrays[name]
    return array if array.ndim else np.full(len(sample.ids), array)
