"""A response being written, and the choice of its next token."""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from grpo.models.transfers import upload
from grpo.records import FinishReason
from grpo.rollout.engines.interface import Request, Sampling

# Sampling holds a row's logits, probabilities and a padded copy; top-p sorts them too.
BYTES_PER_LOGIT = 40
_BLOCK = 128  # divides most vocabularies


class Draft:
    """Has its own random numbers, one for each position, so its tokens do not depend on the rest of the batch."""

    def __init__(self, request: Request, decode: Callable[[list[int]], str]) -> None:
        self.sampling = request.sampling
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        self._request = request
        self._earlier = request.generated
        self._decode = decode
        self._draws = np.random.default_rng(request.seed).random(request.sampling.max_tokens)
        self.finish_reason: FinishReason | None = None if self.allowance > 0 else "length"
        self.restart()

    def restart(self) -> None:
        """Makes all that it has written part of its context, to be read again."""
        written = np.array([*self._earlier, *self.ids], np.int32)
        self.context = np.concatenate([self._request.prompt_ids, written], dtype=np.int32)
        self.context_key = self.context.tobytes()
        self._ids_in_context = len(self.ids)

    @property
    def ids_past_context(self) -> list[int]:
        return self.ids[self._ids_in_context :]

    @property
    def allowance(self) -> int:
        """The tokens that it may yet write."""
        return self.sampling.max_tokens - len(self._earlier) - len(self.ids)

    @property
    def distribution(self) -> tuple[float, float, int]:
        """Drafts with the same one can be sampled together."""
        return self.sampling.temperature, self.sampling.top_p, self.sampling.top_k

    def draws(self, count: int) -> NDArray[np.float64]:
        """For its next tokens."""
        return self._draws[len(self._earlier) + len(self.ids) :][:count]

    def append(self, token: int, logprob: float) -> None:
        self.ids.append(token)
        self.logprobs.append(logprob)
        if token in self.sampling.stop_token_ids or self._wrote_stop_string():
            self.finish_reason = "stop"
        elif not self.allowance:
            self.finish_reason = "length"

    def _wrote_stop_string(self) -> bool:
        reach = self.sampling.stop_reach
        return reach > 0 and self.sampling.has_stop_string([*self._earlier[-reach:], *self.ids[-reach:]], self._decode)


def requeue(running: Sequence[Draft], waiting: deque[Draft]) -> None:
    """Puts the unfinished drafts of a batch that is given up at the head of the queue."""
    for draft in reversed(running):
        if not draft.finish_reason:
            draft.restart()
            waiting.appendleft(draft)


def extend(drafts: Sequence[Draft], logits: Tensor) -> None:
    """Appends a token to each draft. They have one distribution, and `logits` is [drafts, vocabulary]."""
    draws = upload(np.concatenate([draft.draws(1) for draft in drafts]), logits.device)
    tokens, logprobs = sample(logits, drafts[0].sampling, draws)
    for draft, token, logprob in zip(drafts, tokens.tolist(), logprobs.tolist(), strict=True):
        draft.append(token, logprob)


def sample(logits: Tensor, sampling: Sampling, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Inverts each row's cumulative distribution at its draw, a number in [0, 1). Returns tokens and log-probs."""
    tempered = logits if sampling.temperature in (0, 1) else logits.float() / sampling.temperature
    probabilities = tempered.softmax(-1, dtype=torch.float32)
    if sampling.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        tokens = _search_by_blocks(_truncated(probabilities, sampling), draws[:, None])
    return tokens[:, 0], probabilities.gather(-1, tokens)[:, 0].log()


def _search_by_blocks(weights: Tensor, draws: Tensor) -> Tensor:
    """A block, and then a token in it: a running sum over the whole vocabulary is a tenth of a CPU's decoding."""
    rows, vocabulary = weights.shape
    blocks = (pad(weights, (0, spare)) if (spare := -vocabulary % _BLOCK) else weights).view(rows, -1, _BLOCK)
    block, draws = _search(blocks.sum(-1), draws)
    place, _ = _search(blocks.take_along_dim(block[..., None], 1)[:, 0], draws)
    return (block * _BLOCK + place).clamp_(max=vocabulary - 1)


def _search(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """The column in which each draw falls, and how far through that column's weight, in [0, 1)."""
    edges = pad(weights.cumsum(-1, dtype=torch.float64), (1, 0))
    points = draws * edges[:, -1:]
    # NaN logits find no column; the learner skips such a step.
    column = (torch.searchsorted(edges, points, right=True) - 1).clamp_(0, weights.shape[1] - 1)
    start, end = edges.gather(1, column), edges.gather(1, column + 1)
    return column, ((points - start) / (end - start)).clamp_(max=1 - 2**-53)


def _truncated(probabilities: Tensor, sampling: Sampling) -> Tensor:
    """Top-k, then top-p of what remains. Tokens that tie with the last one kept are kept."""
    if not sampling.top_k and sampling.top_p == 1:
        return probabilities
    vocabulary = probabilities.shape[-1]
    likeliest = probabilities.topk(min(sampling.top_k or vocabulary, vocabulary)).values
    cumulative = likeliest.cumsum(-1)
    last = (cumulative < sampling.top_p * cumulative[:, -1:]).sum(-1, keepdim=True)
    return probabilities.masked_fill_(probabilities < likeliest.gather(-1, last), 0)
