"""Reading which actions an environment allows, as sb3-contrib's maskable algorithms do."""

from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext._spaces import DISCRETE_SPACES, DiscreteActions, Infos, discrete_actions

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


def check_offered(env: VecEnv) -> None:
    if not env.has_attr("action_masks"):
        raise ValueError(
            "`use_masking=True` needs an environment with an `action_masks()` method. "
            "sb3-contrib's `ActionMasker` wrapper adds one."
        )


def read(env: VecEnv, actions: DiscreteActions | None = None, step: int | None = None) -> np.ndarray:
    """The one way to ask environments for their masks. ``step`` is for the errors."""
    actions = actions or discrete_actions(env.action_space)
    source = "The mask from `action_masks()`" + ("" if step is None else f" at step {step}")
    masks = env.env_method("action_masks")
    if len(masks) > 1 and masks[0] is masks[-1]:  # They may all write into that one array.
        each = (env.env_method("action_masks", indices=index)[0] for index in range(len(masks)))
        masks = [joined(mask, actions.sizes, source) for mask in each]
    return as_masks(masks, env.num_envs, actions, source)


def random_action(env: gym.Env) -> object:
    """One that the environment's mask allows, if it has one."""
    space = env.action_space
    if not (isinstance(space, DISCRETE_SPACES) and env.has_wrapper_attr("action_masks")):
        return space.sample()
    actions = discrete_actions(space)
    masks = as_masks(env.get_wrapper_attr("action_masks")(), 1, actions, "The mask from `action_masks()`")
    return actions.to_env(actions.random(space.np_random, 1, masks))[0]


def keep_final_masks(env: VecEnv) -> None:
    """Have the mask at a time limit read before the reset. ``as_vec_env`` gives environments the means."""
    vars(env.unwrapped)["keeps_final_masks"] = True


def of_transitions(
    before: np.ndarray, after: np.ndarray, dones: np.ndarray, infos: Infos, actions: DiscreteActions
) -> np.ndarray:
    """``(n_envs, 2, actions)``. Where an episode ended, ``after`` belongs to the next one and is not used."""
    pairs = np.stack((before, after), axis=1)
    for index in dones.nonzero()[0]:
        pairs[index, 1] = False
        if not infos[index].get("TimeLimit.truncated"):
            continue
        if (final := infos[index].get(FINAL_KEY)) is None:
            raise ValueError(
                f"Environment {index} was reset at its time limit before its last action mask could be read, and the "
                "value of that state depends on it. Wrap each environment in `sb3_ext.wrappers.FinalActionMask`, "
                f"outside its time limit, or give that mask as `info[{FINAL_KEY!r}]`."
            )
        pairs[index, 1] = joined(final, actions.sizes).ravel()
        if not _possible(pairs[index, 1:], actions).all():
            raise ValueError(
                f"The mask from `action_masks()` allows no action at the time limit of environment {index}"
            )
    return pairs
