"""A teacher in the trainer's own processes: a frozen model, whole on every rank."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from grpo.algorithms.teachers.interface import HOW_TO_SHORTEN, Logprobs, Teacher
from grpo.algorithms.teachers.vocabulary import check_same_tokens
from grpo.learner.samples import share_out
from grpo.models.config import LoadingConfig
from grpo.models.hardware import DTYPES, Precision
from grpo.models.inspection import inspect_model
from grpo.models.loading import load_base, with_adapter
from grpo.models.memory import is_out_of_memory
from grpo.models.packing import pack, scored_tokens
from grpo.models.parity import choose_path
from grpo.models.policy import Policy
from grpo.models.precision import cast_model
from grpo.models.quantization import is_bitsandbytes, kind_of
from grpo.models.sizes import read_sizes
from grpo.models.source import ModelSource
from grpo.records import Sample
from grpo.runtime.console import say_loading, warn
from grpo.runtime.errors import RunError, UserError, brief
from grpo.runtime.ranks import Ranks

_TOKENS_PER_PASS = 8192  # with no gradient, a pass holds only one layer's activations
_IMAGE_SIZES = ((64, 48), (500, 700), (1600, 1200))  # on which the two processors are compared
_WITHOUT_IMAGES = "If the run has no images, set episodes.images to false."


@dataclass(frozen=True)
class LocalTeacherPlan:
    """What each rank needs in order to load the teacher."""

    model: str
    loading: LoadingConfig
    precision: Precision
    temperature: float
    longest: int  # the most tokens in a prompt and its response
    reads_images: bool

    def inspect(self) -> ModelSource:
        """Reads all but its weights."""
        try:
            source = inspect_model(self.model, loading=self.loading)
        except UserError as error:
            raise UserError(f"loss.teacher: {str(error).removeprefix('model: ')}") from None
        return source if self.reads_images else source.for_text()

    def check(self, student: ModelSource) -> None:
        """Refuses a teacher that could not run here, or could not read what the student reads and writes."""
        teacher = self.inspect()
        check_same_tokens(student, teacher)
        if teacher.quantization and not is_bitsandbytes(teacher.quantization):
            raise UserError(
                f"loss.teacher is quantised by {kind_of(teacher.quantization)}, which cannot run in the trainer. "
                "Serve it with vLLM and give its URL, or take its unquantised version."
            )
        if teacher.context_length and teacher.context_length < self.longest:
            raise UserError(
                f"loss.teacher can read {teacher.context_length} tokens, and a prompt with its response may have "
                f"{self.longest}. {HOW_TO_SHORTEN}"
            )
        if self.reads_images:
            _check_sees_alike(student, teacher)
        if teacher.tokenizer.eos_token != student.tokenizer.eos_token:
            warn(
                f"loss.teacher ends a response with {teacher.tokenizer.eos_token!r}, and the student with "
                f"{student.tokenizer.eos_token!r}. The student will learn the teacher's way, so see that it stops a "
                f"response: rollout.stop_token_ids: [{teacher.tokenizer.eos_token_id}]."
            )

    def gpu_bytes(self) -> int:
        source = self.inspect()
        return read_sizes(source, source.adapter, self.precision).policy_bytes

    def open(self, ranks: Ranks, device: torch.device) -> Teacher:
        """Rank 0 calls it. Each other rank must have made a `LocalTeacher`."""
        teacher = LocalTeacher(ranks, device)
        ranks.call(teacher.load, self)
        return teacher


class LocalTeacher(Teacher):
    """Every rank makes one, and rank 0 has them `load`. Each then scores its share of the samples.

    The model is outside the learner's sharding, so a pass needs no other rank.
    """

    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        self._ranks = ranks
        self._device = device
        ranks.serve(self)

    def load(self, plan: LocalTeacherPlan) -> None:
        say_loading(f"the teacher {plan.model}, and checking the fast path")
        source = plan.inspect()
        model = with_adapter(load_base(source, DTYPES[plan.precision]), source, adapter=None)
        model.requires_grad_(False)
        cast_model(model, DTYPES[plan.precision])
        self.policy = Policy(model, plan.precision, source.open_vision(model))
        try:
            self.policy.to(self._device)
        except torch.OutOfMemoryError as error:
            raise _too_large(error) from None
        reason = choose_path(self.policy, plan.longest, trains=False)
        if reason and not self._ranks.rank:
            warn(f"The teacher takes the plain path, which is exact and slower: {reason}.")
        self.readable_ids = source.rows
        self._temperature = plan.temperature
        self._budget = _TOKENS_PER_PASS if self.policy.fast else 0

    def score(self, samples: Sequence[Sample]) -> list[Logprobs]:
        scores: dict[int, Logprobs] = {}
        for part in self._ranks.each(self._score_share, share_out(samples, self._ranks.count)):
            scores |= part
        return [scores[index] for index in range(len(samples))]

    def _score_share(self, share: dict[int, Sample]) -> dict[int, Logprobs]:
        """Tries again, in smaller micro-batches, for as long as it runs out of memory."""
        while True:
            try:
                return self._run(share)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if self._budget < min(len(sample.ids) for sample in share.values()):
                    raise _too_large(error) from None
            # Outside the handler, whose traceback holds the failed pass's tensors.
            gc.collect()
            torch.cuda.empty_cache()
            self._budget //= 2

    @torch.no_grad()
    def _run(self, share: dict[int, Sample]) -> dict[int, Logprobs]:
        indices = list(share)
        scores: dict[int, Logprobs] = {}
        for batch in pack(list(share.values()), self._budget):
            logprobs = self.policy(batch, self._temperature).logprobs.cpu().numpy()
            ends = np.cumsum([scored_tokens(sample) for sample in batch.samples])
            for place, own in zip(batch.indices, np.split(logprobs, ends[:-1]), strict=True):
                scores[indices[place]] = own
        return scores


def _check_sees_alike(student: ModelSource, teacher: ModelSource) -> None:
    """The student's ids have a placeholder for each embedding that its own processor makes of an image."""
    if teacher.processor is None:
        raise UserError(f"loss.teacher cannot see the student's images: {teacher.why_blind}. {_WITHOUT_IMAGES}")
    assert student.processor
    for size in _IMAGE_SIZES:
        if teacher.processor.expansion(size) != student.processor.expansion(size):
            raise UserError(
                f"loss.teacher makes other tokens of a {size[0]} x {size[1]} image than the student does. It needs "
                f"the same processor, with the same settings. {_WITHOUT_IMAGES}"
            )


def _too_large(error: Exception) -> RunError:
    return RunError(
        f"There is too little memory for loss.teacher beside the student. Serve it with vLLM, and give its URL. "
        f"{brief(error)}"
    )
