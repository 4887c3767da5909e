"""What a model would earn, by logs alone: a figure where they support its actions, and a reason where they do not."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ext.algorithms.off_policy import OffPolicy
from sb3_ext.datasets.demonstrations import Transitions, checked_transitions
from sb3_ext.envs.actions import actions_for, encoded, flat
from sb3_ext.envs.observations import take, to_tensors
from sb3_ext.imitation.logged_actions import LoggedActions
from sb3_ext.normalization.statistics import already_normalized, normalization_of
from sb3_ext.offline.critic import Probes, Steps, Value, mean_value
from sb3_ext.offline.traces import explain_errors, trace_counts
from sb3_ext.registry import discount_of
from sb3_ext.utils.checks import Keywords
from sb3_ext.utils.regression import at_most
from sb3_ext.utils.type_aliases import Observations

_MOST_ROWS, _MOST_STARTS, _JUDGED_ROWS, _ROWS_AT_ONCE = 30_000, 4096, 2000, 4096
_MOST_ENTRIES = 1024  # An observation with more counts as an image.
_TAIL = 0.005
_FEWEST_STRETCHES = 40  # Fewer episodes are cut into pieces, for the interval.
_TOO_MANY_UNSUPPORTED, _TOO_MANY_FIRST, _TOO_WIDE = 0.05, 0.1, 0.2
_TOO_FAR_APART = 0.08  # The share of the estimate by which the probes may move it.


@dataclass(frozen=True)
class Estimate:
    """Discounted returns from the logs' first states, in the environment's units. They run on through time limits.

    :param estimated: The model's, acting deterministically. NaN if the logs cannot tell.
    :param interval: About 95% for ``estimated``. NaN if the model leaves the logged actions or states.
    :param logged: That of whatever made the logs.
    :param logged_interval: About 95% for ``logged``.
    :param unsupported: The share of states in which the logs hold next to nothing like the model's action; or of
        first states, if that is larger.
    :param reason: Why ``estimated`` is NaN, if it is.
    """

    estimated: float
    interval: tuple[float, float]
    logged: float
    logged_interval: tuple[float, float]
    unsupported: float
    reason: str | None

    def __str__(self) -> str:
        def figures(value: float, interval: tuple[float, float]) -> str:
            return f"{value:.4g} (95% interval: {interval[0]:.4g} to {interval[1]:.4g})"

        own = figures(self.estimated, self.interval) if self.reason is None else f"NaN. {self.reason}"
        return f"estimated: {own}\nlogged: {figures(self.logged, self.logged_interval)}"


class _Reading(NamedTuple):
    """Rows of the logs as the critic takes them, with the model's action in each. ``(N, D)`` each."""

    states: np.ndarray  # With their masks.
    traces: np.ndarray  # Of the model's memory, the most recent first. Without memory, there are no columns.
    actions: np.ndarray

    def at(self, rows: np.ndarray) -> "_Reading":
        return _Reading(self.states[rows], self.traces[rows], self.actions[rows])

    def inputs(self, n_traces: int | None = None) -> np.ndarray:
        return np.hstack([self.states, self.traces[:, :n_traces]])


class _Readings(NamedTuple):
    """The states that the steps start from and lead to, and the first states of the episodes."""

    current: _Reading
    following: _Reading
    first: _Reading


def estimate_return(model: OffPolicy, demonstrations: object) -> Estimate:
    """Judge a model by logs alone. Where they cannot tell what it would earn, there is no estimate, but a reason.

    :param model: An off-policy model. Its latest ``gamma`` discounts the returns.
    :param demonstrations: The logs, in any form that ``demonstrations=`` takes, with rows in episode order.
    """
    if not isinstance(model, OffPolicy):
        raise TypeError(f"`estimate_return` needs an off-policy model of sb3_ext, not {type(model).__name__}")
    demonstrations = model._trainer.names.aligned(demonstrations, model.action_space)
    logs = checked_transitions(demonstrations, model.observation_space, model.action_space, model.use_masking)
    space, rng = actions_for(model.action_space), np.random.default_rng(0)
    is_first, memory = logs.starts(), model._trainer.memory.filter
    recalled: list[tuple[np.ndarray, np.ndarray] | None] = [None, None]
    if memory is not None:
        along = memory.along(logs.observations, logs.actions, is_first)
        recalled = [(along[:-1], is_first), (along[1:], np.zeros_like(is_first))]
    rows, steps = _steps(logs, is_first, discount_of(model), rng)
    starts = at_most(_MOST_STARTS, np.flatnonzero(is_first), rng)
    seen = np.union1d(rows, starts)
    now, first = seen.searchsorted(rows), seen.searchsorted(starts)
    masks = (None, None) if logs.masks is None else (logs.masks[:, 0], logs.masks[:, 1] | logs.terminated[:, None])
    here = _read(model, logs.observations, masks[0], recalled[0], seen)
    ahead = _read(model, logs.next_observations, masks[1], recalled[1], rows)
    states, chosen = here.inputs(), here.actions
    readings = _Readings(here.at(now), ahead, here.at(first))

    behaviour, _ = _value(steps, readings, trace_counts(memory), rng)
    of_logs = behaviour.mean, (behaviour.mean - behaviour.margin, behaviour.mean + behaviour.margin)

    # First states are few among all, but every episode passes through one.
    usual = LoggedActions(space, states, encoded(space, logs.actions[seen]), rng)
    judged = at_most(_JUDGED_ROWS, now, rng), at_most(_JUDGED_ROWS, first, rng)
    anywhere, at_first = (1 - float(usual.supports(some, chosen[some]).mean()) for some in judged)
    unsupported = max(anywhere, at_first)
    if anywhere > _TOO_MANY_UNSUPPORTED or at_first > _TOO_MANY_FIRST:
        reason = (
            f"In {unsupported:.0%} of the logs' {'first ' * (at_first > anywhere)}states, they hold next to nothing "
            "like the policy's action. Train with more `conservatism`, or log a wider range of actions."
        )
        return Estimate(math.nan, (math.nan, math.nan), *of_logs, unsupported, reason)

    taken = usual.as_copied(chosen)
    before = _read(model, logs.observations, masks[0], recalled[0], (rows - 1).clip(0)).actions
    gaps_before = (encoded(space, logs.actions[rows - 1]) - before) * ~is_first[rows, None]
    probes = _probes((taken - chosen)[now], gaps_before, np.maximum(usual.actions.std(axis=0), usual.same))
    value, n_traces = _value(steps, readings, trace_counts(memory), rng, taken[now], probes)
    estimated, margin = value.mean, value.margin
    visits = value.visits * (steps.discounts > 0)
    outside = _at_the_edge(readings.current.inputs(n_traces), ahead.inputs(n_traces), visits)
    if outside > _TOO_MANY_UNSUPPORTED:
        reason = (
            f"The policy drifts out of the logs' states: for {min(outside, 1):.0%} of its time, an entry of the "
            "observation is at or past the edge of what they hold. Log longer runs, or from more states."
        )
        return Estimate(math.nan, (math.nan, math.nan), *of_logs, unsupported, reason)
    low = estimated - margin + min(value.shift, 0)
    high = estimated + margin + max(value.shift, 0)
    scale = max(abs(estimated), _least_scale(steps))
    if abs(value.shift) > _TOO_FAR_APART * scale:
        reason = (
            f"The critic gives {estimated:.4g}, but the logged steps most like the policy's point to "
            f"{estimated + value.shift:.4g}. Either the critic misses what the policy goes by, or the policy has "
            "learnt the noise in these logs. Use logs that it was not trained on, more rows, or fewer entries."
        )
        return Estimate(math.nan, (low, high), *of_logs, unsupported, reason)
    if margin <= _TOO_WIDE * scale:
        return Estimate(estimated, (low, high), *of_logs, unsupported, None)
    reason = f"The logs hold so few steps like the policy's that its return may be from {low:.4g} to {high:.4g}."
    return Estimate(math.nan, (low, high), *of_logs, unsupported, reason)


def _value(
    steps: Steps,
    readings: _Readings,
    counts: list[int],
    rng: np.random.Generator,
    taken: np.ndarray | None = None,
    probes: Probes | None = None,
) -> tuple[Value, int]:
    """Fit a critic with the fewest traces among ``counts`` that suffice. Return its value, and that count.

    :param taken: The steps' logged actions. With them the value is the model's, and otherwise that of the logs.
    """
    for n_traces in counts:
        current, following, first = ([reading.inputs(n_traces)] for reading in readings)
        if taken is not None:
            current.append(taken)
            following.append(readings.following.actions)
            first.append(readings.first.actions)
        value = mean_value(steps, current, following, first, rng, probes)
        unseen = readings.current.traces[:, n_traces:]
        if not unseen.size or not explain_errors(unseen, current, value.errors, steps, rng):
            break
    return value, n_traces


def _probes(gaps: np.ndarray, gaps_before: np.ndarray, units: np.ndarray) -> Probes:
    """Make features of how far the logged action is from the model's, at each step and at the step before.

    They pick out the steps that are like the model's, however intricate its rule. They only test the critic: on the
    logs that the model was trained on, it also agrees with the actions that were merely lucky.
    """
    now = np.square(gaps / units).mean(axis=1)
    before = np.square(gaps_before / units).mean(axis=1)
    # At the next state the model acts, so there is no gap, and this step's has become the one before.
    return Probes(np.stack([now, before], axis=1), np.stack([np.zeros_like(now), now], axis=1))


def _steps(logs: Transitions, is_first: np.ndarray, gamma: float, rng: np.random.Generator) -> tuple[np.ndarray, Steps]:
    """Those that the critic is fitted to, and their rows."""
    ends, size = logs.terminated, len(logs.rewards)
    is_known = np.ones(size, bool) if logs.masks is None else ends | logs.masks[:, 1].any(axis=1)
    if not is_known.any():
        raise ValueError("`demonstrations` has no step that terminates or whose `next_action_masks` are known")
    if gamma == 1 and not ends.any():
        raise ValueError("No episode of `demonstrations` terminates, so with `gamma=1` the returns have no end")
    # A run's last step may be lost, but never if it terminates. So terminations count less, in the same proportion.
    n_kept = np.count_nonzero(is_known & ~ends)
    weights = np.where(ends, n_kept / (np.count_nonzero(~ends) + logs.n_lost) if n_kept else 1, 1)
    stretches = is_first.cumsum() + np.arange(size) * _FEWEST_STRETCHES // size
    rows = at_most(_MOST_ROWS, np.flatnonzero(is_known), rng)
    return rows, Steps(logs.rewards.astype(float), gamma * ~ends, weights, stretches).at(rows)


def _at_the_edge(states: np.ndarray, next_states: np.ndarray, visits: np.ndarray) -> float:
    """The largest share of time spent on steps into the far tail of one entry. What lies past it, no critic knows.

    Logged actions do not prevent that: a random walk holds both directions everywhere, and never goes far.
    """
    low, high = np.quantile(states, [_TAIL, 1 - _TAIL], axis=0)
    is_measured = ~np.isin(states, (0, 1)).all(axis=0)  # A rare flag has nothing past it.
    tails = np.hstack([next_states < low, next_states > high]) & np.tile(is_measured, 2)
    return float((visits @ tails).max())


def _least_scale(steps: Steps) -> float:
    """What an error is set against if the value is near 0. Where gains and costs cancel, the spread of returns."""
    if steps.rewards.min() < 0 < steps.rewards.max():
        return steps.rewards.std() / math.sqrt(1 - np.mean(steps.discounts**2))
    return 0.1 * steps.rewards.std()


@th.no_grad()
def _read(
    model: OffPolicy,
    observations: Observations,
    masks: np.ndarray | None,
    recalled: tuple[np.ndarray, np.ndarray] | None,
    rows: np.ndarray,
) -> _Reading:
    """Ask the model about these rows. Its extractor may lose much, so only images go through it.

    :param recalled: With ``memory``, each row's ``state`` and ``episode_start``.
    """
    space = actions_for(model.action_space)
    normalize = normalization_of(model).normalizer()
    memory = model._trainer.memory.filter
    states, traces, chosen = [], [], []
    network = next(each for each in model.policy.modules() if getattr(each, "features_extractor", None))
    for some in np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE)):
        raw = take(observations, some)
        options: Keywords = {} if masks is None else {"action_masks": masks[some]}
        if recalled is not None:
            options.update(state=(recalled[0][some],), episode_start=recalled[1][some])
        seen = raw if normalize is None else normalize(raw)
        with already_normalized(model):
            actions, state = model.predict(seen, deterministic=True, **options)
        chosen.append(encoded(space, space.from_env(actions, len(some), "`predict`")))
        if memory is not None and state is not None:
            traces.append(state[0][:, memory.traces])
        else:
            traces.append(np.zeros((len(some), 0), np.float32))
        if memory is not None or spaces.flatdim(model.observation_space) <= _MOST_ENTRIES:
            states.append(flat(model.observation_space, raw))
        else:
            features = network.extract_features(to_tensors(seen, model.device), network.features_extractor)
            states.append(features.numpy(force=True))
    with_masks = np.hstack([np.vstack(states), *([] if masks is None else [masks[rows]])])
    return _Reading(with_masks, np.vstack(traces), np.vstack(chosen))
