"""The on-policy rollout that is being collected.

SB3 throws away a rollout that a callback stops. Here a run can stop after any step and go on, also through a saved
file, so the steps so far are part of the model's state.
"""

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import BasePolicy

from sb3_ext.envs.observations import map_observations
from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import State
from sb3_ext.utils.user_code import is_overridden

# The arrays of a `RolloutBuffer` that are filled step by step. Only the maskable ones have the last.
_COLUMNS = ("observations", "actions", "rewards", "episode_starts", "values", "log_probs", "action_masks")
# The noise that gSDE holds for the length of a rollout, as attributes of the policy's distribution.
_SDE_NOISE = ("exploration_mat", "exploration_matrices")


class OpenRollout(Stateful):
    """Knows which buffer holds the unfinished rollout, and saves and restores the steps in it."""

    def __init__(self) -> None:
        self.epsilons: np.ndarray | None = None  # Each environment's probability of a random action, in this rollout.
        self.autoreset_slots: list[tuple[int, int]] = []  # The row and the environment of each autoreset step.
        self.has_users_add = False  # Whether the user has replaced the buffer's `add`. Asking at every step is slow.
        self._buffer: RolloutBuffer | None = None
        self._distribution: object = None
        self._saved: State | None = None  # A file's steps, until `open` puts them into a buffer.

    def open(self, buffer: RolloutBuffer, policy: BasePolicy, length: int, steps_taken: int) -> bool:
        """Make ``buffer`` ready for the next step.

        :param length: How many steps a new rollout has.
        :param steps_taken: How many steps the unfinished rollout has; 0 if there is none.
        :return: Whether that rollout goes on. If not, the buffer is emptied for a new one.
        """
        saved = self._saved
        self._saved = None
        is_in_buffer = buffer is self._buffer and 0 < steps_taken == buffer.pos
        self._buffer = buffer
        self.has_users_add = is_overridden(buffer, "add")
        self._distribution = getattr(policy, "action_dist", None)
        if is_in_buffer:
            return True
        if saved is None or len(saved["rewards"]) != steps_taken:
            self.autoreset_slots = []
            buffer.buffer_size = length
            buffer.reset()
            return False
        buffer.buffer_size = max(length, steps_taken)
        buffer.reset()
        self._restore(saved, buffer, policy.device)
        return True

    def _restore(self, saved: State, buffer: RolloutBuffer, device: th.device) -> None:
        n_steps = len(saved["rewards"])
        for name in saved.keys() & _COLUMNS:
            map_observations(lambda column, rows: np.copyto(column[:n_steps], rows), getattr(buffer, name), saved[name])
        buffer.pos = n_steps
        buffer.full = n_steps == buffer.buffer_size
        self.epsilons = saved["epsilons"]
        self.autoreset_slots = list(saved.get("autoreset_slots", ()))
        for name in saved.keys() & _SDE_NOISE:
            setattr(self._distribution, name, th.as_tensor(saved[name], device=device))

    def note_autoreset_steps(self, row: int, autoresets: np.ndarray) -> None:
        """Note the environments, ``(n_envs,)`` booleans, for which this row of the buffer is an autoreset step."""
        self.autoreset_slots += [(row, env_index) for env_index in autoresets.nonzero()[0].tolist()]

    def close(self) -> None:
        """Note that the rollout is whole."""
        self._buffer = None

    def bootstrap_last_step(self, discounted_values: np.ndarray) -> None:
        """Add a value for each environment to the rewards of the latest step, as a time limit does."""
        if self._buffer is not None and self._buffer.pos:
            self._buffer.rewards[self._buffer.pos - 1] += discounted_values

    def get_state(self) -> State:
        buffer = self._buffer
        if buffer is None or not buffer.pos:
            return {"steps": self._saved}
        steps = {
            name: map_observations(lambda column: column[: buffer.pos], getattr(buffer, name))
            for name in _COLUMNS
            if hasattr(buffer, name)
        }
        for name in _SDE_NOISE:
            noise = getattr(self._distribution, name, None)
            if noise is not None:
                steps[name] = noise.detach().cpu().numpy()
        return {"steps": {**steps, "epsilons": self.epsilons, "autoreset_slots": self.autoreset_slots}}

    def set_state(self, state: State) -> None:
        self._saved = state.get("steps")
