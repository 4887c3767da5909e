"""Refusing an environment whose spaces are not the model's, such as one that lacks a wrapper of the training's."""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.envs.flattening import as_plain
from sb3_ext.normalization.gymnasium_wrappers import OBSERVATIONS, Wrappers
from sb3_ext.normalization.statistics import normalization_of

_ADVICE = "Pass the environment with the wrappers that the model was trained under, wrapped in that same order."


def check_spaces(model: object, env: VecEnv) -> None:
    """Raise a ``ValueError`` unless ``model`` observes and acts in the spaces of ``env``."""
    check_action_space(model, env)
    observations = getattr(model, "observation_space", None)
    if observations is not None and not _observes(model, env, observations, env.observation_space):
        raise ValueError(
            f"The model's observation space is {observations}, and the environment's {env.observation_space}. {_ADVICE}"
        )


def check_action_space(model: object, env: VecEnv) -> None:
    """Raise a ``ValueError`` if ``model`` has an action space, and it is not that of ``env``."""
    actions = getattr(model, "action_space", None)
    if isinstance(actions, spaces.Space) and not _are_equal(actions, env.action_space):
        raise ValueError(f"The model's action space is {actions}, and the environment's {env.action_space}. {_ADVICE}")


def _observes(model: object, env: VecEnv, own: spaces.Space, offered: spaces.Space) -> bool:
    if isinstance(own, spaces.Dict) and isinstance(offered, spaces.Dict):
        return own.keys() == offered.keys() and all(_observes(model, env, own[key], offered[key]) for key in own)
    if _are_equal(own, offered):
        return True
    if not (isinstance(own, spaces.Box) and own.shape == offered.shape):
        return False
    if getattr(getattr(model, "_trainer", None), "is_space_inferred", False):  # Logs tell only the shape.
        return True
    # A wrapper that normalises may change the bounds, and it is enough that either the model or `env` has one.
    is_normalized = normalization_of(model).state() is not None or bool(Wrappers(env, OBSERVATIONS))
    return is_normalized and (_loses_bounds(own) or _loses_bounds(offered))


def _loses_bounds(space: spaces.Space) -> bool:
    """``NormalizeObservation`` makes any space unbounded, and ``VecNormalize`` gives an image other bounds."""
    if not isinstance(space, spaces.Box):
        return False
    return is_image_space(space) or not (space.bounded_below.any() or space.bounded_above.any())


def _are_equal(first: spaces.Space, second: spaces.Space) -> bool:
    """Compare what two spaces hold. Their dtypes may differ, as they do between versions of one environment."""
    first = _plain(first)
    second = _plain(second)
    if first.shape != second.shape or type(first) is not type(second):
        return False
    if isinstance(first, spaces.Box) and isinstance(second, spaces.Box):
        return _are_close(first.low, second.low) and _are_close(first.high, second.high)
    if isinstance(first, spaces.Discrete) and isinstance(second, spaces.Discrete):
        return first.n == second.n and first.start == second.start
    if isinstance(first, spaces.MultiDiscrete) and isinstance(second, spaces.MultiDiscrete):
        return np.array_equal(first.nvec, second.nvec) and np.array_equal(first.start, second.start)
    return isinstance(first, spaces.MultiBinary) or first == second


def _are_close(first: np.ndarray, second: np.ndarray) -> bool:
    # Some environments write the largest float32 for no bound, and their later versions infinity.
    largest = float(np.finfo(np.float32).max)
    first = np.clip(first.astype(np.float64), -largest, largest)
    second = np.clip(second.astype(np.float64), -largest, largest)
    return np.allclose(first, second, rtol=1e-5, atol=0)


def _plain(space: spaces.Space) -> spaces.Space:
    """A saved model has Gymnasium's own class where the environment has a subclass."""
    plain = as_plain(space)
    return space if plain is None else plain
