"""Keeps text that spells a control token from being read as that token.

`quote` puts a break inside each spelling. The break passes through a chat template, and `encode` tokenizes the two
sides apart. Text with no spelling has no break, and is tokenized as it always is. `split_special_tokens` would not
do: it misses turn markers that are not special, and a SentencePiece vocabulary has its control tokens as pieces.
"""

import re
from collections.abc import Mapping
from typing import Any

from grpo.models.special_tokens import control_tokens

BREAK = "\ufdd0"  # a noncharacter, which Unicode keeps for a program's own use


class Quoter:
    """Quotes and encodes text for one tokenizer. `controls` are the tokens to guard, by id: by default, all of them."""

    def __init__(self, tokenizer: Any, controls: Mapping[int, str] | None = None) -> None:
        self._tokenizer = tokenizer
        self._controls = control_tokens(tokenizer) if controls is None else controls
        spellings = sorted(map(re.escape, self._controls.values()), key=len, reverse=True)
        self._spelling = re.compile("|".join(spellings) or "(?!)")
        self._newline = self._ids("\n")

    def is_spelled_in(self, text: str) -> bool:
        """Whether text spells a guarded token letter for letter."""
        return bool(self._spelling.search(text))

    def quote(self, value: Any) -> Any:
        """A string, or the strings in messages, with a break in every control token that they spell."""
        if isinstance(value, Mapping):
            return {self.quote(key): self.quote(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.quote(item) for item in value]
        if not isinstance(value, str):
            return value
        text = value.replace(BREAK, "").encode(errors="replace").decode()  # a tokenizer refuses lone surrogates
        pieces = self._spelling.sub(lambda found: _broken(found[0]), text).split(BREAK)
        return BREAK.join(map(self._break_variants, pieces))

    def encode(self, text: str) -> list[int]:
        """The ids of text that has quoted parts, with no special tokens added."""
        first, *rest = text.split(BREAK)
        ids = self._ids(first)
        for piece in rest:
            # After a newline, since SentencePiece puts a space before the start of a text.
            continued = self._ids("\n" + piece)
            if continued[: len(self._newline)] == self._newline:
                ids += continued[len(self._newline) :]
            else:
                ids += self._ids(piece)
        return ids

    def _break_variants(self, text: str) -> str:
        """Breaks what only becomes a control token once it is normalised, such as one in full-width letters."""
        if not getattr(self._tokenizer, "is_fast", False):
            return text
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        pieces = []
        done = 0
        for token_id, (start, end) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
            if token_id in self._controls and end - start > 1:
                pieces += [text[done:start], _broken(text[start:end])]
                done = end
        return "".join(pieces) + text[done:]

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _broken(spelling: str) -> str:
    """A control token's spelling with a break before its first letter, where most tokenizers split words anyway."""
    letter = re.search(r"(?<=\S)[^\W_]", spelling)
    place = letter.start() if letter else 1
    return spelling[:place] + BREAK + spelling[place:]
