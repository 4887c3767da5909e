"""The one way to walk through an environment's wrappers, whether they are SB3's or Gymnasium's, single or vector."""

from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv
from stable_baselines3.common.vec_env import VecEnv

# The attribute that holds the wrapped environment: in SB3's vector wrappers, in `FromVectorEnv`, and in all others.
_INNER_NAMES = ("venv", "vector", "env")


def layers_of(env: gym.Env | VecEnv | VectorEnv | None) -> list[Any]:
    """List ``env`` and every wrapper and environment inside it that lives in this process, from the outside in."""
    layers: list[Any] = [] if env is None else [env]
    for layer in layers:  # The list grows as the loop goes.
        attributes = vars(layer)  # Not `getattr`, which a wrapper may pass on to what it wraps.
        inner = [attributes.get(name) for name in _INNER_NAMES]
        if isinstance(attributes.get("envs"), list | tuple):
            inner += attributes["envs"]  # The single environments of a `DummyVecEnv` or a `SyncVectorEnv`.
        layers += [each for each in inner if isinstance(each, VecEnv | gym.Env | VectorEnv)]
    return layers
