"""When updates begin: once the replay buffer has been given ``learning_starts`` transitions, in however many runs."""

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_ext.utils.stateful import Stateful

_LARGEST_SHARE, _FEWEST_EPISODES, _MOST_ADDED = 0.2, 10, 7000


class WarmUp(Stateful):
    state_names = ("head_start", "chosen_by_auto", "added")

    def __init__(self) -> None:
        self.head_start = 0  # The transitions that the buffer has been given, less the run's count of steps.
        self.chosen_by_auto: int | None = None  # A `learning_starts` that gives way in a short run.
        self.added = 0  # To that, while it waits for episodes.

    def start_run(self, buffer: ReplayBuffer, steps_before: int, steps_now: int, learned_from_logs: bool) -> None:
        """The count of steps may have been reset, and the buffer loaded or lost."""
        gaps = getattr(buffer, "gaps", None)
        held = buffer.size() * buffer.n_envs - (0 if gaps is None else int(np.count_nonzero(gaps)))
        if learned_from_logs:  # Each of those updates counts as a step.
            held = max(held, steps_now)
        # A full buffer may be smaller than the warm-up.
        self.head_start = (max(held, steps_before + self.head_start) if buffer.full else held) - steps_now

    def last_step(self, learning_starts: int, total_timesteps: int) -> int:
        if learning_starts == self.chosen_by_auto:
            learning_starts = min(
                learning_starts + self.added, int(_LARGEST_SHARE * (total_timesteps + self.head_start))
            )
        return learning_starts - self.head_start

    def wait_for_episodes(self, learning_starts: int, num_timesteps: int, n_episodes: int, n_envs: int) -> None:
        """From a few long ones, a policy learns the best for wherever they got stuck, such as on a robot's back."""
        is_ending = num_timesteps + self.head_start >= learning_starts + self.added
        if learning_starts == self.chosen_by_auto and is_ending and n_episodes < _FEWEST_EPISODES:
            self.added = min(self.added + n_envs, _MOST_ADDED)
