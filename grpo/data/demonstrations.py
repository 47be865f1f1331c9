"""Reads rows as demonstrations to fine-tune on: whole conversations, or prompts with their completions."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from grpo.data.messages import check_text, image_parts, is_sharegpt, parsed, role_of, standardized, unpacked
from grpo.data.rows import CONVERSATIONS, MEDIA_COLUMNS, BadRow, Row, column_key, is_blank, is_nan
from grpo.data.sources import read_rows, tidied
from grpo.data.templates import PromptTemplate
from grpo.data.tool_messages import standard_tools, with_standard_calls, without_nulls
from grpo.records import Message, Prompt
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError

TEXT_ONLY = "`grpo sft` trains on text alone"
_OTHER_COLUMNS = (CONVERSATIONS, "system", "tools", "chat_template_kwargs")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")

_warn_once = cache(warn)


@dataclass(frozen=True)
class Demonstration:
    """A prompt, which is not trained on, and what follows it, of which the assistant's turns are."""

    prompt: Prompt
    completion: Prompt  # a string only if the prompt is one
    task: Prompt = ""  # the prompt that `grpo train` would take from the row, by which it is held out
    tools: list[dict[str, Any]] = field(default_factory=list)  # JSON schemas
    variables: dict[str, Any] = field(default_factory=dict)  # for the chat template


class DemonstrationReader:
    """Finds the demonstration in each row, by the names of its columns."""

    def __init__(self, messages: str, prompt: str, completion: str, prompt_template: str | None) -> None:
        self._messages = [messages, CONVERSATIONS] if messages == "messages" else [messages]
        self._prompt = prompt
        self._completion = completion
        self._template = PromptTemplate(prompt_template) if prompt_template else None
        self._names_pair = bool(self._template) or (prompt, completion) != ("prompt", "completion")
        self._names_messages = messages != "messages"
        self._columns = [messages, completion, *(self._template.names if self._template else [prompt])]

    def read(self, path: str, subset: str | None, split: str) -> Iterator[tuple[str, Demonstration]]:
        """Each row's demonstration, after its place. Only one row is held at a time."""
        wanted = [*_OTHER_COLUMNS, *self._columns]
        rows = read_rows(path, subset, split, [CONVERSATIONS, *self._columns], undecoded=MEDIA_COLUMNS)
        is_empty = True
        for place, row in tidied(path, rows, wanted):
            where = f"{path}, {place}"
            is_from_text = "line " in place
            try:
                demonstration = self._demonstration(row, where, is_from_text)
            except BadRow as error:
                raise UserError(f"{where}: {error}.") from None
            is_empty = False
            yield where, demonstration
        if is_empty:
            raise UserError(f"{path} has no rows.")

    def _demonstration(self, row: Row, place: str, is_from_text: bool) -> Demonstration:
        self._check_no_media(row)
        is_padded = not is_from_text or any(map(_has_padding, row.values()))
        cells = without_nulls(row) if is_padded else row
        column = self._conversation_column(row)
        prompt: Prompt
        completion: Prompt
        task: Prompt
        if column:
            messages = with_standard_calls(_with_system(_conversation(cells.get(column), column), row))
            prompt, completion = _split(messages, column)
            task = _without_last_answer(messages)
        else:
            prompt, completion = self._pair(dict.fromkeys(row) | cells, place)
            task = prompt
        if not isinstance(prompt, str) or not isinstance(completion, str):
            prompt, completion = _as_messages(prompt, completion)
        return Demonstration(prompt, completion, task, standard_tools(cells.get("tools")), _variables(cells))

    def _conversation_column(self, row: Row) -> str | None:
        """The column with the row's whole conversation, or None if it has a prompt and a completion."""
        has_pair = not is_blank(row.get(self._prompt)) and not is_blank(row.get(self._completion))
        if self._names_pair or (has_pair and not self._names_messages):
            return None
        present = [column for column in self._messages if column in row]
        filled = [column for column in present if not is_blank(row[column])]
        if filled:
            return filled[0]
        if self._prompt in row and self._completion in row and not self._names_messages:
            return None
        if present:
            return present[0]
        raise BadRow(
            f"there is no column {self._messages[0]!r}, nor both {self._prompt!r} and {self._completion!r}. The "
            f"columns are: {', '.join(map(str, row)):.1000}. Name yours in data.messages_column, or in "
            "data.prompt_column and data.completion_column"
        )

    def _pair(self, row: Row, place: str) -> tuple[Prompt, Prompt]:
        prompt: Prompt
        if self._template:
            self._template.check(row, place)
            prompt = self._template.fill(row, place)
            check_text(prompt)
        else:
            prompt = _text_or_messages(row, self._prompt, "prompt_column")
        return prompt, _text_or_messages(row, self._completion, "completion_column")

    def _check_no_media(self, row: Row) -> None:
        read_as_text = set(map(column_key, self._columns))
        for column, cell in row.items():
            key = column_key(str(column))
            if key in MEDIA_COLUMNS and key not in read_as_text and not is_blank(cell) and str(cell) != "[]":
                raise BadRow(f"the model would not see the column {column!r}, since {TEXT_ONLY}")


def pair(prompt: Prompt, completion: str) -> Demonstration:
    """The demonstration of one response to a prompt that is in the standard form."""
    if isinstance(prompt, str):
        return Demonstration(prompt, completion)
    return Demonstration(*_as_messages(prompt, completion))


def is_trained(message: Message) -> bool:
    """Whether a message of a completion has a loss. `"weight": 0` turns it off, as in OpenAI's files."""
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def _has_padding(cell: Any) -> bool:
    """Whether a cell of JSON shows that it was once in Arrow, which gives even a user's message `tool_calls`."""
    return isinstance(cell, list) and any(
        isinstance(turn, dict) and turn.get("role") == "user" and turn.get("tool_calls", ()) is None for turn in cell
    )


def _text_or_messages(row: Row, column: str, setting: str) -> Prompt:
    if column not in row:
        raise BadRow(
            f"there is no column {column!r}. The columns are: {', '.join(map(str, row)):.1000}. "
            f"Name yours in data.{setting}"
        )
    cell = unpacked(row[column])
    if is_blank(cell):
        raise BadRow(f"{column!r} is empty")
    if isinstance(cell, int | float) and not isinstance(cell, bool):
        return str(cell)
    if isinstance(cell, str):
        check_text(cell)
        return cell
    return _conversation(cell, column)


def _conversation(cell: Any, column: str) -> list[Message]:
    """A cell's messages in the standard form, each with a string as its content unless it is a tool's."""
    if is_blank(cell):
        raise BadRow(f"{column!r} is empty")
    turns = unpacked(cell)
    if isinstance(turns, dict):
        turns = [turns]
    if is_sharegpt(turns):
        turns = [_from_sharegpt(turn) for turn in turns]
    if not isinstance(turns, list) or not all(isinstance(turn, dict) and turn.get("role") for turn in turns):
        raise BadRow(f"{column!r} must be a list of messages with `role` and `content`, not {cell!r:.80}")
    messages = standardized([_tidied(turn) for turn in turns])
    if image_parts(messages):
        raise BadRow(f"a message has an image, and {TEXT_ONLY}")
    check_text(messages)
    return [message | {"content": ""} if message["content"] is None else message for message in messages]


def _from_sharegpt(turn: dict[str, Any]) -> Message:
    weight = {"weight": turn.get("weight")}
    if column_key(str(turn["from"])) == "function_call":
        return {"role": "assistant", "tool_calls": turn["value"]} | weight
    _, message = standardized([{"from": "human", "value": ""}, turn])  # one known speaker tells the form
    return message | weight


def _tidied(turn: Message) -> Message:
    message = {key: value for key, value in turn.items() if value is not None and not is_nan(value)}
    if message.get("weight", 1) not in (0, 1):
        raise BadRow(f"a message's weight must be 0 or 1, not {message['weight']!r:.40}")
    role = role_of(turn)
    if role not in _ROLES:
        _warn_once(f"Messages whose role is {role!r:.40} are not trained on. Only those of 'assistant' are.")
    return message | {"role": "tool" if role == "function" else role, "content": message.get("content")}


def _with_system(messages: list[Message], row: Row) -> list[Message]:
    system = row.get("system")
    if isinstance(system, str) and system.strip() and messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    return messages


def _split(messages: list[Message], column: str) -> tuple[list[Message], list[Message]]:
    """A conversation up to the assistant's first answer, and from there on. A greeting answers nothing."""
    for index in range(1, len(messages)):
        follows_question = messages[index - 1]["role"] not in ("system", "developer", "assistant")
        if messages[index]["role"] == "assistant" and follows_question:
            return messages[:index], messages[index:]
    roles = ", ".join(message["role"] for message in messages)
    raise BadRow(f"{column!r} has no answer from the assistant to train on. Its roles are: {roles:.200}")


def _without_last_answer(messages: list[Message]) -> list[Message]:
    last_question = max(index for index, message in enumerate(messages) if message["role"] != "assistant")
    return messages[: last_question + 1]


def _as_messages(prompt: Prompt, completion: Prompt) -> tuple[list[Message], list[Message]]:
    before = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    after = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
    messages = with_standard_calls([*before, *after])
    if not any(map(is_trained, after)):
        raise BadRow("there is no turn of the assistant's to train on")
    return messages[: len(before)], messages[len(before) :]


def _variables(row: Row) -> dict[str, Any]:
    cell = row.get("chat_template_kwargs")
    if is_blank(cell):
        return {}
    variables = parsed(cell.strip()) if isinstance(cell, str) else cell
    if not isinstance(variables, dict):
        raise BadRow(f"'chat_template_kwargs' must be a JSON object, not {cell!r:.80}")
    return variables
