"""Checks a final answer with math-verify."""

import math
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from grpo.rewards.text import completion_text
from grpo.runtime.records import Prompt

_SECONDS_PER_ANSWER = 5
_NUMBER = re.compile(r"-?[\d,.]+")
_SUM_OR_PRODUCT = re.compile(r"[\d\s,.()-]*\d[\s)]*((?:[-+*\u00d7]|\\times|\\cdot)[\s(-]*[\d.][\d\s,.)]*)+")


def math_answer(completions: Sequence[Prompt], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1.0 where the final answer, boxed or plain, equals `answer`, and otherwise 0.0.

    `answer` is a number, LaTeX, or a GSM8K solution that ends `#### 42`; an empty one gives None.
    A comparison that takes too long gives NaN, which training counts as missing.
    """
    return [_score(completion_text(item), _as_text(gold)) for item, gold in zip(completions, answer, strict=True)]


def math_solution(completions: Sequence[Prompt], solution: Sequence[Any], **_: Any) -> list[float | None]:
    """`math_answer` for data whose column is called `solution`."""
    return math_answer(completions, solution)


def _score(text: str, gold: str) -> float | None:
    from math_verify import parse, verify  # SymPy takes a second to import
    from math_verify.errors import TimeoutException

    if not gold:
        return None
    # Its time limit is a signal, which only the main thread can take. A scoring worker calls from its own.
    seconds = _SECONDS_PER_ANSWER if threading.current_thread() is threading.main_thread() else None
    delimited = "\\boxed" in gold or re.search(r"\$.+\$|\\[(\[]", gold)
    try:
        expected = parse(gold if delimited else rf"\boxed{{{gold}}}", parsing_timeout=seconds, raise_on_error=True)
        if not expected:
            raise ValueError(f"math-verify cannot read the answer {gold!r:.100}")
        for candidate in _candidates(text):
            # What cannot be read or compared is a wrong answer. A timeout is not an Exception, and passes through.
            with suppress(Exception):
                found = parse(candidate, parsing_timeout=seconds, raise_on_error=True)
                # Or a policy would learn to repeat the question: "12 + 34" equals 46.
                unworked = found and _NUMBER.fullmatch(gold) and _SUM_OR_PRODUCT.fullmatch(str(found[-1]))
                if not unworked and verify(expected, found, timeout_seconds=seconds, raise_on_error=True):
                    return 1.0
    except TimeoutException:
        return math.nan
    return 0.0


def _as_text(answer: Any) -> str:
    if isinstance(answer, list | tuple | dict):
        if isinstance(answer, dict) or len(answer) != 1:
            raise ValueError(f"an answer must be one number or string, not {answer!r:.100}")
        (answer,) = answer
    if answer is None or (isinstance(answer, float) and math.isnan(answer)):
        return ""
    text = str(answer).rpartition("####")[2].strip()
    # LaTeX would read the e of 1e-07 as Euler's number.
    return f"{Decimal(text):f}" if re.fullmatch(r"-?\d+(\.\d+)?[eE][-+]?\d{1,3}", text) else text


def _candidates(text: str) -> list[str]:
    """The forms in which math-verify is asked for the final answer."""
    text = text.rpartition("</think>")[2]
    text = text.rpartition("<answer>")[2].partition("</answer>")[0].strip()
    if marked := re.search(r"####[ \t]*([-$\d][^\n#]*)$", text):
        text = marked[1]
    if "\\boxed" in text:
        # It reads several boxes as one set, which is right for "\boxed{1}, \boxed{2}" and wrong for a correction.
        return list(dict.fromkeys([text[text.rindex("\\boxed") :], text]))
    is_bare_formula = not re.search(r"\$|\n|\\[(\[]|(?<![\\A-Za-z])[A-Za-z]{2,}", text)
    return [rf"\boxed{{{text.removesuffix('.')}}}" if is_bare_formula and re.search(r"[\\^({\[a-z]", text) else text]
