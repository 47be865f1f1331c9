"""Compares two single values. One that is equal but leaves the work undone is wrong."""

import re
from collections import Counter
from functools import cached_property
from typing import NamedTuple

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
        values = map(_Value.read, self._pieces)
        return [value.number.scaled(value.unit) for value in values if value.number]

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


class _Value(NamedTuple):
    """A formula with its unit taken off, and the plain number that it is, if it is one."""

    formula: str
    unit: str
    number: Number | None

    @classmethod
    def read(cls, text: str, letters: bool = False) -> "_Value":
        """With `letters`, the m of `5 m` is a unit and no variable."""
        formula, unit = without_unit(text, letters)
        return cls(formula, unit, read_number(formula))

    def for_the_parser(self) -> str:
        """The formula as SymPy's parser needs it: that reads the e of 1e-7 as Euler's number, and 1,000 as a list."""
        return str(self.number.value) if self.number else _without_grouping(self.formula)


def is_right_value(expected: str, given: str, question: Question) -> bool:
    """Whether `given` equals `expected` and is worked out. Each is one number or expression, perhaps with a unit."""
    ends_in_a_letter_unit = bool(re.fullmatch(r"[-\d.]+ [mg]", expected))
    wanted = _Value.read(expected, letters=ends_in_a_letter_unit)
    offered = _Value.read(given, letters=bool(wanted.number) or not has_unknowns(wanted.formula))
    units = {wanted.unit, offered.unit} - {""} - SCALES.keys()
    if len(units) > 1:
        return False
    if wanted.number and offered.number:
        return _is_right_number(wanted, offered, question)
    return _is_right_expression(wanted, offered, question)


def _is_right_number(expected: _Value, given: _Value, question: Question) -> bool:
    """Compares two plain numbers, which takes no algebra."""
    assert expected.number and given.number
    if _is_unconverted(expected.number.scaled(expected.unit), given.number.scaled(given.unit), question):
        return False
    if not _are_equal_numbers(expected.number, expected.unit, given.number, given.unit, question):
        return False
    if given.number.is_reduced or compact(expected.formula) == compact(given.formula):
        return True
    return _may_stay_unreduced(expected.formula, given.formula, given.number, question)


def _is_right_expression(expected: _Value, given: _Value, question: Question) -> bool:
    """Compares two values of which at least one is more than a plain number."""
    if compact(expected.formula) == compact(given.formula):
        return bool(given.formula)
    if not _is_well_formed(given.formula) or _has_other_operations(given.formula, expected.formula):
        return False
    if expected.number and not expected.number.places and not _is_own_power(given.formula, question):
        return False
    wanted = expected.for_the_parser()
    offered = given.for_the_parser()
    if given.number and not given.number.is_reduced:
        return False
    if given.number and given.number.places:
        return _rounds(given.number, wanted)
    is_rounded = expected.number and expected.number.places and _rounds(expected.number, offered)
    if not is_rounded and not ask("are_equal", wanted, offered):
        return False
    if given.number:
        return not question.has_words("prime factori[sz]ation|product of prime|as a power|exponential form")
    if (ask("steps_left", offered) or 0) > (ask("steps_left", wanted) or 0):
        return False
    return _has_form_of(wanted, offered) or not _is_restated(wanted, offered, question)


def has_unknowns(formula: str) -> bool:
    return bool(re.search(r"(?<![\\a-zA-Z])[a-zA-Z]", formula))


def _has_form_of(expected: str, given: str) -> bool:
    """Whether two equal formulas differ only in order and notation."""
    return symbols(expected) == symbols(given) and ask("outline", expected) == ask("outline", given)


def symbols(formula: str) -> Counter[str]:
    """A formula's numbers, letters and functions, less those that depend on the way a fraction is written."""
    found = re.findall(r"\d+(?:\.\d+)?|\\[a-zA-Z]+|[a-zA-Z]", formula)
    return Counter(symbol for symbol in found if symbol not in ("1", r"\frac"))


def _are_equal_numbers(wanted: Number, expected_unit: str, number: Number, given_unit: str, question: Question) -> bool:
    """Whether numbers with units agree. `50%` is 50 and 0.5; `2 million` is 2 only if the question has millions."""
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
    """Whether `formula` uses a kind of operation that `expected` does not, such as a logarithm or a factorial."""
    return any(operation.search(formula) and not operation.search(expected) for operation in _OPERATIONS)


def _is_well_formed(formula: str) -> bool:
    """Whether the parser can be trusted with a formula. It reads `12 34` as a sum, and `1 = 2` as its last side."""
    is_dangling = re.search(r"^[*/^]|^\+ |[-+*/^]$", formula)
    return bool(formula) and not is_dangling and not re.search(r"\d \d|[=<>:]|\\(?:[lgn]e|pm|mp)\b", formula)


def _rounds(decimal: Number, formula: str) -> bool:
    exact = ask("value", formula)
    return exact is not None and decimal.rounds(exact)


def _numerals(text: str) -> list[str]:
    return re.findall(r"\d+(?:\.\d+)?", _without_grouping(text))


def _without_grouping(text: str) -> str:
    return re.sub(GROUPED_DIGITS, lambda digits: digits[0].replace(",", ""), text)
