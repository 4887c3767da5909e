"""Fitted Q evaluation (Le et al. 2019). The critic is linear in random features, so each fit is exact."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ext._as_trained import as_trained
from sb3_ext._spaces import BoxActions, actions_for, take, to_tensors
from sb3_ext.algorithms.inspection import discount_of, normalizer_of
from sb3_ext.algorithms.off_policy import OffPolicy
from sb3_ext.saving.demonstrations import Transitions, checked_transitions

_FEATURES, _RIDGE = 511, 1e-5
# Each sweep looks one step further. After six horizons, a quarter of a percent of a value is missing.
_HORIZONS, _LONGEST_HORIZON, _SWEEPS_PER_SEARCH = 6, 1000, 5
_MOST_ROWS, _MOST_STARTS, _ROWS_AT_ONCE = 30_000, 4096, 4096
# An action is unsupported where the logs take it with less than this chance, or this many deviations from theirs.
_LEAST_CHANCE, _DEVIATIONS, _LEAST_SPREAD, _IMITATION_RIDGE = 0.005, 2.5, 0.02, 1e-3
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


def estimate_return(model: OffPolicy, demonstrations: object) -> Estimate:
    """Judge a model by logs alone. It warns if the model leaves the logged actions too far for that.

    :param model: An off-policy model. Its latest ``gamma`` discounts the returns.
    :param demonstrations: The logs, in any form that ``demonstrations=`` takes, with rows in episode order.
    """
    if not isinstance(model, OffPolicy):
        raise TypeError(f"`estimate_return` needs an off-policy model of sb3_ext, not {type(model).__name__}")
    logs = checked_transitions(demonstrations, model.observation_space, model.action_space, model.use_masking)
    goes_on, rng = ~(logs.terminated | logs.truncated), np.random.default_rng(0)
    # Both estimates leave out the steps whose next action was not logged.
    rows = np.flatnonzero(goes_on | logs.terminated)
    if not len(rows):
        raise ValueError("`demonstrations` has no step that terminates or whose next action is known")
    if logs.n_breaks > _TOO_MANY_BREAKS * len(goes_on):
        raise ValueError(
            "The rows of `demonstrations` are not in episode order: too few start where the one before ended. "
            "Sort them, and mark the ends of episodes in `terminations` or `truncations`."
        )
    starts = np.flatnonzero(np.append(True, ~goes_on[:-1]))
    rows, starts = (rng.permutation(each)[:most] for each, most in ((rows, _MOST_ROWS), (starts, _MOST_STARTS)))
    current, following, first = (_read(model, logs, some) for some in (rows, rows + goes_on[rows], starts))
    features = _random_features(rng, current.states, current.logged)
    critic = _Critic(features(current.states, current.logged), logs.rewards[rows], discount_of(model) * goes_on[rows])
    estimated = critic.mean_value(features(first.states, first.chosen), features(following.states, following.chosen))
    logged = critic.mean_value(features(first.states, first.logged), features(following.states, following.logged))

    unsupported = _unsupported_share(current, isinstance(model.action_space, spaces.Box), rng)
    if unsupported > _TOO_MANY_UNSUPPORTED:
        warnings.warn(
            f"In {unsupported:.0%} of the logged states, the policy leaves the logged actions so far that its "
            "estimated return is a guess. Train with more `conservatism`, or log a wider range of actions.",
            stacklevel=2,
        )
    return Estimate(estimated, logged, unsupported)


def _product(left: th.Tensor, right: th.Tensor) -> th.Tensor:
    """``left.T @ right``, summed in float64."""
    parts = zip(left.split(_ROWS_AT_ONCE), right.split(_ROWS_AT_ONCE), strict=True)
    return th.stack([first.double().T @ second.double() for first, second in parts]).sum(dim=0)


def _ridge_inverse(features: th.Tensor, ridge: float) -> th.Tensor:
    return th.linalg.inv(_product(features, features) + ridge * len(features) * th.eye(features.shape[1]))


class _Critic:
    """Regression from the features of the logged pairs, ``(B, F)``."""

    def __init__(self, features: th.Tensor, rewards: np.ndarray, discounts: np.ndarray):
        rewards, self.features = rewards.astype(float), features
        self.inverse = _ridge_inverse(features, _RIDGE)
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


class _Rows(NamedTuple):
    """States as the model's feature extractor sees them, and two actions for each: in [-1, 1], or one-hot."""

    states: th.Tensor
    logged: th.Tensor
    chosen: th.Tensor


@th.no_grad()
def _read(model: OffPolicy, logs: Transitions, rows: np.ndarray) -> _Rows:
    actions, normalize, parts = actions_for(model.action_space), normalizer_of(model), []
    network = next(each for each in model.policy.modules() if getattr(each, "features_extractor", None))

    def encoded(stored: np.ndarray) -> th.Tensor:
        values = th.from_numpy(actions.for_networks(stored)).reshape(len(stored), -1)
        return values if isinstance(actions, BoxActions) else th.zeros(len(stored), actions.n).scatter_(1, values, 1.0)

    for some in np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE)):
        observations = take(logs.observations, some) if normalize is None else normalize(take(logs.observations, some))
        masks = {} if logs.masks is None else {"action_masks": logs.masks[some, 0]}
        with as_trained(model):
            chosen = actions.from_env(
                model.predict(observations, deterministic=True, **masks)[0], len(some), "`predict`"
            )
        states = network.extract_features(to_tensors(observations, model.device), network.features_extractor)
        parts.append((states.cpu(), encoded(logs.actions[some]), encoded(chosen)))
    return _Rows(*map(th.cat, zip(*parts, strict=True)))


def _random_features(rng: np.random.Generator, *blocks: th.Tensor) -> Callable[..., th.Tensor]:
    """A constant and a layer of rectifiers, each with its kink near a point of the sample. Each block counts alike."""
    sample = th.cat(blocks, dim=1).double()
    mean, std = sample.mean(dim=0), sample.std(dim=0, correction=0)
    std = th.where(((sample == 0) | (sample == 1)).all(dim=0), 1.0, std)  # A rare choice is no further from the others.
    std = th.where(std > 1e-7 * mean.abs(), std, mean.abs().clamp(min=1))
    widths = th.cat([th.full(block.shape[1:], len(blocks) * block.shape[1]) for block in blocks])
    weights = th.from_numpy(rng.normal(size=(len(mean), _FEATURES))) / (std * widths.sqrt())[:, None]
    kinks = sample[rng.integers(len(sample), size=_FEATURES)] - mean
    biases = th.from_numpy(rng.normal(0, 0.1, _FEATURES)) - (kinks * weights.T).sum(dim=1)

    def features(*given: th.Tensor) -> th.Tensor:
        hidden = th.addmm(biases.float(), (th.cat(given, dim=1) - mean).float(), weights.float()).relu_()
        return th.cat([hidden, th.ones(len(hidden), 1)], dim=1)

    return features


def _unsupported_share(rows: _Rows, is_continuous: bool, rng: np.random.Generator) -> float:
    """Half of the rows show which actions the logs take where, and the other half are judged by that."""
    features, half = _random_features(rng, rows.states)(rows.states), max(len(rows.states) // 2, 1)
    shown = features[:half]
    weights = _ridge_inverse(shown, _IMITATION_RIDGE) @ _product(shown, rows.logged[:half])
    expected, logged, chosen = features[-half:] @ weights.float(), rows.logged[-half:], rows.chosen[-half:]
    if is_continuous:
        spread = (logged - expected).square().mean(dim=0).sqrt().clamp(min=_LEAST_SPREAD)
        return float((((chosen - expected) / spread).square().mean(dim=1) > _DEVIATIONS**2).float().mean())
    # A regression is too rough for a small chance. So it only sorts the choices, and each tenth's matches are counted.
    matches = logged[chosen == 1][expected[chosen == 1].argsort()]
    return sum(len(part) for part in matches.tensor_split(10) if part.mean() < _LEAST_CHANCE) / len(matches)
