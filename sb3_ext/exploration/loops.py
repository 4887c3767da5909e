"""Leaving loops while rewards are rare: the part of ``auto``'s exploration that does not follow a schedule.

Until a network has seen enough rewards, its greedy action mostly walks into a wall or undoes the last one. The policy
then meets the same observation again, repeats its choice, and wastes the episode. So once epsilon has fallen, hardly
any more rewards are found. The remedy here is to act at random on an observation that the episode has already shown.

A policy that gets somewhere is left alone. That is why epsilon is not simply kept high: the end of a long corridor is
reached by a network that happens to prefer one action, but not by a random walk.
"""

import zlib

import numpy as np

from sb3_ext.envs.observations import arrays_of
from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import Observations, State

# Rewards other than 0 stop being rare once this many have been seen. Found by trial.
_ENOUGH_REWARDS = 100
# They also stop being rare once this share of all steps has had one,
_COMMON_SHARE = 0.01
# provided that there have been this many, so that one early piece of luck does not count.
_FEWEST_REWARDS = 10
# An episode's observations are forgotten when there are this many, which bounds the RAM for endless episodes.
_MAX_REMEMBERED = 10_000


class LoopBreaker(Stateful):
    """Raises epsilon to 1 for repeated observations, until rewards are no longer rare. Then it turns itself off."""

    def __init__(self) -> None:
        self.is_on = False  # Only `auto` turns it on.
        self.n_steps = 0
        self.n_rewards = 0  # The steps whose reward was not 0.
        self.seen: list[set[int]] = []  # For each environment, the checksums of its episode's observations.

    def count_rewards(self, rewards: np.ndarray) -> None:
        """Count the rewards of one vector step, and turn off for good if they are no longer rare."""
        self.n_steps += len(rewards)
        self.n_rewards += int(np.count_nonzero(rewards))
        are_common = self.n_rewards >= max(_COMMON_SHARE * self.n_steps, _FEWEST_REWARDS)
        if are_common or self.n_rewards >= _ENOUGH_REWARDS:
            self.is_on = False
            self.seen = []

    def epsilons(self, observations: Observations, n_envs: int, epsilon: float) -> np.ndarray:
        """Remember the observations, and return ``(n_envs,)`` epsilons: 1 for a repeated one, and else ``epsilon``."""
        if len(self.seen) != n_envs:
            self.seen = [set() for _ in range(n_envs)]
        epsilons = np.full(n_envs, epsilon)
        arrays = arrays_of(observations)
        for env_index, seen in enumerate(self.seen):
            checksum = zlib.crc32(b"".join(array[env_index].tobytes() for array in arrays))
            if checksum in seen:
                epsilons[env_index] = 1.0
            elif len(seen) >= _MAX_REMEMBERED:
                seen.clear()
            seen.add(checksum)
        return epsilons

    def begin_episode(self, env_index: int) -> None:
        """Forget the observations of the last episode in the environment with this index."""
        if env_index < len(self.seen):
            self.seen[env_index].clear()

    def get_state(self) -> State:
        """Return the counts and the checksums."""
        seen = [sorted(checksums) for checksums in self.seen]
        return {"is_on": self.is_on, "n_steps": self.n_steps, "n_rewards": self.n_rewards, "seen": seen}

    def set_state(self, state: State) -> None:
        """Take back what ``get_state`` gave."""
        self.is_on = state.get("is_on", False)
        self.n_steps = state.get("n_steps", 0)
        self.n_rewards = state.get("n_rewards", 0)
        self.seen = [set(checksums) for checksums in state.get("seen", ())]
