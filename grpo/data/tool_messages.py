"""Brings a data set's tools, calls and results to the form in which an episode gives them to a chat template."""

from collections.abc import Sequence
from typing import Any

from grpo.data.messages import parsed, unpacked
from grpo.data.rows import BadRow, is_blank
from grpo.records import Message


def without_nulls(value: Any) -> Any:
    """The value without keys that hold None. Arrow gives each object of a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def standard_tools(cell: Any) -> list[dict[str, Any]]:
    """The JSON schemas in a row's `tools`, each as `{"type": "function", "function": ...}`."""
    tools = []
    for given in _objects(cell, "'tools'"):
        function = _function_of(given, "a tool")
        if isinstance(function.get("parameters"), str):
            function = function | {"parameters": _object(function["parameters"], "a tool's parameters")}
        wrapper = given if "function" in given else {"type": "function"}
        tools.append(wrapper | {"function": function})
    return tools


def with_standard_calls(messages: Sequence[Message]) -> list[Message]:
    """The messages, in which each call has an id and a dict of arguments, and each result its call's id and name."""
    standard = []
    unanswered: list[dict[str, Any]] = []
    for given in messages:
        message = {key: value for key, value in given.items() if key not in ("tool_calls", "function_call")}
        calls = _objects(given.get("tool_calls") or given.get("function_call"), "'tool_calls'")
        if calls and message["role"] != "assistant":
            raise BadRow(f"the {message['role']}'s message has tool calls, which only the assistant makes")
        if calls:
            message["tool_calls"] = [_standard_call(call, number) for number, call in enumerate(calls)]
            unanswered = list(message["tool_calls"])
        elif message["role"] == "tool" and unanswered:
            call = _call_of(message, unanswered)
            unanswered.remove(call)
            message = {"name": call["function"]["name"], "tool_call_id": call["id"]} | message
        standard.append(message)
    return standard


def _call_of(result: Message, calls: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The call that a result answers: by its id, or else by its name, or else the first."""
    by_id = [call for call in calls if call["id"] == result.get("tool_call_id")]
    by_name = [call for call in calls if call["function"]["name"] == result.get("name")]
    return (by_id or by_name or calls)[0]


def _standard_call(call: dict[str, Any], number: int) -> dict[str, Any]:
    function = _function_of(call, "a tool call")
    arguments = function.get("arguments", function.get("parameters"))
    if arguments is None or arguments == "":
        arguments = {}
    return {
        "id": call.get("id") or f"call{number:05d}",
        "type": "function",
        "function": {"name": function["name"], "arguments": _object(arguments, "a call's arguments")},
    }


def _function_of(holder: dict[str, Any], what: str) -> dict[str, Any]:
    function = _object(holder.get("function", holder), what)
    if not isinstance(function.get("name"), str) or not function["name"]:
        raise BadRow(f"{what} has no name: {holder!r:.80}")
    return function


def _objects(cell: Any, what: str) -> list[dict[str, Any]]:
    """The objects in a cell that has one or a list of them, either of which may be a string of JSON."""
    if is_blank(cell):
        return []
    value = parsed(cell.strip()) if isinstance(cell, str) else unpacked(cell)
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list):
        raise BadRow(f"{what} must be a list of JSON objects, not {cell!r:.80}")
    return [_object(item, f"each of {what}") for item in value]


def _object(given: Any, what: str) -> dict[str, Any]:
    value = parsed(given.strip()) if isinstance(given, str) else given
    if not isinstance(value, dict):
        raise BadRow(f"{what} must be a JSON object, not {given!r:.80}")
    return value
