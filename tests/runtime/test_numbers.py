import pytest

from grpo.runtime.numbers import decimal_places, told_apart


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1004, 1000], ["1004", "1000"]),
        ([999.7, -12345.6], ["1000", "-12346"]),
        ([1000.4, 1000.1], ["1000.4", "1000.1"]),
        ([0.99996, 1.0], ["0.99996", "1"]),
        ([1 / 3, 0.0, 2e-7], ["0.333", "0", "2e-07"]),
        ([0.1 + 0.2, 0.3], ["0.3", "0.3"]),
    ],
)
def test_values_that_differ_read_differently(values, expected):
    assert told_apart(values) == expected


def test_a_small_value_is_not_written_as_zero():
    assert list(map(decimal_places, [0, 0.5, 1004, -0.00042])) == ["0.000", "0.500", "1004.000", "-0.00042"]
