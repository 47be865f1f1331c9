"""Refuses prompts that would reach the model garbled, with no error from the template or the tokenizer."""

from contextlib import suppress
from typing import Any

from grpo.data.config import DataConfig
from grpo.data.tables import Table
from grpo.runtime.errors import UserError

_MARK = "grpo7question"
_ESCAPES = {"\a": "a", "\b": "b", "\f": "f", "\v": "v"}  # as in \alpha, \boxed, \frac and \vec


def check_escapes(config: DataConfig) -> None:
    r"""Between double quotes, YAML and Python read the start of `\boxed` as a backspace."""
    templates = [config.prompt_template, *(one.prompt_template for one in config.mixture)]
    texts = {
        "prompt_template": "".join(filter(None, templates)),
        "system_prompt": config.system_prompt or "",
        "few_shot": "".join(shot.prompt + shot.completion for shot in config.few_shot),
        "prefill": config.prefill,
    }
    for setting, text in texts.items():
        for character, letter in _ESCAPES.items():
            if character in text:
                raise UserError(
                    f"data.{setting} holds the control character {character!r}, which is what \\{letter} becomes "
                    "between double quotes. In YAML use single quotes or |, and in Python a raw string."
                )


def check_not_templated(table: Table, config: DataConfig, tokenizer: Any) -> None:
    """Under `chat: auto`, a string that has been through the chat template would go through it a second time."""
    if config.chat != "auto" or not (marker := _turn_marker(tokenizer)):
        return
    for number, row in table.rows.items():
        prompt = row[table.prompt_column]
        if isinstance(prompt, str) and marker in prompt:
            raise UserError(
                f"{table.place(number)}: the prompt has been through the chat template already, since it holds "
                f"{marker!r}. Set data.chat to false to use the strings as they are, or to true to make each a turn."
            )


def _turn_marker(tokenizer: Any) -> str | None:
    """What the template puts between a user's words and the response, less a thought that it opens."""
    with suppress(Exception):  # a template can raise anything, which rendering a row reports
        question = [{"role": "user", "content": _MARK}]
        text = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
        marker = str(text).partition(_MARK)[2].partition("<think>")[0].strip()
        if any(token in marker for token in tokenizer.added_tokens_encoder):  # else it may be ordinary text
            return marker
    return None
