"""A tool call, and the notations that follow a tag such as `<tool_call>`.

Each notation's function reads the text after the tag, or raises ValueError with what to tell the policy.
"""

import ast
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

Schemas = Sequence[Mapping[str, Any]]

_STRING = r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"""
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


class ToolCall(NamedTuple):
    """One call of a tool, as the policy wrote it."""

    name: str
    arguments: dict[str, Any]
    id: str | None = None  # Mistral's models give each call one, which its result repeats


def checked_call(call: Any) -> ToolCall:
    """The call that a parsed object describes. Its id is kept if Mistral's templates would take it."""
    arguments = call.get("arguments", call.get("parameters", {})) if isinstance(call, dict) else None
    if not isinstance(arguments, dict) or not isinstance(call.get("name"), str):
        raise ValueError("a tool call is a JSON object with the tool's name and an object of its arguments")
    own_id = call.get("id")
    is_usable = isinstance(own_id, str) and re.fullmatch("[A-Za-z0-9]{9}", own_id)
    return ToolCall(call["name"], arguments, own_id if is_usable else None)


def read_json_calls(text: str, _: Schemas) -> list[ToolCall]:
    """Reads a JSON object, as Qwen 2.5 and 3 and Llama write a call, or a list of them."""
    try:
        found, _end = json.JSONDecoder(strict=False).raw_decode(text.lstrip())
    except (ValueError, RecursionError):
        raise ValueError("the tool call is not valid JSON") from None
    objects = found if isinstance(found, list) and found else [found]
    return [checked_call(call) for call in objects]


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


def read_python_calls(text: str, _: Schemas) -> list[ToolCall]:
    """Reads calls in Python's notation: a list of them, as LFM2 writes, or one a line, as OLMo 3 does. Nothing runs."""
    before_closing_tag = re.match(rf"""(?:{_STRING}|[^<"'])*""", text, re.DOTALL)
    assert before_closing_tag is not None
    source = re.sub(_STRING, lambda string: string[0].replace("\n", "\\n"), before_closing_tag[0], flags=re.DOTALL)
    try:
        with warnings.catch_warnings(action="ignore"):  # of an unknown escape in a string
            lines: Any = ast.parse(source.strip()).body
        nodes = [node for line in lines for node in getattr(line.value, "elts", [line.value])]
        return [_python_call(node) for node in nodes or [None]]
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError, MemoryError):
        raise ValueError("a tool call is NAME(ARGUMENT=VALUE, ...), and each value is a literal") from None


def _python_call(node: Any) -> ToolCall:
    if not isinstance(node, ast.Call) or node.args or not all(keyword.arg for keyword in node.keywords):
        raise ValueError("not a call with named arguments")
    arguments = {one.arg: ast.literal_eval(_JsonConstants().visit(one.value)) for one in node.keywords}
    return ToolCall(ast.unparse(node.func), json.loads(json.dumps(arguments)))  # JSON's types, as in other notations


class _JsonConstants(ast.NodeTransformer):
    """Reads `true`, `false` and `null`, which templates mix with Python's own."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


# Each by what stands first in a call, before the tool's name.
NOTATIONS = {"<function=": read_tagged_call, "{": read_json_calls, "": read_python_calls}
