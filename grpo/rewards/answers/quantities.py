"""Reads plain numbers exactly, and the units after them."""

import re
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from grpo.rewards.answers.notation import compact

SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12, "dozen": 12}
_SPELLINGS = {
    "%": "%",
    "degree": "°(?: ?[CF]\\b)?|degrees?",
    "radian": "radians?",
    "dollar": "dollars?|usd",
    "cent": "cents?",
    "second": "seconds?|secs?",
    "minute": "minutes?|mins?",
    "hour": "hours?|hrs?",
    "day": "days?",
    "week": "weeks?|wks?",
    "month": "months?",
    "year": "years?|yrs?",
    "mm": "millimet(?:er|re)s?|mm",
    "cm": "centimet(?:er|re)s?|cm",
    "km": "kilomet(?:er|re)s?|km|kph",
    "m": "met(?:er|re)s?",
    "inch": "inch(?:es)?|in(?= ?\\^)",
    "foot": "foot|feet|ft",
    "yard": "yards?|yds?",
    "mile": "miles?|mph",
    "g": "grams?",
    "mg": "milligrams?|mg",
    "kg": "kilograms?|kgs?",
    "pound": "pounds?|lbs?",
    "ounce": "ounces?|oz",
    "litre": "lit(?:er|re)s?",
    "ml": "millilit(?:er|re)s?|ml",
    "am": "a\\.m\\.?|am",
    "pm": "p\\.m\\.?|pm",
    "": "units?|[kmgt]b|st|nd|rd|th|tsp|pcs|pts|qt|mpg|rpm|bpm|ppm",
    **{scale: scale for scale in SCALES},
}
_AFTER_A_UNIT = r"(?![a-zA-Z])(?: ?/ ?[a-z]+)?(?: ?\^\{-?\d\})?"
_DIMENSION = r"(?:(?:square|cubic|sq\.?) )?"
UNIT = rf"(?<![\\a-zA-Z]){_DIMENSION}(?i:{'|'.join(_SPELLINGS.values())}){_AFTER_A_UNIT}"
_LAST_UNIT = re.compile(rf"(?<=[\w}})\] ])(?:{UNIT}|%|°(?: ?[CF])?|(?:(?<=\d)_|\\pmod ?)(?:\d+|\{{ ?\d+ ?\}}))$")
_LETTER_UNIT = re.compile(rf"(?:(?<=\d)[mgL]|(?<= )[mgshlLNJVWKA]|\\Omega){_AFTER_A_UNIT}$")
_HAS_ARGUMENT = re.compile(r"\\(?:sin|cos|tan|cot|sec|csc|log)")  # a unit after one of these is its argument's

_DECIMAL = r"(?:\d+\.?\d*|\.\d+)"
_SCIENTIFIC = re.compile(rf"({_DECIMAL})(?:[eE]([-+]?\d{{1,3}})|\*10\^\{{([-+]?\d{{1,3}})\}})?")
_FRACTION = re.compile(rf"(\d+(?=\\| ))? ?(?:\\frac\{{(-?{_DECIMAL})\}}\{{(-?\d+)\}}|({_DECIMAL})/(-?\d+))")
_REPEATING = re.compile(r"(\d*)\.(\d*)\\(?:overline|bar)\{?(\d+)\}?")
_FEWEST_PLACES = 6
_FEWEST_DIGITS = 5


class Number(NamedTuple):
    """A number's exact value, and how it was written."""

    value: Fraction
    notation: str  # decimal, scientific, fraction, mixed, repeating or percent
    places: int = 0  # of a decimal that is long enough to stand for a value that it rounds
    is_reduced: bool = True

    def rounds(self, exact: Fraction) -> bool:
        """Whether this is a long decimal that equals `exact` to all of its places."""
        return self.places > 0 and 2 * abs(exact - self.value) * 10**self.places <= 1

    def scaled(self, unit: str) -> "Number":
        """The number that it is with a `unit` such as % or million. Other units change nothing."""
        if unit == "%":
            return Number(self.value / 100, "percent", self.places + 2 if self.places else 0)
        return Number(self.value * SCALES[unit], self.notation) if unit in SCALES else self


def without_unit(formula: str, letters: bool = False) -> tuple[str, str]:
    """The formula and its unit, which may be a base or a modulus. With `letters`, the m of `5 m` is no variable."""
    unit = ""
    while True:
        found = _LAST_UNIT.search(formula)
        if not found and letters:
            found = _LETTER_UNIT.search(formula)
        if not found or _HAS_ARGUMENT.search(formula):
            return formula, unit
        formula = formula[: found.start()].strip()
        unit = _unit_name(found[0])


def _unit_name(spelling: str) -> str:
    """The one name of a unit that has many spellings. It is empty for a unit that need not agree with another."""
    for name, pattern in _SPELLINGS.items():
        if re.match(rf"{_DIMENSION}(?i:{pattern})(?![a-zA-Z])", spelling):
            return name
    if spelling.startswith(("_", r"\pmod")):
        return re.sub("[{ }]", "", spelling)
    return spelling[0] if spelling[0] in "mg" else ""


def read_number(formula: str) -> Number | None:
    """An integer, decimal, fraction or mixed number. None for anything else."""
    text = compact(formula)
    sign = -1 if text.startswith("-") else 1
    if not formula.startswith("+ "):  # that is the end of a sum
        text = re.sub(r"^[-+](?:\((\d+/\d+)\)$)?", r"\1", text)
    if re.fullmatch(r"[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)(?:\.\d+)?", text):
        text = re.sub("[, ]", "", text)
    number = _decimal(text) or _fraction(text) or _repeating(text)
    return number._replace(value=sign * number.value) if number else None


def _decimal(text: str) -> Number | None:
    found = _SCIENTIFIC.fullmatch(text)
    if not found:
        return None
    mantissa = found[1]
    exponent = found[2] or found[3]  # of 1e5, or of 1*10^{5}
    decimal = Decimal(f"{mantissa}e{exponent or 0}")
    places = -int(decimal.as_tuple().exponent)
    digits = len(mantissa.replace(".", "").lstrip("0"))
    is_long = places >= _FEWEST_PLACES and digits >= _FEWEST_DIGITS and not mantissa.endswith("000")
    return Number(Fraction(decimal), "scientific" if exponent else "decimal", places if is_long else 0)


def _fraction(text: str) -> Number | None:
    found = _FRACTION.fullmatch(text)
    if not found:
        return None
    whole = found[1]  # of a mixed number
    numerator = found[2] or found[4]  # of \frac{1}{2}, or of 1/2
    denominator = int(found[3] or found[5])
    if denominator == 0:
        return None
    value = Fraction(numerator) / denominator
    if whole and not 0 < value < 1:
        return None
    is_reduced = value.denominator == abs(denominator) != 1
    return Number(int(whole or 0) + value, "mixed" if whole else "fraction", is_reduced=is_reduced)


def _repeating(text: str) -> Number | None:
    found = _REPEATING.fullmatch(text)
    if not found:
        return None
    whole, fixed, period = found.groups()
    tail = Fraction(int(period), 10 ** len(fixed) * (10 ** len(period) - 1))
    return Number(Fraction(f"0{whole}.{fixed}0") + tail, "repeating")
