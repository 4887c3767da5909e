"""Holding a policy to the logged actions: while it learns from logs alone, and for a while after."""

import zlib

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.envs.actions import BoxActions, actions_for, encoded, flat
from sb3_ext.envs.observations import take
from sb3_ext.imitation.logged_actions import LoggedActions
from sb3_ext.policies.scale import Scale, add_rewards
from sb3_ext.replay.batch import Batch
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.settings import Settings
from sb3_ext.utils.regression import at_most
from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import State

# Let go at once, the values of actions that were never tried would lead the policy before any had been corrected.
_HALF_LIFE, _LEAST_SHARE = 2000, 1e-3  # In updates. A straight line would let go within its last few.
# The hold is usual where the noise on an action in [-1, 1] has a deviation between these. Beyond either it goes as the
# inverse of the variance, so that the policy moves about as far as the logs did.
_USUAL_DEVIATIONS, _LEAST_DEVIATION, _MOST_DEVIATION = (0.1, 0.25), 1e-3, 0.5
# For discrete actions it is usual from this share of exceptions on. The soft maximum loosens it on broad logs.
_USUAL_EXCEPTIONS, _FEWEST_EXCEPTIONS = 0.03, 1e-3
_MOST_ROWS, _MOST_ENTRIES = 20_000, 2**22


def tightness_for(logs: ReplayBuffer) -> list[float]:
    """How many times the usual hold these logs need: on each entry of a continuous action, or on a discrete one."""
    space, rng = actions_for(logs.action_space), np.random.default_rng(0)
    size = min(max(_MOST_ENTRIES // spaces.flatdim(logs.observation_space), 200), _MOST_ROWS)
    rows = at_most(size, np.arange(logs.size()), rng), 0
    states, masks = flat(logs.observation_space, take(logs.observations, rows)), logs.get_state().get("masks")
    states = states if masks is None else np.hstack([states, masks[rows][:, 0]])
    usual = LoggedActions(space, states, encoded(space, logs.actions[rows]), rng)
    if isinstance(space, BoxActions):
        deviations = usual.deviations.clip(_LEAST_DEVIATION, _MOST_DEVIATION)
        return np.square(deviations.clip(*_USUAL_DEVIATIONS) / deviations).tolist()
    return [max(_USUAL_EXCEPTIONS / max(usual.exceptions(), _FEWEST_EXCEPTIONS), 1.0)]


class Conservatism(Stateful):
    state_names = ("last_update", "unit", "tightness", "actions_seen")

    def __init__(self, settings: Settings):
        self.settings, self.is_offline = settings, False
        self.last_update: int | None = None  # The latest from logs alone.
        self.unit = 1.0  # Of the values that the networks give.
        self.tightness, self.actions_seen = [1.0], 0

    @property
    def has_learned(self) -> bool:
        return self.last_update is not None

    def get_state(self) -> State:
        return super().get_state() if self.has_learned else {}

    def measure(self, logs: ReplayBuffer, normalizer: VecNormalize | None) -> None:
        """Find how tight a hold the logs need, and the unit that ``auto_scale`` would give their returns."""
        if (mark := zlib.crc32(logs.actions.tobytes(), logs.size())) != self.actions_seen:
            self.tightness, self.actions_seen = tightness_for(logs), mark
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
            # A tight hold eases sooner, or fine-tuning would take many half-lives to begin.
            batch.conservatism = np.array(
                [share * self.settings.conservatism * each**share for each in self.tightness], np.float32
            )
            batch.value_unit = np.array(self.unit, np.float32)
