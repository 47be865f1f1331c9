"""The recipes' own prompts, which `data.path` names as `builtin:NAME`."""

import random
from itertools import product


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


BUILT_IN = {"builtin:games": games, "builtin:sums": sums, "builtin:mixed_sums": mixed_sums, "builtin:reviews": reviews}
