"""The threads and processes that generate and score for one call of `train()` or `evaluate()`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from grpo.evaluation.held_out import sample_held_out
from grpo.records import Task
from grpo.rollout.opening import SampledPolicy, open_rollouts
from grpo.rollout.worker import Rollouts
from grpo.runtime.event_loop import BackgroundLoop
from grpo.runtime.run_folder import RunFolder
from grpo.trainer.assembly import Parts
from grpo.trainer.logs import response_metrics
from grpo.trainer.reward_shape import WithMessages


@contextmanager
def running_rollouts(parts: Parts, folder: RunFolder) -> Iterator[tuple[BackgroundLoop, Rollouts]]:
    policy = SampledPolicy(parts.learner.layout, parts.tokenizer, parts.eval_sampling.stop_token_ids, parts.spread)
    scoring = parts.config.scoring
    with open_rollouts(parts.engine, policy, parts.episodes, parts.rewards, scoring, folder.path) as (loop, worker):
        yield loop, WithMessages(worker) if parts.config.data.chat is True else worker


def measure(
    parts: Parts, events: BackgroundLoop, worker: Rollouts, tasks: Sequence[Task], state: Any
) -> dict[str, Any]:
    """The metrics of held-out tasks, from an engine that has the present weights."""
    size, seed = parts.config.rollout.num_generations_eval, parts.config.seed
    responses = events.run(sample_held_out(worker, tasks, parts.eval_sampling, size, seed, state_for_rewards(state)))
    return worker.tally.take_metrics("eval") | response_metrics(responses)


class _State(SimpleNamespace):
    """Its history grows, so calls in this process share it, and another process is sent only the last row."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "_State":
        return _State(**vars(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return SimpleNamespace, (), {**vars(self), "log_history": self.log_history[-1:]}


def state_for_rewards(state: Any) -> SimpleNamespace:
    """Not transformers' class, which would make each worker import torch."""
    return _State(**{**vars(state), "log_history": list(state.log_history)})
