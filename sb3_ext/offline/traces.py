"""Choosing how many of a model's memory traces the critic of ``estimate_return`` sees.

Traces that the critic does not need do harm. A slow average fills up over an episode, and so acts as a clock: the
critic would take every step past the length of the logged episodes for a state that the logs do not hold. So the critic
starts with none, and gets more only while the unseen ones predict its TD errors.
"""

from collections.abc import Sequence

import numpy as np

from sb3_ext.memory.traces import Filter
from sb3_ext.offline.critic import Steps
from sb3_ext.utils.regression import RandomReluFeatures, ridge, standardised

# How often a regression turns its features towards the inputs that matter, before its final fit. Found by trial.
_N_FOCUS_FITS = 3
# A trace's effect must exceed this many standard errors. The number is high because each of many traces is tested.
_EFFECT_STANDARD_ERRORS = 4
# A smaller effect is ignored even if it is significant. It is a share of the rewards' standard deviation.
_NEGLIGIBLE_EFFECT = 0.02


def trace_counts(memory: Filter | None) -> list[int]:
    """List how many traces to try: none, those of the latest steps, all but the slowest average, and all."""
    if memory is None:
        return [0]
    return sorted({0, memory.steps * memory.width, memory.n_traces - memory.width, memory.n_traces})


def traces_predict_errors(
    traces: np.ndarray, inputs: Sequence[np.ndarray], td_errors: np.ndarray, steps: Steps, rng: np.random.Generator
) -> bool:
    """Test whether memory traces predict a critic's TD errors. If they do not, the critic has no need of them.

    :param traces: The traces that the critic did not see, ``(N, T)``.
    :param inputs: What the critic did see, as groups of columns ``(N, D)``.
    :param td_errors: The critic's TD errors, ``(N,)``.
    """
    errors = td_errors - np.average(td_errors, weights=steps.weights)
    min_effect = _NEGLIGIBLE_EFFECT * steps.rewards.std()

    # A linear test finds the weak effect of a slow average, which a policy can drive much further than the logs did.
    if _errors_rise_with(np.hstack([traces, -traces]), errors, steps.weights, min_effect):
        return True

    # A trace may also matter only together with the state or the action, as a cue that says what to choose. So fit
    # the errors with and without the traces, and compare the two fits on every other segment of the logs.
    _, segment_indices = np.unique(steps.segments, return_inverse=True)
    is_held_out = segment_indices % 2 == 1
    if not is_held_out.any():
        return True
    with_traces = _held_out_predictions([*inputs, traces], errors, is_held_out, rng)
    without_traces = _held_out_predictions(inputs, errors, is_held_out, rng)
    unexplained = errors[is_held_out] - without_traces[:, 0]
    return _errors_rise_with(with_traces - without_traces, unexplained, steps.weights[is_held_out], min_effect)


def _held_out_predictions(
    inputs: Sequence[np.ndarray], targets: np.ndarray, is_held_out: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Predict the held-out rows' targets, as ``(n_held_out, 1)``, by a regression on the other rows."""
    train_inputs = [block[~is_held_out] for block in inputs]
    train_targets = targets[~is_held_out, None]
    layer = RandomReluFeatures(train_inputs, rng)
    for _ in range(_N_FOCUS_FITS):
        layer.focus(ridge(layer(*train_inputs), standardised(train_targets)))
    coefficients = ridge(layer(*train_inputs), train_targets)
    return layer(*(block[is_held_out] for block in inputs)) @ coefficients


def _errors_rise_with(columns: np.ndarray, errors: np.ndarray, weights: np.ndarray, min_effect: float) -> bool:
    """Test whether the errors rise with any column, beyond chance and by over ``min_effect`` per standard deviation."""
    products = standardised(columns.astype(float)) * (weights * errors)[:, None]
    effects = products.mean(axis=0)
    chance_level = _EFFECT_STANDARD_ERRORS * products.std(axis=0) / np.sqrt(len(errors))
    return bool((effects > np.maximum(chance_level, min_effect)).any())
