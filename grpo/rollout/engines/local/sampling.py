"""Chooses each row's next token from its logits, with temperature, top-k and top-p."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from grpo.models.transfers import upload
from grpo.rollout.engines.interface import SamplingParams
from grpo.rollout.engines.local.request_state import RequestState

# Sampling holds a row's logits, probabilities and a padded copy; top-p sorts them too.
BYTES_PER_LOGIT = 40
_BLOCK = 128  # divides most vocabularies


def extend(requests: Sequence[RequestState], logits: Tensor) -> None:
    """Appends a sampled token to each request. They share a distribution; `logits` is [requests, vocabulary]."""
    draws = upload(np.concatenate([request.draws(1) for request in requests]), logits.device)
    tokens, logprobs = sample(logits, requests[0].sampling, draws)
    for request, token, logprob in zip(requests, tokens.tolist(), logprobs.tolist(), strict=True):
        request.append(token, logprob)


def sample(logits: Tensor, sampling: SamplingParams, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's token and its log-prob. The token is where the cumulative distribution passes the draw, in [0, 1)."""
    tempered = logits if sampling.temperature in (0, 1) else logits.float() / sampling.temperature
    probabilities = tempered.softmax(-1, dtype=torch.float32)
    if sampling.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        tokens = _search_by_blocks(_truncated(probabilities, sampling), draws[:, None])
    return tokens[:, 0], probabilities.gather(-1, tokens)[:, 0].log()


def _search_by_blocks(weights: Tensor, draws: Tensor) -> Tensor:
    """The token on which each draw falls, found as a block of the vocabulary and then a token in that block.

    A running sum over the whole vocabulary would be a tenth of a CPU's decoding time.
    """
    rows, vocabulary = weights.shape
    padding = -vocabulary % _BLOCK
    if padding:
        weights = pad(weights, (0, padding))
    blocks = weights.view(rows, -1, _BLOCK)
    block, draws_in_block = _search(blocks.sum(-1), draws)
    block_weights = blocks.take_along_dim(block[..., None], dim=1)[:, 0]
    offset, _ = _search(block_weights, draws_in_block)
    return (block * _BLOCK + offset).clamp_(max=vocabulary - 1)


def _search(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """The column in which each draw falls, and how far through that column's weight, in [0, 1)."""
    edges = pad(weights.cumsum(-1, dtype=torch.float64), (1, 0))
    points = draws * edges[:, -1:]
    # NaN logits find no column; the learner skips such a step.
    column = (torch.searchsorted(edges, points, right=True) - 1).clamp_(0, weights.shape[1] - 1)
    start = edges.gather(1, column)
    end = edges.gather(1, column + 1)
    return column, ((points - start) / (end - start)).clamp_(max=1 - 2**-53)


def _truncated(probabilities: Tensor, sampling: SamplingParams) -> Tensor:
    """Zeroes what top-k cuts, and then what top-p cuts of the rest. Tokens that tie with the last one kept are kept."""
    if not sampling.top_k and sampling.top_p == 1:
        return probabilities
    vocabulary = probabilities.shape[-1]
    likeliest = probabilities.topk(min(sampling.top_k or vocabulary, vocabulary)).values
    cumulative = likeliest.cumsum(-1)
    last = (cumulative < sampling.top_p * cumulative[:, -1:]).sum(-1, keepdim=True)
    return probabilities.masked_fill_(probabilities < likeliest.gather(-1, last), 0)
