"""Compares answers that have parts (lists, tuples, intervals, matrices, equations) part by part."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from grpo.rewards.answers.algebra import ask
from grpo.rewards.answers.notation import bracket_depths, compact, split, unwrapped
from grpo.rewards.answers.quantities import read_number, without_unit
from grpo.rewards.answers.values import Question, has_unknowns, is_right_value, symbols

_LONGEST_FORMULA = 1000
_DEEPEST_BRACKETS = 20
_NAME = re.compile(r"(?:[a-zA-Z]{1,3}|\\[a-zA-Z]+)(?:_\{?\w+\}?)?(?:\^\{-1\})?(?:\([\w,]+\))?|\([a-z](?:,[a-z])+\)")
_INEQUALITY = r"<|>|\\le(?![a-z])|\\ge(?![a-z])"
_MATRIX = re.compile(r"\\begin\{(?:[pb]?matrix|array\}\{\w+)\}(.*)\\end\{\w+\}", re.DOTALL)
_CLOCK = re.compile(r"(\d{1,2}):([0-5]\d)(?!\d)")
_ORDERING = r"sort|arrange|ascending|descending|(?:in|de)creasing order|order (?:from|the)|(?:least|smallest) to"


class _Relation(NamedTuple):
    r"""`formula = 0`, `formula < 0` or `formula \le 0`."""

    formula: str
    sign: str


def is_right(expected: str, given: str, question: Question) -> bool:
    """Whether the formula `given` is a right answer where `expected` is. Both are in `plain` notation."""
    if not given:
        return False
    if max(len(expected), len(given)) > _LONGEST_FORMULA or max(bracket_depths(given)) > _DEEPEST_BRACKETS:
        return compact(expected) == compact(given)
    wanted = _items(expected)
    offered = _items(given)
    if len(wanted) == 1 and len(offered) == 1:
        return _is_right_item(wanted[0], offered[0], question)
    if len(wanted) == 1:
        brackets, parts = _parts(split(wanted[0], "=")[-1])
        is_tuple = brackets == "()" and len(parts) > 1
        if is_tuple and _in_order(parts, offered, question):  # "x = 2, y = 3" for (2, 3)
            return True
        return all(_is_right_item(wanted[0], item, question) for item in offered)  # "3/4 or 0.75"
    if len(offered) == 1:
        brackets, parts = _parts(split(offered[0], "=")[-1])
        return brackets in ("()", "[]") and _in_order(wanted, parts, question)
    has_many_unknowns = len({_name_and_value(item)[0] for item in wanted}) > 1
    is_unlabelled = has_many_unknowns and not all(_name_and_value(item)[0] for item in offered)
    if is_unlabelled or question.has_words(_ORDERING):
        return _in_order(wanted, offered, question)
    return _in_any_order(wanted, offered, question)


def _items(formula: str) -> list[str]:
    r"""The members of a list, a set or a union. `1 \pm 2` is two."""
    system = re.fullmatch(r"\\begin\{cases\}([^&]*)\\end\{cases\}", formula)
    if system:
        formula = system[1].replace("\\\\", ", ")
    items = []
    for item in split(formula, r"[,;]|\\cup(?![a-z])"):
        name, value = _name_and_value(item)
        brackets, members = _parts(value)
        for member in members if brackets == "{}" else [value]:
            items += [f"{name} = {one}" if name else one for one in _with_each_sign(member)]
    return items


def _with_each_sign(formula: str) -> list[str]:
    r"""The two formulas that one with `\pm` stands for, or else the formula alone."""
    if not re.search(r"\\pm(?![a-z])", formula):
        return [formula]
    plus = formula.replace(r"\pm", "+").replace(r"\mp", "-").removeprefix("+").strip()
    minus = formula.replace(r"\pm", "-").replace(r"\mp", "+")
    return [plus, minus]


def _name_and_value(item: str) -> tuple[str, str]:
    """The unknown that an item is solved for, if any, and its value. A solved inequality becomes an interval."""
    sides = split(item, r"=|\\in(?![a-z])")
    if len(sides) > 1:
        return (compact(sides[0]), sides[-1]) if _is_name(sides[0]) else ("", item)
    sides = split(item, _INEQUALITY)
    signs = re.findall(_INEQUALITY, item)
    if len(signs) != len(sides) - 1 or len(sides) not in (2, 3):
        return "", item
    if all(sign in (">", r"\ge") for sign in signs):
        sides.reverse()
        signs.reverse()
    elif any(sign in (">", r"\ge") for sign in signs):
        return "", item
    if len(sides) == 2 and _is_name(sides[0]):
        sides = [r"-\infty", *sides]
        signs = ["<", *signs]
    elif len(sides) == 2:
        sides = [*sides, r"\infty"]
        signs = [*signs, "<"]
    if not _is_name(sides[1]):
        return "", item
    opening = "(" if signs[0] in "<>" else "["
    closing = ")" if signs[1] in "<>" else "]"
    return compact(sides[1]), f"{opening}{sides[0]}, {sides[2]}{closing}"


def _is_name(formula: str) -> bool:
    return bool(_NAME.fullmatch(compact(formula))) and not formula.startswith((r"\pi", r"\infty", r"\sqrt"))


def _parts(formula: str) -> tuple[str, list[str]]:
    """A formula's brackets and the parts that they hold. A matrix is a tuple of rows, and a vector a tuple."""
    brackets, inner = unwrapped(formula)
    matrix = _MATRIX.fullmatch(inner)
    if matrix:
        rows = [row.split("&") for row in matrix[1].split("\\\\") if row.strip()]
        return "()", [row[0].strip() if len(row) == 1 else f"({', '.join(row)})" for row in rows]
    if not brackets:
        return "", [formula]
    # Within brackets a comma parts the items, as in (2,100), unless others have a space after them.
    return brackets, split(inner if ", " in inner else inner.replace(",", ", "), ",")


def _is_right_item(expected: str, given: str, question: Question) -> bool:
    """Compares one item of a list, which may be an equation, an inequality, or a value with its name or working."""
    if compact(expected) == compact(given):
        return True
    # Of "1/3 \approx 0.33", the side that is written as the expected answer is.
    is_decimal = re.fullmatch(r"[-\d.,]+", without_unit(_name_and_value(expected)[1])[0])
    approximations = [side for side in split(given, r"\\approx") if side] or [""]
    is_only_approximate = len(approximations) > 1 and _is_name(approximations[0])
    given = approximations[-1 if is_decimal or is_only_approximate else 0]
    expected_name, expected_value = _name_and_value(split(expected, r"\\approx")[0])
    given_name, given_value = _name_and_value(given)
    is_algebraic = has_unknowns(without_unit(expected_value)[0])
    is_relation = len(split(expected_value, rf"=|{_INEQUALITY}")) > 1
    if is_algebraic and (is_relation or (expected_name and given_name != expected_name and "=" in given)):
        return _is_right_relation(expected, given, question)
    sides = split(given, "=")
    is_unsolved = expected_name and not given_name and len(sides) > 1 and re.search("[a-z]", sides[0])
    if is_unsolved or (expected_name and given_name and expected_name.lower() != given_name.lower()):
        return False
    is_result_first = is_decimal and read_number(sides[0]) and re.search(r"\d ?[-+*/] ?\d", sides[-1])  # 5 = 2 + 3
    result = sides[0] if is_result_first else split(given_value, "=")[-1]
    return _is_right_bare_value(split(expected_value, "=")[-1], result, question)


def _is_right_bare_value(expected: str, given: str, question: Question) -> bool:
    """Compares bare values: tuples, intervals, ratios and times part by part, and anything else as a whole."""
    expected_brackets, wanted = _parts(expected)
    given_brackets, offered = _parts(given)
    if given_brackets and len(offered) == 1:
        return is_right(expected, offered[0], question)
    if expected_brackets and len(wanted) == 1:
        return is_right(wanted[0], given, question)
    if len(wanted) > 1 or len(offered) > 1:
        is_pair = len(wanted) == 2  # whose brackets say which ends an interval has
        return (expected_brackets == given_brackets or not is_pair) and _in_order(wanted, offered, question)
    expected = _without_zero_minutes(expected)
    given = _without_zero_minutes(given)
    if ":" in expected and ":" in given:
        return _in_order(expected.split(":"), given.split(":"), question)
    if _CLOCK.match(expected) or _CLOCK.match(given):
        return False
    return is_right_value(_as_fraction(expected), _as_fraction(given), question)


def _without_zero_minutes(formula: str) -> str:
    return re.sub(r"^(\d{1,2}):00(?![\d:])", r"\1", formula)


def _as_fraction(ratio: str) -> str:
    terms = ratio.split(":")
    return "/".join(terms) if len(terms) == 2 and all(map(read_number, terms)) else ratio


def _is_right_relation(expected: str, given: str, question: Question) -> bool:
    """Equations and inequalities are the same if one is a multiple of the other, and is not the question's own."""
    if not _are_same_relation(expected, given):
        return False
    has_same_form = symbols(expected) == symbols(given) and not _name_and_value(expected)[0]
    return has_same_form or not any(_are_same_relation(expected, formula) for formula in question.formulas)


def _are_same_relation(first: str, second: str) -> bool:
    one = _against_zero(first)
    other = _against_zero(second)
    if not one or not other or one.sign != other.sign:
        return False
    sign_of_factor = ask("are_proportional", one.formula, other.formula)
    return sign_of_factor == 1 or (sign_of_factor == -1 and one.sign == "=")


def _against_zero(relation: str) -> _Relation | None:
    """An equation or inequality with everything moved to its left side. None unless it has exactly two sides."""
    signs = re.findall(rf"=|{_INEQUALITY}", relation)
    sides = split(relation, rf"=|{_INEQUALITY}")
    if len(signs) != 1 or len(sides) != 2:
        return None
    flipped = {">": "<", r"\ge": r"\le"}
    if signs[0] in flipped:
        sides.reverse()
    return _Relation(formula=f"({sides[0]}) - ({sides[1]})", sign=flipped.get(signs[0], signs[0]))


def _in_order(wanted: Sequence[str], offered: Sequence[str], question: Question) -> bool:
    if len(wanted) != len(offered):
        return False
    return all(is_right(one.strip(), other.strip(), question) for one, other in zip(wanted, offered, strict=True))


def _in_any_order(wanted: Sequence[str], offered: Sequence[str], question: Question) -> bool:
    if len(wanted) != len(offered):
        return False
    left = list(offered)
    for one in wanted:
        match = next((other for other in left if _is_right_item(one, other, question)), None)
        if match is None:
            return False
        left.remove(match)
    return True
