"""What a model's chat template puts between its turns, and how it writes a tool call. Both are read off a sample."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from grpo.data.tags import completion_prefix, first_tag
from grpo.models.quoting import Quoter
from grpo.models.special_tokens import ResponseDecoder, special_tokens
from grpo.records import Ids, Message
from grpo.rewards.text import as_text
from grpo.rollout.agents.tool_calls import READERS, Schemas, ToolCall
from grpo.runtime.errors import UserError, brief

_MARK = "grpo7mark"  # a word that no template changes
_TAIL_TOKENS = 64  # more than a tag takes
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
        self._stop_ids = stop_ids
        self._tools = list(tools)
        self._variables = dict(variables or {})
        self._stop = _any_of(tokenizer.decode([one]) for one in stop_ids)
        specials = special_tokens(tokenizer)
        self._special = _any_of(specials.values())
        self._quoter = Quoter(tokenizer)  # or a web page in a reply could end its own turn
        self._decoder = ResponseDecoder(tokenizer)
        self._call_tag = ""  # what stands before each call, such as <tool_call>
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
        in_call_tag = [number for number, token in specials.items() if token in self._call_tag]
        self._decoder_of_calls = ResponseDecoder(tokenizer, kept=in_call_tag)

    @cached_property
    def takes_several_calls(self) -> bool:
        """Whether one turn may hold several calls. Llama's template raises if it does."""
        with suppress(Exception):
            return bool(self._render([_QUESTION, assistant_message("", [ToolCall("tool", {})] * 2)]))
        return False

    def opening(self, prompt: Sequence[Message], observation: str) -> tuple[list[Message], list[int]]:
        """The prompt with the environment's first words added to its last turn, and its ids."""

        def joined(text: str) -> list[Message]:
            return [*prompt[:-1], {**prompt[-1], "content": f"{prompt[-1]['content']}\n\n{text}"}]

        return joined(observation), self._quoter.encode(self._render(joined(self._quoter.quote(observation))))

    def encode_prompt(self, prompt: Sequence[Message]) -> list[int]:
        """The ids of a prompt of text, as `opening` would give them with nothing added."""
        return self._quoter.encode(self._render(prompt))

    def between_turns(self, replies: Sequence[Message], last_id: int) -> list[int]:
        """The ids from the end of the policy's turn, whose last token is `last_id`, to the start of its next."""
        marked = [self._quoted(reply) for reply in replies]
        if replies[0]["role"] == "tool":
            turn = assistant_message("", [ToolCall(reply["name"], {"text": _MARK}) for reply in marked])
        else:
            turn = {"role": "assistant", "content": _MARK}
        _, found, after = self._render([_QUESTION, turn, *marked]).rpartition(_MARK)
        if not found:
            raise UserError("The model's chat template leaves out an assistant's turn that is given as a string.")
        if replies[0]["role"] == "tool":  # the policy has written the rest of its call
            end_of_turn = self._stop.search(after) or self._special.search(after)
            if end_of_turn:
                after = after[end_of_turn.start() :]
        ids = self._quoter.encode(after)
        # A turn that ended itself is not ended again. Some templates close one with two tokens.
        if last_id in self._stop_ids and last_id in ids[:2]:
            return ids[ids.index(last_id) + 1 :]
        return ids

    def words(self, ids: Sequence[int]) -> str:
        """The text of a turn, without its special tokens."""
        return self._decoder.decode(ids)

    def completion_prefix(self, context: Ids) -> str:
        """The tag that the template opened for the turn that follows these ids, if any."""
        return completion_prefix(self._tokenizer.decode(context[-_TAIL_TOKENS:].tolist()))

    def read_calls(self, ids: Sequence[int]) -> tuple[str, list[ToolCall]]:
        """The words of a turn, and its calls. Raises ValueError if it begins a call that cannot be read."""
        text = self._decoder_of_calls.decode(ids[:-1] if self._ends_turn(ids) else ids)
        thought, end_of_thought, text = text.rpartition("</think>")
        if self._call_tag:
            words, *calls = text.split(self._call_tag)
        elif re.match(r'\s*[\[{]\s*\{?\s*"name"', text):  # Llama's call is a turn that is all JSON
            words = ""
            calls = [text]
        else:
            words = text
            calls = []
        words = (thought + end_of_thought + words).strip()
        return words, [call for piece in calls for call in self._read(piece, self._tools)]

    def _ends_turn(self, ids: Sequence[int]) -> bool:
        """Whether the last is a stop token that is no tag. A run may stop at `</answer>`, which rewards must see."""
        return bool(ids) and ids[-1] in self._stop_ids and not first_tag(self._decoder.decode(ids[-1:]))

    def _learn_calls(self, name: str) -> None:
        """Renders a call of the tool `name`, and finds the reader that gets it back and the tag before it."""
        call = ToolCall(name, {"text": _MARK})
        reply = {"role": "tool", "name": name, "tool_call_id": call_id(0), "content": "grpo7reply"}
        prompt = self._render([_QUESTION])
        whole = self._render([_QUESTION, assistant_message("", [call]), reply])
        if name not in prompt or _MARK not in whole or reply["content"] not in whole:
            raise UserError("This model's chat template has no place for tools. Use one that was tuned to call them.")
        named = whole.rindex(name, 0, whole.rindex(_MARK))
        for beginning, read in READERS.items():
            start = whole.rfind(beginning, 0, named)
            with suppress(ValueError):
                if start >= 0 and read(whole[start:], self._tools) == [call]:
                    self._read = read
                    self._call_tag = _call_tag(prompt, before_call=whole[:start])
                    return
        raise UserError("This model's chat template writes a tool call in a form that is not read: see the manual.")

    def _render(self, messages: Sequence[Message]) -> str:
        options = {"tools": self._tools or None, "tokenize": False, "add_generation_prompt": True}
        return self._tokenizer.apply_chat_template(list(messages), **options, **self._variables)

    def _quoted(self, reply: Message) -> Message:
        """As text that holds no control token and no `_MARK`. Its name is quoted too, since the policy chose it."""
        texts = reply | {"content": as_text([reply])}
        return {key: self._quoter.quote(text.replace(_MARK, _MARK.upper())) for key, text in texts.items()}


def assistant_message(words: str, calls: Sequence[ToolCall]) -> Message:
    """The policy's turn, as templates and reward functions take it."""
    message: Message = {"role": "assistant", "content": words}
    if calls:
        message["tool_calls"] = [
            {"id": call_id(number), "type": "function", "function": call._asdict()} for number, call in enumerate(calls)
        ]
    return message


def call_id(number: int) -> str:
    """The id of a turn's nth call. Mistral's template wants nine characters."""
    return f"call{number:05d}"


def _call_tag(prompt: str, before_call: str) -> str:
    """The last word that stands before a call and not before every turn, if there is one."""
    turn_header = prompt.rpartition(_QUESTION["content"])[2]
    lead = before_call.rpartition(_QUESTION["content"])[2].removeprefix(turn_header)
    words = lead.rpartition("</think>")[2].rstrip().removesuffix("[").split()
    return words[-1] if words else ""


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern that matches the longest of these texts. With none, it never matches."""
    longest_first = sorted((text for text in texts if text), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
