"""Turns demonstrations into samples, in which each of the assistant's turns follows the ids that inference shows it."""

from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from grpo.data.chat_template import turn_marker
from grpo.data.config import DataConfig
from grpo.data.demonstrations import Demonstration, is_trained
from grpo.data.encoders import Encoder
from grpo.data.messages import is_prefilled
from grpo.data.prompts import needs_special_tokens, with_lead
from grpo.data.rows import BadRow
from grpo.models.quoting import BREAK, Quoter
from grpo.models.special_tokens import control_tokens, tag_ids
from grpo.records import Message, Prompt, Sample
from grpo.runtime.console import say, warn
from grpo.trainer.supervised.sft_turns import Turn, TurnRenderer, end_of_text

_warn_once = cache(warn)


class SampleMaker:
    """Makes samples for one tokenizer, whose prompts are those that `grpo train` makes with the same `config`."""

    def __init__(self, tokenizer: Any, encoder: Encoder, stop_ids: Collection[int], config: DataConfig) -> None:
        self._tokenizer = tokenizer
        self._encoder = encoder
        self._config = config
        self._stop_ids = stop_ids
        self._stops = [tokenizer.decode([one]) for one in stop_ids]
        self._end_of_text = end_of_text(tokenizer, stop_ids)
        self.chat = bool(tokenizer.chat_template) if config.chat == "auto" else config.chat
        self._turn_marker = turn_marker(tokenizer) if config.chat == "auto" else None
        tags = tag_ids(tokenizer)
        self._quoter = Quoter(
            tokenizer, {id_: text for id_, text in control_tokens(tokenizer).items() if id_ not in tags}
        )
        self._renderer = self._open_renderer() if self.chat and tokenizer.chat_template else None

    @property
    def turns(self) -> TurnRenderer:
        """The template's renderer. With `chat: false`, only a row of messages needs one."""
        self._renderer = self._renderer or self._open_renderer()
        return self._renderer

    def _open_renderer(self) -> TurnRenderer:
        """Makes the template's end of a turn EOS, if the model would not stop there. The tokenizer is saved with it."""
        if not self._tokenizer.chat_template:
            raise BadRow(
                "the model's tokenizer has no chat template. Give it one in data.chat_template, "
                "or use a string prompt and completion, with data.chat auto or false"
            )
        renderer = TurnRenderer(self._tokenizer, self._encoder, self._stop_ids, self._config.chat_template_kwargs)
        if renderer.end not in self._stops:
            say(f"The chat template ends a turn with {renderer.end}, at which the model did not stop. It is now EOS.")
            self._tokenizer.eos_token = renderer.end
            self._end_of_text = renderer.end
        return renderer

    def samples(self, demonstration: Demonstration) -> tuple[Sample, ...]:
        """One sample, or several that share prefixes where the template rewrites earlier turns."""
        if isinstance(demonstration.prompt, str) and not self.chat:
            return (self._plain_sample(demonstration),)
        ids_of = _PieceEncoder(self._quoter, self.turns.end)
        samples: list[Sample] = []
        for turn in self._turns_of(demonstration):
            context = ids_of(turn.context)
            sample = sample_of(context, self._written_ids(context, ids_of(turn.context + turn.written), turn.written))
            if samples and _continues(context, samples[-1]):
                earlier = samples.pop()
                sample.loss_mask[: len(earlier.ids)] = earlier.loss_mask
            samples.append(sample)
        return tuple(samples)

    def prompt_ids(self, prompt: Prompt, variables: dict[str, Any]) -> list[int]:
        """The ids of a prompt that has its system prompt already. A string goes through no template."""
        if isinstance(prompt, str):
            add = needs_special_tokens(prompt, self._tokenizer.bos_token)
            return self._tokenizer.encode(prompt, add_special_tokens=add, verbose=False)
        return self._quoter.encode(self.turns.context(prompt, variables, is_prefilled(prompt)))

    def _plain_sample(self, demonstration: Demonstration) -> Sample:
        """The sample of two strings and no template. A completion that ends with a stop token gets no other."""
        if demonstration.tools:
            raise BadRow("the row has tools, which only a chat template can show the model")
        text = str(demonstration.completion)
        stop = next((stop for stop in self._stops if text.rstrip().endswith(stop)), None)
        words = text.rstrip().removesuffix(stop) if stop else text
        written = self._quoted_words(words) + (stop or self._end_of_text)
        prompt = str(with_lead(demonstration.prompt, self._config, chat=False))
        ids = self._written_ids(self._quoter.encode(prompt), self._quoter.encode(prompt + written), written)
        return sample_of(self.prompt_ids(prompt, {}), ids)

    def _turns_of(self, demonstration: Demonstration) -> Iterator[Turn]:
        prompt = demonstration.prompt
        completion = demonstration.completion
        if isinstance(prompt, str) and self._turn_marker and self._turn_marker in prompt:
            raise BadRow(
                f"the prompt has been through the chat template already, since it holds {self._turn_marker!r}. "
                "Set data.chat to false to use the strings as they are, or to true to make each a turn"
            )
        if isinstance(completion, str):
            completion = [{"role": "assistant", "content": completion}]
        lead: Any = with_lead(prompt, self._config, chat=True)
        messages = [self._quoted(message) for message in [*lead, *completion]]
        arguments = demonstration.variables | {"tools": self._quoter.quote(demonstration.tools) or None}
        trained = [index for index in range(len(lead), len(messages)) if is_trained(messages[index])]
        for index in trained:
            continues_prompt = index == len(lead) and is_prefilled(lead)
            if continues_prompt and len(completion) > 1:
                raise BadRow("the prompt ends with the assistant's turn, so the completion must be one message")
            turn = self.turns.turn(messages[:index], messages[index], arguments, continues_prompt)
            if index in (trained[0], trained[-1]):
                self.turns.check_context(messages[:index], turn.context, arguments)
            yield turn

    def _quoted(self, message: Message) -> Message:
        """A system message is left as it is, since some models take their settings there as control tokens."""
        if message["role"] == "system":
            return message
        quoted = {
            key: value if key in ("role", "content") else self._quoter.quote(value) for key, value in message.items()
        }
        quote = self._quoted_words if message["role"] == "assistant" else self._quoter.quote
        return quoted | {"content": quote(message["content"])}

    def _quoted_words(self, words: str) -> str:
        quoted = self._quoter.quote(words)
        if BREAK in quoted:
            _warn_once("Some responses spell one of the model's control tokens. It is trained as plain text.")
        return str(quoted)

    def _written_ids(self, context: list[int], whole: list[int], written: str) -> list[int]:
        """The ids of what is written after `context`. A token of the `whole` that spans both could not be sampled."""
        if whole[: len(context)] == context:
            return whole[len(context) :]
        return self._quoter.encode(BREAK + written)


class _PieceEncoder:
    """Encodes the texts of one conversation, and tokenizes each piece between two `end` tokens only once."""

    def __init__(self, quoter: Quoter, end: str) -> None:
        self._encode = cache(quoter.encode)
        self._end = end

    def __call__(self, text: str) -> list[int]:
        """A piece is encoded with the tokens around it, which may take the spaces beside them."""
        first, *later = text.split(self._end)
        if not later:
            return self._encode(text)
        ids = list(self._encode(first + self._end))
        opening = len(self._encode(self._end))
        for piece in later[:-1]:
            ids += self._encode(self._end + piece + self._end)[opening:]
        return ids + self._encode(self._end + later[-1])[opening:]


def sample_of(context: Sequence[int], written: Sequence[int], mask: Sequence[int] | None = None) -> Sample:
    """The sample that trains on the `written` ids, or on those of them that `mask` has on."""
    if not context:
        raise BadRow("the tokenizer gives no tokens for the prompt")
    loss_mask = np.zeros(len(context) + len(written), bool)
    loss_mask[len(context) :] = True if mask is None else mask
    return Sample(np.array([*context, *written], np.int32), loss_mask)


def _continues(context: list[int], earlier: Sample) -> bool:
    return context[: len(earlier.ids)] == earlier.ids.tolist()
