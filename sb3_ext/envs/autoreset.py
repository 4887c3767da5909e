"""When a Gymnasium vector environment resets an episode that has ended: its *autoreset mode*.

- ``NEXT_STEP``, the default: the step that ends an episode returns its last observation. In the following step, that
  environment ignores its action and only resets, while the others go on. This package calls that an *autoreset step*.
- ``SAME_STEP``: the step that ends an episode also resets, as in SB3. The last observation is in ``info["final_obs"]``.
- ``DISABLED``: the caller resets, with ``options={"reset_mask": ...}``.

This module finds out which mode an environment states, and has the checks with which ``FromVectorEnv`` verifies that.
"""

from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from sb3_ext.envs import masking
from sb3_ext.envs.observations import arrays_of, map_observations
from sb3_ext.envs.step_results import Info

# The values of Gymnasium's enum `AutoresetMode`, which version 1.0 lacks.
NEXT_STEP = "NextStep"
SAME_STEP = "SameStep"
DISABLED = "Disabled"
_MODES = (NEXT_STEP, SAME_STEP, DISABLED)
# The test for a reused array tries episodes of 1 to this many steps, since one may end just where the next starts.
_LONGEST_TRIAL_EPISODE = 8


def stated_mode(vector: VectorEnv) -> str:
    """Return the autoreset mode that a vector environment says it follows. Raise if it does not say."""
    core = vector.unwrapped
    mode = None
    if vector.metadata is not core.metadata:  # A wrapper with metadata of its own may change the mode.
        mode = vector.metadata.get("autoreset_mode")
    # The attribute goes before the metadata, which instances may share, so that it tells of another instance.
    mode = mode or getattr(core, "autoreset_mode", None) or core.metadata.get("autoreset_mode")
    if mode is None and (isinstance(core, SyncVectorEnv | AsyncVectorEnv) or is_gymnasiums_own(core)):
        return NEXT_STEP  # The only mode in Gymnasium 1.0.

    name = getattr(mode, "value", mode)
    if name not in _MODES:
        raise ValueError(
            f"{type(core).__name__} does not say when it resets an episode that has ended, and a wrong guess would "
            f"store steps that never happened. Set its `metadata = {{'autoreset_mode': ...}}` to an `AutoresetMode`, "
            f"or to one of {_MODES}, not {mode!r}."
        )
    return name


def is_gymnasiums_own(layer: VectorEnv) -> bool:
    """Whether Gymnasium itself defines the class of this vector environment or wrapper."""
    return type(layer).__module__.startswith("gymnasium.")


def final_observation_in(info: Info) -> Any:
    """Return the last observation that the mode ``SAME_STEP`` puts in an info, under its new or old key, or None."""
    return info.get("final_obs", info.get("final_observation"))


def equal_parts(first: object, second: object) -> list[bool]:
    """Compare two observations: one result for arrays, or one for each key of dicts."""
    return arrays_of(map_observations(np.array_equal, first, second))  # type: ignore[return-value]


def reset_overwrites_last_observation(env: gym.Env) -> bool:
    """Play a few short episodes, to find out whether ``env.reset`` writes into the array that ``step`` returned."""
    observation, info = env.reset(seed=0)
    for length in range(1, _LONGEST_TRIAL_EPISODE + 1):
        for _ in range(length):
            mask = masking.mask_of_env(env, observation, info)
            observation, _, terminated, truncated, info = env.step(masking.random_action(env.action_space, mask))
            if terminated or truncated:
                break
        before_reset = deepcopy(observation)
        first_observation, info = env.reset()
        if not all(equal_parts(before_reset, observation)):
            return True
        observation = first_observation
    return False
