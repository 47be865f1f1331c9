"""The recipes' own prompts, which `data.path` names as `builtin:NAME`."""

from itertools import product


def sums() -> list[dict[str, str]]:
    return [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in product(range(50), repeat=2)]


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
    """For an environment that sets the scene itself. Held-out rows then have seeds that training never meets."""
    return [{"prompt": "Let's play a game. Answer briefly.", "seed": str(seed)} for seed in range(10_000)]


BUILT_IN = {"builtin:games": games, "builtin:sums": sums, "builtin:reviews": reviews}
