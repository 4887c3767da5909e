"""Quick nonlinear regression: ridge regression on a layer of random ReLU features.

Each fit is one linear solve, with no learning rate to tune. Random features cope badly with inputs that do not matter,
so ``focus`` draws them again along the directions in which a first, rough fit varies::

    layer = RandomReluFeatures([inputs], rng)
    layer.focus(ridge(layer(inputs), standardised(targets)))
    predictions = layer(new_inputs) @ ridge(layer(inputs), targets)

Shapes: ``N`` rows, ``D`` inputs, ``U`` ReLU units, ``L`` linear terms, ``F`` features in all, ``T`` targets.
The sizes below trade accuracy against time, and were found by trial.
"""

from collections.abc import Sequence

import numpy as np

# The number of ReLU units lies between these two.
_MAX_UNITS = 320
_MIN_UNITS = 24
# There is at most one unit for this many rows, so that a fit has enough data for its coefficients.
_ROWS_PER_UNIT = 16
# There are at most this many units for each distinct row, so that a task with few states gets few.
_UNITS_PER_DISTINCT_ROW = 4
# The most linear terms.
_MAX_LINEAR = 64
# The most linear terms whose products are features too. The number of products grows with its square.
_MAX_QUADRATIC = 10
# How many rows of the sample are kept as *anchors*, to place the units' kinks at and to average gradients over.
_N_ANCHORS = 1024
# `focus` takes the gradients of at most this many functions.
_MAX_FUNCTIONS = 16
# The share of the units that `focus` leaves in random directions, to catch what an early, rough fit has overlooked.
_UNFOCUSED_SHARE = 1 / 8
# The standard deviation of the distance between a unit's kink and its anchor, in units of the pre-activation.
_KINK_JITTER = 0.1
# Added to each anchor's weight when the kinks are placed, so that those at the centre also get some.
_MIN_ANCHOR_WEIGHT = 0.1
# The penalties among which `ridge` chooses.
_PENALTIES = np.logspace(-8, 1, 19)
# Cross-validation counts each degree of freedom this many times. With the textbook's 1 it sometimes overfits badly.
_FREEDOM_FACTOR = 1.4
# A column whose standard deviation is below this share of its mean varies only by float32's rounding.
_ROUNDING = 1e-7


class RandomReluFeatures:
    """Random features: a constant, linear and quadratic terms, and ReLU units whose kinks lie near rows of the sample.

    :param blocks: The sample, as groups of columns ``(N, D_i)``, such as states and actions. Each group has the same
        influence on the units, however many columns it has.
    """

    def __init__(self, blocks: Sequence[np.ndarray], rng: np.random.Generator):
        self.rng = rng
        sample = np.hstack(blocks, dtype=float)
        n_rows, n_inputs = sample.shape
        self.block_ends = np.cumsum([block.shape[1] for block in blocks])[:-1]

        self.low = sample.min(axis=0)
        self.high = sample.max(axis=0)
        self.mean = sample.mean(axis=0)
        std = sample.std(axis=0)
        is_binary = ((sample == 0) | (sample == 1)).all(axis=0)
        std[is_binary] = 1  # Or a rare one-hot choice would lie far from all the others.
        self.std = _divisor(std, self.mean)

        self.anchors = self._standardise([sample[rng.integers(n_rows, size=_N_ANCHORS)]])
        n_distinct = len(np.unique(self.anchors @ rng.normal(size=n_inputs)))  # Only equal rows project alike.
        n_units = min(n_rows // _ROWS_PER_UNIT, _UNITS_PER_DISTINCT_ROW * n_distinct, _MAX_UNITS)
        self.n_units = max(n_units, _MIN_UNITS)

        # The directions `(D, L)` of the linear terms, and the pairs of those terms that are multiplied.
        self.linear_axes = np.eye(n_inputs, min(n_inputs, _MAX_LINEAR, self.n_units))
        self.pairs = np.triu_indices(min(n_inputs, _MAX_QUADRATIC, int(self.n_units**0.5)))
        # The orthonormal directions that units are drawn along, and how much each counts. Until `focus`, all alike.
        self.directions: np.ndarray | None = None
        self.importances = np.ones(0)
        self.redraw()

    def _standardise(self, blocks: Sequence[np.ndarray]) -> np.ndarray:
        """Join and standardise the blocks, clipped to the sample's range so that nothing is extrapolated."""
        inputs = np.hstack(blocks, dtype=float).clip(self.low, self.high)
        return (inputs - self.mean) / self.std

    def redraw(self) -> None:
        """Draw new ``weights`` ``(D, U)`` and ``biases`` ``(U,)`` for the units."""
        # 1. Draw directions, and turn all but the last few towards those that matter.
        weights = self.rng.normal(size=(len(self.mean), self.n_units))
        n_unfocused = round(_UNFOCUSED_SHARE * self.n_units)
        if self.directions is not None:
            # The sign of an eigenvector can turn on the last bit of a sum, and so on the number of BLAS threads.
            # Each direction occurs twice in this product, so its sign cancels.
            components = self.directions.T @ weights[:, :-n_unfocused]
            weights[:, :-n_unfocused] = (self.directions * self.importances) @ components

        # 2. Scale the weights in place, so that each block gives an equal part of a pre-activation of variance 1.
        n_blocks = len(self.block_ends) + 1
        anchors_by_block = np.hsplit(self.anchors, self.block_ends)
        weights_by_block = np.vsplit(weights, self.block_ends)
        for block_anchors, block_weights in zip(anchors_by_block, weights_by_block, strict=True):
            for group in np.hsplit(block_weights, [-n_unfocused]):  # The focused units, and then the others.
                variance = np.square(block_anchors @ group).mean()
                group /= max(np.sqrt(variance * n_blocks), 1e-6)

        # 3. Put each unit's kink near an anchor. Outliers are preferred: they are few, and large costs lie there.
        projections = self.anchors @ weights
        anchor_weights = np.square(projections).mean(axis=1) + _MIN_ANCHOR_WEIGHT
        chosen = self.rng.choice(len(projections), self.n_units, p=anchor_weights / anchor_weights.sum())
        self.weights = weights
        self.biases = self.rng.normal(0, _KINK_JITTER, self.n_units) - projections[chosen, np.arange(self.n_units)]

    def __call__(self, *blocks: np.ndarray) -> np.ndarray:
        """Compute the features ``(N, F)``: the constant, the linear terms, their products, and the units."""
        inputs = self._standardise(blocks)
        linear = inputs @ self.linear_axes
        left, right = self.pairs
        units = inputs @ self.weights
        units += self.biases  # In place, since this is the largest array.
        np.maximum(units, 0, out=units)
        return np.hstack([np.ones((len(inputs), 1)), linear, linear[:, left] * linear[:, right], units])

    def places(self, *blocks: np.ndarray) -> np.ndarray:
        """Project rows to coordinates in which two are near if they differ little in the inputs that matter."""
        n_coordinates = min(self.n_units // 2, _MAX_LINEAR)
        return self._standardise(blocks) @ self.weights[:, :n_coordinates]

    def focus(self, coefficients: np.ndarray) -> None:
        """Draw new features along the directions in which some fitted functions vary most.

        Those are the eigenvectors of the average gradient outer product (Radhakrishnan et al. 2024).

        :param coefficients: The functions ``(F, T)``, as ``ridge`` fitted them on the present features.
        """
        # All gradients lie in the span of the features' directions. With thousands of inputs, that is far smaller.
        basis, _ = np.linalg.qr(np.hstack([self.linear_axes, self.weights]))
        outer_products = self._gradient_outer_products(coefficients, basis)
        eigenvalues, eigenvectors = np.linalg.eigh(outer_products)  # In increasing order.

        largest = eigenvalues[-1]
        if largest > 1e-12:
            self.importances = np.sqrt(eigenvalues.clip(0) / largest)
        else:  # The functions are constant.
            self.importances = np.ones_like(eigenvalues)
        self.directions = basis @ eigenvectors
        n_linear = self.linear_axes.shape[1]
        self.linear_axes = self.directions[:, ::-1][:, :n_linear]
        self.redraw()

    def _gradient_outer_products(self, coefficients: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """Sum ``g g'`` over the anchors and the functions, for the gradients ``g`` in the coordinates of ``basis``."""
        n_functions = coefficients.shape[1]
        if n_functions > _MAX_FUNCTIONS:  # On average, random sums of the functions give the same directions.
            coefficients = coefficients @ self.rng.normal(size=(n_functions, _MAX_FUNCTIONS))

        is_active = self.anchors @ self.weights + self.biases > 0
        linear_terms = self.anchors @ self.linear_axes
        unit_directions = self.weights.T @ basis
        linear_directions = self.linear_axes.T @ basis
        n_linear = len(linear_directions)

        total = np.zeros((basis.shape[1], basis.shape[1]))
        for function in coefficients.T:
            _, of_linear, of_products, of_units = np.split(function, [1, 1 + n_linear, -self.n_units])
            quadratic_form = np.zeros((n_linear, n_linear))
            quadratic_form[self.pairs] = of_products
            linear_slopes = of_linear + linear_terms @ (quadratic_form + quadratic_form.T)
            gradients = linear_slopes @ linear_directions + (is_active * of_units) @ unit_directions
            total += gradients.T @ gradients
        return total


def ridge(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Fit a ridge regression, choosing each target's penalty by generalised cross-validation.

    ``(N, F), (N, T)`` -> the coefficients ``(F, T)``. The first feature has to be the constant 1.
    """
    n_rows = len(features)
    feature_means = features.mean(axis=0)
    target_means = targets.mean(axis=0)

    # 1. In the eigenbasis of the features' covariance, the fit for any penalty is a division.
    covariance = features.T @ features / n_rows - np.outer(feature_means, feature_means)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    eigenvalues = eigenvalues.clip(0)
    cross_covariance = eigenvectors.T @ (features.T @ (targets - target_means)) / n_rows
    gains = 1 / (eigenvalues + _PENALTIES[:, None])  # A row for each penalty.

    # 2. Score each penalty by its training error, inflated for the degrees of freedom that it uses.
    explained = (gains * (2 - gains * eigenvalues)) @ cross_covariance**2
    errors = (targets.var(axis=0) - explained).clip(0)
    degrees_of_freedom = 1 + gains @ eigenvalues
    share_left = np.maximum(1 - _FREEDOM_FACTOR * degrees_of_freedom / n_rows, 1e-9)
    best = (errors / share_left[:, None] ** 2).argmin(axis=0)

    # 3. Fit with the best penalties. The intercept is not penalised.
    coefficients = eigenvectors @ (gains[best].T * cross_covariance)
    coefficients[0] += target_means - feature_means @ coefficients
    return coefficients


def at_most(count: int, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw up to ``count`` of the row numbers at random, without replacement, and return them sorted."""
    return np.sort(rng.permutation(rows)[:count])


def standardised(targets: np.ndarray) -> np.ndarray:
    """Give each column of ``(N, T)`` mean 0 and variance 1. A column that varies only by rounding becomes 0."""
    mean = targets.mean(axis=0)
    return (targets - mean) / _divisor(targets.std(axis=0), mean)


def _divisor(std: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Return each column's standard deviation, or infinity for a constant column, which division then turns to 0."""
    return np.where(std > _ROUNDING * abs(mean), std, np.inf)
