"""Images in an episode: its prompt may have them, and a reply may not."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import PIL.Image

from grpo.data.messages import image_parts
from grpo.models.packing import shared_length
from grpo.records import Ids, Message, Task
from grpo.rewards.images import prompt_without_images
from grpo.rollout.agents.template import Template
from grpo.runtime.errors import UserError

_DEPTH_SEARCHED = 4  # of lists and dicts in a reply, which may also hold itself


def opening_with_images(
    template: Template, task: Task, observation: str, gap: str = "\n\n"
) -> tuple[list[Message], Ids]:
    """As `Template.opening`, for a task with images: its prompt with the environment's first words, and its ids.

    The words come after every image. So the ids are the task's own, with the images where they were, up to the place
    at which the same prompt without images would change.
    """
    assert not isinstance(task.prompt, str)
    *earlier, last = task.prompt
    text_alone = prompt_without_images(task.prompt)
    assert not isinstance(text_alone, str)
    if image_parts([last]):
        *parts, final_part = last["content"]
        text = final_part.get("text")
        if text:
            parts.append(final_part | {"text": f"{text}{gap}{observation}"})
        else:
            parts += [final_part, {"type": "text", "text": f"{gap}{observation}"}]
        content: Any = parts
        stand_in = "So" if gap else ""  # a word, which no line break joins in one token
        text_alone[-1] = last | {"content": text or stand_in}
    else:
        content = f"{last['content']}{gap}{observation}"

    before = template.encode_prompt(text_alone)
    _, after = template.opening(text_alone, observation, gap)
    shared = shared_length(np.array(before), np.array(after))
    kept = len(task.prompt_ids) - len(before[shared:])
    if task.prompt_ids[kept:].tolist() != before[shared:] or kept <= task.images[-1].places[-1]:
        raise UserError(
            "This model's chat template ends a prompt with images in another way than one without, so the "
            "environment's first words cannot be added. Put them in the prompt, and have `reset` give no text."
        )
    ids = np.concatenate([task.prompt_ids[:kept], after[shared:]]).astype(np.int32)
    return [*earlier, last | {"content": content}], ids


def check_no_image(reply: Any, giver: str) -> None:
    """Refuses a reply with an image, of which the policy would read only a `repr`. `giver` begins the sentence."""
    if _holds_image(reply, _DEPTH_SEARCHED):
        raise UserError(
            f"{giver} gave an image. The policy sees the images of its prompt alone, and replies must be text."
        )


def _holds_image(value: Any, depth: int) -> bool:
    if isinstance(value, PIL.Image.Image):
        return True
    if isinstance(value, Mapping):
        kind = value.get("type")
        if isinstance(kind, str) and kind in ("image", "image_url") and kind in value:  # a part of a message
            return True
        value = list(value.values())
    return depth > 0 and isinstance(value, list | tuple) and any(_holds_image(item, depth - 1) for item in value)
