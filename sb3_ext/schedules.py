"""Values that change over training.

Wherever an option takes a schedule, it takes a number, an SB3 callable of the remaining progress, ``"lin_X"``
(X down to 0), one of the objects here, or that object's call as text: ``"linear(start=1, end=0.1, until=0.5)"``.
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


class _Spelled:
    """A schedule whose ``repr`` is its spelling as text."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not (isinstance(value, Real) and math.isfinite(value)):
                raise ValueError(f"{type(self).__name__}: `{name}` must be a finite number, not {value!r}")
            if name == "until" and value is not None and value < 0:
                raise ValueError(f"{type(self).__name__}: `until` must not be negative, not {value!r}")

    def __repr__(self) -> str:
        keywords = (f"{name}={float(value)!r}" for name, value in vars(self).items() if value is not None)
        return f"{type(self).__name__}({', '.join(keywords)})"


@dataclass(frozen=True, repr=False)
class linear(_Spelled):
    """A straight line from ``start`` to ``end``, then constant.

    :param start: The value when training begins.
    :param end: The value from ``until`` on.
    :param until: The elapsed share of training at which ``end`` is reached.
    """

    start: float
    end: float = 0.0
    until: float = 1.0

    def __call__(self, progress_remaining: float) -> float:
        elapsed = 1.0 - progress_remaining
        if elapsed >= self.until:
            return self.end
        return self.start + (self.end - self.start) * elapsed / self.until


@dataclass(frozen=True, repr=False)
class sigmoid(_Spelled):
    """``end + (start - end) * logistic(steepness * (midpoint - t))`` at the elapsed share of training ``t``.

    :param start: The value approached long before ``midpoint``.
    :param end: The value approached long after it.
    :param midpoint: The elapsed share at which the value is halfway.
    :param steepness: How sharp the change is.
    :param until: From this elapsed share on, the value is exactly ``end``.
    :param floor: The value never falls below this.
    """

    start: float
    end: float = 0.0
    midpoint: float = 0.5
    steepness: float = 10.0
    until: float | None = None
    floor: float | None = None

    def __call__(self, progress_remaining: float) -> float:
        elapsed = 1.0 - progress_remaining
        share = 0.5 + 0.5 * math.tanh(0.5 * self.steepness * (self.midpoint - elapsed))
        if self.until is not None and elapsed >= self.until:
            share = 0.0
        value = self.end + (self.start - self.end) * share
        return value if self.floor is None else max(value, self.floor)


class _Table:
    """What a user's function becomes in a file: its values at rising ``progress``, with straight lines between."""

    def __init__(self, progress: np.ndarray, values: np.ndarray):
        self.progress, self.values = np.asarray(progress, float), np.asarray(values, float)
        is_whole = self.progress.ndim == 1 and self.progress.size and self.values.shape == self.progress.shape
        if not (is_whole and (np.diff(self.progress) > 0).all() and np.isfinite(self.values).all()):
            raise ValueError("that is not the table of a schedule")

    def __call__(self, progress_remaining: float) -> float:
        return float(np.interp(progress_remaining, self.progress, self.values))

    def __repr__(self) -> str:
        return f"a table of values from {self(1.0):g} to {self(0.0):g}"


_SHAPES: dict[str, Callable[..., Schedule]] = {"linear": linear, "sigmoid": sigmoid}


def _parse(text: str) -> Schedule:
    """Read a schedule's spelling. Nothing is evaluated."""
    text = text.strip()
    try:
        if text.startswith("lin_"):
            return linear(float(text.removeprefix("lin_")))
        call = re.fullmatch(r"(linear|sigmoid)\s*\((.*)\)", text, flags=re.DOTALL)
        if call is None:
            return float(text)
        pairs = [item.split("=") for item in call[2].split(",") if item.strip()]
        keywords = {name.strip(): float(value) for name, value in pairs}
        if len(keywords) < len(pairs):
            raise ValueError("a keyword is given twice")
        return _SHAPES[call[1]](**keywords)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{text[:200]!r} is not a schedule ({str(error)[:200]}). Write a number, 'lin_0.5', "
            "'linear(start=1, end=0.1, until=0.5)' or 'sigmoid(start=1, end=0, midpoint=0.5, steepness=10)'"
        ) from None


def _value_at(schedule: Schedule, progress_remaining: float) -> float:
    return float(schedule(progress_remaining)) if callable(schedule) else schedule
