"""What the policy asks of a model that sees. The tree, the engine and the learner know no more of images than this."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grpo.records import Ids, Image, Sample

Bidirectional = Literal["none", "sliding", "all"]


class Vision(Protocol):
    """The image side of one loaded model."""

    # The layers in which a run of adjacent placeholders attends to all of itself: Gemma 3's, or Gemma 4's sliding ones.
    bidirectional: Bidirectional

    def positions(self, ids: Ids, images: Sequence[Image]) -> NDArray[np.int64]:
        """One sequence's rotary positions, as [axes, tokens]. There are three axes in Qwen-VL, and one in most models.

        Text that is added to the sequence goes on, on every axis, from one past the largest.
        """

    def text_inputs(self, ids: Tensor, images: Sequence[Image]) -> dict[str, Any]:
        """The arguments that take the place of `input_ids`, for the text model to read a row of [1, T] ids.

        Each image's `places` are in that row, in order. One that is there twice is encoded once.
        """

    def model_inputs(self, ids: Ids, images: Sequence[Image]) -> dict[str, Tensor]:
        """The arguments beside `input_ids` that show one sequence's images to the whole model's own forward pass."""

    def probe(self) -> list[Sample]:
        """A few short samples with small images, on which to check the fast path."""

    def copy_tower(self, device: torch.device) -> None:
        """From now on `text_inputs` runs a copy of the frozen tower, which stays whole if the model is then sharded."""
