"""Validating arguments.

A *check* takes a value as a user or a YAML file gives it, and returns it in its clean form, such as ``100000`` for
``"1e5"``. For a wrong value it raises a ``ValueError`` that starts with "must", which ``checked`` completes::

    checked("gamma", 2, number(0, 1))  # ValueError: `gamma` must be a number in [0, 1], not 2

Some functions here are checks, and others make one from their arguments.
"""

import difflib
import math
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

from sb3_ext import schedules

Check = Callable[[Any], object]
# Keyword arguments, such as those for a constructor of the user's choice.
Keywords = dict[str, Any]

# The default upper bound of a whole number. It leaves room to add to the number in 64 bits.
_LARGEST_INTEGER = 2**62


def checked(name: str, value: object, check: Check) -> Any:
    """Return the clean form of the argument ``name``, or raise a ``ValueError`` that names it."""
    try:
        return check(value)
    except ValueError as error:
        if str(error).startswith("must "):
            raise ValueError(f"`{name}` {error}, not {value!r:.200}") from None
        raise ValueError(f"`{name}`: {error}") from None


def nearest(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" to append to a message about a misspelt word, or "" if no known word is close."""
    matches = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean `{matches[0]}`?" if matches else ""


# ---- Functions that make a check


def number(
    low: float = -math.inf, high: float = math.inf, *, above: bool = False, finite: bool = True
) -> Callable[[object], float]:
    """Make a check for a real number in [low, high]. It accepts text, and refuses NaN and booleans.

    :param above: Refuse ``low`` itself.
    :param finite: Refuse infinity, even where it is a bound.
    """
    bracket = "(" if above else "["
    message = f"must be a number in {bracket}{low:g}, {high:g}]"

    def check(value: Any) -> float:
        try:
            result = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            result = math.nan
        is_in_range = low < result <= high if above else low <= result <= high  # False for NaN.
        if not is_in_range or (finite and math.isinf(result)):
            raise ValueError(message)
        return result

    return check


def integer(low: int, high: int = _LARGEST_INTEGER) -> Callable[[object], int]:
    """Make a check for a whole number in [low, high], which may be written as ``1e5``."""
    message = f"must be a whole number of at least {low}"
    if high < _LARGEST_INTEGER:
        message += f" and at most {high}"

    def check(value: Any) -> int:
        try:
            result = value if isinstance(value, Integral) else float(value)  # A float would round a large integer.
            whole = int(result)
        except (TypeError, ValueError, OverflowError):
            raise ValueError(message) from None
        if isinstance(value, bool) or result != whole or not low <= whole <= high:
            raise ValueError(message)
        return whole

    return check


def choice(*allowed: str) -> Callable[[object], str]:
    """Make a check for one of some strings."""

    def check(value: object) -> str:
        if not isinstance(value, str) or value not in allowed:
            raise ValueError(f"must be one of {', '.join(map(repr, allowed))}")
        return str(value)

    return check


def schedule(low: float, high: float = math.inf) -> Check:
    """Make a check for a number, a function of the remaining progress, or a schedule as text, within [low, high]."""
    in_range = number(low, high)

    def check(value: object) -> schedules.Schedule:
        if isinstance(value, str):
            value = schedules.parse_schedule(value)
        if not callable(value):
            return in_range(value)
        # The user's function is asked only for its first value, as SB3 would ask it.
        in_range(value(1.0))
        # The built-in schedules are monotonic, so their ends bound them.
        if isinstance(value, schedules.BuiltInSchedule):
            in_range(value(0.0))
        return value

    return check


def optional(check: Check) -> Check:
    """Extend a check to accept ``None``, and the text ``"None"``, which is how YAML reads Python's spelling."""

    def check_optional(value: object) -> object:
        if value is None or (isinstance(value, str) and value == "None"):
            return None
        return check(value)

    return check_optional


def flag_or(check: Check) -> Check:
    """Extend a check to accept True and False. The numbers 0 and 1 still go to ``check``."""

    def check_either(value: object) -> object:
        if isinstance(value, bool | np.bool_) or str(value).strip().lower() in ("true", "false"):
            return flag(value)
        try:
            return check(value)
        except ValueError as error:
            raise ValueError(f"{error}, or True or False") from None

    return check_either


def one_or_each(check: Check) -> Check:
    """Extend a check to accept a sequence of such values, which it returns as a list."""

    def check_each(value: Any) -> object:
        if np.ndim(value) == 0:
            return check(value)
        return [check(item) for item in value]

    return check_each


# ---- Checks


def flag(value: object) -> bool:
    """Accept True or False, also as 1 or 0 or as text."""
    if isinstance(value, str) and value.strip().lower() in ("true", "false"):
        return value.strip().lower() == "true"
    if isinstance(value, bool | np.bool_ | Integral) and value in (0, 1):
        return bool(value)
    raise ValueError("must be True or False")


def number_or_auto(value: object) -> float | str:
    """Accept what SAC's ``ent_coef`` takes: a number, ``"auto"``, or ``"auto_"`` and a first value above 0."""
    try:
        if isinstance(value, str) and value == "auto":
            return value
        if isinstance(value, str) and value.startswith("auto_"):
            number(0, above=True)(value.removeprefix("auto_"))
            return value
        return number()(value)
    except ValueError:
        raise ValueError('must be a number, "auto", or that with a number above 0, as in "auto_0.1"') from None


def steps_or_never(value: object) -> float:
    """Accept a number of steps, or infinity for never."""
    if isinstance(value, Real) and value == math.inf:
        return value  # type: ignore[return-value]
    return integer(0)(value)


def train_freq(value: object) -> TrainFreq:
    """Accept SB3's forms of ``train_freq``: a number of steps, or a pair of a number and a unit."""
    try:
        frequency, unit = value if isinstance(value, tuple | list) else (value, "step")
        return TrainFreq(integer(1)(frequency), TrainFrequencyUnit(unit))
    except ValueError:
        raise ValueError("must be a whole number of at least 1, or (that number, 'step' or 'episode')") from None


def dueling(value: object) -> str | None:
    """Return the way to join a dueling network's two streams. True stands for ``"avg"``, and False gives None."""
    try:
        return "avg" if flag(value) else None
    except ValueError:
        return choice("avg", "max", "naive")(value)


def explorer(value: object) -> object:
    """Make an explorer from an explorer's class. Anything else is returned as it is."""
    if isinstance(value, type) and hasattr(value, "act"):
        return value()
    return value


def action_noise(value: object) -> Callable:
    """Accept anything that can be called, as SB3's ``ActionNoise`` can."""
    if not callable(value):
        raise ValueError("must be an SB3 ActionNoise (for a number, use `action_noise_std`)")
    return value


def function(value: object) -> Callable:
    """Accept anything that can be called."""
    if not callable(value):
        raise ValueError("must be a function")
    return value


def keywords(value: object) -> Keywords:
    """Accept a dict or None, and return a copy, since SB3 writes into such dicts and into those inside them."""
    if value is not None and not isinstance(value, dict):
        raise ValueError("must be a dict")
    return _copy_containers(dict(value or {}))


def _copy_containers(value: object) -> Any:
    """Copy dicts and lists at every depth, and share all else."""
    if type(value) is dict:
        return {key: _copy_containers(item) for key, item in value.items()}
    if type(value) is list:
        return [_copy_containers(item) for item in value]
    return value
