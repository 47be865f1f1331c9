"""One rank's forward and backward passes, a micro-batch at a time."""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any, TypeVar

import torch

from grpo.learner.budget import TokenBudget, head_bytes
from grpo.learner.config import LearnerSettings
from grpo.learner.loss import Loss, ScoreGradient
from grpo.learner.replay import RecordedCall, Replay
from grpo.learner.results import RankResult, ResultBuilder
from grpo.learner.sharding.interface import Sharding
from grpo.learner.trials import Run, Trials, memory_of
from grpo.models.accumulation import accumulating_layers
from grpo.models.activation_arena import ActivationArena
from grpo.models.footprint import activation_bytes_per_token
from grpo.models.forwards import checkpointed_layers, replaced
from grpo.models.memory import is_out_of_memory
from grpo.models.packing import PADDING, MicroBatch, pack
from grpo.models.scores import Scores
from grpo.models.truncation import Truncation
from grpo.records import Sample
from grpo.runtime.errors import RunError, UserError, brief
from grpo.runtime.phases import phase
from grpo.runtime.ranks import Ranks

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    """One rank's share of a call of the learner."""

    samples: dict[int, Sample]  # by their indices in the call; each scores at least one token
    loss: Loss | None
    loss_scale: float = 1.0
    by_reference: bool = False


class Passes:
    """Runs the model over this rank's samples. All ranks call each of its public methods together.

    A loss is differentiated in two stages: as far as each token's log-prob and entropy, and then through the model.
    The first stage's results are kept until the update, so the gradient can be thrown away and made again: after memory
    runs out, after fp16 overflows, and after a call that fails, which then leaves the earlier calls' sum as it was.

    Replicated ranks do not meet inside a pass, so one that runs out of memory repeats its own share. Sharded ranks make
    each pass in step, and a failure would leave the others inside a collective. They find their budget by `Trials`.
    """

    def __init__(self, sharding: Sharding, config: LearnerSettings, ranks: Ranks) -> None:
        self._sharding = sharding
        policy = sharding.policy
        self._policy = policy
        self._ranks = ranks
        self._rollout = config.rollout
        is_checkpointed = config.optim.activation_checkpointing
        self._checkpointed_layers = checkpointed_layers(policy) if is_checkpointed else {}
        if is_checkpointed and not self._checkpointed_layers:
            raise UserError("optim.activation_checkpointing: this model does not mark its layers for it.")
        self._is_in_step = not sharding.is_replicated
        is_alone = ranks.count == 1 and sharding.is_replicated
        self._tunes_for_cpu = is_alone and policy.fast and policy.device.type == "cpu"
        policy.experts.check(policy, policy.fast)
        self._bytes_per_token = activation_bytes_per_token(policy, is_checkpointed, self._tunes_for_cpu)
        self._budget = TokenBudget(sharding, config.optim, self._bytes_per_token, can_repeat=not self._is_in_step)
        memory = memory_of(policy.device) if self._is_in_step else None
        self._scoring_trials = Trials(memory, ranks, head_bytes(policy)) if memory else None
        self._training_trials = Trials(memory, ranks, head_bytes(policy)) if memory else None
        self._batches: list[MicroBatch] = []  # those being run
        self._arena: ActivationArena | None = None  # kept between passes, since new pages cost a twentieth of a step
        self._calls: list[RecordedCall] = []  # since the last update
        self._calls_summed: int | None = 0  # how many of them the gradient holds; None if it holds anything else
        ranks.serve(self)

    def forward(self, job: Job) -> RankResult:
        return self._within_memory(partial(self._forward, job))

    def forward_backward(self, job: Job) -> RankResult:
        """Adds the job to the gradient. If any rank's result is faulty, `undo` must follow."""
        return self._within_memory(partial(self._forward_backward, job))

    def update(self, learning_rate: float, loss_scale: float) -> float:
        """Returns the gradient's norm. If that is not finite, nothing changes, and the update can be tried again."""
        self._within_memory(partial(self._restore_gradient, loss_scale))
        for group in self._sharding.optimizer.param_groups:
            group["lr"] = learning_rate
        self._calls_summed = None
        with phase("optimizer"):
            norm = self._sharding.update()
        self._calls_summed = 0
        if math.isfinite(norm):
            self._calls = []
            self._budget.measure_again()
            self._note_no_gradient()
        return norm

    def undo(self) -> None:
        """Takes the last call out of the gradient."""
        self._calls.pop()
        self._calls_summed = None

    def free_activations(self) -> None:
        """Gives up the memory that the next pass would use again, as for generation. Any rank may call it alone."""
        self._arena = None

    def zero_grad(self) -> None:
        self.free_activations()
        self._calls = []
        if self._calls_summed != 0:
            self._sharding.discard_gradient()
        self._calls_summed = 0
        self._note_no_gradient()

    def keep_reference(self) -> None:
        self._sharding.keep_reference()

    def _note_no_gradient(self) -> None:
        if self._training_trials:
            self._training_trials.measure_again()

    def _forward(self, job: Job) -> RankResult:
        model = self._sharding.reference_scores if job.by_reference else self._policy
        result = ResultBuilder(list(job.samples))
        self._score(model, list(job.samples.values()), job.loss, partial(_evaluate, job.loss, result=result), result)
        return result.build()

    def _forward_backward(self, job: Job) -> RankResult:
        result = ResultBuilder(list(job.samples))
        recorded = RecordedCall()

        def differentiate(batch: MicroBatch, scores: Scores) -> ScoreGradient:
            gradient = _evaluate(job.loss, batch, scores, result)
            recorded.add(batch, gradient)
            return gradient

        samples = list(job.samples.values())
        # Once the gradient has to be made again, later calls are only recorded, so that it is made again once.
        is_deferred = bool(self._calls) and self._calls_summed != len(self._calls)
        if is_deferred:
            self._score(self._policy, samples, job.loss, differentiate, result)
        else:
            self._restore_gradient(job.loss_scale)
            self._calls_summed = None
            self._accumulate(samples, differentiate, job.loss_scale, job.loss, result)
        built = result.build()
        self._calls.append(recorded)
        if not is_deferred:
            self._calls_summed = len(self._calls)
        return built

    def _restore_gradient(self, loss_scale: float) -> None:
        """Makes the gradient the sum of the calls so far, if it is not."""
        if self._calls_summed == len(self._calls):
            return
        if self._calls_summed is None:
            self._sharding.discard_gradient()
        self._calls_summed = None
        for recorded in self._calls:
            replay = Replay(recorded)
            self._accumulate(replay.samples, replay.gradient, loss_scale)
        self._calls_summed = len(self._calls)

    @torch.no_grad()
    def _score(
        self,
        model: Callable[..., Scores],
        samples: Sequence[Sample],
        loss: Loss | None,
        take: Callable[[MicroBatch, Scores], object],
        result: ResultBuilder,
    ) -> None:
        """The forward pass of each micro-batch, with no gradient."""

        def run(batches: list[MicroBatch], take: Callable[..., object], result: ResultBuilder | None) -> None:
            with self._layers():
                for batch, options in self._with_options(batches, loss):
                    with phase("forward"), self._routing(batch, result):
                        take(batch, model(batch, **options))

        if self._scoring_trials:
            self._scoring_trials.measure_again()
        run(self._pack(samples, self._scoring_trials, partial(run, take=_zero_gradient, result=None)), take, result)

    @torch.enable_grad()
    def _accumulate(
        self,
        samples: Sequence[Sample],
        differentiate: Callable[[MicroBatch, Scores], ScoreGradient],
        loss_scale: float,
        loss: Loss | None = None,
        result: ResultBuilder | None = None,
    ) -> None:
        """Adds the samples to the gradient. A trial adds zeros."""
        run = partial(self._train, loss_scale=loss_scale, loss=loss)
        batches = self._pack(samples, self._training_trials, partial(run, differentiate=_zero_gradient, result=None))
        run(batches, differentiate=differentiate, result=result)

    def _train(
        self,
        batches: list[MicroBatch],
        differentiate: Callable[[MicroBatch, Scores], ScoreGradient],
        loss_scale: float,
        loss: Loss | None,
        result: ResultBuilder | None,
    ) -> None:
        """The forward and backward pass of each micro-batch."""
        passes = self._with_options(batches, loss)
        keeping_activations = self._activation_store()
        with self._policy.running(), replaced(self._checkpointed_layers), self._layers():
            for batch, options in passes:
                with self._routing(batch, result):
                    with phase("forward"):
                        with keeping_activations():
                            scores = self._sharding.module(batch, **options)
                        gradient = self._alike_on_every_rank(differentiate(batch, scores))
                    with phase("backward"):
                        self._sharding.backward(gradient.linear_loss(scores), loss_scale)

    @contextmanager
    def _routing(self, batch: MicroBatch, result: ResultBuilder | None) -> Iterator[None]:
        """A block for a micro-batch's passes, which replay its routing. The experts' load then goes to `result`."""
        with self._policy.experts.following(batch) as routed:
            yield
        if routed is None or result is None:
            return
        load = routed.load()
        if load:
            result.add_load(load)

    def _alike_on_every_rank(self, gradient: ScoreGradient) -> ScoreGradient:
        """With sharded weights all ranks must walk the same graph, so all go through the entropy if one does."""
        if not self._sharding.is_sharded:
            return gradient
        uses_entropy = self._ranks.all_gather(gradient.entropy is not None)
        if any(uses_entropy) and gradient.entropy is None:
            return ScoreGradient(gradient.logprobs, torch.zeros_like(gradient.logprobs))
        return gradient

    def _pack(self, samples: Sequence[Sample], trials: Trials | None, run_trial: Run) -> list[MicroBatch]:
        """This rank's micro-batches."""
        budget = self._budget.tokens(samples)
        if trials:
            budget = trials.budget(samples, budget, run_trial)
        return pack(samples, budget)

    def _with_options(self, batches: list[MicroBatch], loss: Loss | None) -> list[tuple[MicroBatch, dict[str, Any]]]:
        """The micro-batches that are about to run, each with the options of its forward pass.

        Ranks in step need as many, and with sharded weights as many calls of the layers and of the head in each, so
        some may be padding. There is always one, which gives Adam a zero gradient when no token has a loss.
        """
        self._batches = batches
        own_sizes = [(self._policy.head_chunks(batch), len(batch.samples)) for batch in batches]
        sizes_by_rank = self._ranks.all_gather(own_sizes) if self._is_in_step else [own_sizes]
        rollout = self._rollout
        options: dict[str, Any] = {"temperature": rollout.temperature}
        if loss and loss.wants_log_kept:
            options["truncation"] = Truncation(rollout.top_k, rollout.top_p)
        passes = []
        for batch, sizes in zip_longest(batches, zip_longest([(1, 1)], *sizes_by_rank, fillvalue=(1, 1))):
            chunks, samples = map(max, zip(*sizes, strict=True))
            in_step = {"head_chunks": chunks, "least_samples": samples} if self._sharding.is_sharded else {}
            passes.append((batch or PADDING, options | in_step))
        return passes

    def _layers(self) -> AbstractContextManager[None]:
        """Layers that add to the gradient in place. Passes with no gradient use them too, to round alike.

        They are found at each call, since the user may freeze some.
        """
        on_gpu = self._sharding.is_replicated and self._policy.kernels.fp32_accumulation
        return replaced(accumulating_layers(self._policy) if self._tunes_for_cpu or on_gpu else {})

    def _activation_store(self) -> Callable[[], AbstractContextManager[None]]:
        """Surrounds each forward pass. On a CPU, all of them keep their activations in one block of memory."""
        if not self._tunes_for_cpu:
            return nullcontext
        most_tokens = max((len(batch.tree.ids) for batch in self._batches), default=1)
        size = self._bytes_per_token * most_tokens
        if self._arena is None or self._arena.size < size:
            self.free_activations()
            self._arena = ActivationArena(size * 5 // 4, self._policy)  # with room for a later, larger batch
        return self._arena.filling

    def _within_memory(self, passes: Callable[[], T]) -> T:
        """Runs them again, in smaller micro-batches, for as long as they run out of memory.

        The ranks meet only once each has got through, and all then keep the lowest budget.
        """
        while True:
            try:
                result = passes()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                cause = brief(error)
            else:
                self._budget.agree(self._ranks)
                return result
            # Outside the handler, whose traceback holds the failed pass's tensors.
            self.free_activations()
            gc.collect()
            torch.cuda.empty_cache()
            self._budget.lower(self._batches, cause)


def _evaluate(loss: Loss | None, batch: MicroBatch, scores: Scores, result: ResultBuilder) -> ScoreGradient:
    """Adds a micro-batch to `result`. Once the loss has failed the passes go on without it, to keep ranks in step."""
    if batch is not PADDING:
        result.add_scores(batch, scores)
        if loss and not result.failure:
            try:
                value = loss(batch, scores)
            except RunError as error:
                result.failure = error
            else:
                result.add_loss(value)
                return value.gradient
    return _zero_gradient(batch, scores)


def _zero_gradient(_: MicroBatch, scores: Scores) -> ScoreGradient:
    return ScoreGradient(torch.zeros_like(scores.logprobs))
