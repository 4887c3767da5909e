"""Checks that take a value as a user or YAML gives it, and return it clean or say what it must be."""

import difflib
import math
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

from sb3_ext import schedules

# Raises ValueError("must be ...").
Check = Callable[[Any], object]
Keywords = dict[str, Any]  # For a constructor of the user's choice.


def number(
    low: float = -math.inf, high: float = math.inf, *, above: bool = False, finite: bool = True
) -> Callable[[object], float]:
    """A real number in [low, high]; ``above`` leaves ``low`` out."""
    wanted = f"a number in {'(' if above else '['}{low:g}, {high:g}]"

    def check(value: Any) -> float:
        try:
            result = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            result = math.nan
        if not low <= result <= high or (above and result == low) or (finite and math.isinf(result)):
            raise ValueError(f"must be {wanted}")
        return result

    return check


def integer(low: int, high: int = 2**62) -> Callable[[object], int]:
    """A whole number in [low, high], also when written as ``1e5``."""
    wanted = f"a whole number of at least {low}" + (f" and at most {high}" if high < 2**62 else "")

    def check(value: Any) -> int:
        try:
            result = value if isinstance(value, Integral) else float(value)
            if not isinstance(value, bool) and result == int(result) and low <= int(result) <= high:
                return int(result)
        except (TypeError, ValueError, OverflowError):
            pass
        raise ValueError(f"must be {wanted}")

    return check


def flag(value: object) -> bool:
    if isinstance(value, str) and value.strip().lower() in ("true", "false"):
        return value.strip().lower() == "true"
    if isinstance(value, bool | np.bool_ | Integral) and value in (0, 1):
        return bool(value)
    raise ValueError("must be True or False")


def flag_or(check: Check) -> Check:
    def either(value: object) -> object:
        if isinstance(value, bool | np.bool_) or str(value).strip().lower() in ("true", "false"):
            return flag(value)
        try:
            return check(value)
        except ValueError as error:
            raise ValueError(f"{error}, or True or False") from None

    return either


def choice(*allowed: str) -> Callable[[object], str]:
    def check(value: object) -> str:
        if not isinstance(value, str) or value not in allowed:
            raise ValueError(f"must be one of {', '.join(map(repr, allowed))}")
        return str(value)

    return check


def optional(check: Check) -> Check:
    """Also ``None``, which YAML reads as text when it is spelt as in Python."""
    return lambda value: None if value is None or (isinstance(value, str) and value == "None") else check(value)


def schedule(low: float, high: float = math.inf) -> Check:
    in_range = number(low, high)

    def check(value: object) -> schedules.Schedule:
        if isinstance(value, str):
            value = schedules._parse(value)
        if not callable(value):
            return in_range(value)
        # Ours are monotonic, so their ends bound them. A user's function is asked only what SB3 would ask it.
        for progress in (1.0, 0.0) if isinstance(value, schedules._Spelled) else (1.0,):
            in_range(value(progress))
        return value

    return check


def number_or_auto(value: object) -> float | str:
    """SAC's spelling: a number, ``"auto"``, or ``"auto_"`` and a number above 0."""
    try:
        if isinstance(value, str) and value.partition("_")[0] == "auto":
            number(0, above=True)(value.partition("_")[2] if "_" in value else 1)
            return value
        return number()(value)
    except ValueError:
        raise ValueError('must be a number, "auto", or that with a number above 0, as in "auto_0.1"') from None


def one_or_each(check: Check) -> Check:
    return lambda value: [check(item) for item in value] if np.ndim(value) else check(value)


def explorer(value: object) -> object:
    return value() if isinstance(value, type) and hasattr(value, "act") else value


def action_noise(value: object) -> Callable:
    if not callable(value):
        raise ValueError("must be an SB3 ActionNoise (for a number, use `action_noise_std`)")
    return value


def function(value: object) -> Callable:
    if not callable(value):
        raise ValueError("must be a function")
    return value


def dueling(value: object) -> str | None:
    try:
        return "avg" if flag(value) else None
    except ValueError:
        return choice("avg", "max", "naive")(value)


def train_freq(value: object) -> TrainFreq:
    try:
        frequency, unit = value if isinstance(value, tuple | list) else (value, "step")
        return TrainFreq(integer(1)(frequency), TrainFrequencyUnit(unit))
    except ValueError:
        raise ValueError("must be a whole number of at least 1, or (that number, 'step' or 'episode')") from None


def _copy_containers(value: object) -> Any:
    if type(value) is dict:
        return {key: _copy_containers(item) for key, item in value.items()}
    return [_copy_containers(item) for item in value] if type(value) is list else value


def keywords(value: object) -> Keywords:
    """A private copy, since SB3 writes into these dicts and the ones inside them."""
    if value is not None and not isinstance(value, dict):
        raise ValueError("must be a dict")
    return _copy_containers(dict(value or {}))


def steps_or_never(value: object) -> float:
    return value if isinstance(value, Real) and value == math.inf else integer(0)(value)  # type: ignore[return-value]


def checked(name: str, value: object, check: Check) -> Any:
    """The clean form of an argument, or a ``ValueError`` that names it."""
    try:
        return check(value)
    except ValueError as error:
        if str(error).startswith("must "):
            raise ValueError(f"`{name}` {error}, not {value!r:.200}") from None
        raise ValueError(f"`{name}`: {error}") from None


def nearest(word: str, known: Iterable[str]) -> str:
    """`` Did you mean ...?`` for a misspelt word, or nothing."""
    matches = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean `{matches[0]}`?" if matches else ""
