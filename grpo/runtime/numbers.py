"""Writes numbers for people, with rounding that hides no difference."""

from collections.abc import Sequence

_MOST_DIGITS = 12  # what differs past that is the rounding of a sum


def significant(value: float, digits: int) -> str:
    """A number with that many significant digits, or more where the whole part has more."""
    if 10**digits <= abs(value) + 0.5 < 1e15:
        return f"{value:.0f}"
    return f"{value:.{digits}g}"


def told_apart(values: Sequence[float], digits: int = 3) -> list[str]:
    """Numbers with at least `digits` significant digits, and enough for those that differ to read differently."""
    distinct = len({significant(value, _MOST_DIGITS) for value in values})
    while len({significant(value, digits) for value in values}) < distinct:
        digits += 1
    return [significant(value, digits) for value in values]


def decimal_places(value: float, places: int = 3) -> str:
    """A number with that many decimal places, unless they would show a small value as zero or as one digit."""
    if 0 < abs(value) < 10 ** (1 - places):
        return f"{value:.2g}"
    return f"{value:.{places}f}"


def counted(count: int, noun: str) -> str:
    """A count with its noun: "1 prompt", "1,200 prompts"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
