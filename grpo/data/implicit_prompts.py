"""Separates the prompt from the responses in preference data, where each response may repeat the prompt.

TRL calls that an implicit prompt: `chosen` and `rejected` are whole conversations or whole texts that begin alike.
"""

import re
from collections.abc import Sequence
from typing import Any

from grpo.records import Message, Prompt

# Anthropic's HH-RLHF writes a conversation as one string.
_TRANSCRIPT = re.compile(r"\s*Human:.*\n\nAssistant:", re.DOTALL)
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")

_WHOLE_WORDS = re.compile(r".*\S(?=\s)", re.DOTALL)


def split_prompt(given: Prompt, responses: Sequence[Prompt]) -> tuple[Prompt, list[Prompt]]:
    """The prompt, and each response without it. `given` is the row's explicit prompt, which is empty if it has none."""
    texts = [response for response in responses if isinstance(response, str)]
    if not given and len(texts) == len(responses):
        if not all(map(_TRANSCRIPT.match, texts)):
            return _split_texts(texts)
        responses = [_messages_of_transcript(text) for text in texts]
    chats = [response for response in responses if isinstance(response, list)]
    if len(chats) == len(responses) and all(chat[0]["role"] != "assistant" for chat in chats):
        return _split_conversations(given, chats)
    if chats and isinstance(given, str):
        given = [{"role": "user", "content": given}] if given else []
    return given, list(responses)


def _split_texts(texts: Sequence[str]) -> tuple[Prompt, list[Prompt]]:
    """The whole words with which all the texts begin, and the rest of each."""
    found = _WHOLE_WORDS.match("".join(_common_prefix(texts)))
    prompt = found[0] if found else ""
    return prompt, [text.removeprefix(prompt) for text in texts]


def _split_conversations(given: Prompt, chats: Sequence[list[Message]]) -> tuple[Prompt, list[Prompt]]:
    """The turns with which all the conversations begin, completed from `given`, and the rest of each."""
    shared = _common_prefix([chat[:-1] for chat in chats])
    responses: list[Prompt] = [chat[len(shared) :] for chat in chats]
    if isinstance(given, list):
        prompt = [turn for turn in given if turn not in shared] + shared
    elif any(turn["role"] != "system" for turn in shared):
        prompt = shared
    elif given:
        prompt = [*shared, {"role": "user", "content": given}]
    else:
        prompt = []
    return prompt, responses


def _common_prefix(sequences: Sequence[Sequence[Any]]) -> list[Any]:
    prefix = []
    for items in zip(*sequences, strict=False):
        if items.count(items[0]) < len(items):
            break
        prefix.append(items[0])
    return prefix


def _messages_of_transcript(transcript: str) -> Prompt:
    _, *parts = _SPEAKER.split(transcript)  # a speaker, their text, a speaker, and so on
    roles = ["user" if speaker == "Human" else "assistant" for speaker in parts[::2]]
    return [{"role": role, "content": text} for role, text in zip(roles, parts[1::2], strict=True)]
