"""Gives a tokenizer the user's own chat template."""

from pathlib import Path
from typing import Any

from grpo.data.config import DataConfig
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError
from grpo.runtime.files import open_text


def set_chat_template(tokenizer: Any, config: DataConfig) -> None:
    """On the tokenizer itself, so that the template is saved with it."""
    if config.chat_template:
        tokenizer.chat_template = _read(config.chat_template)
    for name in config.chat_template_kwargs:
        if name not in str(tokenizer.chat_template or ""):
            warn(f"data.chat_template_kwargs: the model has no chat template that mentions {name!r}.")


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
