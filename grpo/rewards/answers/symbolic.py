"""The program of the process that does algebra. The only module that imports SymPy, whose time has no bound."""

import logging
from fractions import Fraction
from functools import lru_cache
from multiprocessing.connection import Connection
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from math_verify import LatexNormalizationConfig, verify

_DIGITS = 100
_TOLERANCE = sympy.Rational(1, 10**80)
_POINTS = (sympy.Rational(37, 101), sympy.Rational(191, 83), sympy.Rational(1259, 97))


def serve(connection: Connection) -> None:
    """Answers each `(function's name, formulas)` with the result, or with None for what cannot be read."""
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that it keeps no time limit, as our caller does
    functions = {one.__name__: one for one in (are_equal, are_proportional, value, steps_left, outline)}
    connection.recv()
    connection.send(are_equal(r"\frac{x}{2}", r"\sqrt{2}"))  # the first use loads the grammar
    while True:
        name, formulas = connection.recv()
        try:
            result = functions[name](*formulas)
        except Exception:
            result = None
        connection.send(result)


def are_equal(first: str, second: str) -> bool:
    """Whether two formulas agree at a few points, by relative difference: to math-verify all tiny numbers agree."""
    one = _evaluated(first)
    other = _evaluated(second)
    if one == other:
        return not one.has(sympy.nan, sympy.zoo)
    if one.is_Rational and other.is_Rational:
        return False
    pairs = _values_at_points(one, other)
    if pairs is None:
        return bool(verify(one, other, timeout_seconds=None))
    return all(_are_close(*pair) for pair in pairs)


def are_proportional(first: str, second: str) -> int:
    """The sign of the constant by which one is a multiple of the other, or 0 if there is none."""
    pairs = _values_at_points(_evaluated(first), _evaluated(second))
    if not pairs or not all(one != 0 and other != 0 for one, other in pairs):
        return 0
    ratios = [(one / other).evalf(_DIGITS) for one, other in pairs]
    return int(sympy.sign(sympy.re(ratios[0]))) if all(_are_close(ratio, ratios[0]) for ratio in ratios) else 0


def value(formula: str) -> Fraction:
    """The value of a real constant, to 100 digits."""
    return Fraction(f"{sympy.Float(_evaluated(formula).evalf(_DIGITS), _DIGITS)}")


def steps_left(formula: str) -> int:
    """How many sums and products in a formula have yet to be worked out: `1 + 2`, `2x + 3x`, `(1 + i)(2 - i)`."""
    steps = 0
    for node in sympy.preorder_traversal(_parsed(formula)):
        if node.is_Add:
            terms = _operands(node)
            steps += len(terms) - len({term.doit().as_coeff_Mul()[1] for term in terms})
        elif node.is_Mul:
            factors = _operands(node)
            numbers = [one for one in factors if one.is_Rational and abs(one.p) != 1]
            sums = [one for one in factors if one.is_Add and one.is_number]
            steps += max(0, len(numbers) - 1) + max(0, len(sums) - 1)
        elif node.is_Pow and node.exp.is_Integer and node.exp > 1:
            is_of_a_sum_or_i = node.base.is_Add or node.base == sympy.I
            if node.base.is_number and is_of_a_sum_or_i:
                steps += 1
    return steps


def outline(formula: str) -> tuple[str, int]:
    """A formula's outermost operation and its number of operands, which tell a factored form from an expanded one."""
    expression = _evaluated(formula).as_coeff_Mul()[1]
    return type(expression).__name__, len(expression.args)


@lru_cache(maxsize=256)
def _parsed(formula: str) -> Any:
    """The expression as written, with exact decimals. `R` and `r` are two variables, and no letter is a unit."""
    expression = latex2sympy(
        formula,
        normalization_config=LatexNormalizationConfig(malformed_operators=True, boxed="none"),
        conversion_config=ConversionConfig(lowercase_symbols=False),
    )
    exact = {number: sympy.Rational(str(number)) for number in expression.atoms(sympy.Float)}
    imaginary = {symbol: sympy.I for symbol in expression.free_symbols if str(symbol) == "i"}
    with sympy.evaluate(False):
        return expression.xreplace(exact | imaginary)


def _evaluated(formula: str) -> Any:
    return _parsed(formula).doit()


def _operands(node: Any) -> list[Any]:
    """The terms of a sum or the factors of a product, however it is nested."""
    operands = []
    for argument in node.args:
        if argument.func is node.func:
            operands.extend(_operands(argument))
        else:
            operands.append(argument)
    return operands


def _values_at_points(one: Any, other: Any) -> list[tuple[Any, Any]] | None:
    """The values of two expressions at the same points. None if either has no finite value, as a set has not."""
    if not isinstance(one, sympy.Expr) or not isinstance(other, sympy.Expr):
        return None
    symbols = sorted(one.free_symbols | other.free_symbols, key=str)
    pairs = []
    for point in _POINTS if symbols else _POINTS[:1]:
        values = {symbol: (point + sympy.sqrt(sympy.prime(index + 1)) / 7) for index, symbol in enumerate(symbols)}
        pair = (one.evalf(_DIGITS, subs=values), other.evalf(_DIGITS, subs=values))
        if not all(number.is_number and number.is_finite for number in pair):
            return None
        pairs.append(pair)
    return pairs


def _are_close(one: Any, other: Any) -> bool:
    return bool(abs(one - other).evalf() <= _TOLERANCE * abs(one).evalf())
