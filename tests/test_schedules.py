"""Schedules, as objects and as text."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sb3_ext.schedules import linear, sigmoid
from sb3_ext.settings import cleaned


def parsed(text):
    return cleaned("learning_rate", text)


def logistic(x):
    return 1 / (1 + math.exp(-x))


@pytest.mark.parametrize("elapsed, expected", [(0, 1), (0.25, 0.55), (0.5, 0.1), (1, 0.1)])
def test_linear(elapsed, expected):
    assert parsed("linear(start=1, end=0.1, until=0.5)")(1 - elapsed) == pytest.approx(expected)


def test_other_spellings():
    assert parsed("lin_0.5") == linear(0.5, 0.0)
    assert parsed(" 1e-3\r\n") == 0.001
    assert parsed("linear( start = 1e-3, )") == linear(0.001)


@given(st.floats(0, 1))
def test_the_schedules_of_reinforced_epidemic_control(elapsed):
    elapsed = 1 - (1 - elapsed)
    expert = parsed("sigmoid(start=0.5, midpoint=0.25, steepness=20, until=0.5)")
    assert expert(1 - elapsed) == pytest.approx(0.5 * logistic(10 * (0.5 - 2 * elapsed)) if elapsed < 0.5 else 0)
    distance = parsed("sigmoid(start=0.2, floor=0.1)")
    assert distance(1 - elapsed) == pytest.approx(max(0.1, 0.2 * logistic(10 * (0.5 - elapsed))))


@given(st.floats(0, 1e6), st.floats(0, 1e6), st.floats(0, 2))
def test_repr_is_the_spelling(start, end, until):
    for schedule in (linear(start, end, until), sigmoid(start, end, until=until)):
        assert parsed(repr(schedule)) == schedule


@pytest.mark.parametrize(
    "text",
    [
        "cos_0.1",
        "lin_",
        "linear(1, 0)",
        "linear(begin=1)",
        "linear(start=1, start=2)",
        "linear(start=nan)",
        "linear(start=2*3)",
        "linear(start=1, end=-1)",
        "print(1)",
    ],
)
def test_bad_spellings_name_the_argument(text):
    with pytest.raises(ValueError, match="`learning_rate`"):
        parsed(text)
