"""Gives a tokenizer the user's own chat template, and finds what a template leaves out."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from grpo.data.config import DataConfig
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError
from grpo.runtime.files import open_text

_MARK = "grpo7shown"

Messages = list[dict[str, Any]]


def set_chat_template(tokenizer: Any, config: DataConfig) -> None:
    """On the tokenizer itself, so that the template is saved with it."""
    if config.chat_template:
        tokenizer.chat_template = _read(config.chat_template)
    for name in config.chat_template_kwargs:
        if name not in str(tokenizer.chat_template or ""):
            warn(f"data.chat_template_kwargs: the model has no chat template that mentions {name!r}.")


def role_left_out(prompt: Messages, text: str, render: Callable[[Messages], str]) -> str | None:
    """A role whose last message is not in `text`, the rendered prompt, as when the template does not know the role.

    A template may trim or escape a message, so one that is not there as written is tried again with a plain word.
    """
    last_of_role = {turn["role"]: index for index, turn in enumerate(prompt)}
    for role, index in last_of_role.items():
        content = prompt[index]["content"]
        if role == "assistant" or not isinstance(content, str) or content.strip() in text:
            continue
        marked = list(prompt)
        marked[index] = prompt[index] | {"content": _MARK}
        if _MARK not in render(marked).lower():
            return str(role)
    return None


def _read(given: str) -> str:
    if "{{" in given or "{%" in given:
        return given
    try:
        is_file = (path := Path(given).expanduser()).is_file()
    except OSError:  # too long for a name
        is_file = False
    if not is_file:
        raise UserError(
            f"data.chat_template: {given!r:.200} is neither a Jinja template nor a file (looked from {Path.cwd()})."
        )
    with open_text(path) as file:
        text = file.read()
    if "{{" not in text or path.suffix == ".json":
        raise UserError(f"data.chat_template: {given} must hold a Jinja template, and nothing else.")
    return text
