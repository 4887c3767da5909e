"""A model of the logged action given the state: how widely the logs spread, and which actions they support.

The model is a ridge regression on random ReLU features. Half of the rows fit it, and the other half test it.
``conservatism.py`` takes the strength of its penalty from the spread. ``sb3_ext.offline`` uses the support to tell
whether the logs can say anything about a policy.

Shapes: ``N`` rows of logs, ``S`` entries of a state, ``D`` entries of an action. Discrete actions are one-hot, and
continuous ones are in [-1, 1].
"""

from functools import cached_property

import numpy as np

from sb3_ext.envs.actions import Actions, BoxActions, DiscreteActions
from sb3_ext.utils.regression import RandomReluFeatures, ridge, standardised

# Where no reason is given for a value below, it was found by trial.

# The logs are cut into this many stretches of time, which serve in turn for fitting and for testing. They are long
# because a row's neighbours in time would give its action away.
_N_STRETCHES = 16
# The random features are drawn anew this many times, each time along the directions that mattered in the last fit.
_FOCUSING_ROUNDS = 7
# To measure the noise, the model is fitted again this many times, without the rows that it gets most wrong.
_TRIMMING_ROUNDS = 5
# Each of those fits keeps this share of the rows.
_TRIMMING_KEPT_SHARE = 0.8
# The spread is that of this share of the rows, since the model blurs the jumps of a controller that has no noise.
_TYPICAL_SHARE = 0.75
# That share of a normal distribution lies within this many standard deviations.
_DEVIATIONS_IN_TYPICAL_SHARE = 1.15
# Continuous actions count as the same within this share of the logged actions' standard deviation,
_TOLERANCE_SHARE = 0.05
# or within this distance, if that is more.
_MIN_TOLERANCE = 0.005
# A policy is a close copy of the logs if its median distance from them is within this share of the tolerance.
_COPY_SHARE = 0.2
# For discrete actions, a neighbour counts if its probabilities are at most this much further off than the closest's.
_PROBABILITY_SLACK = 0.25
# The threshold for support is set so that this share of the logged actions themselves would fail it.
_UNSUPPORTED_SHARE = 0.02
# A discrete action is never supported if it differs from all its neighbours' in more than this share of its branches.
_MAX_DIFFERING_BRANCHES = 0.5
# The noise is measured on at most this many rows, which bounds the time taken.
_MAX_TEST_ROWS = 2000
# Neighbours are found for this many rows at once, which bounds the RAM for the distances.
_ROWS_AT_ONCE = 128


class LoggedActions:
    """Predicts the logged action from the state, and compares actions with those logged in similar states.

    :param space: The kind of action.
    :param states: ``(N, S)``, in the order of time.
    :param actions: ``(N, D)``, as ``encoded`` gives them.
    :param rng: Draws the random features.
    """

    def __init__(self, space: Actions, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator):
        self.space = space
        self.actions = actions
        # The tolerance, `(D,)`, within which continuous actions count as the same.
        self.tolerance = np.maximum(_TOLERANCE_SHARE * actions.std(axis=0), _MIN_TOLERANCE)

        # Split the rows.
        n_rows = len(states)
        stretch_of_row = np.arange(n_rows) * min(_N_STRETCHES, n_rows) // n_rows
        self.is_tested = stretch_of_row % 2 == 1
        self.fit_rows = np.flatnonzero(~self.is_tested)
        if n_rows == 1:  # The only row has to serve for both.
            self.is_tested[0] = True

        # Choose features that predict the action.
        fit_states = states[self.fit_rows]
        targets = actions[self.fit_rows]
        if isinstance(space, BoxActions):  # Where the spread changes matters too, so the action's square is a target.
            targets = np.hstack([targets, standardised(targets) ** 2])
        layer = RandomReluFeatures([fit_states], rng)
        for _ in range(_FOCUSING_ROUNDS):
            layer.focus(ridge(layer(fit_states), standardised(targets)))
        self.features = layer(states)
        self.coordinates = layer.places(states)  # Distances between these count what matters to the action.
        self.expected = self._predict_from(self.fit_rows)  # `(N, D)`

    def _predict_from(self, rows: np.ndarray) -> np.ndarray:
        """Fit the regression to these rows, and return its prediction for all rows, ``(N, D)``."""
        return self.features @ ridge(self.features[rows], self.actions[rows])

    # ---- The spread of the logs

    @cached_property
    def deviations(self) -> np.ndarray:
        """The standard deviation of the noise on each entry of a continuous action, ``(D,)``."""
        # Fit without outliers. Least squares would spread the error at a controller's jump over all states, where it
        # would pass for noise.
        errors = self.actions - self.expected
        for _ in range(_TRIMMING_ROUNDS):
            error_sizes = abs(standardised(errors[self.fit_rows])).max(axis=1)
            is_kept = error_sizes <= np.quantile(error_sizes, _TRIMMING_KEPT_SHARE)
            errors = self.actions - self._predict_from(self.fit_rows[is_kept])

        # The model errs alike for a row and its nearest neighbour. So the difference of their errors is noise alone,
        # with twice the variance.
        test_rows = np.flatnonzero(self.is_tested)
        rows = test_rows[:: len(test_rows) // _MAX_TEST_ROWS + 1]
        nearest = self._neighbours(rows, 1)[:, 0]
        noise_sizes = abs(errors[rows] - errors[nearest]) / np.sqrt(2)
        return np.quantile(noise_sizes, _TYPICAL_SHARE, axis=0) / _DEVIATIONS_IN_TYPICAL_SHARE

    def exceptions(self) -> float:
        """Return the share of discrete choices that are not their state's usual one, in the branch with the fewest."""
        assert isinstance(self.space, DiscreteActions)
        borders = np.cumsum(self.space.sizes)[:-1]
        expected_by_branch = np.hsplit(self.expected[self.is_tested], borders)
        taken_by_branch = np.hsplit(self.actions[self.is_tested], borders)
        shares = []
        for expected, taken in zip(expected_by_branch, taken_by_branch, strict=True):
            # Count only the rows of which the model is surest, since it blurs the borders between choices.
            n_counted = int(np.ceil(_TYPICAL_SHARE * len(taken)))
            surest = np.argsort(-expected.max(axis=1), kind="stable")[:n_counted]
            shares.append(np.mean(expected[surest].argmax(axis=1) != taken[surest].argmax(axis=1)))
        return float(min(shares))

    # ---- A policy's actions against the logs

    def supports(self, rows: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """Return whether the logs support each of a policy's actions, ``(B,)``.

        An action is supported if it lies as near to one that was logged in a similar state as the logged actions
        themselves usually do.

        :param rows: ``(B,)``, the rows in whose states the policy has acted.
        :param chosen: ``(B, D)``, its actions there.
        """
        n_neighbours = round(2 * len(self.actions) ** 0.5)
        chosen_distances = self._distances(chosen - self.actions[rows])
        logged_distances = []
        for index, neighbours in enumerate(self._neighbours(rows, n_neighbours)):
            row = rows[index]
            examples = self._examples_for(row, neighbours)
            chosen_distances[index] = min(chosen_distances[index], self._distances(chosen[index] - examples).min())
            if self.is_tested[row]:  # Any other row is its own neighbour.
                logged_distances.append(self._distances(self.actions[row] - examples).min())

        threshold = np.quantile(logged_distances or [0], 1 - _UNSUPPORTED_SHARE, method="lower")
        if not isinstance(self.space, BoxActions):
            threshold = min(threshold, _MAX_DIFFERING_BRANCHES)
        return chosen_distances <= threshold

    def _examples_for(self, row: int, neighbours: np.ndarray) -> np.ndarray:
        """Return actions that the logs might have taken in a row's state, going by its neighbours, ``(n, D)``."""
        shifts = self.expected[row] - self.expected[neighbours]
        if isinstance(self.space, BoxActions):  # Each neighbour's noise, around this row's expected action.
            return self.actions[neighbours] + shifts
        # A rare state has neighbours in which the logs choose quite otherwise. Leave those out.
        shift_sizes = abs(shifts).max(axis=1)
        is_alike = shift_sizes <= shift_sizes.min() + _PROBABILITY_SLACK
        return self.actions[neighbours[is_alike]]

    def as_copied(self, chosen: np.ndarray) -> np.ndarray:
        """Return the logged actions ``(N, D)``, with a policy's ``chosen`` entries wherever it closely copies them.

        A critic could only guess at the effect of so slight a difference.
        """
        differences = abs(chosen - self.actions)
        is_entry_copied = np.median(differences, axis=0) <= _COPY_SHARE * self.tolerance
        return np.where(is_entry_copied & (differences <= self.tolerance), chosen, self.actions)

    def _neighbours(self, rows: np.ndarray, count: int) -> np.ndarray:
        """Return for each row the ``count`` nearest of ``fit_rows``, or all of those, in any order: ``(B, count)``."""
        candidates = self.coordinates[self.fit_rows]
        squared_norms = np.square(candidates).sum(axis=1)
        count = min(count, len(candidates))
        neighbours = []
        for chunk in np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE)):
            # These lack each row's own squared norm, which does not change their order.
            squared_distances = squared_norms - 2 * self.coordinates[chunk] @ candidates.T
            nearest = np.argpartition(squared_distances, count - 1, axis=1)[:, :count]
            neighbours.append(self.fit_rows[nearest])
        return np.vstack(neighbours)

    def _distances(self, differences: np.ndarray) -> np.ndarray:
        """Turn differences between actions into distances, ``(..., D) -> (...)``.

        For discrete actions that is the share of branches that differ. For continuous ones it is the largest entry's
        difference beyond the tolerance, in units of that entry's noise.
        """
        if isinstance(self.space, DiscreteActions):
            return abs(differences).sum(axis=-1) / (2 * len(self.space.sizes))  # A change flips two one-hot entries.
        excess = (abs(differences) - self.tolerance).clip(0)
        return (excess / np.maximum(self.deviations, self.tolerance)).max(axis=-1)
