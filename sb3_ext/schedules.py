"""Schedules: values that change over training.

An option that takes a schedule accepts any of these:

- a number, which stays constant;
- a function of the remaining progress, which goes from 1 to 0, as in SB3;
- ``"lin_X"``, as in the RL Zoo, which falls in a straight line from X to 0;
- a ``linear`` or ``sigmoid`` object;
- the call that makes such an object, as text with keywords: ``"linear(start=1, end=0.1, until=0.5)"``.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import TypeAlias

import numpy as np

__all__ = ["ScheduleLike", "linear", "sigmoid"]

Schedule: TypeAlias = float | Callable[[float], float]
ScheduleLike: TypeAlias = Schedule | str


class BuiltInSchedule:
    """Base of the built-in schedules, which are dataclasses of numbers. A file holds their ``repr`` as text."""

    def __post_init__(self) -> None:
        for name, value in self._given_fields().items():
            if not (isinstance(value, Real) and math.isfinite(value)):
                raise ValueError(f"{type(self).__name__}: `{name}` must be a finite number, not {value!r}")
            if name == "until" and value < 0:
                raise ValueError(f"{type(self).__name__}: `until` must not be negative, not {value!r}")

    def __repr__(self) -> str:
        keywords = (f"{name}={float(value)!r}" for name, value in self._given_fields().items())
        return f"{type(self).__name__}({', '.join(keywords)})"

    def _given_fields(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True, repr=False)
class linear(BuiltInSchedule):
    """A schedule that goes from ``start`` to ``end`` in a straight line, and then stays at ``end``.

    :param start: The value when training begins.
    :param end: The final value.
    :param until: The share of training after which ``end`` is reached. With 0.5, that is halfway through.
    """

    start: float
    end: float = 0.0
    until: float = 1.0

    def __call__(self, progress_remaining: float) -> float:
        """Return the value when this share of training remains."""
        elapsed = 1.0 - progress_remaining
        if elapsed >= self.until:
            return self.end
        return self.start + (self.end - self.start) * elapsed / self.until


@dataclass(frozen=True, repr=False)
class sigmoid(BuiltInSchedule):
    """A schedule that goes from near ``start`` to near ``end`` along an S-shaped curve.

    When the share ``t`` of training has elapsed, the value is
    ``end + (start - end) * logistic(steepness * (midpoint - t))``.

    :param start: The value approached long before ``midpoint``.
    :param end: The value approached long after ``midpoint``.
    :param midpoint: The share of training after which the value is halfway between the two.
    :param steepness: How quickly the value changes around ``midpoint``.
    :param until: If given, the share of training after which the value is exactly ``end``.
    :param floor: If given, the value never falls below this.
    """

    start: float
    end: float = 0.0
    midpoint: float = 0.5
    steepness: float = 10.0
    until: float | None = None
    floor: float | None = None

    def __call__(self, progress_remaining: float) -> float:
        """Return the value when this share of training remains."""
        elapsed = 1.0 - progress_remaining
        # The logistic function, written with tanh, which cannot overflow.
        share_of_start = 0.5 + 0.5 * math.tanh(0.5 * self.steepness * (self.midpoint - elapsed))
        if self.until is not None and elapsed >= self.until:
            share_of_start = 0.0
        value = self.end + (self.start - self.end) * share_of_start
        return value if self.floor is None else max(value, self.floor)


class _Table:
    """A schedule that interpolates linearly between points. The user's function is saved as one, since it is code.

    :param progress: Values of the remaining progress, in rising order.
    :param values: The schedule's value at each.
    """

    def __init__(self, progress: np.ndarray, values: np.ndarray):
        self.progress = np.asarray(progress, float)
        self.values = np.asarray(values, float)
        has_points = self.progress.ndim == 1 and self.progress.size > 0 and self.values.shape == self.progress.shape
        if not (has_points and (np.diff(self.progress) > 0).all() and np.isfinite(self.values).all()):
            raise ValueError("that is not the table of a schedule, which has a finite value at each rising progress")

    def __call__(self, progress_remaining: float) -> float:
        return float(np.interp(progress_remaining, self.progress, self.values))

    def __repr__(self) -> str:
        return f"a table of values from {self(1.0):g} to {self(0.0):g}"


_BUILT_IN: dict[str, Callable[..., Schedule]] = {"linear": linear, "sigmoid": sigmoid}


def parse_schedule(text: str) -> Schedule:
    """Read a schedule from text, in one of the forms that the module's docstring lists. No code is evaluated."""
    text = text.strip()
    try:
        if text.startswith("lin_"):
            return linear(float(text.removeprefix("lin_")))
        call = re.fullmatch(r"(?P<name>linear|sigmoid)\s*\((?P<arguments>.*)\)", text, flags=re.DOTALL)
        if call is None:
            return float(text)
        return _BUILT_IN[call["name"]](**_parse_keywords(call["arguments"]))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{text[:200]!r} is not a schedule ({str(error)[:200]}). Write a number, 'lin_0.5', "
            "'linear(start=1, end=0.1, until=0.5)' or 'sigmoid(start=1, end=0, midpoint=0.5, steepness=10)'"
        ) from None


def _parse_keywords(text: str) -> dict[str, float]:
    """Read arguments such as ``start=1, end=0.1``."""
    pairs = [argument.split("=") for argument in text.split(",") if argument.strip()]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError("each argument must be written as name=number")
    keywords = {name.strip(): float(value) for name, value in pairs}
    if len(keywords) < len(pairs):
        raise ValueError("a keyword is given twice")
    return keywords


def schedule_value(schedule: Schedule, progress_remaining: float) -> float:
    """Return a schedule's value when this share of training remains. A number is a constant schedule."""
    return float(schedule(progress_remaining)) if callable(schedule) else schedule
