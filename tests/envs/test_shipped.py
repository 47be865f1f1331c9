import re
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo.envs import Doors, calculator


@given(*[st.integers(-(10**6), 10**6)] * 2, st.integers(1, 10**6))
def test_the_calculator_against_fractions(a, b, c):
    assert float(calculator(f"({a} - {b}) * 0.1 / {c}")) == pytest.approx(float(Fraction(a - b, 10 * c)), rel=1e-14)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("0.1 + 0.2", "0.3"),
        ("1/3*3", "1"),
        ("-7 % 3", "2"),
        ("2^10 % 1000", "24"),
        ("-2**2", "-4"),
        ("50 * 20", "1000"),
    ],
)
def test_the_calculator_writes_numbers_as_people_do(text, value):
    assert calculator(text) == value


@pytest.mark.parametrize(
    "text", ["9^9^9^9", "1/0", "abs(1)", "'a' * 3", "True + 1", "2 +", "-" * 999 + "(", "1+" * 600 + "1"]
)
def test_the_calculator_refuses_all_else(text):
    with pytest.raises(ValueError, match=r"expression|undefined"):
        calculator(text)


def test_doors_is_won_by_reading_and_repeats_by_seed():
    game = Doors()
    assert game.reset(seed=1) == Doors("", 1).reset() != game.reset(seed=2)
    room, results = game.reset(seed=1, rooms=3), []
    assert game.step("Hm.") == ("Name one of the two colours.", 0, False, {})
    for _ in range(3):
        room, *result, _ = game.step(re.search(r"(\w+) door is safe", room)[1].upper())
        results.append(result)
    assert results == [[0, False], [0, False], [1, True]]
    deadly = re.search(r"(\w+) door hides", room := game.reset(seed=1))[1]
    assert game.step(f"{deadly}, not one of: {room}")[1:3] == (0, True)
