"""From logits to the log-probs of given tokens and the entropy, with no fp32 copy of the logits."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpo.models.compiler import Compiler, eager
from grpo.models.truncation import Truncation

# Uncompiled, rows are taken a block at a time: as many as a core's cache holds, or as keep a GPU busy.
_LOGITS_PER_CORE = 2**17
_LOGITS_ON_GPU = 2**25
_LOG2_E = math.log2(math.e)


class TokenScores(NamedTuple):
    """The log-probs of N tokens, and the entropy of the distribution at each."""

    logprobs: Tensor  # [N], fp32
    entropy: Tensor  # [N], fp32


class TruncatedScores(NamedTuple):
    """`TokenScores`, and what top-k and top-p would keep at each token."""

    logprobs: Tensor
    entropy: Tensor
    log_kept: Tensor  # [N], fp32, without a gradient


class ClassifierScores(NamedTuple):
    """A sequence classifier's score for each of N samples, in the place of a token's log-prob."""

    logprobs: Tensor  # [N], fp32
    entropy: Tensor  # zeros


Scores = TokenScores | TruncatedScores | ClassifierScores


def joined(parts: Sequence[Scores]) -> Scores:
    """The scores of several runs of tokens, one after the other."""
    return type(parts[0])(*map(torch.cat, zip(*parts, strict=True)))


class Scoring:
    """Scores the N tokens `targets`. Called again, as when a checkpoint recomputes the logits, it reuses its sums."""

    def __init__(
        self,
        targets: Tensor,
        temperature: float,
        compiler: Compiler = eager,
        truncation: Truncation | None = None,
    ) -> None:
        self._targets = targets
        self._temperature = temperature
        self._compiler = compiler
        self._truncation = truncation
        self._sums: tuple[Tensor, Tensor] | None = None
        self._log_kept: Tensor | None = None

    def __call__(self, logits: Tensor) -> Scores:
        """The scores under `logits`, [N, vocabulary], with gradients. The backward pass may overwrite `logits`."""
        if self._truncation and self._log_kept is None:
            self._log_kept = self._truncate(logits.detach(), self._truncation)
        logprobs, entropy = _Scores.apply(logits, self)
        if self._log_kept is None:
            return TokenScores(logprobs, entropy)
        return TruncatedScores(logprobs, entropy, self._log_kept)

    def forward(self, logits: Tensor) -> TokenScores:
        if self._sums is None:
            all_rows = _blocks(logits) if self._compiler is eager else [slice(None)]
            blocks = [self._sum(logits[rows]) for rows in all_rows]
            lse, entropy = (torch.cat(parts) for parts in zip(*blocks, strict=True))
            self._sums = lse, entropy
        lse, entropy = self._sums
        chosen = logits.gather(1, self._targets[:, None])[:, 0].float()
        return TokenScores(chosen / self._temperature - lse, entropy.clone())

    def backward(self, logits: Tensor, d_logprobs: Tensor | None, d_entropy: Tensor | None) -> Tensor:
        """The gradient of the logits. An incoming gradient is None if the loss does not depend on that result."""
        assert self._sums is not None
        lse, entropy = self._sums
        if d_logprobs is None:
            d_logprobs = torch.zeros_like(lse)
        columns = [self._targets, lse, d_logprobs.contiguous()]  # each has a value for each token
        if d_entropy is not None:
            columns += [entropy, d_entropy.contiguous()]
        if self._compiler is not eager and len(logits):
            return self._compiler(_fused_gradient)(logits, self._temperature, *columns)
        for rows in _blocks(logits):
            logits[rows] = _gradient(logits[rows], self._temperature, *(column[rows] for column in columns))
        return logits

    def _sum(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        compiler = self._compiler if len(logits) else eager
        return compiler(_lse_and_entropy)(logits, self._temperature)

    def _truncate(self, logits: Tensor, truncation: Truncation) -> Tensor:
        parts = []
        for rows in _blocks(logits):
            probabilities = (logits[rows].float() / self._temperature).softmax(1)
            parts.append(truncation.log_kept(probabilities, self._targets[rows]))
        return torch.cat(parts)


def _blocks(logits: Tensor) -> Iterator[slice]:
    """The rows of the logits, a block at a time. There is always one block, if only an empty one."""
    rows, vocabulary = logits.shape
    size = _LOGITS_PER_CORE * torch.get_num_threads() if logits.is_cpu else _LOGITS_ON_GPU
    step = max(1, size // vocabulary)
    return (slice(start, start + step) for start in range(0, max(rows, 1), step))


class _Scores(torch.autograd.Function):
    """Gives autograd the two passes of a `Scoring`."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(logits)
        ctx.set_materialize_grads(False)  # so that an unused entropy costs nothing
        ctx.scoring = scoring
        logprobs, entropy = scoring.forward(logits)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor, None]:
        (logits,) = ctx.saved_tensors
        return ctx.scoring.backward(logits.detach(), d_logprobs, d_entropy), None


def _lse_and_entropy(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Each row's log-sum-exp (lse) and entropy. It uses `exp2`, since a CPU's `exp` is slow where it underflows."""
    exponents = logits.to(torch.float32, copy=True)
    peak = exponents.amax(1)
    exponents.sub_(peak[:, None]).mul_(_LOG2_E / temperature)
    weights = exponents.exp2()
    total = weights.sum(1)
    mean_exponent = weights.mul_(exponents).sum(1) / total
    return peak / temperature + total.log(), total.log() - mean_exponent / _LOG2_E


def _through_softmax(
    logits: Tensor,
    temperature: float,
    lse: Tensor,
    d_logprobs: Tensor,
    entropy: Tensor | None = None,
    d_entropy: Tensor | None = None,
) -> Tensor:
    """The gradient of the logits, but for the target's own term: -p (d_logprob + d_entropy (log p + H)) / T."""
    logprobs = torch.add(-lse[:, None], logits.float(), alpha=1 / temperature)
    factor = d_logprobs[:, None]
    if entropy is not None and d_entropy is not None:
        factor = factor + d_entropy[:, None] * (logprobs + entropy[:, None])
    return logprobs.mul_(_LOG2_E).exp2_().mul_(-factor / temperature)


def _gradient(
    logits: Tensor, temperature: float, targets: Tensor, lse: Tensor, d_logprobs: Tensor, *of_entropy: Tensor
) -> Tensor:
    gradient = _through_softmax(logits, temperature, lse, d_logprobs, *of_entropy)
    return gradient.scatter_add_(1, targets[:, None], d_logprobs[:, None] / temperature)


def _fused_gradient(
    logits: Tensor, temperature: float, targets: Tensor, lse: Tensor, d_logprobs: Tensor, *of_entropy: Tensor
) -> Tensor:
    """`_gradient` with a comparison for the scatter, which the compiler could not make part of one kernel."""
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    gradient = _through_softmax(logits, temperature, lse, d_logprobs, *of_entropy)
    return (gradient + is_target * d_logprobs[:, None] / temperature).to(logits.dtype)
