"""What a row of `rollouts/` or of an evaluation's responses says of an episode's task, tokens and pictures."""

from collections.abc import Mapping, Sequence
from typing import Any

from grpo.records import Image, Prompt, Trajectory
from grpo.runtime.thumbnails import logged_images

Row = Mapping[str, Any]


def logged_task(prompt: Prompt, images: Sequence[Image], trajectory: Trajectory) -> dict[str, Any]:
    """The field that has a task's prompt and pictures. A trajectory that has both as its own gets no such field.

    An agent may send the model anything, so its episode alone would not tell which row of the data it is of.
    """
    if trajectory.prompt == prompt and [one.data for one in trajectory.images] == [one.data for one in images]:
        return {}
    return {"task": {"prompt": prompt, **logged_images(images)}}


def task_of(row: Row) -> Row:
    """The `prompt` of a row's task, and its `images` if it has any."""
    return row.get("task", row)


def completion_ids_of(row: Row) -> list[int]:
    """The tokens after the prompt, of one sequence after another."""
    return [token for sequence in _sequences(row) for token in sequence.get("completion_ids") or ()]


def digests_of(row: Row) -> list[str]:
    """A row's pictures, as `Trajectory.images` orders them."""
    first, *later = (sequence.get("images") for sequence in _sequences(row))
    digests = list(map(str, first)) if isinstance(first, list) else []
    others = dict.fromkeys(str(digest) for images in later for digest in images or ())
    return digests + [digest for digest in others if digest not in digests]


def _sequences(row: Row) -> list[Row]:
    return [row, *row.get("branches", ())]
