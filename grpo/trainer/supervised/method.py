"""A step on a fixed data set: the next examples of the epoch, and one update on the objective's loss."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from grpo.runtime.seeds import derive_seed
from grpo.trainer.method import Evaluation
from grpo.trainer.supervised.objective import TrainingExample
from grpo.trainer.supervised.state import SupervisedState
from grpo.trainer.supervised.store import Examples

Batch = list[TrainingExample]


class SupervisedMethod:
    """The `Method` of `grpo sft` and `grpo train-reward`."""

    collection_metric = "time/data"

    def __init__(self, state: SupervisedState) -> None:
        self._state = state
        self._plan = state.plan
        self._orders: dict[int, np.ndarray] = {}  # of the present epoch alone

    @property
    def held_out(self) -> Mapping[str, Examples]:
        return self._plan.data.held_out

    def start(self) -> Mapping[str, str]:
        return {}

    def collect(self) -> Batch:
        epoch, step = divmod(self._state.step, self._plan.steps_per_epoch)
        if epoch not in self._orders:
            self._orders = {epoch: self._order_of(epoch)}
        size = self._plan.config.batch_size
        return list(self._plan.data.training.select(self._orders[epoch][step * size : (step + 1) * size]))

    def learn(self, batch: Batch, before_update: Callable[[], None]) -> dict[str, float]:
        learner = self._state.learner
        updates = self._state.updates
        rate = learner.scheduled_rate(self._state.step)
        samples, loss = self._plan.objective.batch(batch)
        try:
            result, grad_norm = updates.apply(samples, loss, rate, before_update)
        except BaseException:
            learner.zero_grad()  # an interrupted update's gradient must not join the next
            raise
        return {"loss": result.loss, **result.metrics, "grad_norm": grad_norm, **updates.metrics(rate)}

    def record(self, batch: Batch, learned: dict[str, float]) -> dict[str, Any]:
        progress = self._state.progress
        progress.epoch = self._state.step / self._plan.steps_per_epoch
        progress.num_input_tokens_seen += self.count_tokens(batch)
        return learned | {"num_tokens": progress.num_input_tokens_seen}

    def count_tokens(self, batch: Batch) -> int:
        """Those of every sample, its prompt included, as TRL counts them."""
        return sum(len(sample.ids) for example in batch for sample in example.samples)

    def before_evaluation(self) -> float:
        return 0.0

    def evaluate(self) -> Evaluation:
        learner = self._state.learner
        return {name: self._plan.objective.evaluate(learner, examples) for name, examples in self.held_out.items()}

    def before_save(self) -> None:
        pass

    def _order_of(self, epoch: int) -> np.ndarray:
        config = self._plan.config
        size = len(self._plan.data.training)
        if not config.data.shuffle_dataset:
            return np.arange(size)
        return np.random.default_rng(derive_seed(config.seed, "epoch", epoch)).permutation(size)
