"""Checking, querying and seeding an environment that may implement only part of SB3's ``VecEnv``, as SuperSuit's do.

Where the outermost wrapper lacks a method, the functions here try each layer inside it in turn.
"""

import gymnasium as gym
from gymnasium.vector import VectorEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.envs.layers import layers_of

# What a vector environment raises for a method that it leaves out.
NOT_IMPLEMENTED = (AttributeError, NotImplementedError)


def check_is_env(env: object) -> None:
    """Raise a ``ValueError`` that names the cause, unless ``env`` is an environment of Gymnasium or SB3."""
    if isinstance(env, VectorEnv) and not hasattr(env, "single_observation_space"):
        raise ValueError(
            f"{type(env).__name__} has no `single_observation_space`, so it does not follow Gymnasium's vector API. "
            "If it is SuperSuit's, pass `concat_vec_envs_v1(env, n, base_class='stable_baselines3')`."
        )
    if isinstance(env, gym.Env | VecEnv | VectorEnv):
        return
    problem = f"`env` must be a Gymnasium environment, a vector environment or an id, not {env!r:.200}."
    if isinstance(env, type):
        raise ValueError(f"{problem} That is a class: pass an instance of it.")
    if hasattr(env, "possible_agents"):
        raise ValueError(
            f"{problem} That is a PettingZoo game for several agents. Convert it with SuperSuit's "
            "`pettingzoo_env_to_vec_env_v1` and `concat_vec_envs_v1(..., base_class='stable_baselines3')`, or write a "
            "`gymnasium.Env` that plays the opponents."
        )
    raise ValueError(f"{problem} An environment of your own must subclass `gymnasium.Env`.")


def vec_layers(env: VecEnv) -> list[VecEnv]:
    """List ``env`` and each ``VecEnv`` inside it, from the outside in."""
    return [layer for layer in layers_of(env) if isinstance(layer, VecEnv)]


def has_attr(env: VecEnv, name: str) -> bool:
    """Whether the environments inside ``env`` have an attribute. False if no layer can be asked."""
    for layer in vec_layers(env):
        try:
            return layer.has_attr(name)
        except NOT_IMPLEMENTED:
            continue
    return False


def seed_next_reset(env: VecEnv, seed: int) -> None:
    """Make the episodes that start at the next ``reset`` depend only on ``seed``."""
    for layer in vec_layers(env):
        try:
            layer.seed(seed)
            return
        except NOT_IMPLEMENTED:
            continue
    core: object = env.unwrapped
    if not isinstance(core, VectorEnv):
        raise ValueError(f"{type(core).__name__} cannot be seeded. Give it SB3's method `seed`.")
    # SuperSuit wraps a Gymnasium vector, which takes a seed only in `reset`. The next reset draws from that seed.
    core.reset(seed=seed)
