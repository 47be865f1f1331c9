"""What a model's chat template puts between its turns, and how it writes a tool call. Both are read off a sample."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from grpo.rollout.episodes.calls import READERS, Schemas, ToolCall
from grpo.runtime.errors import UserError, brief

Message = dict[str, Any]

_MARK = "grpo7mark"  # a word that no template changes
_ESCAPE = re.compile("\ue000(\\d+)\ue001")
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
        self._specials = [str(token) for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special, self._opener = _any_of(self._specials), ""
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
        """In one turn. Llama's template raises."""
        with suppress(Exception):
            return bool(self._render([_QUESTION, calling("", [ToolCall("tool", {})] * 2)]))
        return False

    def opening(self, prompt: Sequence[Message], observation: str) -> tuple[list[Message], list[int]]:
        """The prompt with the environment's first words added to its last turn, and its ids."""

        def joined(text: str) -> list[Message]:
            return [*prompt[:-1], {**prompt[-1], "content": f"{prompt[-1]['content']}\n\n{text}"}]

        return joined(observation), self._encode(self._render(joined(self._escaped(observation))))

    def between_turns(self, replies: Sequence[Message], last_id: int) -> list[int]:
        """The ids from the end of the policy's turn, whose last token is `last_id`, to the start of its next."""
        if replies[0]["role"] == "tool":
            turn = calling("", [ToolCall(reply["name"], {"text": _MARK}) for reply in replies])
        else:
            turn = {"role": "assistant", "content": _MARK}
        marked = [
            {**reply, "content": self._escaped(reply["content"].replace(_MARK, _MARK.upper()))} for reply in replies
        ]
        _, found, after = self._render([_QUESTION, turn, *marked]).rpartition(_MARK)
        if not found:
            raise UserError("The model's chat template leaves out an assistant's turn that is given as a string.")
        if replies[0]["role"] == "tool":  # the policy has written the rest of its call
            after = after[end.start() :] if (end := self._stop.search(after) or self._special.search(after)) else after
        ids = self._encode(after)
        # A turn that ended itself is not ended again. Some templates close one with two tokens.
        return ids[ids.index(last_id) + 1 :] if last_id in ids[:2] and last_id in self._stop_ids else ids

    def words(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=True)

    def read_calls(self, ids: Sequence[int]) -> tuple[str, list[ToolCall]]:
        """The words of a turn, and its calls. Raises ValueError if it begins a call that cannot be read."""
        text = self._tokenizer.decode([one for one in ids if one not in self._stop_ids])
        thought, end_of_thought, text = text.rpartition("</think>")
        if not self._opener:  # Llama's call is a turn that is all JSON
            words, calls = (
                ("", [text]) if re.match(r'\s*[\[{]\s*\{?\s*"name"', self._special.sub("", text)) else (text, [])
            )
        else:
            words, *calls = text.split(self._opener)
        words = self._special.sub("", thought + end_of_thought + words).strip()
        return words, [call for piece in calls for call in self._read(self._special.sub("", piece), self._tools)]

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

    def _escaped(self, text: str) -> str:
        """A reply that spells a control token must stay text, or a web page could end its own turn."""
        text = text.replace("\ue000", "").encode(errors="replace").decode()
        return self._special.sub(lambda found: f"\ue000{self._specials.index(found[0])}\ue001", text)

    def _encode(self, text: str) -> list[int]:
        ids = []
        for place, piece in enumerate(_ESCAPE.split(text)):
            piece = self._specials[int(piece)] if (is_escaped := place % 2 == 1) else piece
            ids += self._tokenizer.encode(
                piece, add_special_tokens=False, split_special_tokens=is_escaped, verbose=False
            )
        return ids


def calling(words: str, calls: Sequence[ToolCall]) -> Message:
    """The assistant's turn, as templates and reward functions take it. Mistral's wants ids of nine characters."""
    made = [{"id": f"call{n:05d}", "type": "function", "function": call._asdict()} for n, call in enumerate(calls)]
    return {"role": "assistant", "content": words} | ({"tool_calls": made} if calls else {})


def _any_of(texts: Any) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)")
