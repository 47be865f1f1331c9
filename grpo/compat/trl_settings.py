"""`TrlSettings`: settings under TRL's names, over TRL's defaults, checked as they are read."""

import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from grpo.compat.table import ADVICE, DEFAULTS, LACKING, REASONS, RENAMED
from grpo.runtime.errors import UserError
from grpo.runtime.yaml_text import parse_yaml

_NUMBER_OR_SWITCH = re.compile(r"true|false|-?[\d.]+(e[-+]?\d+)?", re.IGNORECASE)


class TrlSettings:
    """What the user gave under TRL's names. Making one refuses names that are unknown or not supported."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = {name: _plain(name, value) for name, value in given.items()}
        self._values = DEFAULTS | self.given
        problems = [_problem(name, value) for name, value in self.given.items()]
        if any(problems):
            raise UserError("\n".join(filter(None, problems)))

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def number(self, name: str) -> float:
        """A number, which is 0 if the setting is None."""
        value = self[name] or 0
        if not isinstance(value, int | float):
            raise UserError(f"{name} must be a number, not {value!r:.60}.")
        return value

    def count(self, name: str) -> int:
        """A whole number from 1."""
        value = self[name]
        if str(value).isdecimal():
            value = int(value)
        if not isinstance(value, int) or value < 1:
            raise UserError(f"{name} must be a whole number from 1, not {value!r:.60}.")
        return value

    def names(self, name: str) -> list[str]:
        """A list of strings, which may have been given as one string."""
        value = self[name] or []
        names = list(value) if isinstance(value, list | tuple) else [value]
        if not all(isinstance(one, str) for one in names):
            raise UserError(f"{name} must be a name or a list of names, not {value!r:.60}.")
        return names

    def mapping(self, name: str) -> Mapping[str, Any]:
        value = self[name] or {}
        if not isinstance(value, Mapping):
            raise UserError(f"{name} must be a mapping, not {value!r:.60}.")
        return value

    def choice(self, name: str, choices: Collection[str]) -> str:
        """One of `choices`, which may have been given in any letter case."""
        value = str(self[name] or "no").lower()  # YAML reads `no` as false
        if value not in choices:
            raise UserError(f"{name} = {self[name]!r} is not supported. These are: {', '.join(choices)}.")
        return value


def _plain(name: str, value: Any) -> Any:
    """Turns an enum of transformers into its string, and a number or a switch in quotes into its value."""
    value = getattr(value, "value", value)
    if name in RENAMED:  # our own config converts these, and knows which of them are text
        return value
    if isinstance(value, str) and _NUMBER_OR_SWITCH.fullmatch(value):
        return parse_yaml(value.lower(), name)
    return value


def _problem(name: str, value: Any) -> str | None:
    """Why this setting is refused, if it is."""
    if name in DEFAULTS or name in REASONS:
        return None
    if name in LACKING:
        default = LACKING[name]
        if value == default or (not value and not default):
            return None
        return f"{name} is not supported. {ADVICE.get(name, 'Without it the result will differ.')}"
    close = get_close_matches(str(name), [*DEFAULTS, *REASONS, *LACKING], n=1, cutoff=0.8)
    hint = f" Did you mean {close[0]}?" if close else ""
    return f"{name} is not a setting of TRL's that grpo knows.{hint}"
