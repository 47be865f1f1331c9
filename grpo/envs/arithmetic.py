"""A tool that does arithmetic, and nothing else that Python can do."""

import ast
import operator
from decimal import Decimal, DecimalException, localcontext
from typing import Any

MAX_EXPRESSION_CHARACTERS = 1000

_BINARY: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Mod: lambda a, b: (a % b + b) % b,  # Decimal's own has the sign of a
    ast.Pow: operator.pow,
}


def calculator(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Numbers with + - * / % ^ and brackets, such as (2 + 3) * 4.5
    """
    text = str(expression).strip().replace("^", "**")
    if len(text) > MAX_EXPRESSION_CHARACTERS:
        raise ValueError(f"an expression may have {MAX_EXPRESSION_CHARACTERS} characters")
    try:
        with localcontext(prec=40, Emax=99, Emin=-99) as context:  # so 9^9^9^9 fails at once
            value = _value(ast.parse(text, mode="eval").body, text)
            context.prec = 30  # hides what rounding left, as in 1/3*3
            return f"{value.normalize() + 0:f}"
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError("that is not an arithmetic expression") from None
    except DecimalException:
        raise ValueError("the result is undefined or too large") from None


def _value(node: ast.expr, text: str) -> Decimal:
    match node:
        case ast.Constant(value=number) if type(number) in (int, float):
            return +Decimal(ast.get_source_segment(text, node) or "")
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            return _value(operand, text) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _BINARY:
            return _BINARY[type(op)](_value(left, text), _value(right, text))
    raise SyntaxError
