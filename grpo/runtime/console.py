"""Talks to the user, on standard output: `accelerate launch` takes the terminal away from standard error."""

import os
import re
from contextlib import suppress
from typing import Any

from rich.console import Console
from rich.text import Text

from grpo.runtime.secrets import redact


class _Console(Console):
    """A console that goes quiet if its output is lost: a signal also ends `tee`, and the run must still save."""

    def on_broken_pipe(self) -> None:
        with suppress(SystemExit):
            super().on_broken_pipe()

    def __exit__(self, *error: Any) -> None:  # where rich writes
        try:
            super().__exit__(*error)
        except OSError:  # a log on a full disk
            self.on_broken_pipe()


console = _Console(highlight=False)

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def literal(text: str) -> Text:
    """Keeps a model's or a user's text from acting as markup or terminal escapes, and from failing to print."""
    text = redact(text).encode(console.encoding, "backslashreplace").decode(console.encoding)
    return Text(_CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text))


def say(message: str, style: str | None = None) -> None:
    console.print(literal(message), style=style, soft_wrap=True)


def warn(message: str) -> None:
    say(message, "yellow")


def say_loading(what: str) -> None:
    """Names a slow part of the start-up, once among the ranks."""
    if os.environ.get("RANK", "0") == "0":
        say(f"Loading {what}...", "dim")
