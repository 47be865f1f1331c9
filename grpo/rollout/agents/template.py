"""What a model's chat template puts between its turns, and how it writes a tool call. Both are read off a sample."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from grpo.data.tags import completion_prefix, first_tag
from grpo.models.chat import ChatRenderer
from grpo.models.packing import shared_length
from grpo.models.quoting import BREAK, Quoter
from grpo.models.special_tokens import ResponseDecoder, control_tokens
from grpo.records import Ids, Message
from grpo.rewards.text import as_text
from grpo.rollout.agents.images import Parts
from grpo.rollout.agents.tool_calls import Schemas, ToolCall
from grpo.rollout.agents.turn_readers import MALFORMED, SampleTurn, find_readers
from grpo.runtime.errors import UserError, brief

_MARK = "grpo7mark"  # a word that no template changes
_RESULT = "grpo7reply"  # another
_TAIL_TOKENS = 64  # more than a turn's header takes
_QUESTION = {"role": "user", "content": "Go on."}


class Template:
    """A tokenizer's chat template, as an episode needs it: in pieces, so that earlier ids are never tokenized again."""

    def __init__(
        self, tokenizer: Any, stop_ids: Collection[int], tools: Schemas = (), variables: Mapping[str, Any] | None = None
    ) -> None:
        """`tools` are JSON schemas, and `variables` are the template's own."""
        if not tokenizer.chat_template:
            raise UserError(
                "Episodes of several turns need a model whose tokenizer has a chat template. "
                "Give it one in data.chat_template."
            )
        self._tokenizer = tokenizer
        self._chat = ChatRenderer(tokenizer)
        self.stop_ids = frozenset(stop_ids)  # with tools, also the token that ends a turn of calls
        self._tools = list(tools)
        self._variables = dict(variables or {})
        self._quoter = Quoter(tokenizer)  # or a web page in a reply could end its own turn
        self._decoder = ResponseDecoder(tokenizer)
        self._end_of_calls = ""  # the token that ends a turn of calls, such as <|call|>
        try:
            self.between_turns([{"role": "user", "content": "So."}], -1)
            if tools:
                self._learn_calls(tools[0]["function"]["name"])
        except UserError:
            raise
        except Exception as error:  # a template can raise anything
            raise UserError(
                f"The model's chat template refuses {'tools' if tools else 'a second turn'}. {brief(error)}"
            ) from None

    @cached_property
    def takes_several_calls(self) -> bool:
        """Whether one turn may hold several calls. Llama's template raises if it does, and gpt-oss's shows one."""
        with suppress(Exception):
            return self._render_calls([_result("tool", 0), _result("tool", 1)]).count(_MARK) == 2
        return False

    def quote(self, content: Any) -> Any:
        """Text, or a list of parts, in which whatever spells a control token will stay text."""
        return self._quoter.quote(content)

    def encode(self, text: str) -> list[int]:
        """The ids of rendered text that has no image."""
        return self._quoter.encode(text)

    def between_turns(self, replies: Sequence[Message], last_id: int) -> list[int]:
        """The ids from the end of the policy's turn, whose last token is `last_id`, to the start of its next."""
        ids = self.encode(self.text_between_turns(replies))
        return ids[self.already_written(ids, last_id) :]

    def text_between_turns(self, replies: Sequence[Message]) -> str:
        """The text from the end of the policy's turn to the start of its next, with the replies quoted."""
        quoted = [self._quoted(reply) for reply in replies]
        return self.text_after_turn(_calls_of([reply for reply in quoted if reply["role"] == "tool"]), quoted)

    def text_after_turn(
        self, calls: Sequence[ToolCall], following: Sequence[Message], system: Sequence[Message] = ()
    ) -> str:
        """The text from the end of a turn with these calls to the start of the policy's next. Messages must be quoted.

        `system` has the conversation's system message, by which some templates decide how a turn starts.
        """
        turn = _marked_turn(calls)
        pieces = self.render([*system, _QUESTION, turn, *following]).split(_MARK, max(1, len(calls)))
        if len(pieces) == 1:
            raise UserError("The model's chat template leaves out an assistant's turn that is given as a string.")
        after = pieces[-1]
        if calls:  # the policy has written the rest of its call
            after = after[max(after.find(self._end_of_calls), 0) :]
        return after

    def already_written(self, after_turn: list[int], last_id: int) -> int:
        """How many of the ids after a turn to leave out, since the turn ended itself with `last_id`.

        Some templates close a turn with two tokens.
        """
        return after_turn.index(last_id) + 1 if last_id in self.stop_ids and last_id in after_turn[:2] else 0

    def render(self, messages: Sequence[Message]) -> str:
        """The text of a conversation, up to the start of the policy's next turn."""
        return self._chat.render(messages, tools=self._tools or None, add_generation_prompt=True, **self._variables)

    def without_end(self, ids: Sequence[int]) -> Sequence[int]:
        """A turn less its stop token, unless that is a tag. A run may stop at `</answer>`, which rewards must see."""
        has_end = bool(ids) and ids[-1] in self.stop_ids and not first_tag(self._decoder.decode(ids[-1:]))
        return ids[:-1] if has_end else ids

    def words(self, ids: Sequence[int]) -> str:
        """The text of a turn, without its special tokens."""
        return self._decoder.decode(ids)

    def completion_prefix(self, context: Ids) -> str:
        """The tag that the template opened for the turn that follows these ids, if any."""
        return completion_prefix(self._tokenizer.decode(context[-_TAIL_TOKENS:].tolist()))

    def read_calls(self, ids: Sequence[int], follows_result: bool = False) -> tuple[str, list[ToolCall]]:
        """The words of a turn, and its calls. Raises ValueError if it begins a call that cannot be read.

        A template may begin the turn for the policy, and do so in another way if it `follows_result` of a tool.
        """
        header = self._header_after_result if follows_result else self._first_header
        body = self.without_end(ids)
        awaits_result = self._answers_end_otherwise and self._tokenizer.decode(list(ids[-1:])) == self._end_of_calls
        for reader in self._readers:
            words, calls = reader.read(body, header)
            if calls or not awaits_result:
                return words.strip(), calls
        raise ValueError(MALFORMED)

    def end_of_calls(self) -> str | None:
        """The token that ends a turn of calls: empty if there is none, and None if the template leaves calls out."""
        _, mark, after = self._render_calls([_result("tool", 0)]).rpartition(_MARK)
        return self._find_end_of_calls(after.partition(_RESULT)[0]) if mark else None

    def _learn_calls(self, name: str) -> None:
        """Renders a call of the tool `name`. Finds the token that ends its turn, and the readers that get it back."""
        prompt = self.render([_QUESTION])
        whole = self._render_calls([_result(name, 0)])
        if name not in prompt or _MARK not in whole or _RESULT not in whole:
            raise UserError("This model's chat template has no place for tools. Use one that was tuned to call them.")
        before, _, after = whole.rpartition(_MARK)
        closing = after.partition(_RESULT)[0]
        self._end_of_calls = self._find_end_of_calls(closing)
        if self._end_of_calls:
            closing = closing.partition(self._end_of_calls)[0]
        answered = self.render([_QUESTION, {"role": "assistant", "content": _MARK}, _QUESTION]).rpartition(_MARK)[2]
        self._answers_end_otherwise = self._end_of_calls not in answered
        self._first_header = self._quoter.encode(prompt)[-_TAIL_TOKENS:]
        self._header_after_result = self._quoter.encode(whole)[-_TAIL_TOKENS:]

        sample = self._sample_turn(name, prompt, with_call=before + _MARK + closing)
        self._readers = find_readers(self._tokenizer, self._tools, sample)

    def _sample_turn(self, name: str, prompt: str, with_call: str) -> SampleTurn:
        """The turn in `with_call`, which begins where that parts from the `prompt`."""
        header = prompt.rpartition(_QUESTION["content"])[2]
        turn = with_call.rpartition(_QUESTION["content"])[2]
        if turn.startswith(header):  # then no token may span the two, as none would in a sampled turn
            turn = header + BREAK + turn.removeprefix(header)
        ids = self._quoter.encode(turn)
        header_ids = _common_start(self._quoter.encode(header), ids)
        return SampleTurn(call=ToolCall(name, {"text": _MARK}), header=header_ids, ids=ids[len(header_ids) :])

    def _find_end_of_calls(self, closing: str) -> str:
        """The token that ends a turn of calls, which joins `stop_ids`. `closing` lies between an argument and a result.

        It is the first stop token there. Not every checkpoint lists it as one, so else it is the first control token
        that does not follow every call of several.
        """
        stop = any_of(self._tokenizer.decode([one]) for one in self.stop_ids).search(closing)
        if stop:
            return stop[0]
        ids = self._quoter.encode(closing)
        if self.takes_several_calls:
            between_calls = self._render_calls([_result("tool", 0), _result("tool", 1)]).split(_MARK)[1]
            ids = ids[len(_common_start(ids, self._quoter.encode(between_calls))) :]
        controls = control_tokens(self._tokenizer)
        end = next((token for token in ids if token in controls), None)
        if end is None:
            return ""
        self.stop_ids |= {end}
        return controls[end]

    def _render_calls(self, results: Sequence[Message]) -> str:
        """A question, a turn with a call for each of these results, whose argument is `_MARK`, and the results."""
        return self.render([_QUESTION, _marked_turn(_calls_of(results)), *results])

    def _quoted(self, reply: Message) -> Message:
        """With no control token and no `_MARK` in its texts. Its name is quoted too, since the policy chose it."""

        def quoted(texts: Mapping[str, str]) -> Message:
            return {key: self.quote(text.replace(_MARK, _MARK.upper())) for key, text in texts.items()}

        if isinstance(reply["content"], Parts):
            return quoted(reply | {"content": ""}) | {"content": [quoted(part) for part in reply["content"]]}
        return quoted(reply | {"content": as_text([reply])})


def assistant_message(words: str, calls: Sequence[ToolCall]) -> Message:
    """The policy's turn, as templates and reward functions take it."""
    message: Message = {"role": "assistant", "content": words}
    if calls:
        message["tool_calls"] = [
            {
                "id": _call_id(call, number),
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for number, call in enumerate(calls)
        ]
    return message


def tool_message(call: ToolCall, number: int, content: Any) -> Message:
    """The result of a turn's nth call."""
    return {"role": "tool", "name": call.name, "tool_call_id": _call_id(call, number), "content": content}


def _call_id(call: ToolCall, number: int) -> str:
    """The policy's own id for a turn's nth call, or one of the nine characters that Mistral's template wants."""
    return call.id or f"call{number:05d}"


def _calls_of(results: Sequence[Message]) -> list[ToolCall]:
    return [ToolCall(result["name"], {}, result.get("tool_call_id")) for result in results]


def _marked_turn(calls: Sequence[ToolCall]) -> Message:
    """A turn whose words are `_MARK`, or with calls, in which that is the argument of each."""
    return assistant_message("" if calls else _MARK, [call._replace(arguments={"text": _MARK}) for call in calls])


def _result(name: str, number: int) -> Message:
    return tool_message(ToolCall(name, {}), number, _RESULT)


def _common_start(first: list[int], second: list[int]) -> list[int]:
    return first[: shared_length(np.array(first), np.array(second))]


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern that matches the longest of these texts. With none, it never matches."""
    longest_first = sorted((text for text in texts if text), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
