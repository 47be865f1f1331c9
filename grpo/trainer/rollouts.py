"""The threads and processes that generate and score for one call of `train()` or `evaluate()`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace
from typing import Any

from grpo.evaluation.held_out import sample_held_out
from grpo.rewards.scorer import Scorer
from grpo.rollout.delivery import scratch_folder
from grpo.rollout.engine import Engine
from grpo.rollout.local.decoding import Decoding
from grpo.rollout.local.engine import LocalEngine
from grpo.rollout.vllm.assembly import make_engine
from grpo.rollout.worker import Rollouts
from grpo.runtime.event_loop import BackgroundLoop
from grpo.runtime.records import Task
from grpo.runtime.run_folder import RunFolder
from grpo.trainer.assembly import Parts
from grpo.trainer.logs import response_metrics
from grpo.trainer.reward_shape import WithMessages


@contextmanager
def running_rollouts(parts: Parts, folder: RunFolder) -> Iterator[tuple[BackgroundLoop, Rollouts]]:
    with _running(parts, folder) as (loop, worker):
        yield loop, WithMessages(worker) if parts.config.data.chat is True else worker


@contextmanager
def _running(parts: Parts, folder: RunFolder) -> Iterator[tuple[BackgroundLoop, Rollouts]]:
    """The loop stops first, so nothing reaches the buffer afterwards."""
    rollout, scoring, plan = parts.config.rollout, parts.config.scoring, parts.vllm
    layout, tokenizer, rewards = parts.learner.layout, parts.tokenizer, parts.rewards
    with ExitStack() as stack:
        if plan or rollout.ray.workers:
            scratch = stack.enter_context(scratch_folder(rollout.vllm.weights_dir, folder.path))
        if rollout.ray.workers:
            from grpo.rollout.remote.assembly import detached_buffer, make_pool

            buffer = stack.enter_context(detached_buffer(rollout, layout.policy.device, parts.ranks.local_count))
            loop = stack.enter_context(BackgroundLoop())
            pool = make_pool(rollout, plan, layout, tokenizer, rewards, scoring, buffer, loop, scratch, folder.logs)
            yield loop, pool
            return
        worlds = stack.enter_context(ExitStack())
        scorer = stack.enter_context(closing(Scorer(rewards, scoring)))
        loop = stack.enter_context(BackgroundLoop())
        if plan:
            spoken_for = layout.optimizer_bytes_to_come
            engine: Engine = make_engine(plan, layout, tokenizer, loop, scratch, folder.logs, spoken_for)
        elif parts.spread:
            engine = LocalEngine(parts.spread.emptied(), loop)
        else:
            engine = LocalEngine(Decoding(layout.policy, tokenizer, rollout.memory_bytes), loop)
        stop_ids = parts.eval_sampling.stop_token_ids
        yield loop, worlds.enter_context(parts.episodes.worker(engine, scorer, tokenizer, stop_ids))
        if parts.spread:  # it outlives this engine, and would keep its caches
            parts.spread.forget()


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
