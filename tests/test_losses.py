import math

import numpy as np
import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st
from sb3_contrib.common.utils import quantile_huber_loss

from sb3_ext import losses
from sb3_ext.fused import operators

seeds = st.integers(0, 10_000)


def t(values):
    return th.tensor(values, dtype=th.float32)


def close(tensor, expected, tolerance=1e-5):
    np.testing.assert_allclose(tensor.detach(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("delta, expected", [(1.0, [0.125, 2.5]), (2.0, [0.125, 4.0]), (None, [0.25, 9.0])])
def test_td_loss(delta, expected):
    close(losses.td_loss(t([1.0, 0.0]), t([1.5, -3.0]), delta), expected)


def test_shapes_that_would_broadcast_are_refused():
    with pytest.raises(ValueError, match="`targets` must have shape"):
        losses.td_loss(th.zeros(3), th.zeros(3, 1), 1.0)


@pytest.mark.parametrize(
    "mode, first, second", [("avg", [9, 11], [-5, 5]), ("max", [8, 10], [-10, 0]), ("naive", [11, 13], [10, 20])]
)
def test_dueling_reduces_over_actions_only(mode, first, second):
    joined = losses.dueling(t([[10.0], [0.0]]), t([[[1.0], [3.0]], [[10.0], [20.0]]]), mode)
    close(joined.squeeze(2), [first, second])


@pytest.mark.parametrize("project", [losses.categorical_projection, operators.categorical_projection])
@pytest.mark.parametrize(
    "reward, discount, expected, clipped",
    [
        (0.0, 1.0, [0.2, 0.3, 0.5], 0),  # every target lands on an atom
        (0.5, 0.5, [0.1, 0.65, 0.25], 0),
        (2.0, 0.0, [0, 0, 1], 0),  # exactly on the end
        (1.0, 1.0, [0, 0.2, 0.8], 0.5),
        (-7.0, 0.9, [1, 0, 0], 1),
    ],
)
def test_projection_on_worked_numbers(project, reward, discount, expected, clipped):
    projection, outside = project(t([[0.2, 0.3, 0.5]]), t([reward]), t([discount]), 0.0, 2.0)
    close(projection, [expected])
    close(outside, [clipped])


@pytest.mark.parametrize("project", [losses.categorical_projection, operators.categorical_projection])
@given(seeds, st.integers(2, 30), st.floats(-20, 20), st.floats(0.5, 30))
def test_projection_matches_the_triangle_formula(project, seed, n_atoms, v_min, width):
    rng = np.random.default_rng(seed)
    atoms = np.linspace(v_min, v_min + width, n_atoms)
    probabilities, rewards = rng.dirichlet(np.ones(n_atoms), 4), rng.normal(0, width / 2, 4)
    discounts = np.array([0, 1, 0.99, 0.5])
    moved = np.clip(rewards[:, None] + discounts[:, None] * atoms, atoms[0], atoms[-1])
    shares = np.clip(1 - abs(moved[:, None, :] - atoms[:, None]) / (atoms[1] - atoms[0]), 0, 1)
    projection, _ = project(t(probabilities), t(rewards), t(discounts), atoms[0], atoms[-1])
    close(projection, (shares * probabilities[:, None, :]).sum(axis=2), 3e-4)
    close(projection.sum(dim=1), np.ones(4))


def test_categorical_loss_and_its_priority():
    logits = t([[0.25, 0.75], [0.25, 0.75]]).log() + 3
    cross_entropy, divergence = losses.categorical_loss(logits, t([[1.0, 0.0], [0.25, 0.75]]))
    close(cross_entropy, [math.log(4), 0.25 * math.log(4) + 0.75 * math.log(4 / 3)])
    close(divergence, [math.log(4), 0])


@pytest.mark.parametrize("loss", [losses.quantile_loss, operators.quantile_loss])
@pytest.mark.parametrize(
    "kappa, expected",
    [  # The errors are (0.5, 3) at the fraction 1/4, and (-0.5, 2) at 3/4.
        (1.0, (0.25 * 0.125 + 0.25 * 2.5 + 0.25 * 0.125 + 0.75 * 1.5) / 2),
        (2.0, (0.25 * 0.0625 + 0.25 * 2 + 0.25 * 0.0625 + 0.75 * 1) / 2),
        (0.0, (0.25 * 0.5 + 0.25 * 3 + 0.25 * 0.5 + 0.75 * 2) / 2),
    ],
)
def test_quantile_loss_on_worked_numbers(loss, kappa, expected):
    close(loss(t([[0.0, 1.0]]), t([[0.5, 3.0]]), t([[0.25, 0.75]]), kappa), [expected])


def test_quantile_loss_equals_sb3_contribs():
    quantiles, targets = (3 * th.randn(2, 6, 7, generator=th.Generator().manual_seed(0))).unbind()
    fractions = ((th.arange(7) + 0.5) / 7).expand(6, 7)
    close(losses.quantile_loss(quantiles, targets, fractions, 1.0).mean(), quantile_huber_loss(quantiles, targets))


def assert_same_with_gradients(compiled, reference, inputs, *others):
    results = []
    for function in (compiled, reference):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        values = function(*leaves, *others)
        results.append([values, *th.autograd.grad((values * th.arange(len(values))).sum(), leaves)])
    for ours, theirs in zip(*results, strict=True):
        scale = max(theirs.abs().max().item(), 1)
        close(ours / scale, theirs.detach() / scale)


@given(seeds, st.integers(1, 40), st.integers(1, 40), st.sampled_from([0.0, 0.3, 1.0]))
def test_compiled_quantile_loss_has_autograds_gradient(seed, n, m, kappa):
    rng = np.random.default_rng(seed)
    others = t(rng.normal(size=(5, m))), t(rng.random((5, n))), kappa
    assert_same_with_gradients(operators.quantile_loss, losses.quantile_loss, [t(rng.normal(size=(5, n)))], *others)


@given(seeds, st.integers(1, 6), st.booleans(), st.sampled_from([1, 10]))
def test_compiled_advantage_has_autograds_gradient(seed, size, full, spread):
    rng = np.random.default_rng(seed)
    entries = rng.normal(0, spread, (5, size * (size + 1) // 2 if full else size))
    inputs = [t(rng.uniform(-2, 2, (5, size))), t(entries)]
    assert_same_with_gradients(operators.quadratic_advantage, losses.quadratic_advantage, inputs)


def test_quadratic_advantage_on_worked_numbers():
    # L = [[2, 0], [3, 1]], so P = [[4, 6], [6, 10]].
    close(losses.quadratic_advantage(t([[1.0, -2.0]]), t([[math.log(2), 0.0, 3.0]])), [-0.5 * (4 - 24 + 40)])
    close(losses.quadratic_advantage(t([[1.0, -2.0]]), t([[math.log(2), 0.0]])), [-0.5 * (4 + 4)])


@pytest.mark.parametrize("alpha, expected", [(1.0, 2.8), (0.5, -0.4), (0.2, -4.0), (0.01, -4.0)])
def test_cvar_splits_the_atom_at_the_boundary(alpha, expected):
    close(losses.cvar(t([[[6.0, -4.0, 2.0]]]), t([[[0.5, 0.2, 0.3]]]), alpha), [[expected]])


def test_munchausen_terms_on_worked_numbers():
    temperature = 0.03
    scores = t([[0.0, temperature * math.log(3), 9.0]])
    masks = th.tensor([[True, True, False]])  # leaves pi = (1/4, 3/4, 0)
    close(losses.munchausen_bonus(scores, th.tensor([0]), masks), [0.9 * temperature * math.log(0.25)])
    close(losses.munchausen_bonus(scores, th.tensor([0])), [-0.9])
    # The soft value of Q itself is T * logsumexp(Q / T).
    close(losses.soft_value(scores[:, :, None], scores, masks), [[temperature * math.log(4)]])


def test_margin_loss_on_worked_numbers():
    q_values, shown = t([[1.0, 0.5, 3.0], [0.0, 2.0, 1.0]]), th.tensor([0, 1])
    close(losses.margin_loss(q_values, shown, 0.8), [2.8, 0])
    close(losses.margin_loss(q_values, shown, 0.8, th.tensor([[True, True, False]] * 2)), [0.3, 0])


def test_cloning_loss_on_worked_numbers():
    close(losses.cloning_loss(t([[0.0, 1.0]]), t([[0.5, -1.0]])), [(0.25 + 4) / 2])


@given(st.integers(1, 9), st.integers(0, 2**31), st.data())
def test_the_kernel_drops_the_largest_as_sorting_does(width, seed, data):
    values = th.tensor(np.random.default_rng(seed).integers(-3, 4, (5, width)), dtype=th.float32)  # With ties.
    count = data.draw(st.integers(0, width - 1))
    kept = [sorted(row)[: width - count] for row in values.tolist()]
    assert losses.without_largest(values, count).tolist() == kept
    assert list(map(sorted, operators.without_largest(values, count).tolist())) == kept
