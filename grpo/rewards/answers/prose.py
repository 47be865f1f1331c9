"""Finds the formulas among the words of a text in `plain` notation."""

import re
from itertools import pairwise
from typing import NamedTuple

from grpo.rewards.answers.notation import split
from grpo.rewards.answers.quantities import UNIT, without_unit

_OPERATOR = r"[-+*/^_=<>|]"
_CONSONANTS = r"[b-df-hj-np-tv-z]{2,3}(?<!by|my)(?<!why|try|dry|fly)"
_TOKEN = "|".join(
    [
        r"\\begin\{\w+\}[\s\S]{0,1000}?\\end\{\w+\}",
        r"\\(?!(?:implies|[rR]ightarrow|Longrightarrow|therefore)\b)(?:[a-zA-Z]+|[{}|])",
        r"\d+(?:\.\d+)?|(?<![a-zA-Z.])\.\d+|(?<=\d)\.(?=\\)",
        rf"(?:(?<=[\d}})])|(?<=[\d}})] )|(?<=\\pi )){UNIT}",
        r"(?<=\d):(?=\d)|(?<=\d ):(?= \d)",
        # Letters are variables when they touch a symbol, have no vowel, or stand alone and are not "a" or "I".
        r"(?<=[\d^_{}])[a-zA-Z]{1,4}(?![a-zA-Z])|(?<![a-zA-Z'])[a-zA-Z]{1,3}(?=[\^_}])",
        rf"(?<![a-zA-Z'&])(?:{_CONSONANTS}|abc?|ax|[b-zB-HJ-Z])(?![a-zA-Z'&]|-[a-z]{{3}})",
        rf"(?<![a-zA-Z'])[aAI](?= ?(?:{_OPERATOR}|[\\)\],(]|\.?$))|(?:(?<={_OPERATOR})|(?<={_OPERATOR} ))[aAI]\b",
        r"-(?!-|[a-zA-Z]{3})(?<!--)|[+*/^_=<>|()\[\]{}%°!,;]",
    ]
)
_FORMULA = re.compile(rf"(?:{_TOKEN})(?: ?(?:{_TOKEN}))*+")
_DOUBT = r"(?:maybe|perhaps|possibly|probably|else|even|also|rather|it|is|it's|could|might|may|can|be|the|answer)"
_OTHERWISE = r"(?:or|maybe|perhaps|possibly|alternatively|but(?: it)? (?:could|might|may))"
ALTERNATIVE = rf"[\s,;.(]*{_OTHERWISE}\b(?:[\s,]+{_DOUBT}\b)*[\s,:]*"
_OR = re.compile(rf"(?i)\s*(?:[a-z]+\b)?{ALTERNATIVE}")
_AND = re.compile(r"(?i)[\s,;]*(?:and|&|to|through|and/or|,|;|\.\.\.)[\s,]*")
_DENIAL = re.compile(r"(?i)(?:(?:\bnot|n't|\bnever|cannot)(?: be| equal| to| exactly)*|\bthan|\btwice|\bhalf of) $")
_CIRCUMSTANCE = re.compile(
    r"\b(?:in|within|after|for|over|from|with|on|at|of|across|during|every|all|the|[a-z]{2,}ing) (?:[a-z]+ )?$"
    r"|\bto [a-z]+ $"
)
_NUMBER = r"-?[\d.,/]+"
_NUMERAL = r"\d+(?:[.,]\d+)*"


class Formula(NamedTuple):
    """A formula, and where it is in the text."""

    text: str
    start: int
    end: int


def formulas(text: str) -> list[Formula]:
    """A text's formulas, in order. Alternatives, ranges and lists (`41 or 42`) are one, with commas between items."""
    found: list[Formula] = []
    for match in _FORMULA.finditer(text):
        formula = _trimmed(match)
        if not re.search(r"\w", formula.text):
            continue
        if found and _belong_together(text, found[-1], formula):
            previous = found.pop()
            formula = Formula(f"{previous.text}, {formula.text}", previous.start, formula.end)
        found.append(formula)
    return found


def is_denied(text: str, formula: Formula) -> bool:
    """Whether the words around it say that the answer is something else: `not 42`, `42 or more`."""
    is_bound = re.match(r" or (?:more|less|fewer|so|higher|lower)\b", text[formula.end : formula.end + 20])
    return bool(is_bound or _DENIAL.search(text[max(0, formula.start - 40) : formula.start]))


def conclusion(text: str, found: list[Formula], question: str) -> Formula:
    """The last formula that is more than an afterthought to its sentence: 90 in `He runs 90 miles in 3 weeks`.

    An afterthought is denied, or in brackets, or a number in a closing phrase that is the question's or follows a sum.
    """
    given = set(re.findall(_NUMERAL, question))
    last = found[-1]
    for earlier, formula in reversed(list(pairwise(found))):
        between = text[earlier.end : formula.start]
        if re.search(r"[.!?:]\s|\n", between):
            break
        before = text[max(found[0].end, formula.start - 80) : formula.start].rpartition("\n")[2]
        quantity = without_unit(formula.text)[0]
        is_known = quantity in given or (is_working(earlier.text) and re.fullmatch(_NUMERAL, quantity))
        is_circumstance = is_known and not re.search(r",|\b(?:and|so)\b", between) and _CIRCUMSTANCE.search(between)
        if not (is_circumstance or before.endswith(", not ") or before.rfind("(") > before.rfind(")")):
            break
        last = earlier
    return last


def is_working(formula: str) -> bool:
    """Whether it is a sum with its result, such as `6 * 7 = 42`."""
    return bool(re.search(r"\d ?[-+*/] ?\d", formula.rpartition("=")[0])) and not re.match(r"[a-z] ?=", formula)


def as_read_in_a_sentence(text: str, formula: Formula) -> str:
    """A formula without the working, the aside or the sentence's own punctuation that came with it."""
    items = split(formula.text, ",")
    if is_working(items[-1]) and "=" not in "".join(item for item in items if not is_working(item)):
        return items[-1]  # "Out of 7, 7 - 3 = 4"
    aside = r"[\d.,]+ ?[-+*/%a-z][^()]*\d[^()]*|[\d.]+%|\\approx [\d.]+%?"
    has_aside = re.fullmatch(rf"(.*[\d%°}}]|.*\d [a-z]+) \((?:{aside})\)", formula.text)
    if has_aside:
        return has_aside[1]  # "42 (6 * 7)"
    is_in_a_clause = re.search(r"(?i)\b(?:in|on|at|by|after|day|week|year) $", text[: formula.start][-10:])
    if len(items) == 2 and is_in_a_clause and re.match(r" [a-z]", text[formula.end :][:2]):
        return items[-1]  # "After day 3, 42 remain"
    return formula.text


def _trimmed(match: re.Match[str]) -> Formula:
    """The matched formula without the commas and unmatched brackets of the sentence around it."""
    start = 0
    end = len(match[0])
    opened = []
    for bracket in re.finditer(r"[(\[{)\]}]", match[0]):
        if bracket[0] in "([{":
            opened.append(bracket.start())
        elif opened:
            opened.pop()
        elif re.search(r"\w", match[0][bracket.end() : bracket.end() + 4]):
            start = bracket.end()
        else:
            end = bracket.start()
            break
    if opened and match[0][opened[-1]] == "(":
        if match[0][start : opened[-1]].strip(" ,;"):
            end = opened[-1]
        else:
            start = opened[-1] + 1
    text = match[0][start:end].lstrip(" ,;!")
    start = match.start() + end - len(text)
    text = text.rstrip(" ,;")
    if re.match(r" [a-zA-Z]{2}", match.string[match.end() : match.end() + 3]):
        text = text.removesuffix(" -")  # a dash
    if match.string[match.end() : match.end() + 1].isalpha():
        text = text.removesuffix("/")  # 70/quiz
    return Formula(text, start, start + len(text))


def _belong_together(text: str, first: Formula, second: Formula) -> bool:
    """Whether two formulas that follow each other are alternatives, the ends of a range, or items of a list."""
    between = text[first.end : second.start]
    if len(between) > 60:
        return False
    if _OR.fullmatch(between):
        # "120 minutes, or 2 hours" says one thing twice.
        before = _noun(text, first)
        after = _noun(text, second)
        return not (before and after) or before == after
    if between.isspace():
        return bool(re.fullmatch(_NUMBER, second.text) and re.fullmatch(_NUMBER, first.text[-40:].split(", ")[-1]))
    return bool(_AND.fullmatch(between))


def _noun(text: str, formula: Formula) -> str:
    """The formula's unit, or else the word after it."""
    unit = re.search(r" ([a-z]{2,})$", formula.text[-20:])
    noun = unit or re.match(r" (?!or\b|maybe|perhaps|possibly)([a-z]+)", text[formula.end : formula.end + 20])
    return noun[1].removesuffix("s") if noun else ""
