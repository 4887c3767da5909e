"""Regression on random rectifiers, which turn towards the inputs that matter. Each fit is a linear solve."""

from collections.abc import Sequence

import numpy as np

_MOST_UNITS, _FEWEST_UNITS, _ROWS_PER_UNIT, _MOST_LINEAR, _MOST_SQUARED = 320, 24, 16, 64, 10
_SAMPLE_ROWS, _MOST_FUNCTIONS, _RIDGES = 1024, 16, np.logspace(-8, 1, 19)
_UNFOCUSED_SHARE = 1 / 8  # Of the units. They keep in sight what an early, rough fit has overlooked.


class Rectifiers:
    """A constant, linear and quadratic terms, and a layer of rectifiers, each with its kink near a row of the sample.

    :param blocks: The sample, as groups of columns ``(N, D)``. Each group counts alike, however wide it is.
    """

    def __init__(self, blocks: Sequence[np.ndarray], rng: np.random.Generator):
        sample, self.rng = np.hstack(blocks, dtype=float), rng
        self.low, self.high, self.mean, std = (each(sample, axis=0) for each in (np.min, np.max, np.mean, np.std))
        std[((sample == 0) | (sample == 1)).all(axis=0)] = 1  # A rare choice is no further from the others.
        self.std = np.where(std > 1e-7 * abs(self.mean), std, np.inf)
        self.borders = np.cumsum([block.shape[1] for block in blocks])[:-1]
        self.points = self._standardised([sample[rng.integers(len(sample), size=_SAMPLE_ROWS)]])
        n_kinds = len(np.unique(self.points @ rng.normal(size=sample.shape[1])))  # A small table needs few units.
        self.size = max(min(len(sample) // _ROWS_PER_UNIT, 4 * n_kinds, _MOST_UNITS), _FEWEST_UNITS)
        self.axes = np.eye(sample.shape[1], min(sample.shape[1], _MOST_LINEAR, self.size))  # Of the linear terms.
        self.pairs = np.triu_indices(min(sample.shape[1], _MOST_SQUARED, int(self.size**0.5)))
        # The orthonormal directions that units are drawn along, and how much each one counts. At first, all alike.
        self.directions: np.ndarray | None = None
        self.importances = np.ones(0)
        self.redraw()

    def _standardised(self, blocks: Sequence[np.ndarray]) -> np.ndarray:
        """Nothing is extrapolated beyond the sample's range."""
        return (np.hstack(blocks, dtype=float).clip(self.low, self.high) - self.mean) / self.std

    def redraw(self) -> None:
        weights, n_unfocused = self.rng.normal(size=(len(self.mean), self.size)), round(_UNFOCUSED_SHARE * self.size)
        if self.directions is not None:
            # The sign of an eigenvector can turn on the last bit of a sum, and so on the number of BLAS threads.
            # Each direction occurs twice in this product, so its sign cancels.
            components = self.directions.T @ weights[:, :-n_unfocused]
            weights[:, :-n_unfocused] = (self.directions * self.importances) @ components
        for points, block in zip(np.hsplit(self.points, self.borders), np.vsplit(weights, self.borders), strict=True):
            for units in np.hsplit(block, [-n_unfocused]):
                units /= max(np.sqrt(np.square(points @ units).mean() * (len(self.borders) + 1)), 1e-6)
        values = self.points @ weights
        chances = np.square(values).mean(axis=1) + 0.1  # Far rows are few, and large costs lie there.
        kinks = self.rng.choice(len(values), self.size, p=chances / chances.sum())
        self.weights, self.biases = weights, self.rng.normal(0, 0.1, self.size) - values[kinks, np.arange(self.size)]

    def __call__(self, *blocks: np.ndarray) -> np.ndarray:
        inputs, (left, right) = self._standardised(blocks), self.pairs
        linear, bent = inputs @ self.axes, inputs @ self.weights
        np.maximum(np.add(bent, self.biases, out=bent), 0, out=bent)
        return np.hstack([np.ones((len(inputs), 1)), linear, linear[:, left] * linear[:, right], bent])

    def places(self, *blocks: np.ndarray) -> np.ndarray:
        """Coordinates in which rows are near if they differ little in what matters."""
        return self._standardised(blocks) @ self.weights[:, : min(self.size // 2, _MOST_LINEAR)]

    def focus(self, coefficients: np.ndarray) -> None:
        """Draw new units along the gradients of the functions ``(F, T)`` of the old (Radhakrishnan et al. 2024)."""
        basis = np.linalg.qr(np.hstack([self.axes, self.weights]))[0]  # Thousands of inputs need no larger matrix.
        is_on, moments = self.points @ self.weights + self.biases > 0, np.zeros((basis.shape[1],) * 2)
        weights, axes, along = self.weights.T @ basis, self.axes.T @ basis, self.points @ self.axes
        if coefficients.shape[1] > _MOST_FUNCTIONS:  # Random sums of them have the same moments, on average.
            coefficients = coefficients @ self.rng.normal(size=(coefficients.shape[1], _MOST_FUNCTIONS))
        for column in coefficients.T:
            form = np.zeros((len(axes), len(axes)))
            _, linear, form[self.pairs], bent = np.split(column, [1, 1 + len(axes), -self.size])
            gradients = (linear + along @ (form + form.T)) @ axes + (is_on * bent) @ weights
            moments += gradients.T @ gradients
        sizes, directions = np.linalg.eigh(moments)
        self.importances = np.sqrt(sizes.clip(0) / sizes[-1]) if sizes[-1] > 1e-12 else np.ones_like(sizes)
        self.directions = basis @ directions
        self.axes = self.directions[:, ::-1][:, : len(axes)]
        self.redraw()


def ridge(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Coefficients ``(F, T)``, with the penalty that generalised cross-validation gives each target."""
    size, centre, mean = len(features), features.mean(axis=0), targets.mean(axis=0)
    sizes, directions = np.linalg.eigh(features.T @ features / size - np.outer(centre, centre))
    sizes, along = sizes.clip(0), directions.T @ (features.T @ (targets - mean)) / size
    gains = 1 / (sizes + _RIDGES[:, None])
    errors = (targets.var(axis=0) - (gains * (2 - gains * sizes)) @ along**2).clip(0)
    freedom = np.maximum(1 - 1.4 * (1 + gains @ sizes) / size, 1e-9)  # With 1 for 1.4 it sometimes overfits badly.
    coefficients = directions @ (gains[(errors / freedom[:, None] ** 2).argmin(axis=0)].T * along)
    coefficients[0] += mean - centre @ coefficients
    return coefficients


def at_most(count: int, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Drawn at random, and left in order."""
    return np.sort(rng.permutation(rows)[:count])


def standardised(targets: np.ndarray) -> np.ndarray:
    """So that each column counts alike. One that varies only by rounding does not count."""
    mean, std = targets.mean(axis=0), targets.std(axis=0)
    return (targets - mean) / np.where(std > 1e-7 * abs(mean), std, np.inf)
