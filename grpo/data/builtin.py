"""The recipes' own prompts, which `data.path` names as `builtin:NAME`."""

import random
from collections.abc import Callable
from io import BytesIO
from itertools import product
from typing import Any

from PIL import Image, ImageDraw

from grpo.data.rows import empty_prompt

BLANK = "builtin:blank"

_PAGE = 256  # the side of a picture, in pixels
_CELLS = 3  # along each side of it. A circle stays within its cell, so that no two touch.
_COLOURS = ("red", "green", "blue", "orange", "purple", "black")


def sums() -> list[dict[str, str]]:
    """Every sum of two numbers below 50."""
    return [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in product(range(50), repeat=2)]


def mixed_sums() -> list[dict[str, str]]:
    """400 sums for each number of digits from 2 to 7, all different."""
    rows = []
    generator = random.Random(0)
    for digits in range(2, 8):
        lowest = 10 ** (digits - 1)
        count = 9 * lowest  # of the numbers with so many digits
        for pair in generator.sample(range(count**2), 400):
            a = lowest + pair // count
            b = lowest + pair % count
            rows.append({"prompt": f"What is {a} + {b}?", "answer": str(a + b), "digits": str(digits)})
    return rows


def reviews() -> list[dict[str, str]]:
    """Openings of film reviews that take no side."""
    leads = ("", "Honestly, ", "In the end, ", "To me, ", "As for this film, ", "I saw it last night, and ", "Well, ")
    subjects = [
        "acting",
        "cast",
        "dialogue",
        "director",
        "ending",
        "film",
        "hero",
        "movie",
        "music",
        "plot",
        "script",
        "sequel",
        "story",
        "villain",
    ]
    verbs = ("is", "was", "seemed", "felt", "turned out to be", "struck me as")
    openings = (f"{lead}the {subject} {verb}" for lead, subject, verb in product(leads, subjects, verbs))
    return [{"prompt": opening[0].upper() + opening[1:]} for opening in openings]


def games() -> list[dict[str, str]]:
    """One prompt with many seeds, for an environment that sets the scene itself.

    Held-out rows then have seeds that training never meets.
    """
    return [{"prompt": "Let's play a game. Answer briefly.", "seed": str(seed)} for seed in range(10_000)]


def blank() -> list[dict[str, Any]]:
    """Rows whose prompt is an empty message, for an environment whose `reset` gives the whole task."""
    return [{"prompt": empty_prompt()} for _ in range(256)]


def circles() -> list[dict[str, Any]]:
    """Pictures of one to six circles, 100 of each. Only the picture tells the answer: a blind guess is right 1 in 6."""
    generator = random.Random(0)
    question = "How many circles are there? Answer with a number."
    counts = [1, 2, 3, 4, 5, 6] * 100
    return [{"prompt": question, "image": _draw_circles(count, generator), "answer": str(count)} for count in counts]


def _draw_circles(count: int, generator: random.Random) -> bytes:
    """A PNG file."""
    page = Image.new("RGB", (_PAGE, _PAGE), "white")
    pen = ImageDraw.Draw(page)
    colour = generator.choice(_COLOURS)
    side = _PAGE // _CELLS
    for cell in generator.sample(range(_CELLS**2), count):
        row, column = divmod(cell, _CELLS)
        x = (column + 0.5) * side + generator.randint(-6, 6)
        y = (row + 0.5) * side + generator.randint(-6, 6)
        pen.circle((x, y), radius=generator.randint(22, 32), fill=colour)
    file = BytesIO()
    page.save(file, "PNG", compress_level=1)
    return file.getvalue()


BUILT_IN: dict[str, Callable[[], list[dict[str, Any]]]] = {
    BLANK: blank,
    "builtin:circles": circles,
    "builtin:games": games,
    "builtin:sums": sums,
    "builtin:mixed_sums": mixed_sums,
    "builtin:reviews": reviews,
}
