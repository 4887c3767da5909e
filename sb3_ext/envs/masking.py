"""Reading which discrete actions an environment allows.

An environment can offer its mask in three ways, of which the first that applies is used:

1. a method ``action_masks()``, as for sb3-contrib's ``MaskablePPO``;
2. the key ``"action_mask"`` in a ``Dict`` observation;
3. the key ``"action_mask"`` in the info of every reset and step.

Inside this package, a mask has one boolean for each of the ``A`` columns that ``actions.py`` describes. ``MaskReader``
reads the masks of a vector environment.
"""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.envs.action_structure import action_at, has_only_choices
from sb3_ext.envs.actions import DiscreteActions, branch_sizes, discrete_actions
from sb3_ext.envs.any_env import has_attr
from sb3_ext.utils.jit import kernel
from sb3_ext.utils.type_aliases import Infos

KEY = "action_mask"
# In the info of an episode that reached its time limit: what `action_masks()` gave just before the reset.
FINAL_KEY = "final_action_mask"


def as_flat_masks(values: Any, sizes: list[int], source: str = "The mask from `action_masks()`") -> np.ndarray:
    """Convert a mask, or a batch of masks, to a new array of booleans with the branches end to end in the last axis.

    The mask of a ``MultiDiscrete`` action may come flat, or with a row for each branch, even if those differ in length.

    :param sizes: The number of choices in each branch.
    :param source: What gave the mask, as the subject of an error message.
    """
    try:
        masks = np.asarray(values)
    except ValueError:  # The rows differ in length.
        masks = None
    if masks is not None and (masks.dtype != object or masks.ndim == 0):
        has_row_per_branch = len(sizes) > 1 and masks.ndim > 1 and sizes == [masks.shape[-1]] * masks.shape[-2]
        if has_row_per_branch:
            masks = masks.reshape(*masks.shape[:-2], -1)
        return masks.astype(bool)

    # `values` is a ragged sequence: the branches of one mask, or a batch of such masks.
    rows = [as_flat_masks(row, sizes, source) for row in values]
    shapes = [row.shape for row in rows]
    if shapes == [(size,) for size in sizes]:
        return np.concatenate(rows)
    if len(set(shapes)) != 1:
        raise ValueError(
            f"{source} has rows of shapes {shapes}, where the action's entries have {sizes} choices. Give one flag "
            "for each choice of each entry."
        )
    return np.stack(rows)


def as_masks(values: object, n: int, actions: DiscreteActions, source: str) -> np.ndarray:
    """Convert ``values`` to ``n`` masks ``(n, A)``, and check that each allows something in every branch.

    :param values: A mask for each of the ``n`` observations, or a single mask for all of them.
    :param source: What gave the masks, as the subject of an error message.
    """
    masks = as_flat_masks(values, actions.sizes, source)
    n_columns = actions.n
    if masks.shape[-1:] != (n_columns,) or masks.size not in (n_columns, n * n_columns):
        raise ValueError(
            f"{source} has shape {masks.shape} where {(n, n_columns)} is needed: one flag for each action, for each "
            "observation"
        )
    has_one_for_each = masks.size == n * n_columns
    masks = masks.reshape(n, n_columns) if has_one_for_each else np.tile(masks.ravel(), (n, 1))

    env, branch = _first_branch_without_a_choice(masks, np.array(actions.sizes))
    if env >= 0:
        where = f"for entry {branch} of the action " if actions.shape else ""
        raise ValueError(
            f"{source} allows no action at all {where}in environment {env}: every entry is false. Allow at least one "
            "action, or end the episode in such a state."
        )
    return masks


@kernel
def _first_branch_without_a_choice(masks: np.ndarray, sizes: np.ndarray) -> tuple[int, int]:
    """Return the row of ``masks`` ``(B, A)`` and the branch in which nothing is allowed, or -1 twice."""
    for row in range(len(masks)):
        start = 0
        for branch, size in enumerate(sizes):
            if not masks[row, start : start + size].any():
                return row, branch
            start += size
    return -1, -1


def check_allowed(columns: np.ndarray, masks: np.ndarray, source: str) -> None:
    """Raise if ``source`` chose ``columns``, ``(B,)`` or ``(B, N)``, that ``masks`` ``(B, A)`` forbid."""
    is_allowed = np.take_along_axis(masks, columns.reshape(len(masks), -1), axis=1).all(axis=1)
    if not is_allowed.all():
        raise ValueError(
            f"{source} chose an action that the mask {masks[is_allowed.argmin()]} forbids. With `use_masking=True`, it "
            "must choose among the allowed actions."
        )


def is_observed(observation_space: gym.Space, action_space: gym.Space) -> bool:
    """Whether the observations hold a mask of the right size for these actions."""
    if not (isinstance(observation_space, gym.spaces.Dict) and has_only_choices(action_space)):
        return False
    mask_space = observation_space.spaces.get(KEY)
    return mask_space is not None and np.prod(mask_space.shape or ()) == sum(branch_sizes(action_space))


def masks_in_observations(observations: Any) -> np.ndarray:
    """Return the masks in ``Dict`` observations as booleans.

    This also works after ``VecNormalize``: it subtracts a mean below 1, so just the allowed entries stay above 0.
    """
    return np.asarray(observations[KEY]) > 0


class MaskReader:
    """Reads the action masks of a vector environment, in whichever of the three ways it offers them."""

    def __init__(self, env: VecEnv):
        self.env = env
        self.actions = discrete_actions(env.action_space)
        self.has_method = has_attr(env, "action_masks")
        self.is_in_info = not (self.has_method or is_observed(env.observation_space, env.action_space))
        if self.has_method:
            origin = "action_masks()"
        elif self.is_in_info:
            origin = f"info[{KEY!r}]"
        else:
            origin = f"observation[{KEY!r}]"
        self.source = f"The mask from `{origin}`"

    def is_offered(self) -> bool:
        """Whether the environment offers masks at all. A mask in the info shows only after a reset."""
        return not self.is_in_info or all(mask is not None for mask in self._masks_in_infos())

    def check_offered(self) -> None:
        """Raise a ``ValueError`` unless the environment offers masks."""
        if not self.is_offered():
            raise ValueError(
                "`use_masking=True` needs an environment with an `action_masks()` method, which sb3-contrib's "
                f"`ActionMasker` wrapper adds, or with an entry for each action under {KEY!r} in its Dict observation, "
                "or in the `info` of every reset and step."
            )

    def _masks_in_infos(self) -> list[object]:
        """List the mask in each environment's present info: None where there is none, and True for "allow all"."""
        infos = getattr(self.env.unwrapped, "current_infos", ()) or [{}] * self.env.num_envs
        return [True if waits else info.get(KEY) for info, waits in zip(infos, self._awaits_autoreset(), strict=True)]

    def _awaits_autoreset(self) -> np.ndarray:
        """Which environments ``(n_envs,)`` will spend the next step on an autoreset.

        Their episode is over, so their mask may allow nothing. Their action is not used, so any is allowed.
        """
        waiting = vars(self.env.unwrapped).get("waiting")  # In a `SubprocVecEnv`, this name is an unrelated flag.
        return waiting if isinstance(waiting, np.ndarray) else np.zeros(self.env.num_envs, bool)

    def read(self, observations: object, step: int | None = None) -> np.ndarray:
        """Return the masks ``(n_envs, A)`` of the states that the environments are in now.

        :param observations: The observations of those states.
        :param step: The number of the step, for error messages.
        """
        env = self.env
        actions = self.actions
        source = self.source if step is None else f"{self.source} at step {step}"
        masks: Any
        if self.has_method:
            masks = env.env_method("action_masks")
            if len(masks) > 1 and masks[0] is masks[-1]:
                # The environments may all write into this one array. Ask again, and copy each answer before the next.
                masks = [
                    as_flat_masks(env.env_method("action_masks", indices=index)[0], actions.sizes, source)
                    for index in range(len(masks))
                ]
        elif self.is_in_info:
            self.check_offered()
            masks = [
                np.ones(actions.n, bool) if mask is True else as_flat_masks(mask, actions.sizes, source)
                for mask in self._masks_in_infos()
            ]
        else:
            masks = masks_in_observations(observations).reshape(env.num_envs, -1) | self._awaits_autoreset()[:, None]
        return as_masks(masks, env.num_envs, actions, source)

    def of_transitions(self, before: np.ndarray, after: np.ndarray, dones: np.ndarray, infos: Infos) -> np.ndarray:
        """Pair the masks ``(n_envs, A)`` from before and after a step, for the replay buffer: ``(n_envs, 2, A)``.

        Where an episode ended, ``after`` belongs to the next episode. It is replaced by the last state's mask at a time
        limit, and by all false at a termination, from which nothing is bootstrapped.
        """
        pairs = np.stack((before, after), axis=1)
        for index in dones.nonzero()[0].tolist():
            if infos[index].get("TimeLimit.truncated"):
                pairs[index, 1] = self._mask_at_time_limit(index, infos[index])
                _, empty_branch = _first_branch_without_a_choice(pairs[index, 1:], np.array(self.actions.sizes))
                if empty_branch >= 0:
                    raise ValueError(
                        f"{self.source} allows no action at the time limit of environment {index}. If the episode "
                        "cannot go on from there, report it as `terminated`."
                    )
            else:
                pairs[index, 1] = False
        return pairs

    def _mask_at_time_limit(self, index: int, info: dict[str, Any]) -> np.ndarray:
        """Return the mask ``(A,)`` of the state in which environment ``index`` reached its time limit."""
        key = FINAL_KEY if self.has_method else KEY
        is_in_observation = not (self.has_method or self.is_in_info)
        mask = masks_in_observations(info["terminal_observation"]) if is_in_observation else info.get(key)
        if mask is None:
            advice = "Give"
            if self.has_method:
                advice = "Wrap each environment in `sb3_ext.wrappers.FinalActionMask`, outside its time limit, or give"
            raise ValueError(
                f"Environment {index} was reset at its time limit before its last action mask could be read, and "
                f"the value of that state depends on it. {advice} that mask as `info[{key!r}]`."
            )
        return as_flat_masks(mask, self.actions.sizes).ravel()


def keep_final_masks(reader: MaskReader) -> None:
    """Tell an environment from ``as_vec_env`` to call ``action_masks()`` at each time limit, before it resets."""
    vars(reader.env.unwrapped)["keeps_final_masks"] = reader.has_method


def mask_of_env(env: gym.Env, observation: object = None, info: Mapping[str, object] | None = None) -> object:
    """Return the mask of a single environment that has just given ``observation`` and ``info``. None if it has none."""
    if not has_only_choices(env.action_space):
        return None
    if env.has_wrapper_attr("action_masks"):
        return env.get_wrapper_attr("action_masks")()
    if observation is not None and is_observed(env.observation_space, env.action_space):
        return masks_in_observations(observation)
    return (info or {}).get(KEY)


def random_action(space: gym.Space, mask: object) -> object:
    """Draw one action that ``mask`` allows, with the space's own generator. A mask of None allows all."""
    if mask is None:
        return space.sample()
    actions = discrete_actions(space)
    masks = as_masks(mask, 1, actions, "The environment's mask")
    stored = actions.random(space.np_random, 1, masks)
    return action_at(actions.to_env(stored), 0)
