"""The forms in which models write a tool call. Each reader raises ValueError with what to tell the policy."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

Schemas = Sequence[Mapping[str, Any]]


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


def read_json_calls(text: str, _: Schemas) -> list[ToolCall]:
    """Reads a JSON object, as Qwen 2.5 and 3 and Llama write a call, or a list of them."""
    try:
        found, _end = json.JSONDecoder(strict=False).raw_decode(text.lstrip())
    except (ValueError, RecursionError):
        raise ValueError("the tool call is not valid JSON") from None
    objects = found if isinstance(found, list) and found else [found]
    calls = []
    for call in objects:
        arguments = call.get("arguments", call.get("parameters", {})) if isinstance(call, dict) else None
        if not isinstance(arguments, dict) or not isinstance(call.get("name"), str):
            raise ValueError("a tool call is a JSON object with the tool's name and an object of its arguments")
        calls.append(ToolCall(call["name"], arguments))
    return calls


def read_tagged_call(text: str, tools: Schemas) -> list[ToolCall]:
    """Reads Qwen 3.5's tags. Every value is text, so the tool's schema says which are to be read as JSON."""
    call = re.match(r"\s*<function=([^>\s]+)>(.*?)</function>", text, re.DOTALL)
    if not call:
        raise ValueError("a tool call is <function=NAME>, each <parameter=NAME>VALUE</parameter>, and </function>")
    schema: Any = next((tool["function"] for tool in tools if tool["function"]["name"] == call[1]), {})
    properties = schema.get("parameters", {}).get("properties", {})
    arguments = {}
    for piece in call[2].split("<parameter=")[1:]:
        name, _, rest = piece.partition(">")
        value, end, _ = rest.partition("</parameter>")
        if not end:
            raise ValueError("a parameter has no </parameter>")
        value = value.removeprefix("\n").removesuffix("\n")
        arguments[name] = value
        if properties.get(name, {}).get("type", "string") != "string":
            with suppress(ValueError, RecursionError):
                arguments[name] = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    return [ToolCall(call[1], arguments)]


READERS = {"<function=": read_tagged_call, "{": read_json_calls}  # by how a call begins
