"""The chat template: gives a tokenizer the user's own, and refuses prompts that it would garble without an error."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from grpo.data.config import DataConfig
from grpo.data.tables import Table
from grpo.records import Message
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError
from grpo.runtime.files import open_text

_PROBE = "grpo7probe"  # a word that no template holds, trims or escapes


def set_chat_template(tokenizer: Any, config: DataConfig) -> None:
    """Puts `data.chat_template` on the tokenizer itself, so that it is saved with the trained model."""
    if config.chat_template:
        tokenizer.chat_template = _read_template(config.chat_template)
    for name in config.chat_template_kwargs:
        if name not in str(tokenizer.chat_template or ""):
            warn(f"data.chat_template_kwargs: the model has no chat template that mentions {name!r}.")


def role_left_out(prompt: list[Message], text: str, render: Callable[[list[Message]], str]) -> str | None:
    """A role whose last message is not in `text`, the rendered prompt, as when the template does not know the role.

    A template may trim or escape a message, so one that is not there as written is tried again with a plain word.
    """
    last_of_role = {turn["role"]: index for index, turn in enumerate(prompt)}
    for role, index in last_of_role.items():
        content = prompt[index]["content"]
        if role == "assistant" or not isinstance(content, str) or content.strip() in text:
            continue
        probed = list(prompt)
        probed[index] = prompt[index] | {"content": _PROBE}
        if _PROBE not in render(probed).lower():
            return str(role)
    return None


def check_not_templated(table: Table, config: DataConfig, tokenizer: Any) -> None:
    """Refuses a string that has been through the chat template, where `chat: auto` would apply it a second time."""
    if config.chat != "auto":
        return
    marker = turn_marker(tokenizer)
    if not marker:
        return
    for number, row in table.rows.items():
        prompt = row[table.prompt_column]
        if isinstance(prompt, str) and marker in prompt:
            raise UserError(
                f"{table.place(number)}: the prompt has been through the chat template already, since it holds "
                f"{marker!r}. Set data.chat to false to use the strings as they are, or to true to make each a turn."
            )


def turn_marker(tokenizer: Any) -> str | None:
    """What the template puts between a user's words and the response, less a `<think>` that it opens."""
    with suppress(Exception):  # a template can raise anything, which rendering a row reports
        question = [{"role": "user", "content": _PROBE}]
        text = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
        after_question = str(text).partition(_PROBE)[2]
        marker = after_question.partition("<think>")[0].strip()
        if any(token in marker for token in tokenizer.added_tokens_encoder):  # else it may be ordinary text
            return marker
    return None


def _read_template(given: str) -> str:
    """The Jinja template that `given` is, or whose file it names."""
    if "{{" in given or "{%" in given:
        return given
    path = Path(given).expanduser()
    try:
        is_file = path.is_file()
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
