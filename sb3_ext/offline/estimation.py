"""``estimate_return``: off-policy evaluation that gives a reason, and no figure, where the logs cannot support one.

A critic (``critic.py``) is fitted once for the policy that made the logs, and once for the model's actions
(``decisions.py``). The model's value is reported only if it passes five checks, in this order:

1. The logs hold actions like the model's, in states like those where it takes them.
2. The model would not drift to the edge of the logged states.
3. The value does not hang on the luck of a few logged steps.
4. The critic agrees with the logged steps that are most like the model's.
5. The interval is narrow enough to be of use.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.datasets.transitions import Transitions, checked_transitions
from sb3_ext.envs.actions import action_vectors
from sb3_ext.imitation.logged_actions import LoggedActions
from sb3_ext.offline.critic import PolicyValue, Probes, Steps, fit_policy_value
from sb3_ext.offline.decisions import Decisions, LoggedStates, decide, logged_states, trainer_of
from sb3_ext.offline.traces import trace_counts, traces_predict_errors
from sb3_ext.registry import discount_of
from sb3_ext.utils.regression import at_most

# The next three bound the time that long logs take. Beyond them, a random sample is used.
# The most steps that the critic is fitted to.
_MAX_STEPS = 30_000
# The most first states that its values are averaged over.
_MAX_FIRST_STATES = 4096
# The most states, and the most first states, at which the support for the model's action is tested.
_MAX_SUPPORT_TESTS = 2000
# The logs are cut into at least this many segments, so that even one long episode gives a standard error.
_MIN_SEGMENTS = 40

# The limits of the five checks were found by trial. docs/logs-details.md states them.
# The largest share of states in which the model's action may be unsupported.
_MAX_UNSUPPORTED = 0.05
# The same for first states, which are fewer, so that their share is noisier.
_MAX_UNSUPPORTED_FIRST = 0.1
# The largest share of its time that the model may spend at the edge of the logged states.
_MAX_TIME_AT_EDGE = 0.05
# The share of the logged values of an entry, at each end of their range, that counts as the edge.
_EDGE_QUANTILE = 0.005
# The fewest steps that a value may rest on, by the effective sample size of their weights.
_MIN_EFFECTIVE_STEPS = 100
# Short logs need only this share of their steps.
_MIN_EFFECTIVE_SHARE = 0.25
# Any number will do if the TD errors' standard deviation is below this share of the rewards'.
_NEGLIGIBLE_NOISE = 0.1
# How far the probes may move the estimate, as a share of it.
_MAX_PROBE_SHIFT = 0.08
# The largest half-width of the interval, as a share of the estimate.
_MAX_MARGIN = 0.2
# Where all rewards have one sign, those two shares are of at least this many standard deviations of the rewards.
_MIN_SCALE_IN_DEVIATIONS = 0.1

_NO_INTERVAL = (math.nan, math.nan)


@dataclass(frozen=True)
class Estimate:
    """The result of ``estimate_return``. Print it for a summary.

    The returns are discounted, in the environment's units, and start from the first states of the logged episodes.
    They continue through time limits, so compare them with each other and not with an episode's total reward.

    :param estimated: The return of the model, acting deterministically. NaN if the logs cannot tell.
    :param interval: An approximate 95% confidence interval for ``estimated``. Both ends are NaN if the model takes
        actions or reaches states that the logs do not cover.
    :param logged: The return of the policy that made the logs.
    :param logged_interval: An approximate 95% confidence interval for ``logged``.
    :param unsupported: The share of the logged states in which the logs hold almost no action like the model's. If
        that share is larger among the episodes' first states, it is the latter.
    :param reason: Why ``estimated`` is NaN, or None if it is not.
    """

    estimated: float
    interval: tuple[float, float]
    logged: float
    logged_interval: tuple[float, float]
    unsupported: float
    reason: str | None

    def __str__(self) -> str:
        def with_interval(value: float, interval: tuple[float, float]) -> str:
            low, high = interval
            return f"{value:.4g} (95% interval: {low:.4g} to {high:.4g})"

        estimated = with_interval(self.estimated, self.interval) if self.reason is None else f"NaN. {self.reason}"
        return f"estimated: {estimated}\nlogged: {with_interval(self.logged, self.logged_interval)}"


class _CriticData(NamedTuple):
    """The logged steps that the critic is fitted to, with the model's decisions."""

    steps: Steps
    current: Decisions  # At the state that each step starts from.
    following: Decisions  # At the state that it leads to.
    first: Decisions  # At the first states of the episodes.


class _Sample(NamedTuple):
    """The part of the logs that an estimate rests on."""

    rows: np.ndarray  # The sampled rows of the logs: steps and first states.
    decisions: Decisions  # The model's, at those rows.
    step_indices: np.ndarray  # Which of those rows are the steps.
    first_indices: np.ndarray  # Which of them are the first states.
    data: _CriticData
    before: LoggedStates  # The states at all rows of the logs.


class _Verdict(NamedTuple):
    """The fields of an ``Estimate`` that the checks decide."""

    estimated: float
    interval: tuple[float, float]
    reason: str | None


def estimate_return(model: BaseAlgorithm, demonstrations: object) -> Estimate:
    """Estimate a model's discounted return from logs alone, without an environment.

    The method is fitted Q evaluation (Le et al. 2019) with a new critic, so the model's own values play no part. If
    the logs cannot tell what the model would earn, for example because they never try its actions, the result has
    NaN for the estimate and says why.

    :param model: An off-policy model of this package. Its current ``gamma`` discounts the returns.
    :param demonstrations: The logs, in any form that ``demonstrations=`` takes. The rows of each episode must be
        together and in order.
    :return: The model's estimated return, beside that of the policy that made the logs.
    """
    trainer = trainer_of(model)
    demonstrations = trainer.names.aligned(demonstrations, model.action_space)
    logs = checked_transitions(demonstrations, model.observation_space, trainer.actions, trainer.settings.use_masking)
    return estimate_on(model, logs)


def estimate_on(
    model: BaseAlgorithm, logs: Transitions, max_steps: int = _MAX_STEPS, earlier: Estimate | None = None
) -> Estimate:
    """Do the work of ``estimate_return``, on logs that have been checked.

    :param max_steps: The most steps to fit the critic to. It can only reduce the usual limit.
    :param earlier: An estimate on the same logs. Its figures for the policy that made them are reused.
    """
    rng = np.random.default_rng(0)  # The same model and logs always give the same estimate.
    sample = _sample_logs(model, logs, min(max_steps, _MAX_STEPS), rng)
    if earlier is None:
        value, _ = _fit_critic(sample.data, trace_counts(trainer_of(model).memory.filter), rng)
        logged = value.mean
        logged_interval = (value.mean - value.margin, value.mean + value.margin)
    else:
        logged = earlier.logged
        logged_interval = earlier.logged_interval
    unsupported, verdict = _evaluate_model(model, logs, sample, rng)
    return Estimate(verdict.estimated, verdict.interval, logged, logged_interval, unsupported, verdict.reason)


def _sample_logs(model: BaseAlgorithm, logs: Transitions, max_steps: int, rng: np.random.Generator) -> _Sample:
    """Sample the steps and the first states, and get the model's decisions there."""
    is_first = logs.starts()
    step_rows, steps = _sample_steps(logs, is_first, discount_of(model), max_steps, rng)
    first_rows = at_most(_MAX_FIRST_STATES, np.flatnonzero(is_first), rng)
    rows = np.union1d(step_rows, first_rows)
    step_indices = rows.searchsorted(step_rows)
    first_indices = rows.searchsorted(first_rows)
    before, after = logged_states(model, logs, is_first)
    decisions = decide(model, before, rows)
    data = _CriticData(
        steps=steps,
        current=decisions.take(step_indices),
        following=decide(model, after, step_rows),
        first=decisions.take(first_indices),
    )
    return _Sample(rows, decisions, step_indices, first_indices, data, before)


def _evaluate_model(
    model: BaseAlgorithm, logs: Transitions, sample: _Sample, rng: np.random.Generator
) -> tuple[float, _Verdict]:
    """Return the share of states in which the model's action is unsupported, and the verdict of the five checks."""
    action_format = trainer_of(model).actions
    decisions = sample.decisions
    logged_actions = action_vectors(action_format, logs.actions[sample.rows])
    behaviour = LoggedActions(action_format, decisions.states_with_traces(), logged_actions, rng)
    unsupported, reason = _check_support(behaviour, decisions.actions, sample.step_indices, sample.first_indices, rng)
    if reason is not None:
        return unsupported, _Verdict(math.nan, _NO_INTERVAL, reason)

    step_rows = sample.rows[sample.step_indices]
    is_first = sample.before.episode_starts[step_rows]
    taken = behaviour.as_copied(decisions.actions)[sample.step_indices]
    chosen_before = decide(model, sample.before, (step_rows - 1).clip(0)).actions
    taken_before = action_vectors(action_format, logs.actions[step_rows - 1])
    probes = _make_probes(
        differences=taken - sample.data.current.actions,
        differences_before=(taken_before - chosen_before) * ~is_first[:, None],
        action_scale=np.maximum(behaviour.actions.std(axis=0), behaviour.tolerance),
    )
    counts_to_try = trace_counts(trainer_of(model).memory.filter)
    value, n_traces = _fit_critic(sample.data, counts_to_try, rng, taken, probes)
    return unsupported, _check_value(value, sample.data, n_traces)


# ---- Fitting the critic


def _sample_steps(
    logs: Transitions, is_first: np.ndarray, gamma: float, max_steps: int, rng: np.random.Generator
) -> tuple[np.ndarray, Steps]:
    """Choose the steps to fit the critic to. Return their rows in ``logs``, and the steps."""
    terminated = logs.terminated
    n_rows = len(terminated)
    is_usable = np.ones(n_rows, bool)
    if logs.masks is not None:  # A next mask that allows no action stands for one that was not recorded.
        is_usable = terminated | logs.masks[:, 1].any(axis=1)
    if not is_usable.any():
        raise ValueError("`demonstrations` has no step that terminates or whose `next_action_masks` are known")
    if gamma == 1 and not terminated.any():
        raise ValueError(
            "No episode of `demonstrations` terminates, so with `gamma=1` the returns have no end. "
            "Mark the terminations, or use a `gamma` below 1."
        )

    # An episode's last step may be lost, but never if it terminates. To keep the rate of termination unbiased,
    # terminations are weighted by the share of the other steps that were kept.
    n_kept = np.count_nonzero(is_usable & ~terminated)
    n_taken = np.count_nonzero(~terminated) + logs.n_lost
    kept_share = n_kept / n_taken if n_kept else 1
    all_steps = Steps(
        rewards=logs.rewards.astype(float),
        discounts=gamma * ~terminated,
        weights=np.where(terminated, kept_share, 1),
        # The number rises at the start of each episode, and at even intervals besides.
        segments=is_first.cumsum() + np.arange(n_rows) * _MIN_SEGMENTS // n_rows,
    )
    rows = at_most(max_steps, np.flatnonzero(is_usable), rng)
    return rows, all_steps.take(rows)


def _fit_critic(
    data: _CriticData,
    counts_to_try: list[int],
    rng: np.random.Generator,
    taken: np.ndarray | None = None,
    probes: Probes | None = None,
) -> tuple[PolicyValue, int]:
    """Fit a critic with the fewest memory traces that suffice. Return its value, and that number of traces.

    :param counts_to_try: Numbers of traces, in rising order.
    :param taken: The steps' logged actions. With them, the critic learns Q and evaluates the model. Without, it learns
        V and evaluates the policy that made the logs.
    """
    for n_traces in counts_to_try:
        current = [data.current.states_with_traces(n_traces)]
        following = [data.following.states_with_traces(n_traces)]
        first = [data.first.states_with_traces(n_traces)]
        if taken is not None:
            current.append(taken)
            following.append(data.following.actions)
            first.append(data.first.actions)
        value = fit_policy_value(data.steps, current, following, first, rng, probes)
        unseen = data.current.traces[:, n_traces:]
        if unseen.size == 0 or not traces_predict_errors(unseen, current, value.td_errors, data.steps, rng):
            break
    return value, n_traces


def _make_probes(differences: np.ndarray, differences_before: np.ndarray, action_scale: np.ndarray) -> Probes:
    """Make two features: how far the logged action is from the model's at each step, and at the step before.

    They pick out the steps that are like the model's, however intricate its policy. They only test the critic and do
    not correct it: on the logs that the model was trained on, it also agrees with actions that were merely lucky.

    :param differences: The logged action less the model's, ``(N, D)``.
    :param differences_before: The same at the step before, and 0 at the first step of an episode.
    :param action_scale: The unit of each entry's difference, ``(D,)``.
    """
    distances = np.square(differences / action_scale).mean(axis=1)
    distances_before = np.square(differences_before / action_scale).mean(axis=1)
    return Probes(
        current=np.stack([distances, distances_before], axis=1),
        # At the next state the model acts, so the distance is 0, and this step has become the step before.
        following=np.stack([np.zeros_like(distances), distances], axis=1),
    )


# ---- The checks


def _check_support(
    behaviour: LoggedActions,
    chosen: np.ndarray,
    step_indices: np.ndarray,
    first_indices: np.ndarray,
    rng: np.random.Generator,
) -> tuple[float, str | None]:
    """Make check 1. Return the share of states whose action is unsupported, and the reason if that is too large.

    :param chosen: The model's action in each state of ``behaviour``. The two arrays of indices point into these.
    """

    def unsupported_share(indices: np.ndarray) -> float:
        tested = at_most(_MAX_SUPPORT_TESTS, indices, rng)
        return 1 - float(behaviour.supports(tested, chosen[tested]).mean())

    among_all = unsupported_share(step_indices)
    among_first = unsupported_share(first_indices)  # They are few among all, but every episode passes through one.
    unsupported = max(among_all, among_first)
    if among_all <= _MAX_UNSUPPORTED and among_first <= _MAX_UNSUPPORTED_FIRST:
        return unsupported, None
    states = "first states" if among_first > among_all else "states"
    return unsupported, (
        f"In {unsupported:.0%} of the logs' {states}, they hold next to nothing like the policy's action. "
        "Train with more `conservatism`, or log a wider range of actions."
    )


def _check_value(value: PolicyValue, data: _CriticData, n_traces: int) -> _Verdict:
    """Make checks 2 to 5 on the model's value, which a critic with ``n_traces`` memory traces has given."""
    time_at_edge = _time_at_edge(
        states=data.current.states_with_traces(n_traces),
        next_states=data.following.states_with_traces(n_traces),
        visits=value.visits * (data.steps.discounts > 0),  # Where a termination leads does not matter.
    )
    if time_at_edge > _MAX_TIME_AT_EDGE:
        reason = (
            f"The policy drifts out of the logs' states: for {min(time_at_edge, 1):.0%} of its time, an entry of the "
            "observation is at or past the edge of what they hold. Log longer runs, or from more states."
        )
        return _Verdict(math.nan, _NO_INTERVAL, reason)

    # The critic fits a few decisive steps almost exactly, so their luck would not even show in the interval.
    negligible_noise = _NEGLIGIBLE_NOISE * data.steps.rewards.std()
    has_luck = negligible_noise > 0 and value.td_errors.std() > negligible_noise
    n_effective = 1 / np.square(value.visits).sum()
    if has_luck and n_effective < min(_MIN_EFFECTIVE_STEPS, _MIN_EFFECTIVE_SHARE * len(value.visits)):
        reason = (
            f"The logs hold so few steps like the policy's that its return would rest on about {n_effective:.0f} of "
            "them. Train with more `conservatism`, or log more steps."
        )
        return _Verdict(math.nan, _NO_INTERVAL, reason)

    # The interval is widened to cover the value with the probes too.
    low = value.mean - value.margin + min(value.probe_shift, 0)
    high = value.mean + value.margin + max(value.probe_shift, 0)
    scale = max(abs(value.mean), _min_scale(data.steps))
    if abs(value.probe_shift) > _MAX_PROBE_SHIFT * scale:
        reason = (
            f"The critic gives {value.mean:.4g}, but the logged steps most like the policy's point to "
            f"{value.mean + value.probe_shift:.4g}. Either the critic misses what the policy goes by, or the policy "
            "has learnt the noise in these logs. Use logs that it was not trained on, more rows, or fewer entries."
        )
        return _Verdict(math.nan, (low, high), reason)

    if value.margin <= _MAX_MARGIN * scale:  # False for NaN too.
        return _Verdict(value.mean, (low, high), None)
    reason = f"The logs hold so few steps like the policy's that its return may be from {low:.4g} to {high:.4g}."
    return _Verdict(math.nan, (low, high), reason)


def _time_at_edge(states: np.ndarray, next_states: np.ndarray, visits: np.ndarray) -> float:
    """Return the largest share of the policy's time that it spends stepping into one tail of one entry of the state.

    No critic knows what lies beyond the logged states. Supported actions do not rule out going there: the logs of a
    random walk hold both directions everywhere, and never go far.

    :param states: The logged states, ``(N, D)``.
    :param next_states: Where each step leads, ``(N, D)``.
    :param visits: The share of the policy's time that each step stands for, ``(N,)``.
    """
    low, high = np.quantile(states, [_EDGE_QUANTILE, 1 - _EDGE_QUANTILE], axis=0)
    is_flag = np.isin(states, (0, 1)).all(axis=0)  # A flag that is rarely set has nothing beyond it.
    is_below = (next_states < low) & ~is_flag
    is_above = (next_states > high) & ~is_flag
    return float((visits @ np.hstack([is_below, is_above])).max())


def _min_scale(steps: Steps) -> float:
    """Return the size that errors are measured against when the value itself is near 0."""
    if steps.rewards.min() < 0 < steps.rewards.max():
        # Gains and costs may cancel. This is the standard deviation of a return whose rewards are independent.
        return steps.rewards.std() / math.sqrt(1 - np.mean(steps.discounts**2))
    return _MIN_SCALE_IN_DEVIATIONS * steps.rewards.std()
