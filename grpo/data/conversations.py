"""Finds the prompt and the responses in a row's cells, where the prompt may be implicit."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from grpo.data.cells import BadRow, are_messages, check_text
from grpo.data.messages import standardized, unpacked
from grpo.data.rows import column_key
from grpo.records import Prompt

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def as_prompt_or_response(cell: Any) -> Prompt:
    cell = standardized([cell] if isinstance(cell, dict) else unpacked(cell))
    check_text(cell)
    if cell and are_messages(cell):
        return [{**turn, "role": column_key(str(turn["role"]))} for turn in cell]
    if isinstance(cell, str | int | float) and not isinstance(cell, bool) and cell == cell:  # NaN is pandas' empty
        return str(cell)
    raise BadRow(f"expected a string or a list of messages with `role` and `content`, not {cell!r:.80}")


def split_prompt(given: Prompt, responses: Sequence[Prompt]) -> tuple[Prompt, list[Prompt]]:
    """Whole conversations hold their own prompt, the turns that they share; with none `given`, so do strings."""
    texts = [one for one in responses if isinstance(one, str)]
    if not given and len(texts) == len(responses):
        if not all(re.match(r"\s*Human:.*\n\nAssistant:", text, re.DOTALL) for text in texts):
            shared = re.match(r".*\S(?=\s)|", "".join(_shared_start(texts)), re.DOTALL)  # whole words
            assert shared
            return shared[0], [text[shared.end() :] for text in texts]
        responses = list(map(_turns, texts))
    chats = [one for one in responses if isinstance(one, list)]
    if len(chats) == len(responses) and all(chat[0]["role"] != "assistant" for chat in chats):
        lead = _shared_start([chat[:-1] for chat in chats])
        own = [chat[len(lead) :] for chat in chats]
        if isinstance(given, list):
            return [turn for turn in given if turn not in lead] + lead, list(own)
        if any(turn["role"] != "system" for turn in lead):
            return lead, list(own)
        return [*lead, {"role": "user", "content": given}] if given else [], list(own)
    if chats and isinstance(given, str):
        given = [{"role": "user", "content": given}] if given else []
    return given, list(responses)


def _shared_start(sequences: Sequence[Sequence[Any]]) -> list[Any]:
    places = zip(*sequences, strict=False)
    return [same[0] for same in takewhile(lambda same: same.count(same[0]) == len(same), places)]


def _turns(transcript: str) -> Prompt:
    """As Anthropic's HH-RLHF writes a conversation."""
    _, *parts = _SPEAKER.split(transcript)
    roles = ("user" if speaker == "Human" else "assistant" for speaker in parts[::2])
    return [{"role": role, "content": text} for role, text in zip(roles, parts[1::2], strict=True)]
