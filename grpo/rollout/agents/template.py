"""What a model's chat template puts between its turns, and how it writes a tool call. Both are read off a sample."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from grpo.data.tags import completion_prefix, first_tag
from grpo.models.quoting import Quoter
from grpo.models.special_tokens import ResponseDecoder, special_tokens
from grpo.records import Ids
from grpo.rewards.text import as_text
from grpo.rollout.agents.calls import READERS, Schemas, ToolCall
from grpo.runtime.errors import UserError, brief

Message = dict[str, Any]

_MARK = "grpo7mark"  # a word that no template changes
_TAIL_TOKENS = 64  # more than a tag takes
_QUESTION = {"role": "user", "content": "Go on."}


class Template:
    def __init__(
        self, tokenizer: Any, stop_ids: Collection[int], tools: Schemas = (), variables: Mapping[str, Any] | None = None
    ) -> None:
        """`tools` are JSON schemas, and `variables` are the template's own."""
        if not tokenizer.chat_template:
            raise UserError(
                "Episodes of several turns need a model whose tokenizer has a chat template. "
                "Give it one in data.chat_template."
            )
        self._tokenizer, self._stop_ids, self._tools = tokenizer, stop_ids, list(tools)
        self._variables = dict(variables or {})
        self._stop = _any_of(tokenizer.decode([one]) for one in stop_ids)
        specials = special_tokens(tokenizer)
        self._special = _any_of(specials.values())
        self._quoter = Quoter(tokenizer)  # or a web page in a reply could end its own turn
        self._decoder = ResponseDecoder(tokenizer)
        self._opener = ""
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
        in_opener = [number for number, token in specials.items() if token in self._opener]
        self._decoder_of_calls = ResponseDecoder(tokenizer, kept=in_opener)

    @cached_property
    def takes_several_calls(self) -> bool:
        """In one turn. Llama's template raises."""
        with suppress(Exception):
            return bool(self._render([_QUESTION, calling("", [ToolCall("tool", {})] * 2)]))
        return False

    def opening(self, prompt: Sequence[Message], observation: str) -> tuple[list[Message], list[int]]:
        """The prompt with the environment's first words added to its last turn, and its ids."""

        def joined(text: str) -> list[Message]:
            return [*prompt[:-1], {**prompt[-1], "content": f"{prompt[-1]['content']}\n\n{text}"}]

        return joined(observation), self._quoter.encode(self._render(joined(self._quoter.quote(observation))))

    def between_turns(self, replies: Sequence[Message], last_id: int) -> list[int]:
        """The ids from the end of the policy's turn, whose last token is `last_id`, to the start of its next."""
        marked = [self._quoted(reply) for reply in replies]
        if replies[0]["role"] == "tool":
            turn = calling("", [ToolCall(reply["name"], {"text": _MARK}) for reply in marked])
        else:
            turn = {"role": "assistant", "content": _MARK}
        _, found, after = self._render([_QUESTION, turn, *marked]).rpartition(_MARK)
        if not found:
            raise UserError("The model's chat template leaves out an assistant's turn that is given as a string.")
        if replies[0]["role"] == "tool":  # the policy has written the rest of its call
            after = after[end.start() :] if (end := self._stop.search(after) or self._special.search(after)) else after
        ids = self._quoter.encode(after)
        # A turn that ended itself is not ended again. Some templates close one with two tokens.
        return ids[ids.index(last_id) + 1 :] if last_id in ids[:2] and last_id in self._stop_ids else ids

    def words(self, ids: Sequence[int]) -> str:
        return self._decoder.decode(ids)

    def completion_prefix(self, context: Ids) -> str:
        """The tag that the template opened for the turn that follows these ids, if any."""
        return completion_prefix(self._tokenizer.decode(context[-_TAIL_TOKENS:].tolist()))

    def read_calls(self, ids: Sequence[int]) -> tuple[str, list[ToolCall]]:
        """The words of a turn, and its calls. Raises ValueError if it begins a call that cannot be read."""
        text = self._decoder_of_calls.decode(ids[:-1] if self._ends_turn(ids) else ids)
        thought, end_of_thought, text = text.rpartition("</think>")
        if not self._opener:  # Llama's call is a turn that is all JSON
            words, calls = ("", [text]) if re.match(r'\s*[\[{]\s*\{?\s*"name"', text) else (text, [])
        else:
            words, *calls = text.split(self._opener)
        words = (thought + end_of_thought + words).strip()
        return words, [call for piece in calls for call in self._read(piece, self._tools)]

    def _ends_turn(self, ids: Sequence[int]) -> bool:
        """Whether the last is a stop token that is no tag. A run may stop at `</answer>`, which rewards must see."""
        return bool(ids) and ids[-1] in self._stop_ids and not first_tag(self._decoder.decode(ids[-1:]))

    def _learn_calls(self, name: str) -> None:
        call = ToolCall(name, {"text": _MARK})
        reply = {"role": "tool", "name": name, "tool_call_id": "call00000", "content": "grpo7reply"}
        prompt, whole = self._render([_QUESTION]), self._render([_QUESTION, calling("", [call]), reply])
        if name not in prompt or _MARK not in whole or reply["content"] not in whole:
            raise UserError("This model's chat template has no place for tools. Use one that was tuned to call them.")
        named = whole.rindex(name, 0, whole.rindex(_MARK))
        for beginning, self._read in READERS.items():
            start = whole.rfind(beginning, 0, named)
            with suppress(ValueError):
                if start >= 0 and self._read(whole[start:], self._tools) == [call]:
                    # What stands before a call, and not before every turn.
                    header, lead = (text.rpartition(_QUESTION["content"])[2] for text in (prompt, whole[:start]))
                    own = lead.removeprefix(header).rpartition("</think>")[2].rstrip().removesuffix("[")
                    self._opener = "".join(own.split()[-1:])
                    return
        raise UserError("This model's chat template writes a tool call in a form that is not read: see the manual.")

    def _render(self, messages: Sequence[Message]) -> str:
        options = {"tools": self._tools or None, "tokenize": False, "add_generation_prompt": True}
        return self._tokenizer.apply_chat_template(list(messages), **options, **self._variables)

    def _quoted(self, reply: Message) -> Message:
        """As text that holds no control token and no `_MARK`. Its name is quoted too, since the policy chose it."""
        texts = reply | {"content": as_text([reply])}
        return {key: self._quoter.quote(text.replace(_MARK, _MARK.upper())) for key, text in texts.items()}


def calling(words: str, calls: Sequence[ToolCall]) -> Message:
    """The assistant's turn, as templates and reward functions take it. Mistral's wants ids of nine characters."""
    made = [{"id": f"call{n:05d}", "type": "function", "function": call._asdict()} for n, call in enumerate(calls)]
    return {"role": "assistant", "content": words} | ({"tool_calls": made} if calls else {})


def _any_of(texts: Any) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)")
