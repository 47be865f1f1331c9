"""Reads the body of a call to `/chat/completions`, and refuses what cannot be served."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from grpo.rollout.agents.endpoint.messages import ChatMessage, ImageUrl
from grpo.rollout.agents.endpoint.responses import ApiError
from grpo.rollout.agents.tool_calls import ToolCall

MAX_MESSAGES = 10_000
MAX_TOOLS = 512
MAX_STOP_STRINGS = 16
MAX_STOP_CHARACTERS = 256

_IS_CONSTRAINED = "its tokens would not be the policy's own choice"
# Each with the values that ask for nothing, and the reason to refuse any other.
_NOT_SERVED: dict[str, tuple[list[Any], str]] = {
    "n": ([1], "make a call for each reply"),
    "logprobs": ([False], "the run keeps them in its rollouts"),
    "tool_choice": (["auto", "none"], _IS_CONSTRAINED),
    "response_format": ([{"type": "text"}], f"{_IS_CONSTRAINED}, so ask for the format in the prompt"),
    "structured_outputs": ([{}], _IS_CONSTRAINED),
    **dict.fromkeys(["guided_json", "guided_choice", "guided_regex", "guided_grammar"], ([], _IS_CONSTRAINED)),
    "min_tokens": ([0], _IS_CONSTRAINED),
    "stop_token_ids": ([[]], "set rollout.stop_token_ids"),
    "audio": ([], "the policy writes only text"),
    "add_generation_prompt": ([True], "each reply is a new turn"),
    "functions": ([[]], "give them as `tools`"),
    "modalities": ([["text"]], "the policy writes only text"),
    "continue_final_message": ([False], "each reply is a new turn"),
    "chat_template": ([], "set data.chat_template"),
}
# What would change the distribution of a reply, but for the run's own three, each at the value that changes nothing.
_NEUTRAL: dict[str, Any] = {
    "seed": None,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
    "logit_bias": {},
}

_StopString = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _Url(BaseModel):
    url: str


class _ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: _Url | str


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] = ""


class _Call(BaseModel):
    id: str | None = None
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Annotated[_TextPart | _ImagePart, Field(discriminator="type")]] | str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    model: str | None = None
    tools: list[dict[str, Any]] | None = Field(default=None, max_length=MAX_TOOLS)
    parallel_tool_calls: bool | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: Annotated[list[_StopString], Field(max_length=MAX_STOP_STRINGS)] | _StopString | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None


@dataclass(frozen=True)
class ChatRequest:
    """What an agent asks for in one call."""

    messages: list[ChatMessage]
    setting: str  # the tools and the template's variables, as JSON: all but the messages that shapes the context
    model: str | None
    max_tokens: int | None
    stop_strings: tuple[str, ...]
    reads_calls: bool
    takes_several_calls: bool
    is_streamed: bool
    streams_usage: bool
    sampling: dict[str, Any]  # the settings that it gives for the reply's distribution, which are the run's to decide


def read_request(raw: bytes) -> ChatRequest:
    """Raises `ApiError`. A field that has no bearing on the reply, such as `user`, is passed over."""
    try:
        body = _Body.model_validate_json(raw)
    except ValidationError as error:
        raise _invalid(error) from None
    others = {name: value for name, value in (body.model_extra or {}).items() if value is not None}
    for name, (harmless, reason) in _NOT_SERVED.items():
        if name in others and others[name] not in harmless:
            raise ApiError(f"{name} = {others[name]!r:.60} is not served: {reason}.", "unsupported_value", param=name)

    variables = {"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}
    variables |= body.chat_template_kwargs or {}
    stop_strings = [body.stop] if isinstance(body.stop, str) else body.stop or []
    sampling: dict[str, Any] = {name: others[name] for name in ("temperature", "top_p", "top_k") if name in others}
    sampling |= {name: others[name] for name, neutral in _NEUTRAL.items() if others.get(name, neutral) != neutral}
    return ChatRequest(
        messages=_read_messages(body.messages),
        setting=json.dumps([_checked_tools(body.tools or []), variables], ensure_ascii=False),
        model=body.model,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        stop_strings=tuple(filter(None, stop_strings)),
        reads_calls=bool(body.tools) and others.get("tool_choice") != "none",
        takes_several_calls=body.parallel_tool_calls is not False,
        is_streamed=bool(body.stream),
        streams_usage=bool(body.stream_options and body.stream_options.include_usage),
        sampling=sampling,
    )


def _invalid(error: ValidationError) -> ApiError:
    """Names the deepest fault: of a union's several, that is in the form which the caller meant."""
    fault = max(error.errors(include_url=False, include_input=False), key=lambda one: len(one["loc"]))
    place = ".".join(str(step) for step in fault["loc"] if "[" not in str(step))
    return ApiError(f"{place or 'The body'}: {fault['msg']:.300}.", param=place or None)


def _checked_tools(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    for number, tool in enumerate(tools):
        function = tool.get("function")
        if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
            raise ApiError(
                f"tools.{number}: only a tool of the type `function`, with a name, is served.", param="tools"
            )
    return tools


def _read_messages(messages: list[_Message]) -> list[ChatMessage]:
    read = []
    calls_by_id: dict[str | None, ToolCall] = {}
    for number, message in enumerate(messages):
        place = f"messages.{number}"
        parts = _read_parts(message, place)
        if message.role == "assistant":
            calls = tuple(_read_call(call, place) for call in message.tool_calls or ())
            calls_by_id |= {call.id: call for call in calls}
            read.append(ChatMessage("assistant", parts, calls))
        elif message.role == "tool":
            if message.tool_call_id not in calls_by_id:
                raise ApiError(f"{place}: its tool_call_id is that of no earlier call.", param=place)
            read.append(ChatMessage("tool", parts, answers=calls_by_id[message.tool_call_id]))
        else:
            read.append(ChatMessage("user" if message.role == "user" else "system", parts))
    return read


def _read_parts(message: _Message, place: str) -> tuple[str | ImageUrl, ...]:
    if message.content is None and message.role != "assistant":
        raise ApiError(f"{place}: it has no content.", param=place)
    if not isinstance(message.content, list):
        return (message.content or "",)
    parts = [part.text if isinstance(part, _TextPart) else _read_image(part, place) for part in message.content]
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return ("".join(texts),)
    if message.role == "assistant":
        raise ApiError(f"{place}: the assistant's message has an image, which it could not have written.", param=place)
    return tuple(parts)


def _read_image(part: _ImagePart, place: str) -> ImageUrl:
    url = part.image_url if isinstance(part.image_url, str) else part.image_url.url
    if not url.startswith("data:"):
        raise ApiError(f"{place}: nothing is fetched, so give the image as a `data:` URL in base64.", param=place)
    return ImageUrl(url)


def _read_call(call: _Call, place: str) -> ToolCall:
    arguments: Any = call.function.arguments
    try:
        arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise ApiError(f"{place}: the arguments of a tool call must be a JSON object.", param=place)
    return ToolCall(call.function.name, arguments, call.id)
