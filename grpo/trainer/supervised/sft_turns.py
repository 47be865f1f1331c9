"""What a model reads before each of its turns in a conversation, and what it must then write.

Both are read off the chat template's own text, so the template needs no `{% generation %}` marks. A turn is rendered
as the last of its conversation, since templates rewrite the earlier ones.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cache, cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from grpo.data.chat_template import role_left_out
from grpo.data.encoders import Encoder
from grpo.data.rows import BadRow
from grpo.data.tags import completion_prefix
from grpo.models.special_tokens import control_tokens
from grpo.records import Message
from grpo.rollout.agents.template import Template, any_of
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError, brief

_MARK = "grpo7mark"  # a word that no template changes
_QUESTION = {"role": "user", "content": "grpo7question"}
_MARKED_ANSWER = {"role": "assistant", "content": _MARK}
_THINKING_KEYS = ("reasoning_content", "thinking", "reasoning")  # each template reads one of them
_CLOSE = "</think>"
_EMPTY_THINKING = re.compile(r"\s*(<think>)?\s*</think>")
_THINKING_NAME = re.compile("think|thought")
_HALF_A_TAG = re.compile(r"[<\[][^>\]]*\Z")

_warn_once = cache(warn)


class Turn(NamedTuple):
    """One of the assistant's turns, as text."""

    context: str  # all that the model reads, to the end of the generation prompt
    written: str  # what it writes, with its stop token


class TurnRenderer:
    """Renders the turns of conversations whose texts are quoted, so that each control token is the template's."""

    def __init__(
        self, tokenizer: Any, encoder: Encoder, stop_ids: Collection[int], variables: Mapping[str, Any]
    ) -> None:
        self._tokenizer = tokenizer
        self._encoder = encoder
        self._stop_ids = stop_ids
        self._variables = dict(variables)
        self._stop = any_of(tokenizer.decode([one]) for one in stop_ids)
        try:
            self._closing = self._render([_QUESTION, _MARKED_ANSWER], {}).partition(_MARK)[2]
            self.end = self._find_end()  # the token that ends an answer, which may not be a stop token yet
        except BadRow as error:
            raise UserError(f"Of a question and its answer, {error}.") from None

    def context(self, before: Sequence[Message], arguments: Mapping[str, Any], is_prefilled: bool = False) -> str:
        """What the model reads after these messages. If it `is_prefilled`, it goes on with the last of them."""
        how = {"continue_final_message": True} if is_prefilled else {"add_generation_prompt": True}
        return self._render(before, {**arguments, **how})

    def turn(
        self, before: Sequence[Message], message: Message, arguments: Mapping[str, Any], is_prefilled: bool = False
    ) -> Turn:
        """The assistant's `message` after the others. `arguments` has the row's tools and variables."""
        calls = message.get("tool_calls", [])
        thinking = _thinking_field(message)
        if not (message["content"].strip() or calls or thinking):
            raise BadRow("one of the assistant's turns is empty, which would teach the model to say nothing")
        context = self.context(before, arguments, is_prefilled)
        if is_prefilled:
            if calls or thinking:
                raise BadRow("the prompt ends with the assistant's turn, which only plain text can continue")
            return Turn(context, message["content"] + self.end)
        if thinking:
            message = message | dict.fromkeys(_THINKING_KEYS, thinking)
        if context.rstrip().endswith(_CLOSE):
            _check_no_thinking(message, begun=_CLOSE)
        whole = self._render([*before, message], arguments)
        written = whole.removeprefix(context)
        if not whole.startswith(context) or _loses_thinking(context, written, message):
            written = self._written_apart(context, message, arguments)
        written = _with_inline_thinking(self._ended(written, bool(calls)), message)
        self._check_written(written, message)
        return Turn(context, written)

    def check_context(self, before: list[Message], context: str, arguments: Mapping[str, Any]) -> None:
        """Refuses a context from which the template has left out a role or the tools."""
        role = role_left_out(before, context, lambda messages: self.context(messages, arguments))
        if role:
            raise BadRow(
                f"the chat template leaves out the message whose role is {role!r}, so the model would not see it. "
                "Use a role that the template knows, or another template in data.chat_template"
            )
        if arguments.get("tools") and not self._shows_tools:
            raise BadRow("the chat template has no place for the row's tools. Give one that has in data.chat_template")

    def _render(self, messages: Sequence[Message], arguments: Mapping[str, Any]) -> str:
        try:
            return self._encoder.render(list(messages), **{"tools": None, **self._variables, **arguments})
        except Exception as error:  # a template can raise anything
            raise BadRow(f"the chat template refuses the messages. {brief(error).rstrip('.')}") from None

    def _find_end(self) -> str:
        """The first stop token after an answer, or else the control token that closes it, or else EOS.

        GLM's template closes no turn: the model stops by opening the user's.
        """
        stop = self._stop.search(self._closing)
        if not stop and not self._closing.strip():
            followed = self._render([_QUESTION, _MARKED_ANSWER, _QUESTION], {}).partition(_MARK)[2]
            stop = self._stop.match(followed.lstrip())
        if stop:
            return stop[0]
        controls: list[str] = any_of(control_tokens(self._tokenizer).values()).findall(self._closing)
        if not controls:
            return end_of_text(self._tokenizer, self._stop_ids)
        always_opens_a_turn = self._render([_QUESTION], {}) == self.context([_QUESTION], {})
        return controls[0] if always_opens_a_turn else controls[-1]

    @cached_property
    def _shows_tools(self) -> bool:
        parameters = {"type": "object", "properties": {}}
        tool = {"type": "function", "function": {"name": _MARK, "description": "So.", "parameters": parameters}}
        return _MARK in self.context([_QUESTION], {"tools": [tool]})

    @cached_property
    def _episodes(self) -> Template:
        """The template as an episode reads it, which knows where a turn of calls ends."""
        stop_ids = {*self._stop_ids, self._tokenizer.convert_tokens_to_ids(self.end)}
        return Template(self._tokenizer, stop_ids, variables=self._variables)

    @cached_property
    def _end_of_calls(self) -> str:
        try:
            end = self._episodes.end_of_calls()
        except Exception as error:  # a template can raise anything
            raise BadRow(f"the chat template refuses tool calls. {brief(error).rstrip('.')}") from None
        if end is None:
            raise BadRow("the chat template has no place for tool calls. Give one that has in data.chat_template")
        return end or self.end

    def _ended(self, written: str, has_calls: bool) -> str:
        """The text up to its stop token, with the one at which generation stops after such a turn."""
        end = self._end_of_calls if has_calls else self.end
        found = any_of([end, self.end]).search(written)
        if found:
            return written[: found.start()] + end
        return written.removesuffix(self._closing) + end

    def _written_apart(self, context: str, message: Message, arguments: Mapping[str, Any]) -> str:
        """The turn, where the template does not render it as a continuation of its context.

        The generation prompt may begin the turn, as with `<think>`, or earlier text may move, as Mistral's system
        message does. So the turn is rendered after a question of its own, and taken from the end of its header.
        """
        thinking, answer = _thinking_and_answer(message)
        is_thinking = _opens_thinking(context)
        if is_thinking:
            message = {key: value for key, value in message.items() if key not in _THINKING_KEYS}
            message["content"] = answer.lstrip()

        def after_question(messages: list[Message], **how: bool) -> str:
            return self._render([_QUESTION, *messages], {**arguments, **how}).rpartition(_QUESTION["content"])[2]

        prompt = after_question([], add_generation_prompt=True)
        turn = after_question([message])
        before_words = after_question([_MARKED_ANSWER]).partition(_MARK)[0]
        header = _HALF_A_TAG.sub("", commonprefix([prompt, before_words, turn]))  # noqa: RUF071
        begun = prompt.removeprefix(header).strip()
        body = turn.removeprefix(header)
        if is_thinking:
            return _after_thinking(thinking, answer, body, is_on_own_line=context.endswith("\n"))
        if _THINKING_NAME.search(begun):
            _check_no_thinking(message, begun)
        if _CLOSE in prompt and _EMPTY_THINKING.match(body):
            return body.partition(_CLOSE)[2].lstrip()
        return body.lstrip().removeprefix(begun) if begun else body

    def _check_written(self, written: str, message: Message) -> None:
        calls = message.get("tool_calls", [])
        if any(call["function"]["name"] not in written for call in calls):
            raise BadRow("the chat template leaves out a tool call. Give one that writes it in data.chat_template")
        if len(calls) > 1 and not self._episodes.takes_several_calls:
            raise BadRow(f"a turn has {len(calls)} tool calls, and the chat template writes one call in a turn")
        thinking, answer = _thinking_and_answer(message)
        if thinking.strip() not in written:
            _warn_once("The chat template leaves out the thinking of some turns, so that is not trained on.")
        if calls and answer.strip() not in written:
            _warn_once("The chat template leaves out the words beside a tool call, so those are not trained on.")
        if answer.strip() and not calls and written == self.end:
            raise BadRow("the chat template leaves out the assistant's turn")


def end_of_text(tokenizer: Any, stop_ids: Collection[int]) -> str:
    """The stop token of a response that no template closes."""
    if not stop_ids:
        raise UserError("The model has no EOS token, so it cannot be taught to stop. Give its tokenizer one.")
    return str(tokenizer.eos_token or tokenizer.decode([min(stop_ids)]))


def _thinking_field(message: Message) -> str:
    texts = (message.get(key) for key in _THINKING_KEYS)
    return next((text for text in texts if isinstance(text, str) and text.strip()), "")


def _thinking_and_answer(message: Message) -> tuple[str, str]:
    """A turn's thinking, from its own field or from between tags in its content, and the rest of its content."""
    thinking, close, answer = message["content"].partition(_CLOSE)
    if close and not _thinking_field(message):
        return thinking.lstrip().removeprefix("<think>").lstrip(), answer
    return _thinking_field(message), message["content"]


def _opens_thinking(context: str) -> bool:
    return completion_prefix(context).strip() == "<think>"


def _loses_thinking(context: str, written: str, message: Message) -> bool:
    """Whether the template opens thinking for the model, and then renders the turn without it or its end."""
    if not _opens_thinking(context):
        return False
    thinking, _ = _thinking_and_answer(message)
    inside, close, _ = written.partition(_CLOSE)
    return not close or thinking.strip() not in inside or inside.lstrip().startswith("<think>")


def _check_no_thinking(message: Message, begun: str) -> None:
    """Refuses thinking in a turn whose generation prompt has ended it already."""
    thinking, _ = _thinking_and_answer(message)
    if thinking.strip():
        raise BadRow(
            f"the assistant's turn has thinking, and the chat template ends that for it with {begun!r:.60}. "
            "Turn thinking on in data.chat_template_kwargs, as with enable_thinking: true"
        )


def _with_inline_thinking(written: str, message: Message) -> str:
    """Puts back thinking that the template cut from the content. DeepSeek's does so even in the last turn."""
    thinking, close, _ = message["content"].partition(_CLOSE)
    is_cut = close and _CLOSE not in written and _thinking_and_answer(message)[0].strip() not in written
    return thinking + close + written if is_cut else written


def _after_thinking(thinking: str, answer: str, body: str, is_on_own_line: bool) -> str:
    """What follows an opened `<think>`: the thinking, its end, and the `body` that the template made of the answer."""
    if _EMPTY_THINKING.match(body):
        body = body.partition(_CLOSE)[2]
    space = answer.removesuffix(answer.lstrip())
    if is_on_own_line and not space and not thinking.endswith("\n"):
        return f"{thinking}\n{_CLOSE}\n\n{body.lstrip()}"
    return thinking + _CLOSE + (space + body.lstrip() if space else body)
