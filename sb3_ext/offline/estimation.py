"""Fitted Q evaluation (Le et al. 2019). The critic is linear in random features, so each fit is exact."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th

from sb3_ext._spaces import BoxActions, actions_for, take, to_tensors
from sb3_ext.algorithms.inspection import normalizer_of
from sb3_ext.algorithms.off_policy import OffPolicy
from sb3_ext.saving.demonstrations import Transitions, checked_transitions

_FEATURES, _RIDGE = 511, 1e-5
# Each sweep looks one step further. After six horizons, a quarter of a percent of a value is missing.
_HORIZONS, _LONGEST_HORIZON, _SWEEPS_PER_SEARCH = 6, 1000, 5
_MOST_ROWS, _MOST_STARTS, _ROWS_AT_ONCE = 30_000, 4096, 4096
# An action is unsupported if it has more leverage than this share of the logged ones, and than one sample in twenty.
_USUAL, _LEAST_LEVERAGE = 0.99, 0.05
_TOO_MANY_UNSUPPORTED, _TOO_MANY_BREAKS = 0.1, 0.1


@dataclass(frozen=True)
class Estimate:
    """Discounted returns from the logs' first states, in the environment's units. They run on through time limits.

    :param estimated: The model's, acting deterministically.
    :param logged: That of whatever made the logs, found in the same way.
    :param unsupported: The share of logged states in which the logs hold next to nothing like the model's action.
    """

    estimated: float
    logged: float
    unsupported: float


def estimate_return(model: Any, demonstrations: Any) -> Estimate:
    """Judge a model by logs alone. It warns if the model leaves the logged actions too far for that.

    :param model: An off-policy model. Its ``gamma`` discounts the returns.
    :param demonstrations: The logs, in any form that ``demonstrations=`` takes, with rows in episode order.
    """
    if not isinstance(model, OffPolicy):
        raise TypeError(f"`estimate_return` needs an off-policy model of sb3_ext, not {type(model).__name__}")
    logs = checked_transitions(demonstrations, model.observation_space, model.action_space, model.use_masking)
    goes_on, rng = ~(logs.terminated | logs.truncated), np.random.default_rng(0)
    # Both estimates leave out the steps whose next action was not logged.
    rows = np.flatnonzero(goes_on | logs.terminated)
    if logs.n_breaks > _TOO_MANY_BREAKS * len(goes_on) or not len(rows):
        raise ValueError(
            "The rows of `demonstrations` are not in episode order: too few start where the one before ended. "
            "Sort them, and mark the ends of episodes in `terminations` or `truncations`."
        )
    starts = np.flatnonzero(np.append(True, ~goes_on[:-1]))
    rows, starts = (rng.permutation(each)[:most] for each, most in ((rows, _MOST_ROWS), (starts, _MOST_STARTS)))
    following, pairs = rows + goes_on[rows], _Pairs(model, logs)
    features = _random_features(pairs.logged(rows[:_ROWS_AT_ONCE]), rng)

    current, chosen, logged = (
        th.cat([features(pair(some[first : first + _ROWS_AT_ONCE])) for first in range(0, len(some), _ROWS_AT_ONCE)])
        for pair, some in ((pairs.logged, rows), (pairs.chosen, following), (pairs.logged, following))
    )
    critic = _Critic(current, logs.rewards[rows], model.gamma * goes_on[rows])
    estimated = critic.mean_value(features(pairs.chosen(starts)), chosen)
    logged_return = critic.mean_value(features(pairs.logged(starts)), logged)

    own, usual = (critic.leverage(each[:_ROWS_AT_ONCE]) for each in (chosen, logged))
    unsupported = float((own > max(float(usual.quantile(_USUAL)), _LEAST_LEVERAGE)).double().mean())
    if unsupported > _TOO_MANY_UNSUPPORTED:
        warnings.warn(
            f"In {unsupported:.0%} of the logged states, the policy leaves the logged actions so far that its "
            "estimated return is a guess. Train with more `conservatism`, or log a wider range of actions.",
            stacklevel=2,
        )
    return Estimate(estimated, logged_return, unsupported)


def _product(left: th.Tensor, right: th.Tensor) -> th.Tensor:
    """``left.T @ right``, summed in float64."""
    parts = zip(left.split(_ROWS_AT_ONCE), right.split(_ROWS_AT_ONCE), strict=True)
    return th.stack([first.double().T @ second.double() for first, second in parts]).sum(dim=0)


class _Critic:
    """Regression from the features of the logged pairs, ``(B, F)``."""

    def __init__(self, features: th.Tensor, rewards: np.ndarray, discounts: np.ndarray):
        rewards, self.features = rewards.astype(float), features
        gram = _product(features, features)
        self.inverse = th.linalg.inv(gram + _RIDGE * len(rewards) * th.eye(len(gram)))
        # Values count from that of an average state, so that the ridge pulls towards it, and not towards 0.
        horizon = min(1 / max(1 - discounts.max(), 1e-9), _LONGEST_HORIZON)
        self.centre = float(rewards.mean() / max(1 - discounts.mean(), 1 / horizon))
        self.earned = _product(features, th.from_numpy(rewards - (1 - discounts) * self.centre))
        self.discounts, self.sweeps = th.from_numpy(discounts).float(), round(_HORIZONS * horizon)
        # No policy can earn more or less than this. Held to it, a critic that extrapolates cannot run away.
        endless, last = horizon * rewards[discounts > 0], rewards[discounts == 0]
        self.low, self.high = (float(bound(np.append(endless, last))) - self.centre for bound in (np.min, np.max))

    def mean_value(self, starts: th.Tensor, following: th.Tensor) -> float:
        """At ``starts``, for the policy whose next pair after each logged one is in ``following``."""
        # Apart from the few targets that meet a bound, a sweep is a small linear map.
        linear = _product(self.features, self.discounts[:, None] * following)
        weights = th.zeros_like(self.earned)
        for sweep in range(self.sweeps):
            if sweep % _SWEEPS_PER_SEARCH == 0:
                rows = self._cut_off(following @ weights.float()).nonzero().ravel()
                before, after = self.discounts[rows, None] * self.features[rows], following[rows]
            cut_off = self._cut_off(after @ weights.float()) @ before
            weights = self.inverse @ (self.earned + linear @ weights - cut_off)
        return self.centre + float((starts.double() @ weights).clamp(self.low, self.high).mean())

    def _cut_off(self, values: th.Tensor) -> th.Tensor:
        return values - values.clamp(self.low, self.high)

    def leverage(self, pairs: th.Tensor) -> th.Tensor:
        """About one over the number of logged pairs like each."""
        return ((pairs.double() @ self.inverse) * pairs).sum(dim=1)


class _Pairs:
    """Logged states, as the model's feature extractor sees them, each beside an action."""

    def __init__(self, model: Any, logs: Transitions):
        self.model, self.logs, self.actions = model, logs, actions_for(model.action_space)
        self.normalized = normalizer_of(model) or (lambda observations: observations)
        self.network = next(each for each in model.policy.modules() if getattr(each, "features_extractor", None))

    def logged(self, rows: np.ndarray) -> th.Tensor:
        return self._joined(self.normalized(take(self.logs.observations, rows)), self.logs.actions[rows])

    def chosen(self, rows: np.ndarray) -> th.Tensor:
        observations, masks = self.normalized(take(self.logs.observations, rows)), self.logs.masks
        options = {} if masks is None else {"action_masks": masks[rows, 0]}
        actions = self.model.predict(observations, deterministic=True, **options)[0]
        return self._joined(observations, self.actions.from_env(actions, len(rows), "`predict`"))

    @th.no_grad()
    def _joined(self, observations: Any, stored: np.ndarray) -> th.Tensor:
        self.model.policy.set_training_mode(False)
        tensors = to_tensors(observations, self.model.device)
        states = self.network.extract_features(tensors, self.network.features_extractor).cpu().double()
        actions = th.from_numpy(self.actions.for_networks(stored)).reshape(len(states), -1)
        if not isinstance(self.actions, BoxActions):
            actions = th.zeros(len(states), self.actions.n).scatter_(1, actions, 1.0)
        return th.cat([states, actions.double()], dim=1)


def _random_features(sample: th.Tensor, rng: np.random.Generator) -> Callable[[th.Tensor], th.Tensor]:
    """A constant and a layer of rectifiers, each with its kink at one of the sample's points."""
    mean, std = sample.mean(dim=0), sample.std(dim=0, correction=0)
    # An entry that is nearly constant in the logs, as an action may be, still has to show where the policy differs.
    std = th.where((sample.abs() <= 1).all(dim=0) & (sample == sample.round()).all(dim=0), 1.0, std)
    std = th.where(std > 1e-7 * mean.abs(), std, mean.abs().clamp(min=1))
    weights = th.from_numpy(rng.normal(size=(len(mean), _FEATURES))) / std[:, None] / len(mean) ** 0.5
    kinks = sample[rng.integers(len(sample), size=_FEATURES)] - mean
    biases = th.from_numpy(rng.normal(0, 0.1, _FEATURES)) - (kinks * weights.T).sum(dim=1)
    return lambda pairs: th.cat([((pairs - mean) @ weights + biases).relu(), th.ones(len(pairs), 1)], dim=1).float()
