"""What the endpoint answers, in the shapes of OpenAI's API: a completion, its chunks, a model, or an error."""

import json
import secrets
import time
from dataclasses import dataclass
from typing import Any

from grpo.rollout.agents.endpoint.messages import ChatMessage

MODEL = "policy"  # with no slash, before which some frameworks look for a provider

# The codes of a call that is refused for the policy's sake: it took too many turns or tokens, or too long.
AT_LIMIT = "episode_limit"
TOO_LONG = "context_length_exceeded"

Json = dict[str, Any]


class ApiError(Exception):
    """A call that is refused. The agent's client raises it, and the run goes on."""

    def __init__(self, message: str, code: str = "invalid_value", param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.param = param
        self.status = status

    @property
    def body(self) -> Json:
        """The message repeats the code, since a framework's own exception may keep nothing else."""
        message = f"{self} ({self.code})"
        return {"error": {"message": message, "type": "invalid_request_error", "param": self.param, "code": self.code}}


@dataclass(frozen=True)
class Reply:
    """The policy's answer to one call."""

    message: ChatMessage
    is_cut_off: bool
    prompt_tokens: int
    completion_tokens: int


class Completion:
    """The response to one call: either `whole`, or a stream of `opening` and then `rest`."""

    def __init__(self, model: str | None) -> None:
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model or MODEL}

    def whole(self, reply: Reply) -> Json:
        message = {"role": "assistant", **_said(reply.message)}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(reply)}
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}

    def opening(self) -> bytes:
        return self._chunk({"role": "assistant"})

    def rest(self, reply: Reply, with_usage: bool) -> bytes:
        """The reply is in one chunk, so that an agent which has read any of it has got all that is trained on."""
        said = _said(reply.message)
        for index, call in enumerate(said.get("tool_calls", ())):
            call["index"] = index
        events = [self._chunk(said), self._chunk({}, _finish_reason(reply))]
        if with_usage:
            events.append(
                _event(self._head | {"object": "chat.completion.chunk", "choices": [], "usage": _usage(reply)})
            )
        return b"".join([*events, b"data: [DONE]\n\n"])

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return _event(self._head | {"object": "chat.completion.chunk", "choices": [choice]})


def _event(data: Json) -> bytes:
    """A server-sent event."""
    return f"data: {json.dumps(data)}\n\n".encode()


def model_card(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "grpo"}


def _said(message: ChatMessage) -> Json:
    if not message.calls:
        return {"content": message.text}
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": json.dumps(call.arguments)}}
        for call in message.calls
    ]
    return {"content": message.text or None, "tool_calls": calls}


def _finish_reason(reply: Reply) -> str:
    if reply.is_cut_off:
        return "length"
    return "tool_calls" if reply.message.calls else "stop"


def _usage(reply: Reply) -> Json:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
        "total_tokens": reply.prompt_tokens + reply.completion_tokens,
    }
