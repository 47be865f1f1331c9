"""From logits to the log-probs of given tokens, and the entropy."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

_LOGITS_IN_CACHE = 2**17


class TokenScores(NamedTuple):
    logprobs: Tensor  # [N], fp32
    entropy: Tensor  # [N], fp32


def score(logits: Tensor, targets: Tensor, temperature: float, entropy_grad: bool) -> TokenScores:
    """`logits` is fp32 [N, vocabulary], and may be overwritten."""
    if not entropy_grad:
        return TokenScores(*_ScoreInPlace.apply(logits, targets[:, None], temperature))
    logprobs = _log_softmax(logits, temperature)
    return TokenScores(logprobs.gather(-1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1))


class _ScoreInPlace(torch.autograd.Function):
    """One buffer holds the logits, then the probabilities, then the gradient. Autograd alone would fill five."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        buffer, chosen, entropy = logits.detach(), [], []
        rows = max(1, _LOGITS_IN_CACHE * torch.get_num_threads() // logits.shape[1] if logits.is_cpu else len(logits))
        for block, ids in zip(buffer.split(rows), targets.split(rows), strict=True):
            logprobs = _log_softmax(block, temperature)
            chosen.append(logprobs.gather(-1, ids)[:, 0])
            torch.mul(logprobs, math.log2(math.e), out=block).exp2_()  # a CPU's `exp` is slow where it underflows
            entropy.append(-logprobs.mul_(block).sum(-1))
        ctx.save_for_backward(buffer, targets)
        ctx.temperature, scores = temperature, (torch.cat(chosen), torch.cat(entropy))
        ctx.mark_non_differentiable(scores[1])
        return scores

    @staticmethod
    def backward(ctx: Any, d_chosen: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        probabilities, targets = ctx.saved_tensors
        weights = d_chosen[:, None] / ctx.temperature
        return probabilities.mul_(-weights).scatter_add_(-1, targets, weights), None, None


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)
