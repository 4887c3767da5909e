"""Reading which actions an environment allows: from sb3-contrib's method, or Gymnasium's key in observation or info."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.envs.actions import DISCRETE_SPACES, DiscreteActions, branch_sizes, discrete_actions
from sb3_ext.envs.any_env import has_attr
from sb3_ext.utils.type_aliases import Infos

KEY = "action_mask"
FINAL_KEY = "final_action_mask"  # In the info of an episode that reached its time limit.


def joined(values: Any, sizes: list[int], source: str = "The mask from `action_masks()`") -> np.ndarray:
    """A new array of booleans, in which a mask that had a row for each branch has them end to end."""
    try:
        masks = np.asarray(values)
    except ValueError:  # Ragged.
        masks = None
    if masks is not None and (masks.dtype != object or masks.ndim == 0):
        has_rows = len(sizes) > 1 and masks.ndim > 1 and [masks.shape[-1]] * masks.shape[-2] == sizes
        return (masks.reshape(*masks.shape[:-2], -1) if has_rows else masks).astype(bool)
    rows = [joined(row, sizes, source) for row in values]
    shapes = [row.shape for row in rows]
    if shapes == [(size,) for size in sizes]:
        return np.concatenate(rows)
    if len(set(shapes)) != 1:
        raise ValueError(f"{source} has rows of shapes {shapes}, where the action's entries have {sizes} choices")
    return np.stack(rows)


def as_masks(values: object, n: int, actions: DiscreteActions, source: str) -> np.ndarray:
    """``(n, columns)`` booleans that allow something in each row and branch; a single row serves every observation."""
    masks, shape = joined(values, actions.sizes, source), (n, actions.n)
    if masks.shape[-1:] != shape[1:] or masks.size not in (shape[1], shape[0] * shape[1]):
        raise ValueError(f"{source} has shape {masks.shape} where {shape} is needed")
    masks = masks.reshape(shape) if masks.size == n * shape[1] else np.tile(masks.ravel(), (n, 1))
    if not (possible := _possible(masks, actions)).all():
        env, entry = np.argwhere(~possible)[0]
        where = f"for entry {entry} of the action " * bool(actions.shape)
        raise ValueError(f"{source} allows no action at all {where}in environment {env}: every entry is false")
    return masks


def _possible(masks: np.ndarray, actions: DiscreteActions) -> np.ndarray:
    """``(n, branches)``."""
    return np.logical_or.reduceat(masks, actions.first if actions.shape else [0], axis=1)


def check_allowed(columns: np.ndarray, masks: np.ndarray, source: str) -> None:
    allowed = np.take_along_axis(masks, columns.reshape(len(masks), -1), axis=1).all(axis=1)
    if not allowed.all():
        raise ValueError(f"{source} chose an action that the mask {masks[allowed.argmin()]} forbids")


def is_observed(observation_space: gym.Space, action_space: gym.Space) -> bool:
    """Whether the observations hold a mask for these actions."""
    if not (isinstance(observation_space, gym.spaces.Dict) and isinstance(action_space, DISCRETE_SPACES)):
        return False
    part = observation_space.spaces.get(KEY)
    return part is not None and np.prod(part.shape or ()) == sum(branch_sizes(action_space))


def observed(observations: Any) -> np.ndarray:
    """``VecNormalize`` takes a mean below 1 from each entry, so the allowed ones stay above 0."""
    return np.asarray(observations[KEY]) > 0


class Reader:
    """The one way to ask a vector environment for its masks."""

    def __init__(self, env: VecEnv):
        self.env, self.actions = env, discrete_actions(env.action_space)
        self.has_method = has_attr(env, "action_masks")
        self.is_in_info = not (self.has_method or is_observed(env.observation_space, env.action_space))
        name = "`action_masks()`" if self.has_method else f"`{'info' if self.is_in_info else 'observation'}[{KEY!r}]`"
        self.source = f"The mask from {name}"

    def is_offered(self) -> bool:
        """One in ``info`` shows only after a reset."""
        return not self.is_in_info or all(mask is not None for mask in self._in_infos())

    def check_offered(self) -> None:
        if not self.is_offered():
            raise ValueError(
                "`use_masking=True` needs an environment with an `action_masks()` method, which sb3-contrib's "
                f"`ActionMasker` wrapper adds, or with an entry for each action under {KEY!r} in its Dict observation, "
                "or in the `info` of every reset and step."
            )

    def _in_infos(self) -> list[object]:
        infos = getattr(self.env.unwrapped, "current_infos", ()) or [{}] * self.env.num_envs
        # An environment that waits for its reset may allow nothing, and its action is not used.
        return [True if waits else info.get(KEY) for info, waits in zip(infos, self._waiting(), strict=True)]

    def _waiting(self) -> np.ndarray:
        waiting = vars(self.env.unwrapped).get("waiting")
        return waiting if isinstance(waiting, np.ndarray) else np.zeros(self.env.num_envs, bool)

    def read(self, observations: object, step: int | None = None) -> np.ndarray:
        """Where the environments stand, which is at ``observations``. ``step`` is for the errors."""
        env, actions, source = self.env, self.actions, self.source + ("" if step is None else f" at step {step}")
        masks: Any
        if self.has_method:
            masks = env.env_method("action_masks")
            if len(masks) > 1 and masks[0] is masks[-1]:  # They may all write into that one array.
                each = (env.env_method("action_masks", indices=index)[0] for index in range(len(masks)))
                masks = [joined(mask, actions.sizes, source) for mask in each]
        elif self.is_in_info:
            self.check_offered()
            masks = [
                np.ones(actions.n, bool) if m is True else joined(m, actions.sizes, source) for m in self._in_infos()
            ]
        else:
            masks = observed(observations).reshape(env.num_envs, -1) | self._waiting()[:, None]
        return as_masks(masks, env.num_envs, actions, source)

    def of_transitions(self, before: np.ndarray, after: np.ndarray, dones: np.ndarray, infos: Infos) -> np.ndarray:
        """``(n_envs, 2, actions)``. Where an episode ended, ``after`` belongs to the next one and is not used."""
        pairs = np.stack((before, after), axis=1)
        for index in dones.nonzero()[0]:
            pairs[index, 1], info = False, infos[index]
            if not info.get("TimeLimit.truncated"):
                continue
            if self.has_method or self.is_in_info:
                final = info.get(FINAL_KEY if self.has_method else KEY)
            else:
                final = observed(info["terminal_observation"])
            if final is None:
                advice = "Wrap each environment in `sb3_ext.wrappers.FinalActionMask`, outside its time limit, or give"
                raise ValueError(
                    f"Environment {index} was reset at its time limit before its last action mask could be read, and "
                    f"the value of that state depends on it. {advice if self.has_method else 'Give'} that mask as "
                    f"`info[{FINAL_KEY if self.has_method else KEY!r}]`."
                )
            pairs[index, 1] = joined(final, self.actions.sizes).ravel()
            if not _possible(pairs[index, 1:], self.actions).all():
                raise ValueError(f"{self.source} allows no action at the time limit of environment {index}")
        return pairs


def keep_final_masks(reader: Reader) -> None:
    """Have the method called at a time limit, before the reset. ``as_vec_env`` gives environments the means."""
    vars(reader.env.unwrapped)["keeps_final_masks"] = reader.has_method


def of_env(env: gym.Env, observation: object = None, info: Mapping[str, object] | None = None) -> object:
    """The mask of a single environment that has just given these, or None."""
    if not isinstance(env.action_space, DISCRETE_SPACES):
        return None
    if env.has_wrapper_attr("action_masks"):
        return env.get_wrapper_attr("action_masks")()
    if observation is not None and is_observed(env.observation_space, env.action_space):
        return observed(observation)
    return (info or {}).get(KEY)


def random_action(space: gym.Space, mask: object) -> object:
    if mask is None:
        return space.sample()
    actions = discrete_actions(space)
    return actions.to_env(actions.random(space.np_random, 1, as_masks(mask, 1, actions, "The environment's mask")))[0]
