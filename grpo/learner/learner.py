"""`Learner`: a model that is trained on samples and a loss. It knows no algorithm."""

import math
import pickle
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from grpo.learner.config import LearnerSettings
from grpo.learner.launch import Launch, join_ranks
from grpo.learner.loading import load_policy
from grpo.learner.loss import Loss
from grpo.learner.loss_scale import LossScale
from grpo.learner.passes import Job, Passes
from grpo.learner.results import NotFinite, PassResult, RankResult, join_results
from grpo.learner.samples import check_same_on_every_rank, checked_samples, share_out
from grpo.learner.sampling import LearnerEngine
from grpo.learner.state import TrainedState, check_outside_a_run
from grpo.models.checkpoints import check_same_model, describe_model
from grpo.models.experts.routing import agreed_routing
from grpo.models.saving import save_pretrained
from grpo.records import Sample, Trajectory
from grpo.runtime.checkpoint import read_checkpoint, write_checkpoint
from grpo.runtime.console import warn
from grpo.runtime.errors import RunError, UserError
from grpo.runtime.files import follow_umask
from grpo.runtime.shared_files import SharedFiles

T = TypeVar("T")


class Learner:
    """Computes log-probs and gradients of a language model, updates it, and samples from it.

    Shared prefixes, micro-batches, adapters, precision and ranks are handled beneath it, and none of them changes the
    gradient. Under a launcher every rank makes one, and makes the same calls with the same samples: the work is shared
    out, and each rank gets the whole result.

    Args:
        model: A Hub id, a folder, a PEFT adapter's folder, or a loaded model, with or without an adapter. A
            sequence classifier with one label is trained on its `scores`.
        config: A `GRPOConfig`. It needs no data or rewards.
        tokenizer: One to use instead of the model's.
        peft_config: An adapter to add and train, for more control than `config.lora` gives.
        max_length: The most ids that a sample will have, for the check of the fast path. Default: the model's context.
        launch: The ranks, if the caller has joined them already.
        resumed_adapter: The adapter's settings in a checkpoint that will be loaded. They replace `config.lora`'s.
    """

    def __init__(
        self,
        model: Any,
        config: LearnerSettings,
        *,
        tokenizer: Any = None,
        peft_config: Any = None,
        max_length: int | None = None,
        launch: Launch | None = None,
        resumed_adapter: dict[str, Any] | None = None,
    ) -> None:
        if not hasattr(config, "optim") or not hasattr(config, "rollout"):
            raise UserError(f"A Learner's config must be a grpo.GRPOConfig, not a {type(config).__name__}.")
        launch = launch or join_ranks(config)
        self.config = config
        self.rank = launch.ranks.rank
        self.steps = 0  # the updates that have been applied
        self._ranks = launch.ranks
        with self._ranks.in_step():
            self._loaded = load_policy(model, config, launch, tokenizer, peft_config, max_length, resumed_adapter)
            self._passes = Passes(self._loaded.sharding, config, self._ranks)
            self._trained = TrainedState(self._loaded.sharding, self._ranks)
        self._files = SharedFiles(self._ranks)
        self.sharding = self._loaded.sharding
        self.model = self.sharding.policy.model
        self.tokenizer = self._loaded.source.tokenizer
        self.engine = LearnerEngine(self._loaded, config, launch)
        self._loss_scale = LossScale() if self._loaded.precision == "fp16" else None
        self._has_reference = False
        self._has_changed = False  # since it was loaded
        self._has_gradient = False
        self._has_warned_of_routing = False

    def logprobs(self, samples: Iterable[Sample], *, reference: bool = False) -> list[Tensor]:
        """For each sample, the log-probs of the ids whose mask is on, at `rollout.temperature`. No gradient is kept.

        With `reference`, they are those of the model as it was loaded. That needs `keep_reference`.
        """
        if self._loaded.source.is_classifier:
            raise UserError("This learner's model is a sequence classifier, which has no log-probs. Call scores().")
        return self._outputs(samples, reference)

    def scores(self, samples: Iterable[Sample], *, reference: bool = False) -> Tensor:
        """A sequence classifier's score for each sample, in fp32. No gradient is kept. `reference` is as above."""
        if not self._loaded.source.is_classifier:
            raise UserError("This learner's model is a language model, which has no scores. Call logprobs().")
        return torch.cat([torch.empty(0), *self._outputs(samples, reference)])

    def forward(self, samples: Iterable[Sample], loss: Callable[..., Any]) -> PassResult:
        """What `forward_backward` would return, with nothing added to the gradient."""
        checked = self._checked(samples)
        return self._lead(partial(self._forward, checked, loss))

    def forward_backward(self, samples: Iterable[Sample], loss: Callable[..., Any]) -> PassResult:
        """Adds the gradient of the summed losses to that of earlier calls. A call that raises adds nothing.

        `loss` names the arguments that it wants: `logprobs`, `entropy`, or arrays of the samples. It gets each as a
        tensor with an entry for each id whose mask is on, and returns a loss for each of those ids. With a
        sequence classifier it names `scores` in place of the first two.
        """
        checked = self._checked(samples)
        result = self._lead(partial(self._forward_backward, checked, loss))
        self._has_gradient = True
        return result

    def optim_step(self, learning_rate: float | None = None) -> dict[str, float]:
        """Clips the gradient, takes a step of AdamW and clears the gradient. Returns `grad_norm`, before clipping.

        The default rate is the schedule's. A gradient that is not finite is dropped, and raises `NotFinite`.
        """
        if not self._has_gradient:
            raise UserError("optim_step() has no gradient to apply. Call forward_backward() first.")
        if learning_rate is None:
            learning_rate = self.scheduled_rate(self.steps)
        if not 0 <= learning_rate < math.inf:
            raise UserError(f"learning_rate is {learning_rate}, and must be a finite number, 0 or more.")
        norm = self._lead(partial(self._update, learning_rate))
        self._has_gradient = False
        if not math.isfinite(norm):
            raise NotFinite(f"The gradient's norm is {norm}, so it was dropped and no weight has changed.")
        self.steps += 1
        self._has_changed = True
        return {"grad_norm": norm, "learning_rate": learning_rate}

    def zero_grad(self) -> None:
        """Drops the gradient of the calls since the last `optim_step`."""
        if not self._ranks.is_broken:  # or this would hide the failure that broke them
            self._lead(partial(self._ranks.call, self._passes.zero_grad))
        self._has_gradient = False

    def scheduled_rate(self, steps_done: int) -> float:
        """The learning rate that `config.optim` gives the step after these."""
        optim = self.config.optim
        return optim.peak_rate(self._loaded.is_adapter) * optim.rate_factor(steps_done, self.config.max_steps)

    @property
    def loss_scale(self) -> float | None:
        """What losses are multiplied by in fp16; None in other precisions."""
        return self._loss_scale.value if self._loss_scale else None

    def keep_reference(self) -> None:
        """Keeps a copy of the weights as they were loaded, for `logprobs(samples, reference=True)`."""
        if self._has_reference:
            return
        if self._has_changed:
            raise UserError("keep_reference() must come before the first optim_step() or load().")
        self._lead(partial(self._ranks.call, self._passes.keep_reference))
        self._has_reference = True

    def sample(self, prompts: Sequence[Any], n: int = 1) -> list[list[Trajectory]]:
        """For each prompt, `n` responses from the present weights, by the engine and settings of `config.rollout`.

        A prompt is a string, a list of messages, a row of data or a list of ids. The engine starts at the first call,
        and runs until `close`.
        """
        self._passes.free_activations()
        return self._lead(lambda: self.engine.sample(prompts, n, self.steps))

    def save(self, path: str | Path) -> None:
        """Writes a folder from which `load` goes on exactly: the trained weights in fp32, and the optimizer's state."""
        self._lead(partial(self._save, Path(path).expanduser()))

    def load(self, path: str | Path) -> None:
        """Goes on from a folder of `save`, or a checkpoint of `grpo train`. The model must be the one that it had."""
        self.steps = self._lead(partial(self._load, Path(path).expanduser()))
        self._has_changed = True
        self._has_gradient = False

    def save_model(self, path: str | Path) -> None:
        """Writes a plain Hugging Face model or PEFT adapter, with its tokenizer."""
        self._lead(partial(self._save_model, Path(path).expanduser()))

    def close(self) -> None:
        """Ends the engine that `sample` started, if there is one."""
        self._lead(self.engine.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: Any) -> None:
        if error is None:
            self.close()
        elif self._ranks.count == 1:  # other ranks may be anywhere, and the engine ends with the process
            self.engine.close()

    def state_dict(self) -> dict[str, Any]:
        """For a checkpoint, on rank 0 while it leads. Its tensors are stand-ins, which the ranks write."""
        return {
            **self._trained.state_dict(),
            "loss_scale": asdict(self._loss_scale) if self._loss_scale else None,
            "reference": self._loaded.checksums if self._has_reference else [],
            "steps": self.steps,
            "responses_sampled": self.engine.responses_sampled,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """From a checkpoint, on rank 0 while it leads. The optimizer's settings stay those of the present config."""
        self._trained.load_state_dict(state, self._loaded.checksums if self._has_reference else [])
        self.zero_grad()
        self.engine.close()  # servers know weights by their version, which may now go back
        if self._loss_scale and state.get("loss_scale"):
            self._loss_scale = LossScale(**state["loss_scale"])
        self.steps = state.get("steps", 0)
        self.engine.responses_sampled = state.get("responses_sampled", 0)
        self._has_changed = True

    def _outputs(self, samples: Iterable[Sample], by_reference: bool) -> list[Tensor]:
        if by_reference and not self._has_reference:
            raise UserError("There is no reference model. Call keep_reference() before the first optim_step().")
        checked = self._checked(samples)
        return self._lead(lambda: self._run(self._passes.forward, checked, None, by_reference)[0].logprobs)

    def _checked(self, samples: Iterable[Sample]) -> list[Sample]:
        checked = checked_samples(samples, self._loaded.limits)
        if not self._ranks.is_leading:
            check_same_on_every_rank(checked, self._ranks)
        return checked

    def _lead(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, with the others' help. Every rank gets its result, or raises its error."""

        def attempt() -> Any:
            try:
                return work()
            except (UserError, RunError) as error:
                if self._ranks.is_broken:
                    raise
                return error

        if self._ranks.count == 1 or self._ranks.is_leading:
            return self._ranks.lead(work)
        outcome = self._ranks.lead(attempt)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _forward(self, samples: list[Sample], function: Callable[..., Any]) -> PassResult:
        result, parts = self._run(self._passes.forward, samples, self._as_loss(function, samples))
        for part in parts:
            if part.failure:
                raise part.failure
        return result

    def _forward_backward(self, samples: list[Sample], function: Callable[..., Any]) -> PassResult:
        loss = self._as_loss(function, samples)
        result, parts = self._run(self._passes.forward_backward, samples, loss)
        fault = _fault_of(loss, result, parts)
        if fault:
            self._ranks.call(self._passes.undo)
            raise fault
        return result

    def _as_loss(self, function: Callable[..., Any], samples: list[Sample]) -> Loss | None:
        if not samples:  # it will not be called, and there are no arrays to check its arguments against
            return None
        loss = Loss(function, samples, self._loaded.source.is_classifier)
        if self._ranks.count > 1:
            pickle.dumps(loss)  # so that it fails before the other ranks wait for it
        return loss

    def _run(
        self, method: Callable[[Job], RankResult], samples: list[Sample], loss: Loss | None, by_reference: bool = False
    ) -> tuple[PassResult, list[RankResult]]:
        """Has every rank run `method` on its share. Returns the whole result, and each rank's part."""
        shares = share_out(self._routed(samples, by_reference), self._ranks.count)
        jobs = [Job(share, loss, self.loss_scale or 1.0, by_reference) for share in shares]
        parts = self._ranks.each(method, jobs)
        return join_results(parts, len(samples)), parts

    def _routed(self, samples: list[Sample], by_reference: bool) -> list[Sample]:
        """The samples with the routing to replay. The reference is another model, and chooses its own experts."""
        if all(sample.routing is None for sample in samples):
            return samples
        experts = self.sharding.policy.experts
        if experts.replay_obstacle and not self._has_warned_of_routing:
            warn(f"The sampler's routing is not replayed: {experts.replay_obstacle}.")
            self._has_warned_of_routing = True
        if experts.replay_obstacle or by_reference:
            return [replace(sample, routing=None) for sample in samples]
        experts.check_routing(samples)
        return agreed_routing(samples)

    def _update(self, learning_rate: float) -> float:
        """Returns the norm. In fp16 an overflow is repeated at lower scales; if none helps, the scale stays."""
        scale = self._loss_scale
        while True:
            norm = self._ranks.call(self._passes.update, learning_rate, scale.value if scale else 1.0)
            if math.isfinite(norm):
                self._loss_scale = scale.after_update() if scale else None
                return norm
            if not scale or not scale.can_fall:
                self._ranks.call(self._passes.zero_grad)
                return norm
            scale = scale.after_overflow()

    def _save(self, folder: Path) -> None:
        check_outside_a_run(folder)
        self._files.check_shared(folder.parent)
        self._check_finite()
        source = self._loaded.source
        name = source.model if isinstance(source.model, str) else source.base
        state = {  # with the keys from which `grpo export` and `grpo eval` make a model
            "config": self.config.model_dump(mode="json") | {"model": name},
            "precision": self._loaded.precision,
            "model": describe_model(self.model, self.tokenizer, source.processor),
            "learner": self.state_dict(),
        }
        write_checkpoint(folder, state)

    def _load(self, folder: Path) -> int:
        if not (folder / "state.json").is_file():
            raise UserError(
                f"{folder} is not a folder of Learner.save, or a checkpoint such as RUN/checkpoints/step-N."
            )
        state = read_checkpoint(folder, checksums=self._files.checksums)
        if "learner" not in state:
            raise UserError(f"{folder} is not a checkpoint of a language model.")
        check_same_model(state["model"], self.model, self.tokenizer)
        self.load_state_dict(state["learner"])
        numbered = re.fullmatch(r"step-(\d+)", folder.resolve().name)
        if "scheduler" in state and numbered:  # a run's schedule counts its steps, which may have several updates
            self.steps = int(numbered[1])
        return self.steps

    def _save_model(self, folder: Path) -> None:
        self._check_finite()
        settings = self.config.model_dump(mode="json")
        processor = self._loaded.source.processor
        save_pretrained(self.sharding.model_to_save(), self.tokenizer, folder, settings, processor, self.sharding)
        follow_umask(folder)

    def _check_finite(self) -> None:
        if not self.sharding.are_finite():
            raise RunError("The weights are not finite, so they were not saved.")


def _fault_of(loss: Loss | None, result: PassResult, parts: Sequence[RankResult]) -> RunError | None:
    """Why a call's gradient must not be kept, if it must not."""
    if loss is None:
        return None
    for part in parts:
        if part.failure:
            return part.failure
    not_finite = [part.not_finite for part in parts if part.not_finite is not None]
    if not_finite:
        return NotFinite(f"{loss.label} is NaN or infinite on sample {min(not_finite)}.", result)
    if any(part.order for part in parts) and not any(part.is_differentiable for part in parts):
        names = " or ".join(loss.differentiable)
        return RunError(f"{loss.label} has no gradient: its result does not depend on {names}.")
    return None
