"""Copying an environment, so that ``KeepBest`` can evaluate without disturbing the one that the model trains in.

``deepcopy`` can silently give another task, or a copy that still shares state with the original. Both are refused.
"""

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
    originals = [copied for copied in memo.get(id(memo), []) if isinstance(copied, gym.Env | EzPickle)]
    original_ids = {id(original) for original in originals}
    for original in originals:
        name = type(original).__name__
        if _copies_itself(type(original)):
            raise CopyError(f"{name} has its own way of being copied, which may lose changes made since it was built")
        for attribute, value in vars(original).items():
            if any(id(variable) in original_ids for variable in _variables_used_by(value)):
                raise CopyError(f"the function `{attribute}` of {name} would go on using the original")
    return copy


def _copies_itself(cls: type) -> bool:
    """Tell whether a class overrides how it is copied.

    MuJoCo's and Box2D's environments do: their copy is built anew from the constructor's arguments.
    """
    return any(getattr(cls, name, None) is not getattr(object, name, None) for name in _COPYING_METHODS)


def _variables_used_by(value: object) -> list[object]:
    """List a function's closure, globals and defaults. ``deepcopy`` does not copy functions, so a copy shares these."""
    while isinstance(value, partial):
        value = value.func
    if not inspect.isfunction(value):
        return []
    variables = inspect.getclosurevars(value)
    return [*variables.nonlocals.values(), *variables.globals.values(), *(value.__defaults__ or ())]
