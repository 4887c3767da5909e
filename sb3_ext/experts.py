"""Making experts, and recording what they do."""

import os
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_ext._checks import checked, integer
from sb3_ext._spaces import Observations, count, map_observations, take
from sb3_ext.algorithms.imitation import make_expert
from sb3_ext.exploration.masking import as_masks
from sb3_ext.saving.archive import atomic_writer

__all__ = ["batched", "record"]


def batched(function: Callable[[Any], Any]) -> Callable[[Observations], np.ndarray]:
    """Turn a function of one observation into an expert, which takes a batch. Also a decorator.

    :param function: Maps one raw observation to one action in the environment's units.
    """

    def expert(observations: Observations) -> np.ndarray:
        return np.asarray([function(take(observations, row)) for row in range(count(observations))])

    expert.__qualname__ = getattr(function, "__qualname__", type(function).__name__)  # What errors call it.
    return expert


def record(
    expert: Any,
    env: gym.Env | str,
    n_episodes: int = 10,
    path: str | os.PathLike | None = None,
    *,
    seed: int | None = None,
    max_episode_steps: int = 100_000,
) -> dict[str, Any]:
    """Play episodes with an expert, and return them as a dict of arrays for ``demonstrations=``.

    :param expert: Anything that ``expert=`` takes.
    :param env: A Gymnasium environment or its id. Its ``action_masks()``, if it has them, are recorded too.
    :param n_episodes: How many episodes to play.
    :param path: Also save them there, as an ``.npz`` file.
    :param seed: Seeds the first reset.
    :param max_episode_steps: An episode that is still going after this many steps is truncated.
    """
    n_episodes = checked("n_episodes", n_episodes, integer(1))
    max_episode_steps = checked("max_episode_steps", max_episode_steps, integer(1))
    if isinstance(env, str):
        with gym.make(env) as made:
            return record(expert, made, n_episodes, path, seed=seed, max_episode_steps=max_episode_steps)
    if not isinstance(env, gym.Env):
        raise ValueError(f"`env` must be a Gymnasium environment or its id, not a {type(env).__name__}")
    teacher = make_expert(expert, env.observation_space, env.action_space)
    steps = []
    for episode in range(n_episodes):
        observation = map_observations(np.array, env.reset(seed=None if episode else seed)[0])
        for length in range(1, max_episode_steps + 1):
            step = {"observations": observation}
            masks = None
            if (mask := _mask_of(env)) is not None:
                masks = as_masks(mask, (1, mask.size), "The mask from `action_masks()`")
            # Not held to the mask: an environment may offer one and still accept every action.
            answer = teacher.ask(take(observation, None), masks)
            action = teacher.actions.to_env(teacher.actions.from_env(answer, 1, teacher.name))[0]
            observation, reward, terminated, truncated, _ = env.step(action)
            observation, truncated = map_observations(np.array, observation), truncated or length == max_episode_steps
            step.update(actions=action, rewards=float(reward), next_observations=observation)
            step.update(terminations=bool(terminated), truncations=bool(truncated))
            if mask is not None:
                step.update(action_masks=mask, next_action_masks=mask & False if terminated else _mask_of(env))
            steps.append(step)
            if terminated or truncated:
                break
    columns = {name: map_observations(lambda *rows: np.stack(rows), *(s[name] for s in steps)) for name in steps[0]}
    if path is not None:
        _save(columns, path)
    return columns


def _mask_of(env: gym.Env) -> np.ndarray | None:
    if not isinstance(env.action_space, gym.spaces.Discrete) or not env.has_wrapper_attr("action_masks"):
        return None
    return np.array(env.get_wrapper_attr("action_masks")(), dtype=bool).ravel()


def _save(columns: dict[str, Any], path: str | os.PathLike) -> None:
    flat = {name: values for name, values in columns.items() if not isinstance(values, dict)}
    flat |= {f"{name}/{key}": part for name in columns.keys() - flat.keys() for key, part in columns[name].items()}
    with atomic_writer(path, ".npz") as file:
        np.savez_compressed(file, **flat)
