"""Making experts, and recording what they do."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ext.envs import masking
from sb3_ext.envs.actions import DISCRETE_SPACES
from sb3_ext.envs.any_env import check_is_env
from sb3_ext.envs.observations import count, map_observations, take
from sb3_ext.envs.vec_envs import as_vec_env, borrowed
from sb3_ext.evaluation.episodes import Episode, Step, episode_loop
from sb3_ext.evaluation.spaces import check_action_space
from sb3_ext.imitation.expert import Expert
from sb3_ext.loading.experts import make_expert
from sb3_ext.normalization.statistics import Normalization
from sb3_ext.saving.archive import atomic_writer
from sb3_ext.utils.checks import checked, integer
from sb3_ext.utils.type_aliases import Observations, Recalled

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
    max_episode_steps: int | None = None,
) -> dict[str, Any]:
    """Play whole episodes with an expert, and return them as a dict of arrays for ``demonstrations=``.

    :param expert: Anything that ``expert=`` takes.
    :param env: An environment, its id, or a ``VecEnv`` of one. Its action masks are recorded too, if it has them.
    :param n_episodes: How many episodes to play.
    :param path: Also save them there, as an ``.npz`` file.
    :param seed: Seeds the first reset.
    :param max_episode_steps: An episode that is still going after this many steps is truncated. Without it or a
        ``TimeLimit``, 100,000 steps with no end are an error.
    """
    columns, _ = record_episodes(expert, env, n_episodes, path, seed=seed, max_episode_steps=max_episode_steps)
    return columns


def record_episodes(
    expert: object,
    env: gym.Env | VecEnv | str,
    n_episodes: int,
    path: str | os.PathLike | None,
    *,
    seed: int | None = None,
    max_episode_steps: int | None = None,
) -> tuple[dict[str, Any], list[Episode]]:
    """Do the work of ``record``, and also return the episodes' scores."""
    n_episodes = checked("n_episodes", n_episodes, integer(1))
    with ExitStack() as stack:
        if isinstance(env, str):
            env = stack.enter_context(gym.make(env))
        check_is_env(env)
        stack.enter_context(borrowed(env))
        # As a model would see it, so that one expert serves for recording and for training.
        venv = as_vec_env(env, monitor_wrapper=False)
        if venv.num_envs != 1 or unwrap_vec_normalize(venv) is not None:
            raise ValueError("`env` must be a single environment, without VecNormalize: demonstrations are raw")
        teacher = make_expert(expert, venv.observation_space, venv.action_space)
        check_action_space(teacher.source, venv)
        normalization = Normalization()
        stack.enter_context(normalization.learning(venv))
        teacher.unnormalize = normalization.undo_gymnasium
        recorder = _Recorder(teacher, venv)
        with episode_loop(venv, max_episode_steps) as loop:
            episodes = loop.play(recorder.predict, n_episodes, seed, recorder.add_step)
    columns = recorder.columns()
    if path is not None:
        _save(columns, path)
    return columns, episodes


class _Recorder:
    """Asks the expert for the actions in a single environment, and keeps each transition."""

    def __init__(self, teacher: Expert, env: VecEnv):
        self._teacher = teacher
        self._env = env
        self._rows: list[dict[str, Any]] = []
        self._reader: masking.Reader | None = None
        self._masks: np.ndarray | None = None
        self._step_in_episode = 0

    def predict(self, observations: Any, state: Recalled, episode_start: np.ndarray) -> tuple[np.ndarray, None]:
        if not self._rows:  # A mask in `info` shows only after the first reset.
            self._reader = self._mask_reader()
        self._step_in_episode = 1 if episode_start[0] else self._step_in_episode + 1
        self._rows.append({"observations": map_observations(np.array, take(observations, 0))})
        if self._reader is not None:
            self._masks = self._reader.read(observations, self._step_in_episode)
        # Not held to the mask: an environment may offer one and still accept every action.
        teacher = self._teacher
        answer = teacher.ask(observations, self._masks, episode_start)
        return teacher.actions.to_env(teacher.actions.from_env(answer, 1, teacher.name)), None

    def _mask_reader(self) -> masking.Reader | None:
        if not isinstance(self._env.action_space, DISCRETE_SPACES):
            return None
        reader = masking.Reader(self._env)
        if not reader.is_offered():
            return None
        masking.keep_final_masks(reader)
        return reader

    def add_step(self, step: Step) -> None:
        """Complete the transition that ``predict`` has begun."""
        done = bool(step.dones[0])
        info = step.infos[0]
        terminated = done and not info.get("TimeLimit.truncated")
        after = info["terminal_observation"] if done else take(step.next_observations, 0)
        row = self._rows[-1]
        row["actions"] = step.actions[0]
        row["rewards"] = np.float32(step.rewards[0])
        row["next_observations"] = map_observations(np.array, after)
        row["terminations"] = terminated
        row["truncations"] = not terminated and (done or bool(step.is_cut[0]))
        if self._reader is not None and self._masks is not None:
            next_masks = self._reader.read(step.next_observations, self._step_in_episode)
            pair = self._reader.of_transitions(self._masks, next_masks, step.dones, step.infos)[0]
            row["action_masks"] = pair[0]
            row["next_action_masks"] = pair[1]

    def columns(self) -> dict[str, Any]:
        return {
            name: map_observations(lambda *values: np.stack(values), *(row[name] for row in self._rows))
            for name in self._rows[0]
        }


def _save(columns: dict[str, Any], path: str | os.PathLike) -> None:
    flat = {name: values for name, values in columns.items() if not isinstance(values, dict)}
    flat |= {f"{name}/{key}": part for name in columns.keys() - flat.keys() for key, part in columns[name].items()}
    with atomic_writer(path, ".npz") as file:
        np.savez_compressed(file, **flat)
