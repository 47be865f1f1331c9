"""Lets a model's own forward pass read a placeholder that stands for no image, such as one that it sampled.

A model that sees takes every placeholder id for a part of an image, and fails if there is one too many. So such an id
is escaped, as the negative number `~id`, and only the embedding tables turn it back.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from grpo.records import Ids, Image

if TYPE_CHECKING:
    from grpo.models.policy import Policy

_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")


def escape_placeholders(policy: "Policy", ids: Ids, images: Sequence[Image] = ()) -> Ids:
    """The ids, with each placeholder that is in none of the images' places escaped."""
    if policy.vision is None:
        return ids
    placeholders = [getattr(policy.language_model.config, name, None) for name in _PLACEHOLDERS]
    is_stray = np.isin(ids, [token for token in placeholders if token is not None])
    for image in images:
        is_stray[image.places] = False
    return np.where(is_stray, ~ids, ids)


@contextmanager
def embedding_escaped_ids(policy: "Policy") -> Iterator[None]:
    """A block in which the model embeds an escaped id as the ordinary token that it is."""
    with ExitStack() as hooks:
        if policy.vision is not None:
            model = policy.language_model
            # Gemma 4 has a second table, of each layer's embeddings. An adapter may wrap the first in another class.
            tables = {module for module in model.get_decoder().modules() if isinstance(module, nn.Embedding)}
            for table in tables | {model.get_input_embeddings()}:
                hooks.enter_context(table.register_forward_pre_hook(_unescape))
        yield


def _unescape(_table: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    ids, *others = arguments
    return torch.where(ids < 0, ~ids, ids), *others
