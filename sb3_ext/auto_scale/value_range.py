"""Choosing, from stored rewards, the range of values that a network must be able to represent.

On a control task the first random episodes can cost a thousand times as much as good ones. In a range that holds them
all, the differences between good actions are too small for a network to see. So ``range_around_policy`` centres on the
latest returns, and reaches only as far as the present policy needs. Values below the range are all just "very bad".
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_ext.replay.any_buffer import oldest_first
from sb3_ext.utils.jit import kernel

# The recent steps, which stand for the present policy, are this share of the buffer.
_RECENT_SHARE = 0.1
# They are also at least this many, and at least this many of each environment, so that they span a usual horizon.
_FEWEST_RECENT_STEPS = 1000
_FEWEST_RECENT_ROWS = 100
# A loss is sudden if it is this many times as large as that of the step before.
_SUDDEN = 10.0
# The range reaches this many times as far as a step's reward can exceed the mean. A loss that is clipped to the range
# then still outweighs the gain of a bet that is lost once in this many steps, however slowly the loss comes in.
_BET_ODDS = 100.0
# The same for a sudden loss that the policy has learnt to avoid. If the range held the whole cost of, say, an
# emergency shutdown, the network could not resolve the small costs of normal operation.
_SUDDEN_BET_ODDS = 1000.0
# A single cost is stray if it is this many times as far from the usual reward as all other rewards. Little is lost by
# doubting it: if it is real, it comes again as long as the policy risks it.
_STRAY_COST = 10.0
# A single gain gets far more trust, because a first success may never come again unless it is learnt.
_STRAY_GAIN = 1e4
# A range still serves if it is this many times too wide, or too narrow. The support has a margin for the latter.
_SLACK = 1.2
# The slack for a range that is too wide grows by this much, if narrowing it would shift its centre by a whole reach.
_SLACK_PER_SHIFT = 2.0
# A range around 0 with headroom reaches this many times as far as any return.
_HEADROOM_AROUND_ZERO = 2.0
# Returns that differ by less than this share of their size count as equal.
_EQUAL_RETURNS = 1e-3


class ValueRange(NamedTuple):
    """The values within ``reach`` of ``centre``. The reach is 0 if every reward was 0."""

    centre: float
    reach: float


@kernel
def _discounted_returns(rewards: np.ndarray, discounts: np.ndarray, last_value: float) -> np.ndarray:
    returns = np.empty_like(rewards)
    following = np.full(rewards.shape[1], last_value)
    for row in range(len(rewards) - 1, -1, -1):
        for env in range(rewards.shape[1]):
            following[env] = rewards[row, env] + discounts[row, env] * following[env]
            returns[row, env] = following[env]
    return returns


@kernel
def _largest_sudden_loss(rewards: np.ndarray, discounts: np.ndarray, starts: np.ndarray, value: float) -> float:
    """Return the most that one step has lost without warning, if every state is taken to have the same ``value``.

    A step loses by a low reward, or by a termination that forfeits the value. Costs that build up step by step, as
    when a plant drifts away from its set point, do not count: they come in states whose value is already low.
    """
    largest = 0.0
    previous = np.zeros(rewards.shape[1])
    for row in range(len(rewards)):
        for env in range(rewards.shape[1]):
            loss = value - (rewards[row, env] + discounts[row, env] * value)
            if starts[row, env] or loss > _SUDDEN * previous[env]:
                largest = max(largest, loss)
            previous[env] = loss
    return largest


class RewardHistory:
    """A buffer's rewards in the order of time, and their discounted returns. Arrays are ``(rows, n_envs)``.

    A return runs on through a time limit into the next episode, since values have no time limit either.

    :param buffer: Has at least one step.
    :param gamma: The discount.
    :param rewards: Stands in for ``buffer.rewards``, for instance after normalisation.
    """

    def __init__(self, buffer: ReplayBuffer, gamma: float, rewards: np.ndarray | None = None):
        rows = oldest_first(buffer)[0]
        self.rewards = (buffer.rewards if rewards is None else rewards)[rows].astype(np.float64)
        self.discounts = np.where(buffer.dones[rows] > buffer.timeouts[rows], 0.0, gamma)
        self.starts = np.roll(buffer.dones[rows] > 0, 1, axis=0)
        self.starts[0] = not buffer.full
        self.largest_discount = float(self.discounts.max())  # It is 0 if every episode has a single step.

        # An autoreset step is no step of the task, so a return passes through it unchanged.
        self.is_step = np.ones(self.rewards.shape, bool)
        if getattr(buffer, "gaps", None) is not None:
            self.is_step = ~buffer.gaps[rows]  # type: ignore[attr-defined]
            self.rewards[~self.is_step] = 0.0
            self.discounts[~self.is_step] = 1.0

        n_recent = max(int(_RECENT_SHARE * len(rows)), _FEWEST_RECENT_STEPS // buffer.n_envs, _FEWEST_RECENT_ROWS)
        self.recent = slice(-n_recent, None)
        self.stray_reward = self._replace_stray_reward()
        self.returns = _discounted_returns(self.rewards, self.discounts, self._mean_recent_value())

    def recent_rewards(self) -> np.ndarray:
        """Return the rewards of the recent steps, as a flat array."""
        return self.rewards[self.recent][self.is_step[self.recent]]

    def _replace_stray_reward(self) -> float | None:
        """Put the usual reward in the place of a single one that dwarfs all others, and return that one, if any."""
        usual = float(np.median(self.recent_rewards()))
        distances = (np.abs(self.rewards - usual) * self.is_step).ravel()
        farthest = distances.argmax()
        offset = self.rewards.flat[farthest] - usual
        distances[farthest] = 0.0
        others = distances.max() or abs(usual)
        # Where all other rewards are 0, this one is all that there is to learn from.
        if others == 0 or -_STRAY_COST * others <= offset <= _STRAY_GAIN * others:
            return None
        self.rewards.flat[farthest] = usual
        return float(usual + offset)

    def _mean_recent_value(self) -> float:
        """Estimate what follows the newest step: the mean recent reward, times the mean horizon."""
        discounting = (1 - self.discounts[self.recent]).sum()
        return float(self.rewards[self.recent].sum() / (discounting or 1.0))


def range_around_policy(
    own: RewardHistory,
    others: Sequence[RewardHistory] = (),
    has_headroom: bool = False,
    in_use: ValueRange | None = None,
) -> ValueRange:
    """Return the range that the present policy needs, centred on the median of its recent returns.

    The range is symmetric, so that the policy's usual value keeps its place while the range widens or shrinks.

    :param own: The steps that the policy and its forerunners took.
    :param others: Further steps that it learns from, such as demonstrations.
    :param has_headroom: Also leave room for a policy that is far better than the recent steps.
    :param in_use: The present range. It is returned as long as it serves.
    """
    histories = [own, *others]
    recent_returns = own.returns[own.recent]
    recent_rewards = own.recent_rewards()
    centre = float(np.median(recent_returns))
    lowest, highest = _extreme_returns(histories)
    if has_headroom:
        best_reward = recent_rewards.max()
        hoped_for = _hoped_for_return(recent_returns.min(), recent_returns.max(), best_reward, own.largest_discount)
        highest = max(highest, hoped_for)

    # Cover the best that was ever reached, and all places where the policy now goes.
    reach = max(highest - centre, centre - recent_returns.min())
    # Cover disasters that strike at once, even if the policy has avoided them for long.
    reach = max(reach, _sudden_loss_to_cover(histories, centre, recent_rewards.mean()))
    # Leave enough room below that a slow disaster outweighs what tempts the policy to risk it.
    temptation = recent_rewards.max() - recent_rewards.mean()
    reach = max(reach, min(_BET_ODDS * temptation, centre - lowest))
    needed = _with_some_reach(centre, reach)

    # With a sparse reward, the median can jump between failure and success, although one range serves both.
    if in_use is not None and not _is_worth_narrowing(in_use, needed):
        bottom = max(centre - reach, lowest)
        if max(in_use.centre - bottom, highest - in_use.centre) <= _SLACK * in_use.reach:
            return in_use
    return needed


def whole_range(
    histories: Sequence[RewardHistory], has_headroom: bool = False, includes_zero: bool = False
) -> ValueRange:
    """Return the range from the lowest return to the highest.

    :param histories: All steps that are learnt from.
    :param has_headroom: Also leave room for a policy that is far better than these steps.
    :param includes_zero: Reach to 0 even if no episode terminates. After a termination, the value is 0.
    """
    lowest, highest = _extreme_returns(histories)
    if includes_zero or any((history.discounts == 0).any() for history in histories):
        lowest = min(lowest, 0.0)
        highest = max(highest, 0.0)
    if has_headroom:
        best_reward = max(history.rewards[history.is_step].max() for history in histories)
        highest = max(highest, _hoped_for_return(lowest, highest, best_reward, histories[0].largest_discount))
    return _with_some_reach((lowest + highest) / 2, (highest - lowest) / 2)


def range_around_zero(histories: Sequence[RewardHistory], has_headroom: bool, in_use: ValueRange | None) -> ValueRange:
    """Return a range for a game: centred on 0, where a new network's values are, and never narrower than before.

    :param histories: All steps that are learnt from.
    :param has_headroom: Also leave room for a policy that is far better than these steps.
    :param in_use: The present range.
    """
    lowest, highest = _extreme_returns(histories)
    reach = float(max(-lowest, highest))
    if has_headroom:
        reach *= _HEADROOM_AROUND_ZERO
    return ValueRange(0.0, reach if in_use is None else max(reach, in_use.reach))


def _is_worth_narrowing(in_use: ValueRange, needed: ValueRange) -> bool:
    """Return whether the needed range is so much narrower that the finer resolution makes up for the move.

    Moving the centre shifts every value until the network has learnt it anew. Actions that the policy no longer tries
    are corrected last, and can lure it away meanwhile. So the farther the centre has to go, the more must be gained.
    """
    shift_in_reaches = abs(needed.centre - in_use.centre) / in_use.reach
    slack = _SLACK + _SLACK_PER_SHIFT * min(shift_in_reaches, 1.0)
    return in_use.reach > slack * needed.reach


def _sudden_loss_to_cover(histories: Sequence[RewardHistory], centre: float, mean_reward: float) -> float:
    """Return the largest sudden loss, or as much of it as deters the policy from any gain that a step has offered."""
    loss = max(_largest_sudden_loss(each.rewards, each.discounts, each.starts, centre) for each in histories)
    largest_gain = max(each.rewards[each.is_step].max() for each in histories) - mean_reward
    return min(loss, _SUDDEN_BET_ODDS * largest_gain) if largest_gain > 0 else loss


def _extreme_returns(histories: Sequence[RewardHistory]) -> tuple[float, float]:
    lowest = min(history.returns.min() for history in histories)
    highest = max(history.returns.max() for history in histories)
    return lowest, highest


def _hoped_for_return(lowest: float, highest: float, best_reward: float, gamma: float) -> float:
    """Go beyond the highest return by the returns' spread, but not beyond the best reward at every step."""
    best_possible = best_reward / (1 - gamma) if gamma < 1 else math.inf
    return min(highest + (highest - lowest), best_possible)


def _with_some_reach(centre: float, reach: float) -> ValueRange:
    """Where all returns are equal, reach to 0: with a constant reward, only a termination can make a difference."""
    if reach <= _EQUAL_RETURNS * abs(centre):
        reach = abs(centre)
    return ValueRange(float(centre), float(reach))
