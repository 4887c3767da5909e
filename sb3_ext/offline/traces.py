"""How much of a model's memory the critic of ``estimate_return`` has to see.

Traces that it does not need do harm. A slow average fills up over an episode, and so acts as a clock: the critic would
take every step past the length of the logged episodes for a state that the logs do not hold.
"""

from collections.abc import Sequence

import numpy as np

from sb3_ext.memory.traces import Filter
from sb3_ext.offline.critic import Steps
from sb3_ext.utils.regression import Rectifiers, ridge, standardised

_FOCUS_ROUNDS = 3
_STANDARD_ERRORS = 4  # High, because each of many traces is tested.
_NEGLIGIBLE = 0.02  # As a share of the rewards' standard deviation.


def trace_counts(memory: Filter | None) -> list[int]:
    """List how many traces to try: none, the latest steps, all but the slowest average, and all."""
    if memory is None:
        return [0]
    return sorted({0, memory.steps * memory.width, memory.n_traces - memory.width, memory.n_traces})


def explain_errors(
    traces: np.ndarray, inputs: Sequence[np.ndarray], errors: np.ndarray, steps: Steps, rng: np.random.Generator
) -> bool:
    """Test whether traces predict a critic's TD errors. If not, its values hold for the states with the traces too.

    :param traces: ``(N, T)``, those that the critic did not see.
    :param inputs: What it did see, as groups of columns ``(N, D)``.
    :param errors: Its TD errors, ``(N,)``.
    """
    errors = errors - np.average(errors, weights=steps.weights)
    least = _NEGLIGIBLE * steps.rewards.std()
    # A straight line shows the weak effect of a slow average, which a policy can drive much further than the logs did.
    if _rises_with(np.hstack([traces, -traces]), errors, steps.weights, least):
        return True

    # A trace may also matter only together with the state or the action, as a cue that says what to choose.
    is_tested = np.unique(steps.stretches, return_inverse=True)[1] % 2 == 1
    if not is_tested.any():
        return True
    with_traces = _held_out_predictions([*inputs, traces], errors, is_tested, rng)
    without_traces = _held_out_predictions(inputs, errors, is_tested, rng)
    return _rises_with(
        with_traces - without_traces, errors[is_tested] - without_traces[:, 0], steps.weights[is_tested], least
    )


def _held_out_predictions(
    inputs: Sequence[np.ndarray], targets: np.ndarray, is_tested: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Predict the tested rows' targets, as a column, by a regression on the other rows."""
    shown = [block[~is_tested] for block in inputs]
    shown_targets = targets[~is_tested, None]
    layer = Rectifiers(shown, rng)
    for _ in range(_FOCUS_ROUNDS):
        layer.focus(ridge(layer(*shown), standardised(shown_targets)))
    return layer(*(block[is_tested] for block in inputs)) @ ridge(layer(*shown), shown_targets)


def _rises_with(columns: np.ndarray, errors: np.ndarray, weights: np.ndarray, least: float) -> bool:
    """Test whether the errors rise with any column, beyond chance and by over ``least`` per standard deviation."""
    products = standardised(columns.astype(float)) * (weights * errors)[:, None]
    chance = _STANDARD_ERRORS * products.std(axis=0) / np.sqrt(len(errors))
    return bool((products.mean(axis=0) > np.maximum(chance, least)).any())
