"""Making experts, and recording what they do."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ext._checks import checked, integer
from sb3_ext._spaces import DISCRETE_SPACES, Observations, count, map_observations, take
from sb3_ext._vec_envs import as_vec_env
from sb3_ext.algorithms.rebuild import make_expert
from sb3_ext.exploration import masking
from sb3_ext.exploration.expert import Expert
from sb3_ext.normalization.statistics import Normalization
from sb3_ext.saving.archive import atomic_writer

__all__ = ["batched", "record"]


def batched(function: Callable[[Any], object]) -> Callable[[Observations], np.ndarray]:
    """Turn a function of one observation into an expert, which takes a batch. Also a decorator.

    :param function: Maps one raw observation to one action in the environment's units.
    """

    def expert(observations: Observations) -> np.ndarray:
        return np.asarray([function(take(observations, row)) for row in range(count(observations))])

    expert.__qualname__ = getattr(function, "__qualname__", type(function).__name__)  # What errors call it.
    return expert


def record(
    expert: object,
    env: gym.Env | VecEnv | str,
    n_episodes: int = 10,
    path: str | os.PathLike | None = None,
    *,
    seed: int | None = None,
    max_episode_steps: int = 100_000,
) -> dict[str, Any]:
    """Play episodes with an expert, and return them as a dict of arrays for ``demonstrations=``.

    :param expert: Anything that ``expert=`` takes.
    :param env: An environment, its id, or a ``VecEnv`` of one. Its action masks are recorded too, if it has them.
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
    # As a model would see it, so that one expert serves for recording and for training.
    venv = as_vec_env(env, monitor_wrapper=False)
    if venv.num_envs != 1 or unwrap_vec_normalize(venv) is not None:
        raise ValueError("`env` must be a single environment, without VecNormalize: demonstrations are raw")
    teacher = make_expert(expert, venv.observation_space, venv.action_space)
    if seed is not None:
        venv.seed(seed)
    with (normalization := Normalization()).learning(venv):
        teacher.unnormalize = normalization.undo_gymnasium
        steps = list(_play(teacher, venv, n_episodes, max_episode_steps))
    columns = {name: map_observations(lambda *rows: np.stack(rows), *(s[name] for s in steps)) for name in steps[0]}
    if path is not None:
        _save(columns, path)
    return columns


def _play(teacher: Expert, env: VecEnv, n_episodes: int, max_steps: int) -> Iterator[dict[str, Any]]:
    observations: Any = env.reset()
    if has_masks := isinstance(env.action_space, DISCRETE_SPACES) and (reader := masking.Reader(env)).is_offered():
        masking.keep_final_masks(reader)
    for _ in range(n_episodes):
        for length in range(1, max_steps + 1):
            step = {"observations": map_observations(np.array, take(observations, 0))}
            masks = reader.read(observations, length) if has_masks else None
            # Not held to the mask: an environment may offer one and still accept every action.
            answer = teacher.ask(observations, masks, np.array([length == 1]))
            actions = teacher.actions.to_env(teacher.actions.from_env(answer, 1, teacher.name))
            observations, rewards, dones, infos = env.step(actions)
            after = infos[0]["terminal_observation"] if dones[0] else take(observations, 0)
            terminated = bool(dones[0]) and not infos[0].get("TimeLimit.truncated")
            step.update(actions=actions[0], rewards=rewards[0], next_observations=map_observations(np.array, after))
            step.update(terminations=terminated, truncations=not terminated and (dones[0] or length == max_steps))
            if masks is not None:
                pair = reader.of_transitions(masks, reader.read(observations, length), dones, infos)[0]
                step.update(action_masks=pair[0], next_action_masks=pair[1])
            yield step
            if dones[0]:
                break
        else:
            observations = env.reset()


def _save(columns: dict[str, Any], path: str | os.PathLike) -> None:
    flat = {name: values for name, values in columns.items() if not isinstance(values, dict)}
    flat |= {f"{name}/{key}": part for name in columns.keys() - flat.keys() for key, part in columns[name].items()}
    with atomic_writer(path, ".npz") as file:
        np.savez_compressed(file, **flat)
