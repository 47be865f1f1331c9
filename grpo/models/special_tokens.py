"""Sorts a tokenizer's added tokens into tags, which belong to a response's text, and control tokens, which do not."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

# In a tokenizer's settings, so that they are saved and sent with it: the special ones among `loading.added_tokens`.
LISTED_TAGS = "response_tags"

_THINK_OR_ANSWER = re.compile("think|thought|reason|answer|solution", re.IGNORECASE)
_ROLES_OF_SAMPLES = (("user", "assistant", "user"), ("system", "user", "assistant"), ("user", "assistant", "tool"))


class ResponseDecoder:
    """Gives a response's text: with its tags, even if they are special tokens, and without control tokens.

    `kept` are more special tokens to leave in.
    """

    def __init__(self, tokenizer: Any, kept: Collection[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._shown = {*tag_ids(tokenizer), *kept}
        self._hidden = special_tokens(tokenizer).keys() - self._shown

    def decode(self, ids: Sequence[int]) -> str:
        if self._shown.isdisjoint(ids):
            return self._tokenizer.decode(list(ids), skip_special_tokens=True)
        return self._tokenizer.decode([token for token in ids if token not in self._hidden], skip_special_tokens=False)


def special_tokens(tokenizer: Any) -> dict[int, str]:
    return {token_id: str(token) for token_id, token in added_tokens(tokenizer).items() if token.special}


def tag_ids(tokenizer: Any) -> set[int]:
    """The special tokens that are named for thinking or answering, come as `<x>` and `</x>`, or were listed."""
    specials = special_tokens(tokenizer)
    if not specials:
        return set()
    roles = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")
    names = set(specials.values()) - {getattr(tokenizer, f"{role}_token") for role in roles}
    closers = {name for name in names if name.startswith("</") and name.replace("/", "", 1) in names}
    tags = closers | {name.replace("/", "", 1) for name in closers}
    tags |= set(tokenizer.init_kwargs.get(LISTED_TAGS, ()))
    tags -= set(_turn_markers(tokenizer).values())
    tags |= set(filter(_THINK_OR_ANSWER.search, names))
    return {token_id for token_id, name in specials.items() if name in tags and name in names}


def control_tokens(tokenizer: Any) -> dict[int, str]:
    """The tokens that give a model's input its structure. Some turn markers, such as DeepSeek's, are not special."""
    found = special_tokens(tokenizer) | _turn_markers(tokenizer)
    if tokenizer.unk_token_id not in (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id):
        found.pop(tokenizer.unk_token_id, None)  # ordinary text gives it, unless it has other uses too, as in GPT-2
    return {token_id: name for token_id, name in found.items() if not _THINK_OR_ANSWER.search(name)}


def _turn_markers(tokenizer: Any) -> dict[int, str]:
    """The added tokens that the chat template puts around turns."""
    rendered = ""
    for roles in _ROLES_OF_SAMPLES:
        with suppress(Exception):  # there may be no template, and one can raise anything at a role
            messages = [{"role": role, "content": "So."} for role in roles]
            rendered += tokenizer.apply_chat_template(messages, tokenize=False)
    names = {token_id: str(token) for token_id, token in added_tokens(tokenizer).items()}
    return {
        token_id: name
        for token_id, name in names.items()
        if name in rendered and re.fullmatch(r"\s*[<\[].+[>\]]\s*", name) and not _THINK_OR_ANSWER.search(name)
    }


def added_tokens(tokenizer: Any) -> dict[int, Any]:
    """The added tokens by id. Empty for a tokenizer that does not list them, such as Mistral's own."""
    try:
        return dict(tokenizer.added_tokens_decoder)
    except (AttributeError, NotImplementedError):
        return {}
