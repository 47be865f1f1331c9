"""What rewards are called with, for one group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from grpo.records import Image, Prompt
from grpo.rewards.images import columns_with_images, prompt_with_images
from grpo.rewards.service import Arguments
from grpo.rewards.text import as_messages


@dataclass(frozen=True)
class GroupArguments:
    """A group's keywords in two shapes, which differ only where `data.chat: auto` made messages of a row's string."""

    for_functions: Arguments  # in the shape that the row had, as in TRL
    for_services: Arguments  # the conversation that the policy saw, with its system prompt and examples


def call_arguments(
    prompt: Prompt,
    completions: Sequence[Prompt],
    ids: Any,
    columns: Mapping[str, Any],
    trainer_state: Any,
    string_prompt: str | None = None,
    extras: Sequence[Mapping[str, Any]] = (),
    images: Sequence[Image] = (),
) -> GroupArguments:
    """The keywords with which rewards are called for one group.

    `ids` are the completions' token ids, and `columns` the row's other cells. `string_prompt` is the row's own string,
    if `prompt` is messages that were made of it. `extras` are each response's, from the rollout. `images` are
    the prompt's.
    """
    count = len(completions)
    prompt = prompt_with_images(prompt, images)
    columns = columns_with_images(columns, images)
    shared = {column: [value] * count for column, value in columns.items()}
    shared |= {"completion_ids": ids, "trainer_state": trainer_state}
    if extras and "env_reward" in extras[0]:
        shared["env_reward"] = [one["env_reward"] for one in extras]
    if any("completion_prefix" in one for one in extras):
        shared["completion_prefix"] = [one.get("completion_prefix", "") for one in extras]

    def in_the_shape_of(shown: Prompt) -> Arguments:
        shaped = [one if isinstance(shown, str) else as_messages(one, "assistant") for one in completions]
        return shared | {"prompts": [shown] * count, "completions": shaped}

    return GroupArguments(
        for_functions=in_the_shape_of(prompt if string_prompt is None else string_prompt),
        for_services=in_the_shape_of(prompt),
    )
