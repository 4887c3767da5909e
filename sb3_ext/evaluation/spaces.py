"""Checking that an environment has a model's spaces. A mismatch usually means that a wrapper is missing."""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.envs.action_structure import STRUCTURED_SPACES, check_same_order
from sb3_ext.envs.flattening import as_plain, parts_of
from sb3_ext.normalization.gymnasium_wrappers import OBSERVATIONS, Wrappers
from sb3_ext.normalization.statistics import normalization_of

_ADVICE = "Pass the environment with the wrappers that the model was trained under, wrapped in that same order."


def check_spaces(model: object, env: VecEnv) -> None:
    """Raise a ``ValueError`` unless ``model`` observes and acts in the spaces of ``env``."""
    check_action_space(model, env)
    observations = getattr(model, "observation_space", None)
    if observations is not None and not _can_observe(model, env, observations, env.observation_space):
        raise ValueError(
            f"The model's observation space is {observations}, and the environment's {env.observation_space}. {_ADVICE}"
        )


def check_action_space(model: object, env: VecEnv) -> None:
    """Raise a ``ValueError`` if ``model`` has an action space, and it is not that of ``env``."""
    actions = getattr(model, "action_space", None)
    if isinstance(actions, spaces.Space) and not _are_equal(actions, env.action_space):
        raise ValueError(f"The model's action space is {actions}, and the environment's {env.action_space}. {_ADVICE}")
    check_same_order(actions, env.action_space)


def _can_observe(model: object, env: VecEnv, own: spaces.Space, offered: spaces.Space) -> bool:
    """Tell whether a model whose observation space is ``own`` can take observations from ``offered``."""
    if isinstance(own, spaces.Dict) and isinstance(offered, spaces.Dict):
        return own.keys() == offered.keys() and all(_can_observe(model, env, own[key], offered[key]) for key in own)
    if _are_equal(own, offered):
        return True
    if not (isinstance(own, spaces.Box) and own.shape == offered.shape):
        return False
    if getattr(getattr(model, "_trainer", None), "is_space_inferred", False):  # Logs tell only the shape.
        return True
    # A wrapper that normalises may change the bounds, and it is enough that either the model or `env` has one.
    is_normalized = normalization_of(model).state() is not None or bool(Wrappers(env, OBSERVATIONS))
    return is_normalized and (_may_differ_by_normalization(own) or _may_differ_by_normalization(offered))


def _may_differ_by_normalization(space: spaces.Space) -> bool:
    """Tell whether normalisation can explain why this space's bounds differ from another's.

    ``NormalizeObservation`` makes any space unbounded, and ``VecNormalize`` gives an image other bounds.
    """
    if not isinstance(space, spaces.Box):
        return False
    return is_image_space(space) or not (space.bounded_below.any() or space.bounded_above.any())


def _are_equal(first: spaces.Space, second: spaces.Space) -> bool:
    """Compare what two spaces hold. Their dtypes may differ, as they do between versions of one environment."""
    if isinstance(first, STRUCTURED_SPACES) and isinstance(second, STRUCTURED_SPACES):
        first_parts = dict(parts_of(first))
        second_parts = dict(parts_of(second))
        have_same_keys = first_parts.keys() == second_parts.keys()
        return have_same_keys and all(_are_equal(part, second_parts[key]) for key, part in first_parts.items())
    first = _without_subclass(first)
    second = _without_subclass(second)
    if first.shape != second.shape or type(first) is not type(second):
        return False
    if isinstance(first, spaces.Box) and isinstance(second, spaces.Box):
        return _are_same_bounds(first.low, second.low) and _are_same_bounds(first.high, second.high)
    if isinstance(first, spaces.Discrete) and isinstance(second, spaces.Discrete):
        return first.n == second.n and first.start == second.start
    if isinstance(first, spaces.MultiDiscrete) and isinstance(second, spaces.MultiDiscrete):
        return np.array_equal(first.nvec, second.nvec) and np.array_equal(first.start, second.start)
    return isinstance(first, spaces.MultiBinary) or first == second


def _are_same_bounds(first: np.ndarray, second: np.ndarray) -> bool:
    # Some environments write the largest float32 for no bound, and their later versions infinity.
    largest = float(np.finfo(np.float32).max)
    first = np.clip(first.astype(np.float64), -largest, largest)
    second = np.clip(second.astype(np.float64), -largest, largest)
    return np.allclose(first, second, rtol=1e-5, atol=0)


def _without_subclass(space: spaces.Space) -> spaces.Space:
    """Convert a subclass of a Gymnasium space to Gymnasium's own class, which is what a saved model has."""
    plain = as_plain(space)
    return space if plain is None else plain
