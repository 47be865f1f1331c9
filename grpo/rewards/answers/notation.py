"""Brings LaTeX, Markdown and Unicode maths to one notation, and takes formulas apart. Nothing here evaluates."""

import re
import unicodedata
from itertools import accumulate

FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|csc)h?|sec(?=\s?[(\\])|log|ln|exp|sqrt|gcd|lcm|pi"
GROUPED_DIGITS = r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)"

_CHANGE_OF_DEPTH = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}
_SYMBOLS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{EM DASH}": " -- ",
        "\N{MULTIPLICATION SIGN}": "*",
        "\N{MIDDLE DOT}": "*",
        "\N{DOT OPERATOR}": "*",
        "\N{DIVISION SIGN}": "/",
        "\N{FRACTION SLASH}": "/",
        "\N{RIGHT SINGLE QUOTATION MARK}": "'",
        "\N{IDEOGRAPHIC FULL STOP}": ". ",
        "\N{UNION}": r"\cup ",
        "±": r"\pm ",
        "√": r"\sqrt ",
        **{letter: rf"\{unicodedata.name(letter).split()[-1].lower()} " for letter in "αβγδθμπρστφω"},
        "∞": r"\infty ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≠": r"\ne ",
        "≈": r"\approx ",
        "∈": r"\in ",
        "∅": r"\emptyset ",
        **dict.fromkeys('€£¥₹`"“”', ""),
    }
)
_ARGUMENT = r"\s?(\{(?:[^{}]|\{[^{}]{0,99}\}){0,200}\}|\\[a-zA-Z]+|\w)"
_STYLE = r"text(?:bf|it|rm|normal|sf|tt)?|mbox|math(?:rm|bf|it|sf)|operatorname|boldsymbol|bm|underline"
_TEXT = re.compile(rf"\\(?:{_STYLE}|(?:text)?color\{{\w+\}})\s?\{{([^{{}}]*)\}}")
_TABLE_ROW = re.compile(r"(?m)^\|(?=.*(?<![\\a-zA-Z])[a-zA-Z]{4}).*\|$")
# Applied in order, each to what those before it left.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"<<[^<>\n]{0,200}>>", ""),  # GSM8K's calculator notes
        # Markup, delimiters and spacing.
        (r"</?[a-zA-Z_]{3,30}>|</[a-z]{1,2}>|<[biu]>|<\|\w{1,30}\|>|\[/?[A-Z_]{3,30}\]", "\n"),
        (r"[-=]>", r" \\implies "),
        (r"\\boxed (?=\w)|\\color\{\w+\}", " "),
        (r"(?<=\\\\)\[\d+(?:pt|mm|ex|em)\]", ""),
        (r"(?<=\d)(?:,\\!\s?|\{,\}|\\,|\\ )(?=\d{3}(?!\d))", ""),
        (r"(?<!\\)\\[\[\]]|\$\$", "\n"),
        (r"\\?\$|(?<!\\)\\[()!]|\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![a-zA-Z])\.?", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad|~|[^\S\n]+", " "),
        (r"\\(?:begin|end)\{(?:align|equation|gather)(?:ed)?\*?\}", "\n"),
        (r"&(?= ?=)", ""),
        (r" {2,}", " "),
        # Markdown.
        (r"(?m)^ ?(?:[*•] |- (?=[a-zA-Z*]{2}))|(?<=\n) ?- (?=[\d.,]+ [a-z]{3})", ""),  # bullets, and no minus signs
        (r"(?<=[\w)])\*\*(?=[\d(])|(?<=[\d)]) \*\* (?=[\d(])", "^"),
        (r"\*{2,}|__", ""),
        (r"(?<![^\s:])[*_](\w[\w.,/ ]{0,40}?)(?<! )[*_](?![\w(])", r"\1"),
        # Arithmetic, in LaTeX and in words.
        (r"\\[dtc](frac|binom)", r"\\\1"),
        (r"\{([^{}]{1,40}?) ?\\over(?![a-z]) ?([^{}]{1,40})\}", r"{\\frac{\1}{\2}}"),
        (r"(?<=\d)\^\{ ?(st|nd|rd|th) ?\}", r"\1"),
        (r" ?\\(?:times|cdot|ast)(?![a-zA-Z]) ?", " * "),
        (r"\\div(?![a-zA-Z])", "/"),
        (r"(?<=\d) (?:x|times|multiplied by) (?=\d)", " * "),
        (r"(?<=\d) (?:divided by|over) (?=\d)", " / "),
        (r"(?<=\d) plus (?=\d)", " + "),
        (r"(?<=\d) minus (?=\d)", " - "),
        (r"(?i)\b(?:negative|minus) (?=\d)", "-"),
        (r"\bsquare root of (?=\d)", r"\\sqrt "),
        (r"(?<=\d) to the power(?: of)? (?=\d)", "^"),
        (r"(?<=\d) squared\b", "^2"),
        (r"(?<=\d) cubed\b", "^3"),
        # Relations and sets.
        (r"\\leq(?:slant)?|<=", r"\\le "),
        (r"\\geq(?:slant)?|>=", r"\\ge "),
        (r"\\neq|(?<= )!=", r"\\ne "),
        (r"\\equiv", "="),
        (r"\\lt\b", "<"),
        (r"\\gt\b", ">"),
        (r"\\varnothing|\\\{ ?\\\}", r"\\emptyset"),
        (r"\\\{ ?[a-z] ?(?:\\in \\mathbb\{R\} ?)?(?:\\mid|[|:])([^\n]{1,200}?)\\\}", r"\1"),
        (r"\\mathbb(?:\{R\}| R)(?! ?\^)", r"(-\\infty, \\infty)"),
        (r"(?<=[)\]]) ?U ?(?=[(\[])", r" \\cup "),
        (r"\\langle", "("),
        (r"\\rangle", ")"),
        # Units, constants, functions and their arguments.
        (r"\\%| ?\bper ?cent\b", "%"),
        (r"\^ ?\\circ|\^ ?\{\\circ\}|\\degree", "°"),
        (r"(?<![\\a-zA-Z])(?:infinity|inf)\b", r"\\infty"),
        (rf"(?<![\\a-zA-Z])({FUNCTIONS})(?=[\d(]| ?\\| [\dx]\b)|(?<![\\a-zA-Z])(pi)\b", r"\\\1\2"),
        (r"(\\sqrt|\^) ?\(([^()]{1,99})\)", r"\1{\2}"),
        (r"(\\sqrt|\^|\\log_) ?(-?\d+(?:\.\d+)?)", r"\1{\2}"),
        (r" {2,}", " "),
    ]
]


def plain(text: str) -> str:
    """`text` without delimiters, emphasis, spacing commands and currency signs, and with one name for each operator."""
    text = re.sub("⁻?[⁰¹²³⁴-⁹]+", r"^{\g<0>}", text)
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)
    text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    text = _TABLE_ROW.sub(lambda row: row[0].replace("|", ". "), text)
    for _ in range(2):  # \textbf{\text{...}}
        text = _TEXT.sub(r" \1 ", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return re.sub(rf"\\frac{_ARGUMENT}{_ARGUMENT}", _braced_fraction, text).strip()


def _braced_fraction(fraction: re.Match[str]) -> str:
    return r"\frac" + "".join(part if part.startswith("{") else f"{{{part}}}" for part in fraction.groups())


def compact(formula: str) -> str:
    """`formula` without the spaces that mean nothing. One between digits stays, since `12 34` is not 1234."""
    return re.sub(r"(?<!\d)\s|\s(?!\d)", "", formula)


def split(formula: str, separator: str) -> list[str]:
    """The parts between the matches of the pattern `separator` that are outside all brackets."""
    parts = []
    start = 0
    depth = 0
    tokens = rf"{GROUPED_DIGITS}|(?P<opening>[(\[{{]|\\begin)|(?P<closing>[)\]}}]|\\end)|(?P<separator>{separator})"
    for token in re.finditer(tokens, formula):
        if token.lastgroup == "opening":
            depth += 1
        elif token.lastgroup == "closing":
            depth -= 1
        elif token.lastgroup == "separator" and depth == 0:
            parts.append(formula[start : token.start()].strip())
            start = token.end()
    return [*parts, formula[start:].strip()]


def unwrapped(formula: str) -> tuple[str, str]:
    """The pair of brackets around the whole formula, such as `(]` or none, and what is within them."""
    wrapped = re.fullmatch(r"\\?([(\[{])(.*?)\\?([)\]}])", formula, re.DOTALL)
    if not wrapped:
        return "", formula
    opening, inner, closing = wrapped.groups()
    if min(bracket_depths(inner)) < 0:  # as in (a + b)(c + d)
        return "", formula
    return opening + closing, inner.strip()


def bracket_depths(formula: str) -> list[int]:
    """How many brackets are open at the start, and after each character."""
    steps = (_CHANGE_OF_DEPTH.get(character, 0) for character in formula)
    return list(accumulate(steps, initial=0))
