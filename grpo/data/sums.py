"""The quickstart's problems."""

from itertools import product


def sums() -> list[dict[str, str]]:
    return [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in product(range(50), repeat=2)]
