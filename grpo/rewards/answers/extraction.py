"""Finds the final answer of a response. Only one is ever read, so that offering several gains nothing."""

import re
from typing import Literal, NamedTuple

from grpo.rewards.answers.notation import compact, plain
from grpo.rewards.answers.prose import ALTERNATIVE, as_read_in_a_sentence, conclusion, formulas, is_denied, is_working

_LONGEST_PASSAGE = 8_000
_BOX_OR_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox|framebox)\s*\{)|\\.|[{}]")
_BETWEEN_BOXES = re.compile(rf"(?i)(?:{ALTERNATIVE}|[\s,;/]*(?:and|to)?\s*)(?:\w{{1,3}} ?= ?)?")
_STATEMENT = re.compile(
    r"(?i)(?<!check the )(?<!verify the )\banswers?"
    r"(?: (?:is|are|(?:would|should|will|must) be)\b(?: (?:indeed|therefore|thus|still|simply))? ?:?| ?[:=]| - )\s*"
    r"|(?m:^#### ?(?=-?[\d.,]*\d ?$))"
)
# Before a value: the option that has it, as in `(B) 12`, or its name in words, as in `P(red) = 1/2`.
_LABEL = re.compile(r"^\( ?[A-E] ?\) +(?=[-\d\\])|^[^=\d\n.+]{0,40}(?<![\\a-zA-Z])[a-zA-Z]{3,20}[ )}]*= (?!.*=)")
_SENTENCE = re.compile(r".*?(?:[.?!](?=\s|$)|\n|$)")
_TASK = re.compile(
    r"\s*(?:Factor(?:i[sz]e)?|Simplify|Expand|Evaluate|Compute|Calculate|Solve|Reduce|Rationali[sz]e|Find|What is)"
    r" (?!to\b)(?![^=]*\b(?:get|gives?|is|obtain)\b)[^=:]*$"
)


class Passage(NamedTuple):
    """The part of a response that holds its answer, in `plain` notation.

    The answer is all of a `box`, what a `statement` opens with, and what `prose` ends with.
    """

    text: str
    kind: Literal["box", "statement", "prose"]


class _Box(NamedTuple):
    r"""A `\boxed{...}`: where it is in a text, and what its braces hold."""

    start: int
    end: int
    content: str


def final_passage(response: str, question: str = "") -> Passage:
    """The part of a response that holds its final answer: a closing `####` line, a box, a statement, or else its prose.

    It is empty for a response that ends while it is still thinking.
    """
    text = re.split(r"</think>|\[/THINK]", response)[-1]
    if "<think>" in text or "[THINK]" in text:
        return Passage("", "prose")
    text = _within_answer_tags(text)
    if len(question.split()) > 2:
        text = text.replace(question.strip(), "\n")
    text = text.strip()
    last_line = text.rpartition("\n")[2]
    if "####" in last_line and "\\boxed" not in last_line:
        closing = plain(last_line.rpartition("####")[2][-_LONGEST_PASSAGE:])
        if closing and not re.match(r"[A-Za-z]{4,}\W+\w", closing):  # or it is a Markdown heading
            return Passage(closing, "statement")
    boxed = _last_boxes(text)
    if boxed:
        return Passage(boxed, "box")
    text = plain(text[-_LONGEST_PASSAGE:])
    statements = [found for found in _STATEMENT.finditer(text) if text[found.end() :].strip(". ")]
    if statements:
        return Passage(text[statements[-1].end() :], "statement")
    return Passage(_without_questions(text, question), "prose")


def expected_passage(answer: str) -> Passage:
    """The data's own answer, which may be a formula, a sentence or a whole solution."""
    if re.search(r"####|\\boxed|\\fbox|(?i:answer)", answer):
        text, kind = final_passage(answer)
    else:
        text = plain(answer).replace("\n", " ")
        kind = "prose" if re.match(r"[A-Z][a-z]+,? ", text) else "box"
    text = text.removesuffix(".").strip()
    if text in ("", r"\boxed{}"):
        raise ValueError(f"the answer {answer!r:.100} holds nothing to compare with")
    return Passage(text, kind)


def is_verbatim(passage: Passage, expected: str) -> bool:
    """Whether a passage has the very characters of `expected`, which is right even if no formula can be read."""
    sentence, _, rest = passage.text.partition(". ")
    is_stated = passage.kind == "statement" and not re.match(rf"(?i){ALTERNATIVE}", rest)
    wanted = compact(expected)
    return wanted == compact(passage.text).removesuffix(".") or (is_stated and wanted == compact(sentence))


def final_formula(passage: Passage, like: str, question: str = "") -> str:
    """The formula that a passage gives as its answer, or an empty string.

    `like` is the expected answer. In prose, a stray letter or a `!` counts only if that could have one too.
    """
    text = _LABEL.sub("", passage.text)
    has_digits = re.search(r"\d", like)
    found = formulas(text)
    if passage.kind == "box":
        return "" if any(is_denied(text, one) for one in found) else ", ".join(one.text for one in found)
    found = [one for one in found if not has_digits or one.start == 0 or re.search(r"\d|\\", one.text)]
    if not found:
        return ""
    # "Answer:" may also head a whole solution.
    is_solution = is_working(found[0].text) or re.match(r"1[.)] .*\n+2[.)] |Step 1", text)
    ends_sentence = re.match(r"(?: \w+)? ?(?:[.\n]|$)", text[found[0].end :])
    is_after_a_word = ends_sentence and len(text[: found[0].start].split()) == 1  # "about 42."
    is_stated = passage.kind == "statement" and (found[0].start == 0 or is_after_a_word) and not is_solution
    formula = found[0] if is_stated else conclusion(text, found, question)
    if is_denied(text, formula):
        return ""
    read = as_read_in_a_sentence(text, formula)
    return read if "!" in like else read.rstrip("!")


def _within_answer_tags(text: str) -> str:
    """What the last pair of tags holds. Pairs side by side make a list."""
    text = re.sub(r"</answer>[\s,]{0,9}(?:(?:or|and)\s{0,9})?<answer>", ", ", text)
    return text.rpartition("<answer>")[2].partition("</answer>")[0]


def _last_boxes(text: str) -> str:
    r"""The last box with those that are listed beside it: `\boxed{1} and \boxed{2}`, but not a correction."""
    boxes = _boxes(text)
    if not boxes:
        return ""
    box = boxes.pop()
    items = [box.content]
    after = plain(text[box.end : box.end + 200])
    alternative = re.match(rf"(?i){ALTERNATIVE}(-?\d[\d./]*%?)(?![\d./]* ?[a-z\\^(])", after)
    if alternative:
        items.append(alternative[1])
    for earlier in reversed(boxes):
        between = text[earlier.end : box.start]
        if len(between) >= 60 or not _BETWEEN_BOXES.fullmatch(plain(between)):
            break
        items.insert(0, earlier.content)
        box = earlier
    listed = ", ".join(dict.fromkeys(items))
    return plain(listed[:_LONGEST_PASSAGE]).replace("\n", " ")


def _boxes(text: str) -> list[_Box]:
    """The last innermost boxes, in order. One that was cut off holds no answer."""
    boxes = []
    opening = None
    depth = 0
    for token in _BOX_OR_BRACE.finditer(text):
        if token.lastgroup == "box":
            opening = token
            depth = 0
        elif token[0] == "{":
            depth += 1
        elif token[0] == "}":
            depth -= 1
        if opening and depth < 0:
            content = text[opening.end() : token.start()].strip()
            if content:
                boxes.append(_Box(opening.start(), token.end(), content))
            opening = None
    if opening:
        boxes.append(_Box(opening.start(), len(text), "?"))
    return boxes[-100:]


def _without_questions(text: str, question: str) -> str:
    """`text` without the sentences that ask something, set a task, or come from `question`."""
    asked = compact(plain(question)).casefold()
    kept = []
    for sentence in _SENTENCE.findall(text):
        is_copied = len(sentence.split()) > 3 and compact(sentence).casefold().rstrip(".?!") in asked
        is_question = sentence.endswith("?") or _TASK.match(sentence)
        kept.append("\n" if is_copied or is_question else sentence)
    return "".join(kept).strip()
