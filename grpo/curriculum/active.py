"""The active sampler: it proposes the batch of tasks whose performance should gain most by the next round.

Its model is a Gaussian process of performance, over the tasks' parameters and time.
"""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from botorch.acquisition import AcquisitionFunction
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.optim.fit import fit_gpytorch_mll_scipy
from botorch.sampling import SobolQMCNormalSampler
from botorch.utils.sampling import manual_seed
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor

from grpo.curriculum.config import ActiveLearningSettings
from grpo.curriculum.space import Points

_LARGEST_BATCH = 32  # a joint posterior costs its cube, so a larger request repeats these
_FIT_ITERATIONS = 50
_SEARCH_ITERATIONS = 20


class ActiveLearning:
    """A `Sampler` with a Gaussian process. It is fitted afresh from the results, so they are all that is saved."""

    def __init__(
        self, settings: ActiveLearningSettings, points: Points, rounds: np.ndarray, performances: np.ndarray
    ) -> None:
        self._settings = settings
        self._dimensions = points.shape[1]
        # Time is scaled like a parameter: 0 at the oldest result, 1 at the next round.
        span = rounds.max() + 1 - rounds.min()
        times = (rounds - rounds.min()) / span
        self._round_length = 1 / span
        with _quietly_with_gradients():
            inputs = torch.from_numpy(np.column_stack([points, times]))
            self._model = SingleTaskGP(inputs, torch.tensor(performances)[:, None])
            likelihood = ExactMarginalLogLikelihood(self._model.likelihood, self._model)
            fit_gpytorch_mll_scipy(likelihood, options={"maxiter": _FIT_ITERATIONS})
        self._model.eval()

    def propose(self, count: int, generator: np.random.Generator) -> Points:
        settings = self._settings
        seed = int(generator.integers(2**31))
        unit_cube = torch.tensor([[0.0], [1.0]], dtype=torch.float64).expand(2, self._dimensions)
        with _quietly_with_gradients(), manual_seed(seed):
            batch, _ = optimize_acqf(
                _Gain(self._model, self._round_length, settings, seed),
                bounds=unit_cube,
                q=min(count, _LARGEST_BATCH),
                num_restarts=settings.num_restarts,
                raw_samples=settings.raw_samples,
                options={"seed": seed, "maxiter": _SEARCH_ITERATIONS},
                retry_on_optimization_warning=False,
            )
        return np.resize(batch.detach().numpy(), (count, self._dimensions))


class _Gain(AcquisitionFunction):
    """A Monte Carlo upper confidence bound on a batch's best gain plus its mean gain.

    With the best alone all tasks but one go exploring, and with the mean alone they all fall on one point.
    """

    def __init__(self, model: SingleTaskGP, round_length: float, settings: ActiveLearningSettings, seed: int) -> None:
        super().__init__(model)
        self._round_length = round_length
        self._uncertainty_weight = math.sqrt(settings.beta * math.pi / 2)
        self._draw_from = SobolQMCNormalSampler(torch.Size([settings.num_mc]), seed=seed)

    def forward(self, X: Tensor) -> Tensor:
        """The score of each batch of tasks: [batches, tasks, parameters] -> [batches]."""
        at_last_round = torch.nn.functional.pad(X, (0, 1), value=1 - self._round_length)
        at_next_round = torch.nn.functional.pad(X, (0, 1), value=1.0)
        posterior = self.model.posterior(torch.cat([at_last_round, at_next_round], dim=-2))
        performances = self._draw_from(posterior)[..., 0]  # [draws, batches, 2 * tasks]
        before, after = performances.chunk(2, dim=-1)
        gain = after - before
        bound = gain.mean(0) + self._uncertainty_weight * (gain - gain.mean(0)).abs()
        return (bound.amax(-1) + bound.mean(-1)).mean(0) / 2


@contextmanager
def _quietly_with_gradients() -> Iterator[None]:
    """Turns gradients on and warnings off.

    Callers step environments without gradients. Jitter and a search cut short are expected, and would each warn.
    """
    with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        yield
