"""The records that cross packages."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
Prompt = str | list[dict[str, Any]]
FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True, eq=False)
class Task:
    """A prompt, tokenized once, and the columns that its rewards read."""

    prompt_id: int
    prompt: Prompt
    prompt_ids: Ids
    columns: Mapping[str, Any]
    completion_prefix: str = ""  # a tag that the template or a prefill opened, and the rest of the prompt after it
    string_prompt: str | None = None  # what reward functions get, where `data.chat: auto` made messages of a string


@dataclass(frozen=True, eq=False)
class Response:
    """One sampled completion. `logprobs`, `versions` and `loss_mask` have an entry for each of `ids`."""

    prompt: Prompt
    prompt_ids: Ids
    ids: Ids
    logprobs: NDArray[np.float32]
    versions: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]
    finish_reason: FinishReason
    text: str = ""
    reward: float | None = None
    scores: dict[str, float | None] = field(default_factory=dict)  # each function's, unweighted
    extras: dict[str, Any] = field(default_factory=dict)  # what rewards gave `log_extra`; an episode's messages
    string_prompt: str | None = None  # its task's, unless it is an episode
