"""A user's schedule as a table of its values, so that a file needs none of its code."""

import copy
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from types import CellType, FunctionType, MethodType
from typing import Any, get_type_hints

import numpy as np

from sb3_ext.schedules import Schedule, _Table
from sb3_ext.settings import Settings
from sb3_ext.utils.global_generators import globals_kept

SETTINGS = {name for name, hint in get_type_hints(Settings).items() if hint in (Schedule, Schedule | None)}
_INTERVALS, _MAX_POINTS = 2**11, 2**16
# An interval is halved while a straight line is off by this share of the value there, or that of the largest value.
_TOLERANCE, _TOLERANCE_NEAR_ZERO = 1e-5, 1e-9
# The rest of a stopped run gets a value for each step, within these limits, and then resumes bit for bit.
MAX_STEPS, _MAX_SECONDS = 2**18, 10.0


def _detached(value: Any, depth: int = 4) -> Any:
    """A twin with its own variables and containers, so that asking it does not move a function that keeps count."""
    if type(value) in (list, dict, set, deque) or isinstance(value, np.random.Generator | np.random.RandomState):
        return copy.copy(value) if hasattr(value, "__len__") else copy.deepcopy(value)
    if not depth or not callable(value) or isinstance(value, type):
        return value
    if isinstance(value, FunctionType):
        names = value.__globals__.keys() & value.__code__.co_names
        scope = value.__globals__ | {name: _detached(value.__globals__[name], depth - 1) for name in names}
        cells = tuple(CellType(_detached(cell.cell_contents, depth - 1)) for cell in value.__closure__ or ())
        defaults = tuple(_detached(default, depth - 1) for default in value.__defaults__ or ())
        function = FunctionType(value.__code__, scope, value.__name__, defaults, cells)
        function.__kwdefaults__ = value.__kwdefaults__
        return function
    owner = value.__self__ if isinstance(value, MethodType) else value
    twin = copy.copy(owner)
    if twin is not owner and hasattr(twin, "__dict__"):
        vars(twin).update({name: _detached(item, depth - 1) for name, item in vars(twin).items()})
    return MethodType(value.__func__, twin) if isinstance(value, MethodType) else twin


def _refine(points: dict[float, float], value_at: Callable[[float], float]) -> None:
    """Add points where straight lines would not do. A jump ends up between two neighbouring floats."""
    floor = _TOLERANCE_NEAR_ZERO * max((abs(value) for value in points.values() if math.isfinite(value)), default=0)
    intervals = deque(pairwise(points))
    while intervals and len(points) < _MAX_POINTS:
        low, high = intervals.popleft()
        if low < (middle := (low + high) / 2) < high and high > 2**-52:
            value = value_at(middle)
            if abs(value - (points[low] + points[high]) / 2) > _TOLERANCE * abs(value) + floor:
                points[middle] = value
                intervals += (low, middle), (middle, high)


def tabulate(function: Callable[[float], float], steps_taken: int, total_steps: int) -> tuple[_Table, bool]:
    """The table, and whether it can stand for the function: that has values, which depend only on the progress."""
    with suppress(Exception):
        function = _detached(function)

    def value_at(progress: float) -> float:
        try:
            return float(function(progress))
        except Exception:  # It may never have been asked this.
            return math.nan

    with globals_kept(), np.errstate(all="ignore"):
        start, grid = time.process_time(), np.linspace(0, 1, _INTERVALS + 1).tolist()
        points = {progress: value_at(progress) for progress in grid}
        seconds_each = (time.process_time() - start) / len(grid)
        is_faithful = all(value_at(progress) == points[progress] for progress in grid[:0:-16])
        is_faithful &= all(math.isfinite(points[progress]) for progress in grid[1:])  # At 0, it may divide by it.
        if is_faithful:
            _refine(points, value_at)
        steps_left = total_steps - steps_taken
        if is_faithful and steps_left <= MAX_STEPS and steps_left * seconds_each < _MAX_SECONDS:
            to_come = (1.0 - step / total_steps for step in range(steps_taken, total_steps))
            points |= {progress: value_at(progress) for progress in to_come}
    progress, values = np.array(sorted(pair for pair in points.items() if math.isfinite(pair[1])) or [(0, 0)]).T
    is_needed = np.ones(len(values), bool)
    is_needed[1:-1] = (values[1:-1] != values[:-2]) | (values[1:-1] != values[2:])
    return _Table(progress[is_needed], values[is_needed]), is_faithful
