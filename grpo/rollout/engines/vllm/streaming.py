"""Reads the learner's weights for a delivery that sends them to all servers at once, a piece at a time."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import Executor
from typing import Any

from grpo.models.export import Export
from grpo.models.weights import Named, Shapes, check_complete


async def gathered_pieces(weights: Export, compute: Executor) -> AsyncIterator[Named]:
    """Gathers each piece once, on the learner's thread. After the last, it raises an error if any weight was left out.

    A piece is emptied when the next is asked for, so that two are never held.
    """
    pieces = await asyncio.wrap_future(compute.submit(weights.pieces))
    shapes: Shapes = {}
    while True:
        piece = await asyncio.wrap_future(compute.submit(lambda: next(pieces, None)))
        if piece is None:
            break
        shapes |= {name: tuple(weight.shape) for name, weight in piece.items()}
        yield piece
        piece.clear()
    check_complete(shapes, await asyncio.wrap_future(compute.submit(weights.outline)))


def describe(piece: Named) -> dict[str, Any]:
    """What a server must know to receive a piece, in the form of vLLM's `update_info`."""
    return {
        "names": list(piece),
        "dtype_names": [str(weight.dtype).removeprefix("torch.") for weight in piece.values()],
        "shapes": [list(weight.shape) for weight in piece.values()],
    }
