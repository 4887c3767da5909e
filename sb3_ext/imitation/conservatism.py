"""The strength of the penalty that keeps a policy near the logged actions, during ``learn_offline`` and after it.

The update rules apply the penalty: CQL's for discrete actions, and TD3+BC's for continuous ones. Its weight is the
``conservatism`` setting, times three factors from here:

- The *tightness* of the logs. Logs that vary little, or are short, say little about other actions, and need a
  stronger penalty.
- On broad logs, the factor that a trial has chosen (``algorithms/conservatism_trial.py``).
- A decay, once the model goes on to learn from an environment.

The breadth of the logs also decides how many of their rewards a target may sum.
"""

import zlib
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.auto_scale.value_range import RewardHistory, whole_range
from sb3_ext.envs.actions import BoxActions, action_vectors, actions_for, observation_vectors
from sb3_ext.envs.observations import select_rows
from sb3_ext.imitation.logged_actions import LoggedActions
from sb3_ext.policies.return_scale import HALF_RANGE
from sb3_ext.replay.batch import Batch
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.settings import Settings
from sb3_ext.utils.regression import at_most
from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import State

# Where no reason is given for a value below, it was found by trial.

# Decay the penalty slowly when fine-tuning, because the values of unseen actions are still overestimated. It halves
# in this many updates. A linear decay would lose its whole effect within its last few.
_HALF_LIFE = 2000
# The penalty is dropped once it has decayed to this share.
_NEGLIGIBLE_SHARE = 1e-3

# The tightness is 1 where the noise on a logged action in [-1, 1] has a standard deviation in this range. Beyond
# either end it goes as the inverse of the variance, so that the policy moves about as far as the logs did.
_USUAL_DEVIATIONS = (0.1, 0.25)
# The measured deviation is clipped to this range, which bounds the tightness.
_DEVIATION_LIMITS = (1e-3, 0.5)

# The tightness is 1 where at least this share of the logged discrete actions are not their state's usual one. Broader
# logs need no lower value, since CQL's soft maximum loosens the penalty by itself.
_USUAL_EXCEPTIONS = 0.03
# A smaller share counts as this one, which bounds the tightness.
_MIN_EXCEPTIONS = 1e-3

# Logs with fewer rows than this are tighter by the square root of the shortfall, as the errors of their values are.
_USUAL_ROWS = 5000
# That factor is at most this. Any more would leave nothing but cloning.
_MAX_SHORTNESS = 3.0

# Logs are *broad* if at least this share of their discrete actions are not the usual one, or if the noise on every
# entry of a continuous action reaches the usual range. Narrower logs seldom support another policy's estimate.
_BROAD_EXCEPTIONS = 0.1

# To bound its time and RAM, measuring samples at most this many rows,
_MAX_ROWS = 20_000
# and fewer if their observations would have more entries than this in all,
_MAX_ENTRIES = 2**22
# but that limit never brings the sample below this many rows.
_MIN_ROWS = 200


class Spread(NamedTuple):
    """What follows from how much the logged actions vary."""

    tightness: list[float]  # How many times the usual penalty: for each entry of a continuous action, or one value.
    is_broad: bool


def spread_of(logs: ReplayBuffer) -> Spread:
    """Measure how much the logged actions vary within a state."""
    space = actions_for(logs.action_space)
    rng = np.random.default_rng(0)

    # Fit a model of the logged action to a sample. Masks decide which actions are taken, so they count as state.
    rows_that_fit = _MAX_ENTRIES // spaces.flatdim(logs.observation_space)
    n_rows = min(max(rows_that_fit, _MIN_ROWS), _MAX_ROWS)
    index = (at_most(n_rows, np.arange(logs.size()), rng), 0)  # Logs are stored as one environment.
    states = observation_vectors(logs.observation_space, select_rows(logs.observations, index))
    masks = logs.get_state().get("masks")
    if masks is not None:
        masks_before_step = masks[index][:, 0]
        states = np.hstack([states, masks_before_step])
    model = LoggedActions(space, states, action_vectors(space, logs.actions[index]), rng)

    shortness = float(np.clip(np.sqrt(_USUAL_ROWS / logs.size()), 1, _MAX_SHORTNESS))
    if isinstance(space, BoxActions):
        deviations = model.deviations.clip(*_DEVIATION_LIMITS)
        nearest_usual = deviations.clip(*_USUAL_DEVIATIONS)
        is_broad = bool(deviations.min() >= min(_USUAL_DEVIATIONS))
        return Spread((shortness * np.square(nearest_usual / deviations)).tolist(), is_broad)
    exceptions = max(model.exceptions(), _MIN_EXCEPTIONS)
    return Spread([shortness * max(_USUAL_EXCEPTIONS / exceptions, 1.0)], exceptions >= _BROAD_EXCEPTIONS)


class Conservatism(Stateful):
    """Measures the logs, and gives each batch the weight of the conservative penalty."""

    state_names = (
        "last_offline_update",
        "value_unit",
        "tightness",
        "actions_checksum",
        "are_logs_broad",
        "trial_factor",
        "updates_since_trial",
        "auto_n_steps",
    )

    def __init__(self, settings: Settings):
        self.settings = settings
        self.is_offline = False  # True during `learn_offline`.
        self.last_offline_update: int | None = None  # `n_updates` at the latest update in `learn_offline`.
        self.value_unit = 1.0  # The networks' value that `auto_scale` would make 1.
        self.tightness = [1.0]
        self.actions_checksum = 0  # Identifies the logs whose tightness that is.
        self.are_logs_broad = False
        self.trial_factor = 1.0  # The factor that the latest trial on these logs chose.
        self.updates_since_trial = 0  # Counts only the updates of `learn_offline` on these logs.
        self.auto_n_steps: int | None = None  # The `n_steps` that `auto` chose, if it chose them.

    @property
    def has_learned(self) -> bool:
        """Whether ``learn_offline`` has ever updated this model."""
        return self.last_offline_update is not None

    def n_steps_in_logs(self) -> int:
        """Return how many rewards a target from the logs sums.

        The later rewards of a sum follow from the logged actions. In broad logs many of those are random, and their
        cost would be charged to the first action. An ``n_steps`` of the user's own is kept all the same.
        """
        n_steps = self.settings.n_steps
        if self.is_offline and self.are_logs_broad and n_steps == self.auto_n_steps:
            return 1
        return n_steps

    def get_state(self) -> State:
        """Return the state. A model that has never learnt offline has measured nothing."""
        return super().get_state() if self.has_learned else {"auto_n_steps": self.auto_n_steps}

    def measure(self, logs: ReplayBuffer, normalizer: VecNormalize | None) -> None:
        """Find the tightness of logs that are new, and the unit that ``auto_scale`` would give their returns."""
        checksum = zlib.crc32(logs.actions.tobytes(), logs.size())
        if checksum != self.actions_checksum:
            self.tightness, self.are_logs_broad = spread_of(logs)
            self.actions_checksum = checksum
            self.trial_factor = 1.0
            self.updates_since_trial = 0
        if self.settings.auto_scale:
            return  # The values are in that unit already.
        rewards = logs.rewards if normalizer is None else normalizer.normalize_reward(logs.rewards)
        reach = whole_range([RewardHistory(logs, self.settings.discount, rewards)]).reach
        self.value_unit = reach / HALF_RANGE if reach > 0 else 1.0

    def mark(self, batch: Batch, n_updates: int) -> None:
        """Set ``batch.conservatism`` and ``batch.value_unit``, if the penalty applies at this update."""
        if self.is_offline:
            self.last_offline_update = n_updates
        if self.last_offline_update is None or not self.settings.conservatism:
            return
        share = 0.5 ** ((n_updates - self.last_offline_update) / _HALF_LIFE)
        if share > _NEGLIGIBLE_SHARE:
            # The tightness decays towards 1 as well, or fine-tuning after tight logs would take many half-lives.
            weight = share * self.settings.conservatism * self.trial_factor
            weights = [weight * tightness**share for tightness in self.tightness]
            batch.conservatism = np.array(weights, np.float32)
            batch.value_unit = np.array(self.value_unit, np.float32)
