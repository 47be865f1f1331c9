"""Turns rows into tasks: builds each prompt, renders it with the chat template, and tokenizes it, once."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from grpo.data.chat_template import check_not_templated, role_left_out
from grpo.data.config import DataConfig
from grpo.data.encoders import Encoder, TextEncoder
from grpo.data.messages import is_prefilled
from grpo.data.pictures import Picture, as_written, with_digests, with_image_parts
from grpo.data.rows import BadRow
from grpo.data.sight import check_can_be_shown, check_needs_no_sight
from grpo.data.tables import Table
from grpo.data.tags import completion_prefix
from grpo.records import Ids, Image, Message, Prompt, Task
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError, brief

_ROWS_PER_BATCH = 1024
_CHARACTERS_PER_BATCH = 1_000_000  # a tokenizer takes hundreds of bytes for each character in a call
_ESCAPES = {"\a": "a", "\b": "b", "\f": "f", "\v": "v"}  # as in \alpha, \boxed, \frac and \vec


class AllTooLong(UserError):
    """No prompt of a table is within the limit."""


class _Rendered(NamedTuple):
    """A row's prompt, ready for the tokenizer."""

    number: int  # the row's
    prompt: Prompt  # with the system prompt and the few-shot examples
    text: str  # after the chat template, with the prefill
    pictures: tuple[Picture, ...]  # that the model is shown


def prompt_limit(config: DataConfig, context: int | None, max_completion_length: int) -> int | None:
    """The most tokens that a prompt may have, for a model with this `context` length. None if there is no limit."""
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
    table: Table,
    config: DataConfig,
    tokenizer: Any,
    limit: int | None,
    tools: Sequence[Any] = (),
    encoder: Encoder | None = None,
) -> list[Task]:
    """A task for each row. Prompts of more than `limit` tokens are counted and left out.

    `tools` are JSON schemas, for the chat template. Without an `encoder`, the model reads only text.
    """
    encoder = encoder or TextEncoder(tokenizer)
    check_escapes(config)
    check_not_templated(table, config, tokenizer)
    if encoder.why_blind:
        check_needs_no_sight(table, encoder.why_blind)
    else:
        check_can_be_shown(table, config)
    tasks = []
    for batch in _in_batches(_rendered_rows(table, config, tokenizer, limit, tools, encoder)):
        tokenized = _tokenize(batch, tokenizer)
        for rendered, text_ids in zip(batch, tokenized, strict=True):
            ids = np.array(text_ids, dtype=np.int32)
            images: tuple[Image, ...] = ()
            if rendered.pictures or encoder.is_quoted(rendered.text):
                ids, images = _encode_with(encoder, rendered, tokenizer, table.place(rendered.number))
            if not len(ids):
                raise UserError(f"{table.place(rendered.number)}: the tokenizer gives no tokens for this prompt.")
            if limit is None or len(ids) <= limit:
                tasks.append(_task(rendered, ids, images, table, config))
    rows = len(table.rows)
    if not tasks:
        raise AllTooLong(
            f"All {rows} prompts in {table.name} are longer than {limit} tokens. "
            "Raise data.max_prompt_length, or lower rollout.max_completion_length."
        )
    if len(tasks) < rows:
        warn(f"Left out {rows - len(tasks)} of {rows} prompts in {table.name}: longer than {limit} tokens.")
    return tasks


def with_lead(prompt: Prompt, config: DataConfig, chat: bool) -> Prompt:
    """The prompt after the system prompt and the few-shot examples. With `chat`, a string becomes a user's turn."""
    if isinstance(prompt, str) and not chat:
        paragraphs = [config.system_prompt] if config.system_prompt else []
        paragraphs += [f"{shot.prompt}\n{shot.completion}" for shot in config.few_shot]
        return "\n\n".join([*paragraphs, prompt])
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    # A template would print "User" as it stands, or skip that turn.
    turns = [{**turn, "role": str(turn["role"]).strip().lower()} for turn in turns]
    lead = []
    if turns[0]["role"] == "system":
        lead.append(turns.pop(0))
    elif config.system_prompt:
        lead.append({"role": "system", "content": config.system_prompt})
    for shot in config.few_shot:
        lead.append({"role": "user", "content": shot.prompt})
        lead.append({"role": "assistant", "content": shot.completion})
    return lead + turns


def check_escapes(config: DataConfig) -> None:
    r"""Refuses settings with LaTeX that was read as an escape: in double quotes, `\boxed` starts with a backspace."""
    templates = [config.prompt_template, *(one.prompt_template for one in config.mixture)]
    texts = {
        "prompt_template": "".join(template or "" for template in templates),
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


def _rendered_rows(
    table: Table, config: DataConfig, tokenizer: Any, limit: int | None, tools: Sequence[Any], encoder: Encoder
) -> Iterator[_Rendered]:
    """Each row's prompt, but for those that are plainly over the limit."""
    chat = bool(tokenizer.chat_template) if config.chat == "auto" else config.chat
    for number, row in table.rows.items():
        place = table.place(number)
        pictures = () if encoder.why_blind else table.pictures.get(number, ())
        written = row[table.prompt_column]
        if pictures:
            written = _showing(written, len(pictures), chat, place)
        prompt = with_lead(written, config, chat)
        text = _render(encoder.quote(prompt), config, tokenizer, place, tools, encoder)
        if not limit or not _is_far_too_long(text, limit, tokenizer):
            yield _Rendered(number, prompt, text, pictures)


def _showing(prompt: Prompt, count: int, chat: bool, place: str) -> list[Message]:
    """A row's prompt, as messages with a part for each of its `count` images."""
    if isinstance(prompt, str) and not chat:
        raise UserError(
            f"{place}: only a chat template can give an image its place. "
            "Leave data.chat at auto, and give a model that has no template one in data.chat_template."
        )
    try:
        return with_image_parts(prompt, count)
    except BadRow as error:
        raise UserError(f"{place}: {error}.") from None


def _render(
    prompt: Prompt,
    config: DataConfig,
    tokenizer: Any,
    place: str,
    tools: Sequence[Any],
    encoder: Encoder,
) -> str:
    """The text that the model reads.

    `data.prefill` does not go through the template, which may trim it or, as Qwen3's does, close a `<think>`.
    """
    if isinstance(prompt, str):
        return prompt + config.prefill
    if not tokenizer.chat_template:
        raise UserError(
            "The model's tokenizer has no chat template. Give it one in data.chat_template, "
            "or use string prompts, with data.chat auto or false."
        )
    has_own_prefill = is_prefilled(prompt)

    def render(messages: list[Message]) -> str:
        return encoder.render(
            messages,
            tools=tools or None,
            add_generation_prompt=not has_own_prefill,
            continue_final_message=has_own_prefill,
            **config.chat_template_kwargs,
        )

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
    return text if has_own_prefill else text + config.prefill


def _is_far_too_long(text: str, limit: int, tokenizer: Any) -> bool:
    """Whether the start of a very long text already has twice `limit` tokens, which spares tokenizing the rest."""
    cut = max(16 * limit, 100_000)
    if len(text) <= cut:
        return False
    (ids,) = _encode([text[:cut]], tokenizer, add_special_tokens=needs_special_tokens(text, tokenizer.bos_token))
    return len(ids) > 2 * limit


def _in_batches(prompts: Iterable[_Rendered]) -> Iterator[list[_Rendered]]:
    batch = []
    characters = 0
    for rendered in prompts:
        batch.append(rendered)
        characters += len(rendered.text)
        if len(batch) == _ROWS_PER_BATCH or characters > _CHARACTERS_PER_BATCH:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch


def _tokenize(batch: Sequence[_Rendered], tokenizer: Any) -> list[list[int]]:
    """The ids of each prompt. Those that need special tokens go to the tokenizer in one call, and the rest in one."""
    bos_token = tokenizer.bos_token
    ids_by_number: dict[int, list[int]] = {}
    for add in (False, True):
        chosen = [rendered for rendered in batch if needs_special_tokens(rendered.prompt, bos_token) == add]
        if chosen:
            encoded = _encode([rendered.text for rendered in chosen], tokenizer, add_special_tokens=add)
            ids_by_number.update(zip((rendered.number for rendered in chosen), encoded, strict=True))
    return [ids_by_number[rendered.number] for rendered in batch]


def needs_special_tokens(prompt: Prompt, bos_token: str | None) -> bool:
    """Whether the tokenizer should add its own. A template writes them, and a string may already start with BOS."""
    return isinstance(prompt, str) and not (bos_token and prompt.startswith(bos_token))


def _encode(texts: list[str], tokenizer: Any, add_special_tokens: bool) -> list[list[int]]:
    return tokenizer(texts, add_special_tokens=add_special_tokens, truncation=False, verbose=False)["input_ids"]


def _encode_with(encoder: Encoder, rendered: _Rendered, tokenizer: Any, place: str) -> tuple[Ids, tuple[Image, ...]]:
    """The ids and images of a prompt that the tokenizer alone cannot encode."""
    try:
        ids, images = encoder.encode(rendered.text, rendered.pictures)
    except BadRow as error:
        raise UserError(f"{place}: {error}.") from None
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
    except Exception as error:  # a processor can raise anything, as at an image that is too narrow for it
        raise UserError(f"{place}: {brief(error)}") from None
    if needs_special_tokens(rendered.prompt, tokenizer.bos_token):
        (opening,) = _encode([""], tokenizer, add_special_tokens=True)
        ids = np.concatenate([np.array(opening, np.int32), ids])
    return ids, images


def _task(rendered: _Rendered, ids: Ids, images: tuple[Image, ...], table: Table, config: DataConfig) -> Task:
    row = table.rows[rendered.number]
    if images:
        row = with_digests(
            row, {picture: image.digest for picture, image in zip(rendered.pictures, images, strict=True)}
        )
    elif not rendered.pictures and rendered.number in table.pictures:
        try:
            row = {name: as_written(cell) for name, cell in row.items()}
        except (BadRow, OSError) as error:
            raise UserError(f"{table.place(rendered.number)}: an image cannot be read: {error}.") from None
    return Task(
        prompt_id=rendered.number,
        prompt=_with_prefill(rendered.prompt, config.prefill),
        prompt_ids=ids,
        columns={name: value for name, value in row.items() if name != "prompt"},
        completion_prefix=completion_prefix(rendered.text, _own_prefill(rendered.prompt) or config.prefill),
        string_prompt=_string_prompt(row[table.prompt_column], rendered.prompt, config),
        images=images,
    )


def _with_prefill(prompt: Prompt, prefill: str) -> Prompt:
    if isinstance(prompt, str):
        return prompt + prefill
    if not prefill or is_prefilled(prompt):
        return prompt
    return [*prompt, {"role": "assistant", "content": prefill}]


def _own_prefill(prompt: Prompt) -> str:
    """The assistant's turn with which a row's own messages end, or nothing."""
    if isinstance(prompt, str) or not is_prefilled(prompt):
        return ""
    return str(prompt[-1]["content"])


def _string_prompt(written: Prompt, built: Prompt, config: DataConfig) -> str | None:
    """The row's string, if it became messages though nobody asked for them."""
    if config.chat == "auto" and isinstance(written, str) and not isinstance(built, str):
        return written + config.prefill
    return None
