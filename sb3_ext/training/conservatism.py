"""Holding a policy to the logged actions: while it learns from logs alone, and for a while after."""

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext._spaces import State
from sb3_ext.policies.scale import Scale, add_rewards
from sb3_ext.replay.batch import Batch
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.settings import Settings
from sb3_ext.training.state import Stateful

# Let go at once, the values of actions that were never tried would lead the policy before any had been corrected.
_HALF_LIFE, _LEAST_SHARE = 2000, 1e-3  # In updates. A straight line would let go within its last few.


class Conservatism(Stateful):
    state_names = ("last_update", "unit")

    def __init__(self, settings: Settings):
        self.settings, self.is_offline = settings, False
        self.last_update: int | None = None  # The latest from logs alone.
        self.unit = 1.0  # Of the values that the networks give.

    @property
    def has_learned(self) -> bool:
        return self.last_update is not None

    def get_state(self) -> State:
        return super().get_state() if self.has_learned else {}

    def measure(self, logs: ReplayBuffer, normalizer: VecNormalize | None) -> None:
        """Find the unit that ``auto_scale`` would give the logs' returns, unless it has."""
        if not self.settings.auto_scale:
            scale = Scale(logs.observation_space)
            rewards = logs.rewards if normalizer is None else normalizer.normalize_reward(logs.rewards)
            add_rewards(
                rewards, logs.dones > logs.timeouts, self.settings.discount, np.zeros((1, 2)), scale.returns.numpy()
            )
            self.unit = scale.fitting()[1]

    def mark(self, batch: Batch, n_updates: int) -> None:
        if self.is_offline:
            self.last_update = n_updates
        if (
            self.last_update is not None
            and self.settings.conservatism
            and (share := 0.5 ** ((n_updates - self.last_update) / _HALF_LIFE)) > _LEAST_SHARE
        ):
            batch.conservatism = np.array(share * self.settings.conservatism, np.float32)
            batch.value_unit = np.array(self.unit, np.float32)
