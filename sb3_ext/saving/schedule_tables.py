"""Saving the user's schedule as a table of its values, so that a file needs none of its code.

A schedule is a function of the remaining progress, which falls from 1 to 0 over a run. The table is read by linear
interpolation. It starts as an even grid, gets more points where the function bends or jumps, and also gets a point
for each step that a stopped run has left, so that the run resumes bit for bit.
"""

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

# The names of the settings that may be a schedule.
SETTINGS = {name for name, hint in get_type_hints(Settings).items() if hint in (Schedule, Schedule | None)}

# The intervals of the first grid. A feature of the function that is narrower than one of them can be missed.
_GRID_INTERVALS = 2**11
# Refining stops at this many points (1 MiB), which bounds the work for a function that is nowhere smooth.
_MAX_POINTS = 2**16
# An interval is halved while a straight line misses the value in its middle by this share: five digits are kept.
_RELATIVE_TOLERANCE = 1e-5
# This share of the largest value is tolerated on top of that, so that refining also ends where the function is near 0.
_TOLERANCE_NEAR_ZERO = 1e-9
# Refining stops this close to a progress of 0, where floats get ever denser. `1 - step / total` cannot get closer.
_SMALLEST_PROGRESS = 2**-52
# Every n-th point of the grid is asked a second time, to detect a function that depends on more than the progress.
_RECHECK_STRIDE = 16
# The rest of a run gets a point for each step only if it has at most this many (4 MiB)...
MAX_STEPS = 2**18
# ...and if asking the function for them all would take less than this, so that a save stays quick.
_MAX_SECONDS = 10.0
# How many levels of functions and objects that a schedule refers to are copied before it is asked.
_COPY_DEPTH = 4


def tabulate(function: Callable[[float], float], steps_taken: int, total_steps: int) -> tuple[_Table, bool]:
    """Return a table of a schedule's values, and whether that table can stand for the schedule.

    It can if the function gives finite values that depend only on the progress.

    :param steps_taken: How many environment steps the latest run has taken.
    :param total_steps: The step at which that run was to end.
    """
    with suppress(Exception):
        function = _independent_copy(function)

    def value_at(progress: float) -> float:
        try:
            return float(function(progress))
        except Exception:  # Training may never have asked it for this progress.
            return math.nan

    with globals_kept(), np.errstate(all="ignore"):
        start_time = time.process_time()
        grid = np.linspace(0, 1, _GRID_INTERVALS + 1).tolist()
        points = {progress: value_at(progress) for progress in grid}
        seconds_per_call = (time.process_time() - start_time) / len(grid)

        # Both checks leave out a progress of 0, since the function may divide by it.
        is_repeatable = all(value_at(progress) == points[progress] for progress in grid[:0:-_RECHECK_STRIDE])
        is_finite = all(math.isfinite(points[progress]) for progress in grid[1:])
        is_faithful = is_repeatable and is_finite
        if is_faithful:
            _refine(points, value_at)
            steps_left = total_steps - steps_taken
            if steps_left <= MAX_STEPS and steps_left * seconds_per_call < _MAX_SECONDS:
                for step in range(steps_taken, total_steps):
                    progress = 1.0 - step / total_steps
                    points[progress] = value_at(progress)
    return _as_table(points), is_faithful


def _refine(points: dict[float, float], value_at: Callable[[float], float]) -> None:
    """Add points by bisection wherever a straight line is too far off. A jump ends up between neighbouring floats.

    :param points: The value at each progress, in increasing order of progress.
    """
    largest = max((abs(value) for value in points.values() if math.isfinite(value)), default=0)
    absolute_tolerance = _TOLERANCE_NEAR_ZERO * largest
    intervals = deque(pairwise(points))
    while intervals and len(points) < _MAX_POINTS:
        low, high = intervals.popleft()
        middle = (low + high) / 2
        can_be_halved = low < middle < high and high > _SMALLEST_PROGRESS
        if not can_be_halved:
            continue
        value = value_at(middle)
        interpolated = (points[low] + points[high]) / 2
        if abs(value - interpolated) > _RELATIVE_TOLERANCE * abs(value) + absolute_tolerance:
            points[middle] = value
            intervals.append((low, middle))
            intervals.append((middle, high))


def _as_table(points: dict[float, float]) -> _Table:
    """Make a table of the finite points, leaving out those in the middle of a constant stretch."""
    finite = sorted((progress, value) for progress, value in points.items() if math.isfinite(value))
    progress, values = np.array(finite or [(0, 0)]).T
    inner = values[1:-1]
    is_needed = np.ones(len(values), bool)
    is_needed[1:-1] = (inner != values[:-2]) | (inner != values[2:])
    return _Table(progress[is_needed], values[is_needed])


def _independent_copy(value: Any, depth: int = _COPY_DEPTH) -> Any:
    """Copy a callable together with the variables and containers that it refers to.

    A schedule may keep state, such as a count of its calls. Saving asks it thousands of times, and must not change
    the run that goes on. ``copy.deepcopy`` does not copy functions, and might copy a whole model.
    """
    if type(value) in (list, dict, set, deque):
        return copy.copy(value)
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return copy.deepcopy(value)
    if depth == 0 or not callable(value) or isinstance(value, type):
        return value
    if isinstance(value, FunctionType):
        return _copy_function(value, depth - 1)
    if isinstance(value, MethodType):
        return MethodType(value.__func__, _copy_object(value.__self__, depth - 1))
    return _copy_object(value, depth - 1)


def _copy_function(function: FunctionType, depth: int) -> FunctionType:
    """Rebuild a function on copies of the globals that it uses, of its closure and of its defaults."""
    scope = dict(function.__globals__)
    for name in function.__globals__.keys() & function.__code__.co_names:
        scope[name] = _independent_copy(scope[name], depth)
    closure = tuple(CellType(_independent_copy(cell.cell_contents, depth)) for cell in function.__closure__ or ())
    defaults = tuple(_independent_copy(default, depth) for default in function.__defaults__ or ())
    copied = FunctionType(function.__code__, scope, function.__name__, defaults, closure)
    copied.__kwdefaults__ = function.__kwdefaults__
    return copied


def _copy_object(instance: object, depth: int) -> object:
    """Copy an object, and give the copy its own attributes."""
    copied = copy.copy(instance)
    if copied is not instance and hasattr(copied, "__dict__"):
        vars(copied).update({name: _independent_copy(item, depth) for name, item in vars(copied).items()})
    return copied
