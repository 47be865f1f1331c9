"""Answers that are words or an option's letter, which algebra would read as products: `on` is not `no`."""

import re

from grpo.rewards.answers.extraction import Passage
from grpo.rewards.answers.notation import compact
from grpo.rewards.answers.prose import ALTERNATIVE

_OPTION = r"(?:(?i:option|choice) )?[(\[']? ?([A-Ja-j]) ?[)\]']?"
_IS_RIGHT = r"is (?:the )?(?:correct|right|best)"
_EMPHASIS = "indeed|definitely|certainly|absolutely"
_VERDICTS = ("yes", "no", "true", "false")
_LEAD_IN = re.compile(r"\b(?:is|are|was|it's|It's|choose|pick|think)\b:? |^(?:So|Thus|Hence|Therefore),? |: ")
_END_OF_CLAUSE = re.compile(r"[.!,;:\n(]| -| (?:because|since|as|which)\b")


def is_option(expected: str) -> bool:
    """Whether the expected answer is the letter of a multiple-choice option."""
    return bool(re.fullmatch(r"[A-J]|\( ?[A-Ja-j] ?\)|[A-J]\)", expected))


def is_words(expected: str) -> bool:
    """Whether the expected answer is words. `xy` and `abc` are products."""
    if not re.fullmatch(r"[^\W\d_](?:[^\W\d_]|[ ',.]|(?<=\w\w)-(?=\w\w))*", expected):
        return False
    words = re.findall(r"\w{2,}", expected)
    return any(re.search(r"[^b-df-hj-np-tv-z]", word) and not "abcde".startswith(word) for word in words)


def gives_option(passage: Passage, expected: str) -> bool:
    """Whether a passage chooses the expected option. Its text may follow the letter, and another letter may not."""
    if passage.kind == "prose" and len(re.findall(r"(?m)^\(?[A-J][.):]", passage.text)) > 1:
        passage = Passage(re.sub(r"(?m)^\(?[A-J][.):].*", "", passage.text).strip(), "prose")  # the options, copied
    text = _last_claim(passage.text) if passage.kind == "prose" else passage.text
    chosen = re.match(
        rf"{_OPTION}(?:(?<=\))|(?= ?(?:[.,:!(}}\n]|- |$)| (?:because|since|{_IS_RIGHT})\b)|(?<=[B-H])(?= \d))",
        text,
    )
    if not chosen:
        return False
    rest = text[chosen.end() :]
    listed = rf"(?:(?i:{ALTERNATIVE})|[\s,;./]*(?:and )?)(?:(?i:option) )?\(?[A-J](?: ?[).,\n]|$| or )"
    claim = re.split(r"\n|\. |\b(?:because|since)\b", rest)[0]
    others = re.findall(r"\([A-J]\)|\b[A-J]\)|\bor [A-J]\b", claim)
    is_hedged = re.match(listed, rest) or any(chosen[1] not in other for other in others)
    return not is_hedged and chosen[1].upper() == expected.strip("() ").upper()


def gives_words(passage: Passage, expected: str) -> bool:
    """Whether a passage gives the expected words, in any case. A reason may follow them, and an alternative may not."""
    wanted = _folded(expected)
    text = passage.text
    if passage.kind == "box" or _folded(text) == wanted:
        return _folded(text) == wanted
    if passage.kind == "prose":
        claim = _last_claim(text)
        is_verdict_first = wanted in _VERDICTS and _folded(_END_OF_CLAUSE.split(claim)[0]) not in _VERDICTS
        text = text if is_verdict_first else claim
    if _folded(re.split(r"\.\s|\n", text)[0]) == wanted and "," in expected:
        return True
    clause = _END_OF_CLAUSE.split(text)[0]
    rest = text[len(clause) :]
    is_hedged = re.match(rf"(?i){ALTERNATIVE}|[,;] ?(?:and )?(?!{_EMPHASIS})\w+ ?(?:[.,;\n]|$)", rest)
    return not is_hedged and _folded(clause) == wanted


def lacks_label(passage: Passage, expected: str) -> bool:
    """Whether the word that leads an answer such as `March 5` is missing."""
    label = re.match(r"(?i)(?!about|approx|around|roughly)([a-z]{3,}),? \d", expected)
    return label is not None and label[1].casefold() not in passage.text.casefold()


def _last_claim(text: str) -> str:
    """The last sentence from where it names something: `odd` in `So the function is odd.`"""
    sentence = re.split(r"(?<=\w\w[.!])\s+(?!(?i:or)\b)|\n+", text.strip())[-1]
    if re.match(rf"{_OPTION}(?:[.):]| {_IS_RIGHT})|(?i:{'|'.join(_VERDICTS)})\b", sentence):
        return sentence
    sentence = re.split(r",? (?:because|since)\b", sentence)[0]
    if re.search(r"\bor\b", sentence):
        return ""
    return _LEAD_IN.split(sentence)[-1]


def _folded(words: str) -> str:
    """Words as they are compared: in lower case, without spaces, a leading article or closing punctuation."""
    words = re.sub(r"^(?:an?|the) (?=\w\w)", "", words.strip(" .!'\n").casefold())
    return compact(words)
