"""Turns rows into tasks: builds each prompt and tokenizes it, once."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from grpo.data.chat_template import role_left_out
from grpo.data.config import DataConfig
from grpo.data.mistakes import check_escapes, check_not_templated
from grpo.data.tables import Table, is_prefilled
from grpo.data.tags import completion_prefix
from grpo.records import Prompt, Task
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError, brief

_ROWS_PER_BATCH = 1024
_CHARACTERS_PER_BATCH = 1_000_000


class AllTooLong(UserError):
    """No prompt of a table is within the limit."""


def prompt_limit(config: DataConfig, context: int | None, max_completion_length: int) -> int | None:
    if context is None:
        return config.max_prompt_length
    if max_completion_length + (config.max_prompt_length or 1) > context:
        prompt = f"data.max_prompt_length = {config.max_prompt_length}" if config.max_prompt_length else "a prompt"
        raise UserError(
            f"rollout.max_completion_length = {max_completion_length} and {prompt} "
            f"do not fit in the model's context of {context} tokens."
        )
    return config.max_prompt_length or context - max_completion_length


def make_tasks(
    table: Table, config: DataConfig, tokenizer: Any, limit: int | None, tools: Sequence[Any] = ()
) -> list[Task]:
    """Prompts of more than `limit` tokens are counted and left out. `tools` are JSON schemas, for the template."""
    check_escapes(config)
    check_not_templated(table, config, tokenizer)
    rows, tasks = table.rows, []
    for batch in _batches(table, config, tokenizer, limit, tools):
        _, prompts, texts = zip(*batch, strict=True)
        for (number, prompt, text), ids in zip(batch, _tokenize(prompts, texts, tokenizer), strict=True):
            if not ids:
                raise UserError(f"{table.place(number)}: the tokenizer gives no tokens for this prompt.")
            if limit is None or len(ids) <= limit:
                columns = {name: value for name, value in rows[number].items() if name != "prompt"}
                prefill = _own_prefill(prompt) or config.prefill
                task = Task(
                    prompt_id=number,
                    prompt=_with_prefill(prompt, config.prefill),
                    prompt_ids=np.array(ids, dtype=np.int32),
                    columns=columns,
                    completion_prefix=completion_prefix(text, prefill),
                    string_prompt=_string_prompt(rows[number][table.prompt_column], prompt, config),
                )
                tasks.append(task)
    if not tasks:
        raise AllTooLong(
            f"All {len(rows)} prompts in {table.name} are longer than {limit} tokens. "
            "Raise data.max_prompt_length, or lower rollout.max_completion_length."
        )
    if len(tasks) < len(rows):
        warn(f"Left out {len(rows) - len(tasks)} of {len(rows)} prompts in {table.name}: longer than {limit} tokens.")
    return tasks


def with_lead(prompt: Prompt, config: DataConfig, chat: bool) -> Prompt:
    system = [config.system_prompt] if config.system_prompt else []
    if isinstance(prompt, str) and not chat:
        return "\n\n".join([*system, *(f"{shot.prompt}\n{shot.completion}" for shot in config.few_shot), prompt])
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    # A template would print "User" as it stands, or skip that turn.
    turns = [{**turn, "role": str(turn["role"]).strip().lower()} for turn in turns]
    lead = [{"role": "system", "content": text} for text in system]
    if turns[0]["role"] == "system":
        lead, turns = turns[:1], turns[1:]
    for shot in config.few_shot:
        lead += [{"role": "user", "content": shot.prompt}, {"role": "assistant", "content": shot.completion}]
    return lead + turns


def _batches(
    table: Table, config: DataConfig, tokenizer: Any, limit: int | None, tools: Sequence[Any]
) -> Iterator[list[tuple[int, Prompt, str]]]:
    """Each row's number, prompt and text. A tokenizer takes hundreds of bytes for each character in a call."""
    chat = bool(tokenizer.chat_template) if config.chat == "auto" else config.chat
    batch, characters = [], 0
    for number, row in table.rows.items():
        prompt = with_lead(row[table.prompt_column], config, chat)
        text = _render(prompt, config, tokenizer, table.place(number), tools)
        if not (limit and _is_far_too_long(text, limit, tokenizer)):
            batch.append((number, prompt, text))
            characters += len(text)
        if len(batch) == _ROWS_PER_BATCH or characters > _CHARACTERS_PER_BATCH:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _is_far_too_long(text: str, limit: int, tokenizer: Any) -> bool:
    """Tells from its start alone."""
    cut = max(16 * limit, 100_000)
    return len(text) > cut and len(_tokenize([text], [text[:cut]], tokenizer)[0]) > 2 * limit


def _string_prompt(written: Prompt, built: Prompt, config: DataConfig) -> str | None:
    """The row's string, if it became messages though nobody asked for them."""
    if config.chat == "auto" and isinstance(written, str) and not isinstance(built, str):
        return written + config.prefill
    return None


def _own_prefill(prompt: Prompt) -> str:
    return str(prompt[-1]["content"]) if not isinstance(prompt, str) and is_prefilled(prompt) else ""


def _with_prefill(prompt: Prompt, prefill: str) -> Prompt:
    if isinstance(prompt, str):
        return prompt + prefill
    return [*prompt, {"role": "assistant", "content": prefill}] if prefill and not is_prefilled(prompt) else prompt


def _tokenize(prompts: Sequence[Prompt], texts: Sequence[str], tokenizer: Any) -> list[list[int]]:
    # A template writes its own special tokens, and a string may start with BOS: adding more would double it.
    bos = tokenizer.bos_token
    bare = [isinstance(prompt, str) and not (bos and prompt.startswith(bos)) for prompt in prompts]
    encoded = {}
    for add in set(bare):
        chosen = [text for text, is_bare in zip(texts, bare, strict=True) if is_bare == add]
        encoded[add] = iter(tokenizer(chosen, add_special_tokens=add, truncation=False, verbose=False)["input_ids"])
    return [next(encoded[add]) for add in bare]


def _render(prompt: Prompt, config: DataConfig, tokenizer: Any, place: str, tools: Sequence[Any]) -> str:
    """`data.prefill` does not go through the template, which may trim it or, as Qwen3's does, close a `<think>`."""
    if isinstance(prompt, str):
        return prompt + config.prefill
    if not tokenizer.chat_template:
        raise UserError(
            "The model's tokenizer has no chat template. Give it one in data.chat_template, "
            "or use string prompts, with data.chat auto or false."
        )
    goes_on = is_prefilled(prompt)
    options = {"add_generation_prompt": not goes_on, "continue_final_message": goes_on, **config.chat_template_kwargs}
    render = partial(tokenizer.apply_chat_template, tools=tools or None, tokenize=False, **options)
    try:
        text = render(prompt)
        left_out = role_left_out(prompt, text, render)
    except Exception as error:  # a template can raise anything
        raise UserError(f"The chat template refuses {place}: {prompt!r:.200}. {brief(error)}") from None
    if left_out:
        raise UserError(
            f"{place}: the chat template leaves out the message whose role is {left_out!r}, so the model would not "
            "see it. Use a role that the template knows, or another template in data.chat_template."
        )
    return text if goes_on else text + config.prefill
