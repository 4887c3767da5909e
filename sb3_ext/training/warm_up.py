"""The warm-up: the steps with random actions and no updates with which off-policy training begins.

It ends once the replay buffer has been given ``learning_starts`` transitions, in however many runs. SB3 counts only
the steps of the current run, so it warms up again on a buffer that is already filled.
"""

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_ext.utils.stateful import Stateful

# These adjust only a `learning_starts` that `auto` chose. Their values were found by trial.
# The warm-up takes at most this share of the run, so that a short run has time left to learn.
_MAX_SHARE_OF_RUN = 0.2
# `wait_for_episodes` extends the warm-up until this many episodes have ended,
_MIN_EPISODES = 10
# but by no more than this many steps, since episodes may be very long.
_MAX_ADDED_STEPS = 7000


class WarmUp(Stateful):
    """Works out the value of ``num_timesteps`` at which the warm-up ends."""

    state_names = ("head_start", "chosen_by_auto", "added")

    def __init__(self) -> None:
        self.head_start = 0  # The transitions that the buffer has been given, less `num_timesteps`.
        self.chosen_by_auto: int | None = None  # The `learning_starts` that `auto` chose, if it chose one.
        self.added = 0  # The steps by which `wait_for_episodes` has extended the warm-up.

    def start_run(self, buffer: ReplayBuffer, steps_before: int, steps_now: int, learned_from_logs: bool) -> None:
        """Count the buffer's transitions anew, since it may have been loaded or lost, and ``num_timesteps`` reset.

        :param buffer: The buffer that the run will fill.
        :param steps_before: ``num_timesteps`` at the end of the last run.
        :param steps_now: ``num_timesteps`` at the start of this run.
        :param learned_from_logs: Whether ``learn_offline`` has run. Each of its updates counts as a step.
        """
        n_transitions = buffer.size() * buffer.n_envs
        autoreset_steps = getattr(buffer, "gaps", None)
        if autoreset_steps is not None:
            n_transitions -= int(np.count_nonzero(autoreset_steps))
        if learned_from_logs:
            n_transitions = max(n_transitions, steps_now)
        if buffer.full:  # It has been given more than it holds, and may be smaller than the warm-up.
            n_transitions = max(n_transitions, steps_before + self.head_start)
        self.head_start = n_transitions - steps_now

    def last_step(self, learning_starts: int, total_timesteps: int) -> int:
        """Return the value of ``num_timesteps`` at which the warm-up ends. It is negative if that was long ago."""
        if learning_starts == self.chosen_by_auto:
            longest = int(_MAX_SHARE_OF_RUN * (total_timesteps + self.head_start))
            learning_starts = min(learning_starts + self.added, longest)
        return learning_starts - self.head_start

    def wait_for_episodes(self, learning_starts: int, num_timesteps: int, n_episodes: int, n_envs: int) -> None:
        """Extend ``auto``'s warm-up by one vector step if it is about to end with too few episodes.

        From a few long episodes, a policy learns what is best wherever those got stuck, such as on a robot's back.
        """
        is_ending = num_timesteps + self.head_start >= learning_starts + self.added
        if learning_starts == self.chosen_by_auto and is_ending and n_episodes < _MIN_EPISODES:
            self.added = min(self.added + n_envs, _MAX_ADDED_STEPS)
