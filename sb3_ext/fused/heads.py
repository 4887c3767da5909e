"""For each head of ``sb3_ext.policies.heads``, its loss and gradient on arrays."""

from typing import Any

import numpy as np
import torch as th

from sb3_ext._jit import kernel
from sb3_ext.fused.learner import summary
from sb3_ext.kernels import loss_kernels
from sb3_ext.learners.base import Update
from sb3_ext.policies.heads import CategoricalHead, QuantileHead, ScalarHead
from sb3_ext.replay.batch import Batch

f32 = np.float32


@kernel
def _bootstrapped(next_outputs: np.ndarray, rewards: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    targets = np.empty(next_outputs.shape, f32)
    for b in range(len(targets)):
        for k in range(next_outputs.shape[1]):
            targets[b, k] = rewards[b] + discounts[b] * next_outputs[b, k]
    return targets


@kernel
def weigh(gradient: np.ndarray, weights: np.ndarray, grads: np.ndarray) -> None:
    """From the gradient of each sample's loss to that of ``mean(weights * loss)``."""
    for b in range(len(grads)):
        scale = weights[b] / f32(len(grads))
        for k in range(grads.shape[1]):
            grads[b, k] = scale * gradient[b, k]


@kernel
def _learn_values(
    outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray, huber_delta: float, grads: np.ndarray
) -> tuple[np.ndarray, tuple[float, float, float]]:
    values, wanted = outputs.reshape(-1), targets.reshape(-1)
    loss, gradient = loss_kernels.td_loss(values, wanted, huber_delta)
    means = loss_kernels.summary(loss, weights, values, wanted)
    for b in range(len(values)):
        grads[b, 0], loss[b] = weights[b] / f32(len(values)) * gradient[b], abs(wanted[b] - values[b])
    return loss, means


@kernel
def _mixed(rows: np.ndarray, mix: np.ndarray) -> np.ndarray:
    means = np.empty(len(rows), f32)
    for b in range(len(rows)):
        row, total = rows[b], f32(0)
        for k in range(len(row)):
            total += row[k] * mix[k]
        means[b] = total
    return means


class Scalar:
    """``mix`` turns a head's quantiles or probabilities into their mean."""

    def __init__(self, head: Any):
        self.head = head
        self.mix = np.full(head.n_outputs, 1 / head.n_outputs, np.float32)

    def mean(self, rows: np.ndarray) -> np.ndarray:
        return _mixed(rows.reshape(-1, len(self.mix)), self.mix).reshape(rows.shape[:-1])

    def q_values(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[..., 0]

    def scores(self, outputs: np.ndarray) -> np.ndarray:
        if self.head.cvar_alpha == 1:
            return self.q_values(outputs)
        return self.head.scores(th.from_numpy(outputs)).numpy()

    def q_gradient(self, outputs: np.ndarray) -> np.ndarray:
        """How each action's Q-value moves with its outputs."""
        return self.mix

    def score_gradient(self, outputs: np.ndarray) -> np.ndarray:
        """As ``q_gradient``, for a critic's ``(B, K)``, whose head is scalar or categorical."""
        return self.mix

    def joint(self, branches: np.ndarray) -> np.ndarray:
        return branches.mean(axis=1)

    def back_joint(self, gradient: np.ndarray, branches: np.ndarray) -> np.ndarray:
        return gradient[:, None] / np.float32(branches.shape[1])

    def targets(self, next_outputs: np.ndarray, batch: Batch) -> Any:
        """What ``learn`` aims for."""
        return _bootstrapped(next_outputs, batch.rewards, batch.discounts)

    def learn(self, outputs: np.ndarray, targets: Any, batch: Batch, grads: np.ndarray, prioritized: bool) -> Update:
        """Sets ``grads`` to the gradient of the weighted mean loss for ``outputs``, which are ``(B, K)``."""
        errors, means = _learn_values(outputs, targets, batch.weights, float(self.head.huber_delta or 0), grads)
        return errors, {"loss": means[0], "mean_q": means[1], "td_error": means[2]}


class Quantile(Scalar):
    def __init__(self, head: Any):
        super().__init__(head)
        self.fractions = head.midpoints.cpu().float().numpy()[None]

    def q_values(self, outputs: np.ndarray) -> np.ndarray:
        return self.mean(outputs)

    def learn(self, outputs: np.ndarray, targets: Any, batch: Batch, grads: np.ndarray, prioritized: bool) -> Update:
        loss, gradient = loss_kernels.quantile_loss(outputs, targets, self.fractions, float(self.head.kappa))
        weigh(gradient, batch.weights, grads)
        return loss, summary(loss, batch, _mixed(outputs, self.mix), _mixed(targets, self.mix))


class Categorical(Scalar):
    def __init__(self, head: Any):
        super().__init__(head)
        self.mix = head.atoms.cpu().float().numpy()

    def q_values(self, outputs: np.ndarray) -> np.ndarray:
        return self.mean(loss_kernels.softmax(outputs))

    def q_gradient(self, outputs: np.ndarray) -> np.ndarray:
        probabilities = loss_kernels.softmax(outputs)
        return probabilities * (self.mix - self.mean(probabilities)[..., None])

    def score_gradient(self, outputs: np.ndarray) -> np.ndarray:
        if (alpha := self.head.cvar_alpha) == 1:
            return self.q_gradient(outputs)
        probabilities = loss_kernels.softmax(outputs)
        # More mass on an atom inside the worst share pushes as much out at the share's upper edge.
        edge = self.mix[(probabilities.cumsum(axis=1)[:, :-1] < alpha).sum(axis=1)]
        slopes = np.minimum(self.mix - edge[:, None], 0) / np.float32(alpha)
        return probabilities * (slopes - (probabilities * slopes).sum(axis=1, keepdims=True))

    def joint(self, branches: np.ndarray) -> np.ndarray:
        return np.log(loss_kernels.softmax(branches).sum(axis=1))

    def back_joint(self, gradient: np.ndarray, branches: np.ndarray) -> np.ndarray:
        probabilities = loss_kernels.softmax(branches)
        shares = probabilities * (gradient / probabilities.sum(axis=1))[:, None]
        return shares - probabilities * shares.sum(axis=2, keepdims=True)

    def targets(self, next_outputs: np.ndarray, batch: Batch) -> Any:
        """The projected distributions, their means before the projection, and the share that it clipped."""
        mass, support = loss_kernels.softmax(next_outputs), (float(self.head.v_min), float(self.head.v_max))
        projected, clipped = loss_kernels.categorical_projection(mass, batch.rewards, batch.discounts, *support)
        return projected, batch.rewards + batch.discounts * _mixed(mass, self.mix), float(clipped.sum()) / len(clipped)

    def learn(self, outputs: np.ndarray, targets: Any, batch: Batch, grads: np.ndarray, prioritized: bool) -> Update:
        (projected, target_values, clipped), probabilities = targets, loss_kernels.softmax(outputs)
        loss, gradient = loss_kernels.cross_entropy(outputs, probabilities, projected)
        weigh(gradient, batch.weights, grads)
        logged = summary(loss, batch, _mixed(probabilities, self.mix), target_values)
        logged["clipped_mass"] = clipped
        if prioritized:
            loss = np.maximum(loss + np.einsum("bk,bk->b", projected, np.log(projected + f32(1e-30))), 0)
        return loss, logged


FUSED_HEADS: dict[type, type[Scalar]] = {ScalarHead: Scalar, QuantileHead: Quantile, CategoricalHead: Categorical}
