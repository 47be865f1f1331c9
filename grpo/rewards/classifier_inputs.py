"""The tokens that a reward model reads for a prompt and a response, in which the response is only ever text."""

from typing import Any

from grpo.models.classifier import Encoding
from grpo.models.quoting import BREAK, Quoter
from grpo.records import Prompt
from grpo.rewards.text import as_messages, as_text


class ClassifierInputs:
    """`mode` is the setting `classifier.input`, other than `auto`. `limit` is the most tokens in an input."""

    def __init__(self, tokenizer: Any, mode: str, limit: int | None) -> None:
        self._tokenizer = tokenizer
        self._quoter = Quoter(tokenizer)
        self._mode = mode
        self._limit = limit

    def encode(self, prompt: Prompt, completion: Prompt) -> tuple[Encoding, bool]:
        """The tokens, and whether they were cut."""
        texts, has_specials = self._texts(prompt, completion)
        if any(BREAK in text for text in texts):
            return self._encode_quoted(texts, has_specials)
        options = {"add_special_tokens": not has_specials, "verbose": False}
        encoded = self._tokenizer(*texts, truncation=False, **options)
        is_cut = bool(self._limit and len(encoded["input_ids"]) > self._limit)
        if is_cut:
            encoded = self._tokenizer(*texts, truncation=True, max_length=self._limit, **options)
        return Encoding(tuple(encoded["input_ids"]), tuple(encoded.get("token_type_ids", ()))), is_cut

    def _texts(self, prompt: Prompt, completion: Prompt) -> tuple[list[str], bool]:
        """One text or a pair, and whether it has its special tokens already: adding more would double BOS."""
        quote = self._quoter.quote
        if self._mode == "chat" and (prompt or not isinstance(completion, str)):
            messages = _conversation(as_messages(prompt, "user"), as_messages(completion, "assistant"))
            return [self._tokenizer.apply_chat_template(quote(messages), tokenize=False)], True
        response = quote(as_text(completion))
        if self._mode == "response" or not prompt:
            return [response], False
        # A string may have been written with control tokens. Messages can hold an environment's words.
        question = prompt if isinstance(prompt, str) else quote(as_text(prompt))
        if self._mode == "pair":
            return [question, response], False
        gap = "" if isinstance(prompt, str) else "\n\n"  # a completion goes on from a string, and answers messages
        bos = self._tokenizer.bos_token
        return [question + gap + response], bool(bos) and question.startswith(bos)

    def _encode_quoted(self, texts: list[str], has_specials: bool) -> tuple[Encoding, bool]:
        """A tokenizer frames only text, so it frames stand-ins, and each text's ids take the place of its stand-in."""
        sequences = [self._quoter.encode(text) for text in texts]
        options = {"add_special_tokens": not has_specials, "return_special_tokens_mask": True}
        frame = self._tokenizer(*["a"] * len(texts), **options)
        kept = self._cut(sequences, sum(frame["special_tokens_mask"]))
        stand_in_length = len(self._quoter.encode("a"))
        fillings = iter([filling for ids in kept for filling in (ids, *[[]] * (stand_in_length - 1))])
        ids: list[int] = []
        types: list[int] = []
        for place, is_special in enumerate(frame["special_tokens_mask"]):
            tokens = [frame["input_ids"][place]] if is_special else next(fillings)
            ids += tokens
            if "token_type_ids" in frame:
                types += [frame["token_type_ids"][place]] * len(tokens)
        return Encoding(tuple(ids), tuple(types)), kept != sequences

    def _cut(self, sequences: list[list[int]], reserved: int) -> list[list[int]]:
        """As tokenizers' `longest_first`: the shorter of a pair keeps up to half of the room."""
        if not self._limit:
            return sequences
        room = max(0, self._limit - reserved)
        lengths = list(map(len, sequences))
        for rank, index in enumerate(sorted(range(len(lengths)), key=lengths.__getitem__)):
            lengths[index] = min(lengths[index], room // (len(lengths) - rank))
            room -= lengths[index]
        if self._tokenizer.truncation_side == "left":
            return [ids[len(ids) - length :] for ids, length in zip(sequences, lengths, strict=True)]
        return [ids[:length] for ids, length in zip(sequences, lengths, strict=True)]


def _conversation(prompt: list[dict[str, Any]], reply: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A prefilled turn and its continuation are one turn. A tool's result is the text that the policy read."""
    reply = [turn | {"content": as_text([turn])} if turn["role"] == "tool" else turn for turn in reply]
    if prompt and reply and prompt[-1]["role"] == reply[0]["role"] == "assistant":
        return [*prompt[:-1], reply[0] | {"content": as_text(prompt[-1:]) + as_text(reply[:1])}, *reply[1:]]
    return [*prompt, *reply]
