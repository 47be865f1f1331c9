"""The tokens that a reward model reads for a prompt and a response, in which the response is only ever text."""

from typing import Any

from grpo.models.classifier import Encoding
from grpo.models.quoting import BREAK, Quoter
from grpo.records import Prompt
from grpo.rewards.text import as_messages, as_text


def default_input_mode(tokenizer: Any) -> str:
    """What `classifier.input: auto` means for a model with this tokenizer."""
    if tokenizer.chat_template:
        return "chat"
    return "pair" if tokenizer.sep_token else "joined"


class ClassifierInputs:
    """Tokenizes a prompt and a response for a reward model.

    `mode` is the setting `classifier.input`, other than `auto`. `limit` is the most tokens in an input.
    """

    def __init__(self, tokenizer: Any, mode: str, limit: int | None) -> None:
        self._tokenizer = tokenizer
        self._quoter = Quoter(tokenizer)
        self._mode = mode
        self._limit = limit

    def encode(self, prompt: Prompt, completion: Prompt) -> tuple[Encoding, bool]:
        """The tokens, and whether they were truncated."""
        texts, has_specials = self._texts(prompt, completion)
        if any(BREAK in text for text in texts):
            return self._encode_quoted(texts, has_specials)
        options = {"add_special_tokens": not has_specials, "verbose": False}
        encoded = self._tokenizer(*texts, truncation=False, **options)
        is_truncated = bool(self._limit and len(encoded["input_ids"]) > self._limit)
        if is_truncated:
            encoded = self._tokenizer(*texts, truncation=True, max_length=self._limit, **options)
        return Encoding(tuple(encoded["input_ids"]), tuple(encoded.get("token_type_ids", ()))), is_truncated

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
        """As `encode`, for texts that spell a control token, which must be tokenized as plain text.

        A tokenizer adds its special tokens only around text, and not around ids. So it is given the placeholder "a" for
        each text, and each text's ids then take the place of its placeholder's.
        """
        sequences = [self._quoter.encode(text) for text in texts]
        options = {"add_special_tokens": not has_specials, "return_special_tokens_mask": True}
        placeholders = ["a"] * len(texts)
        frame = self._tokenizer(*placeholders, **options)
        kept = self._truncate(sequences, reserved=sum(frame["special_tokens_mask"]))
        # A placeholder may be several tokens. Its first is replaced by the text, and the others by nothing.
        placeholder_length = len(self._quoter.encode("a"))
        replacements: list[list[int]] = []
        for sequence in kept:
            replacements.append(sequence)
            replacements.extend([] for _ in range(placeholder_length - 1))
        ids: list[int] = []
        types: list[int] = []
        for position, is_special in enumerate(frame["special_tokens_mask"]):
            tokens = [frame["input_ids"][position]] if is_special else replacements.pop(0)
            ids += tokens
            if "token_type_ids" in frame:
                types += [frame["token_type_ids"][position]] * len(tokens)
        return Encoding(tuple(ids), tuple(types)), kept != sequences

    def _truncate(self, sequences: list[list[int]], reserved: int) -> list[list[int]]:
        """Cuts the sequences so that they fit the limit beside `reserved` special tokens.

        As in tokenizers' `longest_first`, the shorter of a pair keeps up to half of the room.
        """
        if not self._limit:
            return sequences
        room = max(0, self._limit - reserved)
        lengths = list(map(len, sequences))
        shortest_first = sorted(range(len(lengths)), key=lambda index: lengths[index])
        for rank, index in enumerate(shortest_first):
            lengths[index] = min(lengths[index], room // (len(lengths) - rank))
            room -= lengths[index]
        if self._tokenizer.truncation_side == "left":
            return [ids[len(ids) - length :] for ids, length in zip(sequences, lengths, strict=True)]
        return [ids[:length] for ids, length in zip(sequences, lengths, strict=True)]


def _conversation(prompt: list[dict[str, Any]], reply: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The messages of a prompt and its reply, for a chat template.

    A prefilled turn and its continuation are one turn. A tool's result is the text that the policy read.
    """
    reply = [turn | {"content": as_text([turn])} if turn["role"] == "tool" else turn for turn in reply]
    if prompt and reply and prompt[-1]["role"] == reply[0]["role"] == "assistant":
        joined = reply[0] | {"content": as_text(prompt[-1:]) + as_text(reply[:1])}
        return [*prompt[:-1], joined, *reply[1:]]
    return [*prompt, *reply]
