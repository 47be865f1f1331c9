"""What a pass over samples gives back, and how the ranks' parts of it are put together."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grpo.learner.loss import LossValue
from grpo.models.experts.load import ExpertLoad
from grpo.models.packing import MicroBatch, scored_tokens
from grpo.models.scores import ClassifierScores, Scores, TruncatedScores
from grpo.runtime.errors import RunError


@dataclass(frozen=True)
class PassResult:
    """The outcome of `Learner.forward` or `forward_backward`. Tensors are on the CPU, with no gradient."""

    loss: float  # the sum over all tokens
    metrics: dict[str, float]  # the mean `entropy`, the mean of each tensor that the loss reported, and `experts/*`
    logprobs: list[Tensor]  # for each sample, of the ids whose mask is on; of a classifier, its one score
    log_kept: list[Tensor] | None = None  # likewise, if the loss named it


class NotFinite(RunError):
    """A loss or a gradient was NaN or infinite. No weight has changed."""

    def __init__(self, message: str, result: PassResult | None = None) -> None:
        super().__init__(message)
        self.result = result  # of the pass, if it was its loss


@dataclass(frozen=True)
class RankResult:
    """One rank's part of a `PassResult`. Its arrays have the samples' tokens in the order in which they were run."""

    order: list[int]  # the samples' indices in the call
    lengths: list[int]
    logprobs: NDArray[np.float32]
    log_kept: NDArray[np.float32] | None
    loss: float
    sums: dict[str, float]
    counts: dict[str, int]
    not_finite: int | None  # a sample whose loss is not
    is_differentiable: bool
    failure: RunError | None  # of the loss function
    expert_load: ExpertLoad | None = None


class ResultBuilder:
    """Collects a rank's micro-batches on its device, so that the host waits for them only once, in `build`."""

    def __init__(self, indices: Sequence[int]) -> None:
        """`indices` are those of this rank's samples in the whole call."""
        self._indices = indices
        self.failure: RunError | None = None
        self._order: list[int] = []
        self._lengths: list[int] = []
        self._logprobs: list[Tensor] = []
        self._log_kept: list[Tensor] = []
        self._losses: list[Tensor] = []
        self._sums: dict[str, Any] = defaultdict(float)
        self._counts = Counter[str]()
        self._is_differentiable = False
        self._load: ExpertLoad | None = None

    def add_scores(self, batch: MicroBatch, scores: Scores) -> None:
        self._order += [self._indices[place] for place in batch.indices]
        self._lengths += map(scored_tokens, batch.samples)
        self._logprobs.append(scores.logprobs.detach())
        if isinstance(scores, TruncatedScores):
            self._log_kept.append(scores.log_kept)
        if not isinstance(scores, ClassifierScores):
            self._add_metric("entropy", scores.entropy.detach())

    def add_loss(self, value: LossValue) -> None:
        self._losses.append(value.losses)
        self._is_differentiable |= value.is_differentiable
        for name, values in value.metrics.items():
            self._add_metric(name, values)

    def add_load(self, load: ExpertLoad) -> None:
        self._load = self._load + load if self._load else load

    def build(self) -> RankResult:
        losses = _on_host(self._losses)
        bad_tokens = np.flatnonzero(~np.isfinite(losses))
        not_finite = None
        if len(bad_tokens):
            not_finite = self._order[np.searchsorted(np.cumsum(self._lengths), bad_tokens[0], side="right")]
        return RankResult(
            order=self._order,
            lengths=self._lengths,
            logprobs=_on_host(self._logprobs),
            log_kept=_on_host(self._log_kept) if self._log_kept else None,
            loss=float("nan") if len(bad_tokens) else float(losses.sum(dtype=np.float64)),
            sums={name: float(total) for name, total in self._sums.items()},
            counts=dict(self._counts),
            not_finite=not_finite,
            is_differentiable=self._is_differentiable,
            failure=self.failure,
            expert_load=self._load.on_host() if self._load else None,
        )

    def _add_metric(self, name: str, values: Tensor) -> None:
        self._sums[name] = self._sums[name] + values.sum(dtype=torch.float32)
        self._counts[name] += len(values)


def join_results(parts: Sequence[RankResult], sample_count: int) -> PassResult:
    """The result of the whole call. A sample that no rank ran has no token to score."""

    def by_sample(arrays: Sequence[NDArray[np.float32] | None]) -> list[Tensor]:
        tensors = [torch.empty(0)] * sample_count
        for part, array in zip(parts, arrays, strict=True):
            if not part.order:
                continue
            assert array is not None
            start = 0
            for index, length in zip(part.order, part.lengths, strict=True):
                # Sliced by NumPy: a tensor's slice would be pickled with all the others' values.
                tensors[index] = torch.from_numpy(array[start : start + length])
                start += length
        return tensors

    sums: dict[str, float] = defaultdict(float)
    counts = Counter[str]()
    for part in parts:
        counts.update(part.counts)
        for name, total in part.sums.items():
            sums[name] += total
    metrics = {name: total / max(counts[name], 1) for name, total in sums.items()}
    loads = [part.expert_load for part in parts if part.expert_load]
    if loads:
        metrics |= reduce(add, loads).metrics()
    has_log_kept = any(part.log_kept is not None for part in parts)
    return PassResult(
        loss=sum(part.loss for part in parts),
        metrics=metrics,
        logprobs=by_sample([part.logprobs for part in parts]),
        log_kept=by_sample([part.log_kept for part in parts]) if has_log_kept else None,
    )


def _on_host(parts: Sequence[Tensor]) -> NDArray[np.float32]:
    return torch.cat(list(parts)).float().cpu().numpy() if parts else np.empty(0, np.float32)
