"""The returns of ``auto_scale`` in training: sliding the return scale, and converting rewards, values and logs.

Now and then a goal for the scale is computed from the stored rewards (see ``value_range.py``). Each update then moves
the scale a little towards it, so slowly that the networks follow by ordinary learning. That works alike for every head.

Unlike PopArt (van Hasselt et al. 2016), it does not rewrite the last layer to keep the values. That layer's weights
would grow as the range shrinks, and magnify the noise of the other layers, so that no resolution would be gained. The
exception is ``center_returns=False``, whose range only widens.
"""

import math
import warnings
from typing import cast

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_ext.auto_scale.value_range import (
    RewardHistory,
    ValueRange,
    range_around_policy,
    range_around_zero,
    whole_range,
)
from sb3_ext.policies.discrete import ActionValueNetwork
from sb3_ext.policies.heads import CategoricalHead, ImplicitQuantileHead, QuantileHead, ScalarHead
from sb3_ext.policies.return_scale import HALF_RANGE, V_MAX, V_MIN, ReturnScale
from sb3_ext.replay.any_buffer import has_built_in_sampling
from sb3_ext.replay.batch import Batch
from sb3_ext.rules.base import Rule
from sb3_ext.settings import Settings
from sb3_ext.utils.jit import kernel
from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import State
from sb3_ext.utils.user_code import is_user_class

# A new goal is computed after this many updates.
_UPDATES_PER_GOAL = 100
# Computing one reads the whole buffer, so a large buffer gets one update between goals for each so many of its steps.
_STEPS_PER_UPDATE = 100
# A goal is ignored if it moves neither end of the range by this share of the width. Then the scale can come to rest.
_TOLERANCE = 0.1
# An update moves an end of the range by at most this share of the width. Widening is faster, because rewards and
# targets may be clipped until it is done. Both were found by trial.
_SHRINKING_SPEED = 0.003
_WIDENING_SPEED = 0.01
# Below this learning rate a network follows more slowly, and the speeds fall in proportion.
_FULL_SPEED_LEARNING_RATE = 3e-4
# The values from fewer updates than this are not worth keeping, so the scale may still jump.
_UPDATES_WORTH_KEEPING = 10
# A scaled reward is clipped to the width of the support, so that a stray one cannot swamp its batch.
_LARGEST_REWARD = V_MAX - V_MIN
# A stray reward gets a warning if it is this many times the reach. A smaller one is often just the first of its kind.
_STRAY_WORTH_A_WARNING = 100.0
# The heads whose outputs are values, and not probabilities.
_HEADS_THAT_GIVE_VALUES = (ScalarHead, QuantileHead, ImplicitQuantileHead)


@kernel
def _scale_rewards(rewards: np.ndarray, discounts: np.ndarray, centre_and_unit: np.ndarray) -> None:
    centre, unit = centre_and_unit
    for index in range(len(rewards)):
        # Taking `(1 - discount) * centre` from each reward takes exactly `centre` from each value.
        reward = (rewards[index] - (1 - np.float64(discounts[index])) * centre) / unit
        rewards[index] = min(max(reward, -_LARGEST_REWARD), _LARGEST_REWARD)


class ReturnScaling(Stateful):
    """Moves a policy's ``ReturnScale``, and converts by it. Without ``auto_scale`` there is none, and values stay."""

    state_names = ("goal", "next_goal_at", "first_update", "has_warned")

    def __init__(self, settings: Settings):
        self.settings = settings
        self.scale: ReturnScale | None = None
        self.goal: list[float] | None = None  # A centre and a unit. None while the scale is at rest.
        self.next_goal_at = 0  # A count of updates.
        self.first_update: int | None = None  # The one that had the first scale. None if that came with given weights.
        self.has_warned = False

    def get_state(self) -> State:
        return {} if self.scale is None else super().get_state()

    # ---- Moving the scale

    def follow_returns(self, rule: Rule, buffer: ReplayBuffer, is_from_logs: bool, n_updates: int) -> None:
        """Move the scale by one update's worth, before that update.

        :param rule: Has the value network's head and optimiser.
        :param buffer: The replay buffer, with its demonstrations.
        :param is_from_logs: Whether the update learns from the demonstrations alone.
        :param n_updates: The number of updates before this one.
        """
        scale = self.scale
        if scale is None:
            return
        if n_updates >= self.next_goal_at:
            self._set_goal(scale, self._needed_range(scale, rule, buffer, is_from_logs), n_updates)
            self.next_goal_at = n_updates + self._updates_until_next_goal(buffer, n_updates)
        if self.goal is not None:
            if self._can_keep_values(scale, rule):
                self._jump_keeping_values(scale, self.goal, rule)
            else:
                learning_rate = float(rule.networks[-1].optimizer.param_groups[0]["lr"])
                self._slide(scale, self.goal, learning_rate, n_updates)

    def _needed_range(self, scale: ReturnScale, rule: Rule, buffer: ReplayBuffer, is_from_logs: bool) -> ValueRange:
        sources = [buffer, getattr(buffer, "demonstrations", None)]
        histories = [RewardHistory(source, self.settings.discount) for source in sources if source and source.size()]
        if not histories:
            return ValueRange(0.0, 0.0)

        has_headroom = isinstance(rule.head, CategoricalHead)  # It cannot give a value above its support.
        if not self.settings.center_returns:
            needed = range_around_zero(histories, has_headroom, self._range_in_use(scale))
        elif not has_built_in_sampling(buffer):
            # Its batches may have other rewards than were stored, as HER's do, which pay 0 for a success.
            needed = whole_range(histories, has_headroom, includes_zero=True)
        elif is_from_logs:
            # There is no behaviour to follow.
            needed = whole_range(histories, has_headroom)
        elif is_user_class(type(rule)) or (rule.head is not None and is_user_class(type(rule.head))):
            # The user's loss may not clip its targets, and would then be swamped by those far below the range.
            needed = whole_range(histories, has_headroom)
        else:
            needed = range_around_policy(histories[0], histories[1:], has_headroom, self._range_in_use(scale))
            if _pays_mostly_at_the_end(histories[0]):
                # The median return is then near one end of all returns, and half of a range around it lies unused.
                whole = whole_range(histories, has_headroom)
                if whole.reach <= needed.reach:
                    needed = whole
        self._warn_of_stray_reward(histories, needed)
        return needed

    def _range_in_use(self, scale: ReturnScale) -> ValueRange | None:
        centre, unit = scale.centre_and_unit()
        return ValueRange(centre, unit * HALF_RANGE) if self._has_scale(scale) else None

    def _has_scale(self, scale: ReturnScale) -> bool:
        """Whether a scale has been chosen, by this model or by the one that its weights came from."""
        return self.first_update is not None or scale.centre_and_unit() != [0, 1]

    def _set_goal(self, scale: ReturnScale, needed: ValueRange, n_updates: int) -> None:
        if needed.reach == 0:
            return
        goal = [needed.centre, needed.reach / HALF_RANGE]
        if not self._has_scale(scale):
            # This is the first scale. The networks are new, or have only learnt that all values are 0.
            self.first_update = n_updates
            scale.use(*goal)
        self.goal = goal if _distance(scale.centre_and_unit(), goal) > _TOLERANCE else None

    def _updates_until_next_goal(self, buffer: ReplayBuffer, n_updates: int) -> int:
        wait = max(_UPDATES_PER_GOAL, buffer.size() * buffer.n_envs // _STEPS_PER_UPDATE)
        if self.first_update is None:
            return wait
        # The first goals may rest on a few steps, so they are soon replaced.
        return min(wait, n_updates - self.first_update + 1)

    def _can_keep_values(self, scale: ReturnScale, rule: Rule) -> bool:
        """Whether the range only widens around 0, and the networks' outputs are values that can be rescaled."""
        if self.settings.center_returns or type(rule.head) not in _HEADS_THAT_GIVE_VALUES:
            return False
        centre, _ = scale.centre_and_unit()  # Weights from another model may have brought a centre with them.
        return centre == 0 and isinstance(rule.networks[0].online, ActionValueNetwork)

    def _jump_keeping_values(self, scale: ReturnScale, goal: list[float], rule: Rule) -> None:
        """Take the goal's wider unit at once, and shrink the networks' outputs by as much.

        Otherwise every value would grow with the unit, and a slow target network would keep that error for long.
        """
        _, unit = scale.centre_and_unit()
        _, goal_unit = goal
        online, target, _ = rule.networks[0]
        with rule.engine.lock:  # Another thread may be asking for values.
            for network in (online, target):
                cast(ActionValueNetwork, network).multiply_outputs(unit / goal_unit)
            scale.use(*goal)
        self.goal = None

    def _slide(self, scale: ReturnScale, goal: list[float], learning_rate: float, n_updates: int) -> None:
        centre, unit = scale.centre_and_unit()
        goal_centre, goal_unit = goal
        speed = _WIDENING_SPEED if goal_unit > unit else _SHRINKING_SPEED
        speed *= min(learning_rate / _FULL_SPEED_LEARNING_RATE, 1.0)
        if self.first_update is not None:
            # At first little has been learnt that a fast move could spoil.
            age = n_updates - self.first_update
            speed = math.inf if age < _UPDATES_WORTH_KEEPING else max(speed, 1 / age)

        distance = _distance([centre, unit], goal)
        if distance <= speed:
            scale.use(goal_centre, goal_unit)
            self.goal = None
        else:
            share = speed / distance
            scale.use(centre + share * (goal_centre - centre), unit + share * (goal_unit - unit))

    def _warn_of_stray_reward(self, histories: list[RewardHistory], needed: ValueRange) -> None:
        for history in histories:
            stray = history.stray_reward
            if stray is not None and abs(stray) > _STRAY_WORTH_A_WARNING * needed.reach and not self.has_warned:
                self.has_warned = True
                warnings.warn(
                    f"One reward of {stray:.3g} is huge beside all others, so `auto_scale` takes it for a fault and "
                    "clips it. It counts in full if a second reward of such a size comes.",
                    stacklevel=2,
                )

    # ---- Converting

    def scale_rewards(self, batch: Batch) -> None:
        """Put a batch's rewards into the networks' units, in place."""
        if self.scale is not None:
            _scale_rewards(batch.rewards, batch.discounts, self.scale.array("numbers"))

    def in_env_units(self, values: np.ndarray) -> np.ndarray:
        """Convert a network's values to the environment's units."""
        if self.scale is None:
            return values
        centre, unit = self.scale.centre_and_unit()
        return centre + unit * values

    def logs_in_env_units(self, logged: dict[str, float]) -> dict[str, float]:
        """Convert the values that an update logged, in place. The critic's losses stay as the optimiser sees them."""
        if self.scale is not None:
            centre, unit = self.scale.centre_and_unit()
            logged["mean_q"] = centre + unit * logged["mean_q"]
            logged["td_error"] = unit * logged["td_error"]
            if "actor_loss" in logged:  # It is minus a value.
                logged["actor_loss"] = unit * logged["actor_loss"] - centre
            logged["value_unit"] = unit
        return logged


def _pays_mostly_at_the_end(history: RewardHistory) -> bool:
    """Return whether some episodes terminate and most steps pay nothing, as in a task with a goal."""
    has_terminations = (history.discounts == 0).any()
    return bool(has_terminations and np.count_nonzero(history.rewards) < np.count_nonzero(history.is_step) / 2)


def _distance(current: list[float], goal: list[float]) -> float:
    """Return how far the end of the range that has farther to go is from its goal, as a share of the width."""
    centre, unit = current
    goal_centre, goal_unit = goal
    return (abs(goal_centre - centre) + HALF_RANGE * abs(goal_unit - unit)) / (2 * HALF_RANGE * unit)
