"""A model of the logged action given the state: how widely the logs spread, and which actions they support."""

from functools import cached_property

import numpy as np

from sb3_ext.envs.actions import Actions, BoxActions, DiscreteActions
from sb3_ext.utils.regression import Rectifiers, ridge, standardised

_ROUNDS, _STRETCHES, _TRIMMINGS, _KEPT_SHARE = 8, 16, 5, 0.8
# The spread is that of this share of the rows, since a model blurs the steps of a rule that has no noise at all.
_USUAL_SHARE, _USUAL_DEVIATIONS = 0.75, 1.15
# Continuous actions count as the same within this share of the logs' own deviation, or this much in [-1, 1].
_SAME_SHARE, _SAME = 0.05, 0.005
_LIKE_CHANCES = 0.25  # States are alike for discrete actions if no chance differs by more.
_COPY = 0.2  # A close copy is mostly within this share of that.
_LONELIEST_SHARE, _MOST_TESTED, _ROWS_AT_ONCE = 0.02, 2000, 128


class LoggedActions:
    """Half of the rows show which actions the logs take where, and the other half test that.

    :param states: ``(N, S)``, in the order of time.
    :param actions: ``(N, D)``, as ``encoded`` gives them.
    """

    def __init__(self, space: Actions, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator):
        self.space, self.actions, self.same = space, actions, np.maximum(_SAME_SHARE * actions.std(axis=0), _SAME)
        # In long stretches, since a row's neighbours in time would give its action away.
        self.is_tested = np.arange(len(states)) * min(_STRETCHES, len(states)) // len(states) % 2 == 1
        self.shown = np.flatnonzero(~self.is_tested)
        self.is_tested |= len(states) == 1
        shown, taken = states[self.shown], actions[self.shown]
        layer = Rectifiers([shown], rng)
        # Where the spread changes matters too, so a continuous action's square is a target.
        targets = np.hstack([taken, standardised(taken) ** 2]) if isinstance(space, BoxActions) else taken
        for _ in range(_ROUNDS - 1):
            layer.focus(ridge(layer(shown), standardised(targets)))
        self.features, self.places = layer(states), layer.places(states)
        self.expected = self._fitted_to(self.shown)

    def _fitted_to(self, rows: np.ndarray) -> np.ndarray:
        return self.features @ ridge(self.features[rows], self.actions[rows])

    @cached_property
    def deviations(self) -> np.ndarray:
        """Of the noise on each entry of a continuous action. What the model gets wrong, it does for a neighbour too."""
        tested, errors = np.flatnonzero(self.is_tested), self.actions - self.expected
        # Least squares would spread the error at a rule's step over all states, where it would pass for noise.
        for _ in range(_TRIMMINGS):
            sizes = abs(standardised(errors[self.shown])).max(axis=1)
            errors = self.actions - self._fitted_to(self.shown[sizes <= np.quantile(sizes, _KEPT_SHARE)])
        rows = tested[:: len(tested) // _MOST_TESTED + 1]
        differences = abs(errors[rows] - errors[self._neighbours(rows, 1)[:, 0]]) / np.sqrt(2)
        return np.quantile(differences, _USUAL_SHARE, axis=0) / _USUAL_DEVIATIONS

    def exceptions(self) -> float:
        """How often a discrete choice is not the state's usual one, in the branch where that is rarest."""
        assert isinstance(self.space, DiscreteActions)
        borders, shares = np.cumsum(self.space.sizes)[:-1], []
        branches = (np.hsplit(each[self.is_tested], borders) for each in (self.expected, self.actions))
        for expected, taken in zip(*branches, strict=True):
            clearest = np.argsort(-expected.max(axis=1), kind="stable")[: int(np.ceil(_USUAL_SHARE * len(taken)))]
            shares.append(np.mean(expected[clearest].argmax(axis=1) != taken[clearest].argmax(axis=1)))
        return float(min(shares))

    def supports(self, rows: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """Whether each row's ``chosen`` action lies as near to one logged in like states as the logged ones do."""
        is_box, gaps, own = isinstance(self.space, BoxActions), self._distances(chosen - self.actions[rows]), []
        for index, near in enumerate(self._neighbours(rows, round(2 * len(self.actions) ** 0.5))):
            shifts = self.expected[row := rows[index]] - self.expected[near]
            if is_box:
                offered = self.actions[near] + shifts
            else:  # A rare state has neighbours in which the logs choose quite otherwise.
                changes = abs(shifts).max(axis=1)
                offered = self.actions[near[changes <= changes.min() + _LIKE_CHANCES]]
            gaps[index] = min(gaps[index], self._distances(chosen[index] - offered).min())
            if self.is_tested[row]:
                own.append(self._distances(self.actions[row] - offered).min())
        usual = np.quantile(own or [0], 1 - _LONELIEST_SHARE, method="lower")
        return gaps <= (usual if is_box else min(usual, 0.5))

    def as_copied(self, chosen: np.ndarray) -> np.ndarray:
        """The logged actions, with those of a close copy in their place. A critic can only guess at so slight a gap."""
        gaps = abs(chosen - self.actions)
        return np.where((np.median(gaps, axis=0) <= _COPY * self.same) & (gaps <= self.same), chosen, self.actions)

    def _neighbours(self, rows: np.ndarray, count: int) -> np.ndarray:
        """``(B, count)``: the nearest among the rows that were shown, or all of those."""
        places, last = self.places[self.shown], min(count, len(self.shown)) - 1
        parts, squares = np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE)), np.square(places).sum(axis=1)
        orders = (np.argpartition(squares - 2 * self.places[some] @ places.T, last, axis=1) for some in parts)
        return np.vstack([self.shown[order[:, : last + 1]] for order in orders])

    def _distances(self, differences: np.ndarray) -> np.ndarray:
        """``(..., D) -> (...)``: the share of branches that differ, or the largest entry in units of its noise."""
        if isinstance(self.space, DiscreteActions):
            return abs(differences).sum(axis=-1) / (2 * len(self.space.sizes))
        return ((abs(differences) - self.same).clip(0) / np.maximum(self.deviations, self.same)).max(axis=-1)
