"""What distillation asks of a teacher: the log-probs of tokens that the student sampled."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grpo.models.packing import scored_tokens
from grpo.records import Sample
from grpo.runtime.errors import RunError
from grpo.runtime.phases import phase

Logprobs = NDArray[np.float32]

HOW_TO_SHORTEN = (
    "Shorten the run's sequences with rollout.max_completion_length, data.max_prompt_length, or an agent's "
    "episodes.max_context_length."
)


class Teacher(ABC):
    """A frozen model that has the student's vocabulary. Rank 0 calls it, while it leads."""

    readable_ids: int  # it has an embedding for each id below this

    @abstractmethod
    def score(self, samples: Sequence[Sample]) -> list[Logprobs]:
        """For each sample, the log-probs of the ids whose mask is on. Each has such an id, and none is unreadable."""

    def logprobs(self, samples: Sequence[Sample]) -> list[Tensor]:
        """For each sample, the log-probs of the ids whose mask is on.

        A student may have spare embeddings, which stand for no token and which the teacher lacks. From where it has
        sampled one, the log-probs are NaN.
        """
        readable = [self._readable_part(sample) for sample in samples]
        asked = [index for index, sample in enumerate(readable) if scored_tokens(sample)]
        with phase("teacher"):
            scores = self.score([readable[index] for index in asked])
        logprobs = [torch.full((scored_tokens(sample),), torch.nan) for sample in samples]
        for index, own in zip(asked, scores, strict=True):
            if not np.isfinite(own).all():
                raise RunError("loss.teacher gave log-probs that are not finite. In fp16, try another precision.")
            logprobs[index][: len(own)] = torch.from_numpy(own)
        return logprobs

    def _readable_part(self, sample: Sample) -> Sample:
        """It leaves out the student's routing too: a teacher chooses its own experts."""
        unreadable = np.flatnonzero(sample.ids >= self.readable_ids)
        end = unreadable[0] if len(unreadable) else len(sample.ids)
        images = tuple(image for image in sample.images if image.places[-1] < end)
        return Sample(sample.ids[:end], sample.loss_mask[:end], images=images)


def teacher_kl(student: Tensor, teacher: Tensor) -> Tensor:
    """log student - log teacher, which is KL(student, teacher) on average over the student's samples.

    It is 0 for a token that the teacher could not read.
    """
    return torch.where(teacher.isnan(), 0.0, student - teacher)
