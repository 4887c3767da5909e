"""Reading which actions an environment allows, as sb3-contrib's maskable algorithms do."""

import warnings
from typing import Any

import numpy as np
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_ext.wrappers import FinalActionMask


def as_masks(values: Any, n: int, actions: Any, source: str) -> np.ndarray:
    """``(n, columns)`` booleans that allow something in each row and branch; a single row serves every observation."""
    masks, shape = np.asarray(values).astype(bool), (n, actions.n)
    if masks.shape[-1:] != shape[1:] or masks.size not in (shape[1], shape[0] * shape[1]):
        raise ValueError(f"{source} has shape {masks.shape} where {shape} is needed")
    masks = np.broadcast_to(masks.reshape(-1, shape[1]), shape)
    if not (possible := _possible(masks, actions)).all():
        env, entry = np.argwhere(~possible)[0]
        where = f"for entry {entry} of the action " * bool(actions.shape)
        raise ValueError(f"{source} allows no action at all {where}in environment {env}: every entry is false")
    return masks


def _possible(masks: np.ndarray, actions: Any) -> np.ndarray:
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


def read(env: VecEnv, actions: Any, step: int) -> np.ndarray:
    source = f"The mask from `action_masks()` at step {step}"
    return as_masks(env.env_method("action_masks"), env.num_envs, actions, source)


def keep_final_masks(env: VecEnv) -> None:
    """Wrap the environments that live in this process. Those in others have to be wrapped where they are made."""
    inner = env.unwrapped
    for index, single in enumerate(inner.envs if isinstance(inner, DummyVecEnv) else []):
        if is_wrapped(single, FinalActionMask):
            continue
        if isinstance(single, Monitor):  # It stays outermost, where its methods are looked for.
            single.env = FinalActionMask(single.env)
        else:
            inner.envs[index] = FinalActionMask(single)  # type: ignore[attr-defined]


def of_transitions(
    before: np.ndarray, after: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]], actions: Any
) -> np.ndarray:
    """``(n_envs, 2, actions)``. Where an episode ended, ``after`` belongs to the next one and is not used."""
    pairs = np.stack((before, after), axis=1)
    for index in dones.nonzero()[0]:
        final = infos[index].get(FinalActionMask.KEY)
        pairs[index, 1] = False if final is None else np.asarray(final).ravel()
        if not infos[index].get("TimeLimit.truncated"):
            continue
        if final is None:
            warnings.warn(
                "An episode reached its time limit, and its last action mask is unknown, so its last steps are not "
                "learnt from. Wrap each environment in `sb3_ext.wrappers.FinalActionMask`.",
                stacklevel=2,
            )
        elif not _possible(pairs[index, 1:], actions).all():
            raise ValueError(
                f"The mask from `action_masks()` allows no action at the time limit of environment {index}"
            )
    return pairs
