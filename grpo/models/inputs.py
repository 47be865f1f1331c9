"""What a model reads in one pass over a tree: ids, positions, and the images among them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from grpo.models.packing import Keys, TokenTree, prefix_keys
from grpo.models.vision.interface import Vision
from grpo.records import Ids, Image
from grpo.runtime.errors import UserError


@dataclass(frozen=True, eq=False)
class Context:
    """One sequence as a model reads it."""

    ids: Ids
    images: tuple[Image, ...] = ()

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def keys(self) -> Keys:
        return prefix_keys(self.ids, self.images)


@dataclass(frozen=True, eq=False)
class TreeInputs:
    """The inputs for some tokens of a tree, which are computed as one row."""

    tree: TokenTree  # with the starts of its images, where those attend both ways
    ids: NDArray[np.int64]  # [queries]
    positions: NDArray[np.int64]  # [axes, queries], for the position encoding
    images: list[Image]  # in order, with their places in the row


def tree_inputs(
    tree: TokenTree, contexts: Sequence[Context], queries: NDArray[np.int64], vision: Vision | None
) -> TreeInputs:
    """The inputs for the tokens `queries`, in the tree of the contexts' keys. They cut through no image."""
    ids = tree.ids.astype(np.int64)
    pictured = [(context, path) for context, path in zip(contexts, tree.paths, strict=True) if context.images]
    if not pictured:
        return TreeInputs(tree, ids[queries], tree.positions[None, queries], images=[])
    if vision is None:
        raise UserError("A sequence has images, and this model cannot see.")

    own_positions = [vision.positions(context.ids, context.images) for context, _ in pictured]
    positions = np.tile(tree.positions, (len(own_positions[0]), 1))
    images: dict[int, Image] = {}  # by their first places in the tree
    for (context, path), own in zip(pictured, own_positions, strict=True):
        ids[path] = context.ids
        positions[:, path] = own
        for image in context.images:
            images[path[image.places[0]]] = replace(image, places=path[image.places])

    computed = [images[first] for first in np.intersect1d(list(images), queries)]
    in_row = [replace(image, places=np.searchsorted(queries, image.places)) for image in computed]
    if vision.bidirectional != "none":
        starts = _image_starts(len(ids), computed)
        tree = replace(tree, image_starts=starts, starts_need_window=vision.bidirectional == "sliding")
    return TreeInputs(tree, ids[queries], positions[:, queries], in_row)


def _image_starts(tokens: int, images: Sequence[Image]) -> NDArray[np.int64]:
    """For each token of an image, the first of its run of adjacent placeholders. For other tokens, themselves."""
    starts = np.arange(tokens)
    for image in images:
        for run in np.split(image.places, np.flatnonzero(np.diff(image.places) != 1) + 1):
            starts[run] = run[0]
    return starts
