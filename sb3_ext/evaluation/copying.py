"""Copying an environment, where the copy is sure to be the same task."""

import inspect
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.utils import EzPickle
from stable_baselines3.common.vec_env import DummyVecEnv

# A class that has one of these decides for itself what a copy of it holds.
_COPYING_METHODS = ("__deepcopy__", "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")


class CopyError(Exception):
    """An environment has no faithful copy. The message says why."""


def faithful_copy(env: object) -> Any:
    """Return a copy of ``env`` that has all its state and shares none of it, or raise a ``CopyError``."""
    if not isinstance(env, gym.Env | DummyVecEnv):
        raise CopyError(f"a {type(env).__name__} cannot be copied")
    memo: dict[int, Any] = {}
    try:
        copy = deepcopy(env, memo)
    except Exception as error:
        raise CopyError(f"copying it failed with {error!r:.200}") from error

    # `deepcopy` lists every object that it has copied under the id of its memo.
    originals = [each for each in memo.get(id(memo), []) if isinstance(each, gym.Env | EzPickle)]
    for original in originals:
        name = type(original).__name__
        if _copies_itself(type(original)):
            raise CopyError(f"{name} has its own way of being copied, which may lose changes made since it was built")
        for attribute, value in vars(original).items():
            if any(used is each for used in _variables_used_by(value) for each in originals):
                raise CopyError(f"the function `{attribute}` of {name} would go on using the original")
    return copy


def _copies_itself(cls: type) -> bool:
    """MuJoCo's and Box2D's environments do, for example: their copy is built anew from the constructor's arguments."""
    return any(getattr(cls, name, None) is not getattr(object, name, None) for name in _COPYING_METHODS)


def _variables_used_by(value: object) -> list[object]:
    """What a function takes from around it. A copy shares the function, and so all of these."""
    while isinstance(value, partial):
        value = value.func
    if not inspect.isfunction(value):
        return []
    variables = inspect.getclosurevars(value)
    return [*variables.nonlocals.values(), *variables.globals.values(), *(value.__defaults__ or ())]
