"""The reward for a right final answer: where it finds the expected one, the question and the response."""

import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from grpo.records import Prompt
from grpo.rewards.answers.extraction import Passage, expected_passage, final_formula, final_passage, is_verbatim
from grpo.rewards.answers.structures import is_right
from grpo.rewards.answers.values import Question
from grpo.rewards.answers.words import gives_option, gives_words, is_option, is_words, lacks_label
from grpo.rewards.text import as_messages, as_text

_VERL_COLUMN = "reward_model"
_VERL_KEY = "ground_truth"
_LONGEST_QUESTION = 8_000
_SOLVED = re.compile(r"\?\n.|####|\\boxed\{[^}]|(?i:answer(?: is|:)) \S")  # an example in a string prompt's lead


def math_answer(
    completions: Sequence[Prompt],
    answer: Sequence[Any] | None = None,
    *,
    prompts: Sequence[Prompt] | None = None,
    completion_prefix: Sequence[str] | None = None,
    answer_column: str | None = None,
    **columns: Any,
) -> list[float | None]:
    """1.0 where the final answer, boxed or plain, equals `answer` and is worked out, and otherwise 0.0.

    `answer` is a number, LaTeX, words, or a solution that ends `#### 42` or has a box; an empty one gives None.
    Without it, verl's `reward_model.ground_truth` is read. `answer_column` names another place, with dots if nested.
    `prompts` let it refuse an answer that only restates the question.
    A comparison that takes too long gives NaN, which training counts as missing.
    """
    answers = _answers({**columns, "answer": answer}, answer_column)
    blanks = [""] * len(completions)
    rows = zip(completions, answers, prompts or blanks, completion_prefix or blanks, strict=True)
    return [
        _score(_response(completion, prefix), _answer_text(expected), _question(prompt))
        for completion, expected, prompt, prefix in rows
    ]


def math_solution(
    completions: Sequence[Prompt],
    solution: Sequence[Any],
    *,
    prompts: Sequence[Prompt] | None = None,
    completion_prefix: Sequence[str] | None = None,
    **_: Any,
) -> list[float | None]:
    """`math_answer` for data whose column is called `solution`."""
    return math_answer(completions, solution, prompts=prompts, completion_prefix=completion_prefix)


def column_of_answers(columns: Collection[str], answer_column: str | None = None) -> str:
    """The column that `math_answer` needs in data that has `columns`."""
    if answer_column is not None and not isinstance(answer_column, str):
        raise TypeError(f"answer_column is a column's name, such as extra_info.answer, not {answer_column!r}")
    if answer_column:
        return answer_column if answer_column in columns else answer_column.partition(".")[0]
    return _VERL_COLUMN if _VERL_COLUMN in columns and "answer" not in columns else "answer"


def _answers(columns: Mapping[str, Any], answer_column: str | None) -> list[Any]:
    """The expected answer of each row, from wherever the data keeps it."""
    columns = {name: cells for name, cells in columns.items() if cells is not None}
    name = column_of_answers(columns, answer_column)
    if name not in columns:
        raise ValueError(f"math_answer needs the column {name!r}")
    if answer_column:
        keys = answer_column.removeprefix(name).split(".")[1:]
        return [_nested(cell, keys, answer_column) for cell in columns[name]]
    answers = list(columns.get("answer", [None] * len(columns[name])))
    for row, cell in enumerate(columns.get(_VERL_COLUMN, [])):  # a mixture may have rows of either kind
        if answers[row] is None:
            answers[row] = _nested(cell, [_VERL_KEY], f"{_VERL_COLUMN}.{_VERL_KEY}")
    return answers


def _nested(cell: Any, keys: Sequence[str], path: str) -> Any:
    """The value under `keys` in a cell. `path` names it in an error."""
    for key in keys:
        if cell is None:
            return None
        if isinstance(cell, str):  # as a CSV file holds it
            with suppress(ValueError):
                cell = json.loads(cell)
        if not isinstance(cell, Mapping) or key not in cell:
            raise ValueError(f"there is no answer at {path}: {cell!r:.100} has no {key!r}")
        cell = cell[key]
    return cell


def _answer_text(answer: Any) -> str:
    """An expected answer as a string, which is empty if the row has none."""
    if isinstance(answer, Mapping) and _VERL_KEY in answer:
        answer = answer[_VERL_KEY]
    if hasattr(answer, "tolist"):
        answer = answer.tolist()
    if isinstance(answer, list | tuple | Mapping):
        if isinstance(answer, Mapping) or len(answer) != 1:
            raise ValueError(f"an answer must be one number or string, not {answer!r:.100}")
        (answer,) = answer
    if isinstance(answer, float):
        return "" if math.isnan(answer) else f"{answer:.15g}"  # 0.1 + 0.2 is 0.3
    return "" if answer is None else str(answer).strip()


def _score(response: str, answer: str, question: str) -> float | None:
    if not answer:
        return None
    try:
        given = final_passage(response, question)
        return float(_gives(given, expected_passage(answer), Question(question)))
    except TimeoutError:
        return math.nan


def _gives(given: Passage, expected: Passage, question: Question) -> bool:
    """Whether a response's final passage gives the expected answer, be that an option, words or a formula."""
    if is_option(expected.text):
        return gives_option(given, expected.text)
    if is_words(expected.text):
        return gives_words(given, expected.text)
    if is_verbatim(given, expected.text):
        return True
    if lacks_label(given, expected.text):
        return False
    wanted = final_formula(expected, like=expected.text) or expected.text
    return is_right(wanted, final_formula(given, like=wanted, question=question.text), question)


def _question(prompt: Prompt) -> str:
    """The prompt without its system message and few-shot lead, whose answers a response may well repeat."""
    if not isinstance(prompt, str):
        user_turns = [turn for turn in prompt if turn["role"] == "user"]
        return as_text(user_turns[-1:])[-_LONGEST_QUESTION:]
    paragraphs = prompt[-_LONGEST_QUESTION:].strip().split("\n\n")
    question = paragraphs.pop()
    while paragraphs and not (_SOLVED.search(paragraphs[-1]) and re.search(r"[\d?]", question)):
        question = f"{paragraphs.pop()}\n\n{question}"
    return question


def _response(completion: Prompt, prefix: str) -> str:
    """The policy's last turn, since a tool's result is not its answer, after any tag that the prompt opened."""
    turns = [turn for turn in as_messages(completion, "assistant") if turn.get("role", "assistant") == "assistant"]
    return (prefix if len(turns) == 1 else "") + as_text(turns[-1:])
