"""Helpers for imitation: making an expert from a function, and recording an expert's episodes as demonstrations."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ext.envs import masking
from sb3_ext.envs.action_structure import action_at, has_only_choices, stack_actions
from sb3_ext.envs.actions import actions_for
from sb3_ext.envs.any_env import check_is_env
from sb3_ext.envs.observations import count_rows, map_observations, select_rows
from sb3_ext.envs.vec_envs import as_vec_env, borrowed
from sb3_ext.evaluation.episodes import Episode, Step, episode_loop
from sb3_ext.evaluation.spaces import check_action_space
from sb3_ext.imitation.expert import Expert, reset_of
from sb3_ext.loading.experts import make_expert
from sb3_ext.normalization.statistics import Normalization
from sb3_ext.saving.archive import atomic_writer
from sb3_ext.utils.checks import checked, integer
from sb3_ext.utils.type_aliases import MemoryState, Observations

__all__ = ["batched", "record"]


def batched(function: Callable[[Any], object]) -> Callable[[Observations], Any]:
    """Turn a function of one observation into a function of a batch, as ``expert=`` and ``evaluate`` expect.

    It can also be used as a decorator. A controller's method ``reset`` is passed on.

    :param function: Maps one observation, not normalised, to one action in the environment's units.
    :return: A function that calls ``function`` on each observation of a batch, and stacks the actions.
    """
    return _Batched(function)


class _Batched:
    """What ``batched`` returns. Unlike a function, it is copied together with the controller inside it."""

    def __init__(self, function: Any):
        self.function = function
        self.__qualname__ = getattr(function, "__qualname__", type(function).__name__)  # Its name in errors.

    def __call__(self, observations: Observations) -> Any:
        rows = range(count_rows(observations))
        return stack_actions([self.function(select_rows(observations, row)) for row in rows])

    @property
    def reset(self) -> Callable[[], object] | None:
        """The controller's ``reset``, if it has one."""
        return reset_of(self.function)


def record(
    expert: object,
    env: gym.Env | VecEnv | str,
    n_episodes: int = 10,
    path: str | os.PathLike | None = None,
    *,
    seed: int | None = None,
    max_episode_steps: int | None = None,
) -> dict[str, Any]:
    """Play whole episodes with an expert, and return their transitions for ``demonstrations=``.

    :param expert: Anything that ``expert=`` takes: a function from a batch of observations to actions, a model, or the
        path of a saved model.
    :param env: An environment, its id, or a ``VecEnv`` that holds one environment and has no ``VecNormalize``.
    :param n_episodes: How many episodes to play.
    :param path: If given, the transitions are also saved there, as an ``.npz`` file that ``demonstrations=`` takes.
    :param seed: The seed of the first reset.
    :param max_episode_steps: Truncate an episode after this many steps. Without this or a ``TimeLimit`` wrapper, an
        episode that has not ended after 100,000 steps raises an error.
    :return: The arrays ``observations``, ``actions``, ``rewards``, ``next_observations``, ``terminations`` and
        ``truncations``, with a row for each step. If the environment has action masks, also ``action_masks`` and
        ``next_action_masks``.
    """
    arrays, _ = record_episodes(expert, env, n_episodes, path, seed=seed, max_episode_steps=max_episode_steps)
    return arrays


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
        # Wrap it as a model would, so that one expert serves both for recording and for training.
        venv = as_vec_env(env, monitor_wrapper=False)
        if venv.num_envs != 1 or unwrap_vec_normalize(venv) is not None:
            raise ValueError(
                "`env` must be a single environment, without VecNormalize: demonstrations hold raw observations"
            )

        teacher = make_expert(expert, venv.observation_space, actions_for(venv.action_space))
        check_action_space(teacher.source, venv)
        # If Gymnasium's wrappers normalise the observations, the expert still gets raw ones.
        normalization = Normalization()
        stack.enter_context(normalization.learning(venv))
        teacher.unnormalize = normalization.undo_gymnasium

        recorder = _Recorder(teacher, venv)
        with episode_loop(venv, max_episode_steps) as loop:
            episodes = loop.play(recorder.predict, n_episodes, seed, recorder.add_step)
    arrays = recorder.arrays()
    if path is not None:
        _save_npz(arrays, path)
    return arrays, episodes


class _Recorder:
    """Asks the expert for the actions in a single environment, and keeps each transition."""

    def __init__(self, teacher: Expert, env: VecEnv):
        self._teacher = teacher
        self._env = env
        self._transitions: list[dict[str, Any]] = []
        self._reader: masking.MaskReader | None = None  # None if the environment has no action masks.
        self._masks: np.ndarray | None = None  # Those of the latest observation.
        self._step_in_episode = 0

    def predict(self, observations: Any, state: MemoryState, episode_start: np.ndarray) -> tuple[np.ndarray, None]:
        """Begin a transition with these observations, and return the expert's action."""
        if not self._transitions:  # A mask in `info` shows only after the first reset.
            self._reader = self._mask_reader()
        self._step_in_episode = 1 if episode_start[0] else self._step_in_episode + 1
        self._transitions.append({"observations": map_observations(np.array, select_rows(observations, 0))})
        if self._reader is not None:
            self._masks = self._reader.read(observations, self._step_in_episode)
        # The action is not checked against the mask: an environment may offer one and still accept every action.
        teacher = self._teacher
        answer = teacher.ask(observations, self._masks, episode_start)
        checked_action = teacher.actions.from_env(answer, 1, teacher.name)
        return teacher.actions.to_env(checked_action), None

    def _mask_reader(self) -> masking.MaskReader | None:
        """Return a reader of the environment's action masks, or None if it has no masks."""
        if not has_only_choices(self._env.action_space):
            return None
        reader = masking.MaskReader(self._env)
        if not reader.is_offered():
            return None
        masking.keep_final_masks(reader)
        return reader

    def add_step(self, step: Step) -> None:
        """Complete the transition that ``predict`` has begun."""
        done = bool(step.dones[0])
        info = step.infos[0]
        terminated = done and not info.get("TimeLimit.truncated")
        next_observation = info["terminal_observation"] if done else select_rows(step.next_observations, 0)
        transition = self._transitions[-1]
        action = action_at(step.actions, 0)
        structure = self._teacher.actions.structure
        transition["actions"] = action if structure is None else structure.flat_dict(action, self._teacher.name)
        transition["rewards"] = np.float32(step.rewards[0])
        transition["next_observations"] = map_observations(np.array, next_observation)
        transition["terminations"] = terminated
        transition["truncations"] = not terminated and (done or bool(step.is_cut[0]))
        if self._reader is not None and self._masks is not None:
            next_masks = self._reader.read(step.next_observations, self._step_in_episode)
            mask, next_mask = self._reader.of_transitions(self._masks, next_masks, step.dones, step.infos)[0]
            transition["action_masks"] = mask
            transition["next_action_masks"] = next_mask

    def arrays(self) -> dict[str, Any]:
        """Stack the transitions. ``Dict`` observations, and ``Dict`` or ``Tuple`` actions, give a dict of arrays."""
        arrays = {}
        for name in self._transitions[0]:
            values = [transition[name] for transition in self._transitions]
            arrays[name] = map_observations(lambda *rows: np.stack(rows), *values)
        return arrays


def _save_npz(arrays: dict[str, Any], path: str | os.PathLike) -> None:
    """Write an ``.npz`` file, in which the parts of ``Dict`` observations are named like ``observations/key``."""
    flat = {}
    for name, values in arrays.items():
        if isinstance(values, dict):
            flat.update({f"{name}/{key}": part for key, part in values.items()})
        else:
            flat[name] = values
    with atomic_writer(path, ".npz") as file:
        np.savez_compressed(file, **flat)
