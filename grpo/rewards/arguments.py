"""What rewards are called with, for one group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from grpo.records import Image, Prompt
from grpo.rewards.functions import Reward
from grpo.rewards.images import columns_with_images
from grpo.rewards.service import Arguments
from grpo.rewards.text import as_messages


@dataclass(frozen=True)
class GroupArguments:
    """A group's keywords in two shapes, which differ only where `data.chat: auto` made messages of a row's string."""

    for_functions: Arguments  # in the shape that the row had, as in TRL
    for_services: Arguments  # the conversation that the policy saw, with its system prompt and examples
    environments: Sequence[Any] = ()  # each episode's object, which stays in this process

    def for_function(self, reward: Reward) -> Arguments:
        if reward.gets_environments:
            return {**self.for_functions, "environments": list(self.environments)}
        return self.for_functions


def call_arguments(
    prompts: Sequence[Prompt],
    completions: Sequence[Prompt],
    ids: Any,
    columns: Mapping[str, Any],
    trainer_state: Any,
    string_prompt: str | None = None,
    extras: Sequence[Mapping[str, Any]] = (),
    images: Sequence[Image] = (),
) -> GroupArguments:
    """The keywords with which rewards are called for one group.

    Each completion has its own of `prompts`, with its images in it. `ids` are the completions' token ids. `columns` are
    the row's other cells, and `images` its pictures. `string_prompt` is the row's own string, if the prompts are
    messages that were made of it. `extras` are each response's, from the rollout.
    """
    count = len(completions)
    columns = columns_with_images(columns, images)
    shared = {column: [value] * count for column, value in columns.items() if column != "prompt"}
    shared |= {"completion_ids": ids, "trainer_state": trainer_state}
    if any("env_reward" in one for one in extras):
        shared["env_reward"] = [one.get("env_reward") for one in extras]
    if any("completion_prefix" in one for one in extras):
        shared["completion_prefix"] = [one.get("completion_prefix", "") for one in extras]

    def in_the_shape_of(shown: Sequence[Prompt]) -> Arguments:
        shaped = [
            completion if isinstance(prompt, str) else as_messages(completion, "assistant")
            for prompt, completion in zip(shown, completions, strict=True)
        ]
        return shared | {"prompts": list(shown), "completions": shaped}

    return GroupArguments(
        for_functions=in_the_shape_of(prompts if string_prompt is None else [string_prompt] * count),
        for_services=in_the_shape_of(prompts),
    )
