"""Compares two single values. One that is equal but leaves the work undone is wrong."""

import re
from collections import Counter
from functools import cached_property

from grpo.rewards.answers.algebra import ask
from grpo.rewards.answers.notation import GROUPED_DIGITS, compact, plain, split
from grpo.rewards.answers.prose import formulas
from grpo.rewards.answers.quantities import SCALES, Number, read_number, without_unit

_MOST_FORMULAS_OF_A_QUESTION = 12
_LONGEST_FORMULA_OF_A_QUESTION = 200
_POWER = re.compile(r"-?(?:1/|\\frac\{1\}\{)?(\d+)\^\{-?\d{1,3}\}\}?")
_HUGE_POWER = re.compile(r"\^\{(?:[^{}]*[\^!]|\d{5})")
_OPERATIONS = [
    re.compile(pattern)
    for pattern in (
        r"\\(?:arc)?(?:sin|cos|tan|cot|sec|csc)",
        r"\\(?:log|ln)",
        r"\\(?:binom|choose)|!",
        r"\\(?:sum|prod)",
        r"\\(?:int|lim|partial)|\\frac\{d",
        r"\\(?:lfloor|lceil)",
        r"\\(?:gcd|lcm|max|min|det|[bp]?mod)|\\begin",
        r"\||\\l?vert",
    )
]


class Question:
    """What was asked. It says when an equal answer is no answer: `x^2 - 1` to `Factor x^2 - 1`."""

    def __init__(self, text: str) -> None:
        self.text = text

    @cached_property
    def formulas(self) -> list[str]:
        """Its last formulas that have an operator."""
        compound = [formula for formula in self._pieces if re.search(r".[-+*/^({]", formula)]
        return compound[-_MOST_FORMULAS_OF_A_QUESTION:]

    @cached_property
    def numbers(self) -> list[Number]:
        quantities = [(read_number(formula), unit) for formula, unit in map(without_unit, self._pieces)]
        return [number.scaled(unit) for number, unit in quantities if number]

    @cached_property
    def _pieces(self) -> list[str]:
        """Each formula, and each side of an equation."""
        items = [item for formula in formulas(plain(self.text)) for item in split(formula.text, ",")]
        sides = [side for item in items for side in (*split(item, "="), item)]
        return [side for side in dict.fromkeys(sides) if len(side) <= _LONGEST_FORMULA_OF_A_QUESTION]

    def has_number(self, digits: str) -> bool:
        return digits in _numerals(self.text)

    def has_words(self, pattern: str) -> bool:
        return bool(re.search(rf"\b(?:{pattern})", self.text, re.IGNORECASE))


def is_right_value(expected: str, given: str, question: Question) -> bool:
    expected, expected_unit = without_unit(expected, letters=bool(re.fullmatch(r"[-\d.]+ [mg]", expected)))
    wanted = read_number(expected)
    given, given_unit = without_unit(given, letters=bool(wanted) or not has_unknowns(expected))
    units = {expected_unit, given_unit} - {""}
    if len(units - SCALES.keys()) > 1:
        return False
    number = read_number(given)
    if wanted and number:
        if _is_unconverted(wanted.scaled(expected_unit), number.scaled(given_unit), question):
            return False
        is_equal = _are_equal_numbers(wanted, expected_unit, number, given_unit, question)
        is_worked_out = number.is_reduced or compact(expected) == compact(given)
        return is_equal and (is_worked_out or _may_stay_unreduced(expected, given, number, question))
    if compact(expected) == compact(given):
        return bool(given)
    if not _is_well_formed(given) or (wanted and not wanted.places and not _is_own_power(given, question)):
        return False
    if _has_other_operations(given, expected):
        return False
    expected = _for_the_parser(expected, wanted)
    given = _for_the_parser(given, number)
    if number and not number.is_reduced:
        return False
    if number and number.places:
        return _rounds(number, expected)
    is_equal = (wanted and wanted.places and _rounds(wanted, given)) or ask("are_equal", expected, given)
    if not is_equal:
        return False
    if number:
        return not question.has_words("prime factori[sz]ation|product of prime|as a power|exponential form")
    if (ask("steps_left", given) or 0) > (ask("steps_left", expected) or 0):
        return False
    return _has_form_of(expected, given) or not _is_restated(expected, given, question)


def has_unknowns(formula: str) -> bool:
    return bool(re.search(r"(?<![\\a-zA-Z])[a-zA-Z]", formula))


def _has_form_of(expected: str, given: str) -> bool:
    """Whether two equal formulas differ only in order and notation."""
    return symbols(expected) == symbols(given) and ask("outline", expected) == ask("outline", given)


def symbols(formula: str) -> Counter[str]:
    """Its numbers, letters and functions, less those that come and go with the way a fraction is written."""
    found = re.findall(r"\d+(?:\.\d+)?|\\[a-zA-Z]+|[a-zA-Z]", formula)
    return Counter(symbol for symbol in found if symbol not in ("1", r"\frac"))


def _are_equal_numbers(wanted: Number, expected_unit: str, number: Number, given_unit: str, question: Question) -> bool:
    """`50%` is 50 and 0.5. `2 million` is 2 only if the question speaks of millions."""
    pairs = [(wanted, number)]
    if expected_unit != given_unit:
        scaled = (wanted.scaled(expected_unit), number.scaled(given_unit))
        is_scale_optional = given_unit not in SCALES or question.has_words(given_unit)
        pairs = [scaled, *pairs] if is_scale_optional else [scaled]
    return any(one.value == other.value or one.rounds(other.value) or other.rounds(one.value) for one, other in pairs)


def _is_unconverted(wanted: Number, number: Number, question: Question) -> bool:
    """Whether the task is to write a number another way, and it is still written as the question has it."""
    if wanted.notation == number.notation or wanted.value != number.value:
        return False
    is_conversion = question.has_words("fraction|decimal|percent|scientific|mixed|standard form|convert")
    return is_conversion and any(
        one.value == number.value and one.notation == number.notation for one in question.numbers
    )


def _may_stay_unreduced(expected: str, given: str, number: Number, question: Question) -> bool:
    """`2/4` passes for a half, unless it is a division left undone or reducing it was the task."""
    if number.value.denominator == 1 or all(map(question.has_number, _numerals(given))):
        return False
    if question.has_words("simplif|simplest|lowest terms|reduce"):
        return False
    return not _is_restated(expected, given, question)


def _is_own_power(given: str, question: Question) -> bool:
    """`2^{10}` passes for 1024, unless its base is the question's."""
    power = _POWER.fullmatch(compact(given))
    return power is not None and not question.has_number(power[1])


def _is_restated(expected: str, given: str, question: Question) -> bool:
    """Whether `given` takes over a formula of the question, or the question is to rewrite an equal one."""
    expressions = [formula for formula in question.formulas if not re.search(r"[=<>]|\\[lg]e\b", formula)]
    sums = [compact(formula) for formula in expressions if re.search(r".[-+]", formula)]
    if any(formula in compact(given) and formula not in compact(expected) for formula in sums):
        return True
    comparable = [
        formula
        for formula in expressions
        if _is_well_formed(formula) and not _has_other_operations(formula, expected) and not _HUGE_POWER.search(formula)
    ]
    return any(ask("are_equal", expected, formula) for formula in comparable)


def _has_other_operations(formula: str, expected: str) -> bool:
    return any(operation.search(formula) and not operation.search(expected) for operation in _OPERATIONS)


def _is_well_formed(formula: str) -> bool:
    """The parser would read `12 34` as a sum, and the last side of `1 < 2` or `1 = 2` as all of it."""
    is_dangling = re.search(r"^[*/^]|^\+ |[-+*/^]$", formula)
    return bool(formula) and not is_dangling and not re.search(r"\d \d|[=<>:]|\\(?:[lgn]e|pm|mp)\b", formula)


def _for_the_parser(formula: str, number: Number | None) -> str:
    """It would read the e of 1e-7 as Euler's number, and the comma of 1,000 as a list's."""
    return str(number.value) if number else _without_grouping(formula)


def _rounds(decimal: Number, formula: str) -> bool:
    exact = ask("value", formula)
    return exact is not None and decimal.rounds(exact)


def _numerals(text: str) -> list[str]:
    return re.findall(r"\d+(?:\.\d+)?", _without_grouping(text))


def _without_grouping(text: str) -> str:
    return re.sub(GROUPED_DIGITS, lambda digits: digits[0].replace(",", ""), text)
