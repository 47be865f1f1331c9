"""The system's vocabulary: the records that pass between packages.

A `Task` goes to a rollout worker, which answers it several times. Each answer is a `Trajectory`, and together they
are a `Group`. An algorithm turns groups into `Sample`s, which are all that the learner knows.
"""

from base64 import b64encode
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ids = NDArray[np.int32]
Message = dict[str, Any]
Prompt = str | list[Message]
FinishReason = Literal["stop", "length", "abort"]
# [tokens read, expert layers, experts for each token]: the experts that the sampler chose, or -1 where it is not known.
Routing = NDArray[np.int16]


@dataclass(frozen=True, eq=False)
class Image:
    """A picture in a context. The context's ids have a placeholder token for each of its embeddings."""

    data: bytes = field(repr=False)  # a PNG or JPEG file, upright and in RGB, so that every reader sees the same pixels
    places: NDArray[np.int64]  # where its placeholders are among the ids, in order

    @cached_property
    def digest(self) -> str:
        """What tells one picture from another."""
        return sha256(self.data).hexdigest()

    @property
    def url(self) -> str:
        """The file as a `data:` URL."""
        kind = "png" if self.data.startswith(b"\x89PNG") else "jpeg"
        return f"data:image/{kind};base64,{b64encode(self.data).decode()}"


class ImageSource(Protocol):
    """A picture that is not yet in a context. Its size is known without reading it."""

    @property
    def size(self) -> tuple[int, int]:
        """Its width and height."""

    def load(self) -> bytes:
        """A PNG or JPEG file, upright and in RGB."""


@dataclass(frozen=True, eq=False)
class Task:
    """A prompt, tokenized once, and the columns that its rewards read."""

    prompt_id: int
    prompt: Prompt
    prompt_ids: Ids
    columns: Mapping[str, Any]
    completion_prefix: str = ""  # a tag that the template or a prefill opened, and the rest of the prompt after it
    string_prompt: str | None = None  # what reward functions get, where `data.chat: auto` made messages of a string
    images: tuple[Image, ...] = ()  # of the prompt, in order


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """One context as the model saw it: a prompt and the tokens that followed.

    `logprobs`, `versions` and `loss_mask` have an entry for each of `ids`.
    """

    prompt_ids: Ids
    ids: Ids
    logprobs: NDArray[np.float32]  # the sampler's
    versions: NDArray[np.int32]  # of the weights that wrote each token
    loss_mask: NDArray[np.bool_]  # off for what the policy did not write, such as a tool's reply
    images: tuple[Image, ...] = ()  # in order; their places count from the start of the prompt
    routing: Routing | None = None  # of the prompt and `ids`, less the last token, which nothing read

    def to_sample(self, **arrays: ArrayLike) -> "Sample":
        """The sample that trains on what the policy wrote. An array is a number, or has an entry for each of `ids`."""

        def after_prompt(values: Any) -> NDArray[Any]:
            is_tensor = hasattr(values, "detach")
            array = np.asarray(values.tolist() if is_tensor else values)
            if array.ndim == 0:
                return array
            return np.concatenate([np.zeros(len(self.prompt_ids), array.dtype), array])

        return Sample(
            ids=np.concatenate([self.prompt_ids, self.ids]),
            loss_mask=after_prompt(self.loss_mask),
            arrays={name: after_prompt(values) for name, values in arrays.items()},
            images=self.images,
            routing=self.routing,
        )


@dataclass(frozen=True, eq=False)
class Trajectory:
    """One attempt at a task: a single response, or a whole episode. It has one reward, however many sequences."""

    prompt: Prompt
    sequences: tuple[TokenSequence, ...]
    finish_reason: FinishReason
    text: str = ""  # all that followed the prompt, decoded
    messages: list[Message] | None = None  # an episode's turns and the replies to them; None for a single response
    reward: float | None = None  # None if it is missing, which is never the same as 0
    scores: dict[str, float | None] = field(default_factory=dict)  # each reward function's, unweighted
    advantage: float | None = None  # set by the algorithm, once the group is in a batch
    extras: dict[str, Any] = field(default_factory=dict)  # what the agent noted, and what rewards gave `log_extra`
    string_prompt: str | None = None  # its task's, unless it is an episode

    @property
    def completion_ids(self) -> Ids:
        """The tokens after the prompt, of one sequence after another."""
        return np.concatenate([sequence.ids for sequence in self.sequences])

    @property
    def images(self) -> list[Image]:
        """The pictures of its first sequence, which begin with the prompt's, and then each other picture once."""
        first, *later = self.sequences
        others = {image.data: image for sequence in later for image in sequence.images}
        for image in first.images:
            others.pop(image.data, None)
        return [*first.images, *others.values()]

    @property
    def sampled_tokens(self) -> int:
        """How many tokens the policy wrote."""
        return sum(int(np.count_nonzero(sequence.loss_mask)) for sequence in self.sequences)


@dataclass(frozen=True, eq=False)
class Group:
    """The trajectories of one task, whose rewards are compared with each other."""

    group_id: int
    prompt_id: Hashable
    policy_version: int  # the oldest version that wrote any of its tokens
    trajectories: tuple[Trajectory, ...]
    prompt: Prompt | None = None  # its task's, if that is known. An episode may have begun with another.
    images: tuple[Image, ...] = ()  # of that prompt

    @property
    def rewards(self) -> list[float | None]:
        return [trajectory.reward for trajectory in self.trajectories]

    @property
    def advantages(self) -> list[float | None]:
        return [trajectory.advantage for trajectory in self.trajectories]


@dataclass(frozen=True, eq=False)
class Sample:
    """A sequence of token ids to train on.

    Args:
        ids: The whole sequence, its prompt included.
        loss_mask: For each id, whether it has a loss. The first id has none, since nothing predicts it.
            A sequence classifier has one score for all the ids, and its mask is on for the last id alone.
        arrays: What a loss may ask for by name. Each has an entry for each id, or is one number for all of them.
        images: The pictures that `ids` has placeholders for, in order.
        routing: For a mixture of experts, the sampler's choice of experts, which the learner then repeats.
        example: Samples with the same number here reach the loss together, so that it can compare them.
        token_types: For an encoder that reads a pair of texts, which text each id is from.
    """

    ids: Any
    loss_mask: Any
    arrays: Mapping[str, Any] = field(default_factory=dict)
    images: tuple[Image, ...] = ()
    routing: Routing | None = None
    example: int | None = None
    token_types: Any = None
