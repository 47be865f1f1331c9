"""Reads a turn's ids as words and tool calls, with a reader that gets back what the chat template renders."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from grpo.models.special_tokens import ResponseDecoder, special_tokens, tag_ids
from grpo.rollout.agents.response_templates import RESPONSE_TEMPLATES
from grpo.rollout.agents.tool_calls import NOTATIONS, Schemas, ToolCall, checked_call
from grpo.runtime.errors import UserError

_STARTS_OF_THOUGHT = ("<think>", "[THINK]")
_END_OF_THOUGHT = re.compile(r"</think>|\[/THINK\]")
MALFORMED = "the tool call is malformed, and nothing was run"


@dataclass(frozen=True)
class SampleTurn:
    """A turn with one call, as the chat template renders it."""

    call: ToolCall
    header: list[int]  # the ids before the turn
    ids: list[int]  # without the token that ends the turn


class TurnReader(Protocol):
    """One way to read the policy's turns."""

    def read(self, ids: Sequence[int], header: Sequence[int]) -> tuple[str, list[ToolCall]]:
        """The words and calls of the turn after `header`. Raises ValueError with what to tell the policy."""


def find_readers(tokenizer: Any, tools: Schemas, sample: SampleTurn) -> list[TurnReader]:
    """The readers that get the sample's call back, the best first."""
    found = []
    for reader in _readers(tokenizer, tools, sample):
        with suppress(ValueError):
            _, calls = reader.read(sample.ids, sample.header)
            if [call._replace(id=None) for call in calls] == [sample.call]:
                found.append(reader)
    if not found:
        raise UserError(
            "This model's chat template writes a tool call in a form that is not read. "
            "Give its tokenizer a `response_template` that reads it: see the manual."
        )
    return found


def _readers(tokenizer: Any, tools: Schemas, sample: SampleTurn) -> Iterator[TurnReader]:
    """The tokenizer's own parser, then each notation after the sample's tag, then our response templates."""
    if getattr(tokenizer, "response_template", None):
        yield ParsingReader(tokenizer, tools, sample, tokenizer.response_template)
    text = tokenizer.decode(sample.ids)
    before_name = text.rpartition(sample.call.arguments["text"])[0].rpartition(sample.call.name)[0]
    for beginning, notation in NOTATIONS.items():
        if beginning in before_name:
            lead = before_name[: before_name.rindex(beginning)]
            yield TagReader(tokenizer, tools, sample, _call_tag(lead), notation)
    for template in RESPONSE_TEMPLATES:
        yield ParsingReader(tokenizer, tools, sample, template)


class ParsingReader:
    """Reads a turn with the tokenizer's `parse_response`, which sees its special tokens."""

    def __init__(self, tokenizer: Any, tools: Schemas, sample: SampleTurn, template: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._tools = list(tools)
        self._template = template
        self._decoder = ResponseDecoder(tokenizer)
        tags = tag_ids(tokenizer)
        self._hidden = [name for token, name in special_tokens(tokenizer).items() if token not in tags]
        added = tokenizer.get_added_vocab()
        self._call_tokens = [name for name, token in added.items() if token in sample.ids and "call" in name.lower()]

    def read(self, ids: Sequence[int], header: Sequence[int]) -> tuple[str, list[ToolCall]]:
        """The words keep a thought that is between tags, since rewards look for those."""
        try:
            message = self._parse(ids, header)
            calls = [_parsed_call(call) for call in _flattened(message.get("tool_calls") or [])]
            content = _content(message)
        except Exception:  # a parser can raise anything, and its words would repeat the whole call
            raise ValueError(MALFORMED) from None
        with suppress(Exception):  # a parser that finds no start of a turn in the header takes all of that for words
            content = content.removeprefix(_content(self._parse([], header)))
        _, content = _split_off_thought(content)
        if any(name in content for name in self._call_tokens):  # a call that the parser did not take for one
            raise ValueError(MALFORMED)
        for name in self._hidden:
            content = content.replace(name, "")
        ends_in_calls = len(_END_OF_THOUGHT.findall(str(calls)))
        thought, _ = _split_off_thought(self._decoder.decode(ids), ends_to_skip=ends_in_calls)
        return thought + content, calls

    def _parse(self, ids: Sequence[int], header: Sequence[int]) -> Mapping[str, Any]:
        """As a batch of one, since an empty turn would be taken for an empty batch."""
        return self._tokenizer.parse_response([list(ids)], self._template, prefix=[list(header)], tools=self._tools)[0]


class TagReader:
    """Reads a turn in which each call follows a tag, such as `<tool_call>`, in one of the `NOTATIONS`."""

    def __init__(
        self,
        tokenizer: Any,
        tools: Schemas,
        sample: SampleTurn,
        tag: str,
        notation: Callable[[str, Schemas], list[ToolCall]],
    ) -> None:
        self._tools = tools
        self._tag = tag
        self._notation = notation
        from_tag_on = tokenizer.decode(sample.ids).rpartition(tag)[2] if tag else ""
        around_calls = [token for token, name in special_tokens(tokenizer).items() if name in tag + from_tag_on]
        self._decoder = ResponseDecoder(tokenizer, kept=around_calls)

    def read(self, ids: Sequence[int], header: Sequence[int]) -> tuple[str, list[ToolCall]]:
        turn = self._decoder.decode(ids)
        starts_in_thought = self._decoder.decode(header[-8:]).rstrip().endswith(_STARTS_OF_THOUGHT)
        calls = _from_first_call(turn, self._tag or '"name"', starts_in_thought)
        thought, text = _split_off_thought(turn, ends_to_skip=len(_END_OF_THOUGHT.findall(calls)))
        if self._tag:
            words, *pieces = text.split(self._tag)
        elif re.match(r'\s*[\[{]\s*\{?\s*"name"', text):  # Llama's call is a turn that is all JSON
            words = ""
            pieces = [text]
        else:
            words = text
            pieces = []
        return thought + words, [call for piece in pieces for call in self._notation(piece, self._tools)]


def _call_tag(lead: str) -> str:
    """The last word of what a turn has before its call, if there is one."""
    words = _split_off_thought(lead)[1].rstrip().removesuffix("[").split()
    return words[-1] if words else ""


def _split_off_thought(text: str, ends_to_skip: int = 0) -> tuple[str, str]:
    """The text up to and with its last closing tag of a thought, and the rest.

    The last `ends_to_skip` such tags are in the arguments of calls, and close nothing.
    """
    ends = [found.end() for found in _END_OF_THOUGHT.finditer(text)]
    end = ends[-1 - ends_to_skip] if len(ends) > ends_to_skip else 0
    return text[:end], text[end:]


def _from_first_call(turn: str, tag: str, starts_in_thought: bool) -> str:
    """The turn from the first `tag` that is outside a thought. Empty if there is none."""
    is_in_thought = starts_in_thought
    starts = "|".join(map(re.escape, _STARTS_OF_THOUGHT))
    for found in re.finditer(f"{starts}|{_END_OF_THOUGHT.pattern}|{re.escape(tag)}", turn):
        if found[0] != tag:
            is_in_thought = found[0] in _STARTS_OF_THOUGHT
        elif not is_in_thought:
            return turn[found.start() :]
    return ""


def _content(message: Mapping[str, Any]) -> str:
    return "".join(_flattened(message.get("content") or []))


def _parsed_call(parsed: Mapping[str, Any]) -> ToolCall:
    """A parser's call, which is flat or as in OpenAI's API. Its arguments may be missing, or still be JSON."""
    call = {**parsed, **parsed.get("function", {})}
    if isinstance(call.get("arguments"), str):
        call["arguments"] = json.loads(call["arguments"])
    return checked_call({key: value for key, value in call.items() if value is not None})


def _flattened(value: Any) -> list[Any]:
    """The items of a field, which is one item or lists of them."""
    return [item for part in value for item in _flattened(part)] if isinstance(value, list) else [value]
