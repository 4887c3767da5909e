"""For each head of :mod:`sb3_ext.policies.heads`, its loss and gradient on arrays."""

from typing import Any

import numpy as np
import torch as th

from sb3_ext.fused.learner import summary
from sb3_ext.kernels import loss_kernels
from sb3_ext.policies.heads import CategoricalHead, QuantileHead, ScalarHead
from sb3_ext.replay.batch import Batch

# The gradient for the taken action's outputs, the priorities, and the values to log.
Learned = tuple[np.ndarray, np.ndarray, dict[str, float]]


class Scalar:
    """``mix`` turns a head's quantiles or probabilities into their mean."""

    def __init__(self, head: Any):
        self.head = head
        self.mix = np.full(head.n_outputs, 1 / head.n_outputs, np.float32)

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
        """As :meth:`q_gradient`, for a critic's ``(B, K)``, whose head is scalar or categorical."""
        return self.mix

    def joint(self, branches: np.ndarray) -> np.ndarray:
        return branches.mean(axis=1)

    def back_joint(self, gradient: np.ndarray, branches: np.ndarray) -> np.ndarray:
        return gradient[:, None] / np.float32(branches.shape[1])

    def learn(self, outputs: np.ndarray, next_outputs: np.ndarray, batch: Batch, prioritized: bool) -> Learned:
        values, targets = outputs.ravel(), batch.rewards + batch.discounts * next_outputs.ravel()
        loss, gradient = loss_kernels.td_loss(values, targets, float(self.head.huber_delta or 0))
        return gradient.reshape(-1, 1), np.abs(targets - values), summary(loss, batch, values, targets)


class Quantile(Scalar):
    def __init__(self, head: Any):
        super().__init__(head)
        self.fractions = head.midpoints.cpu().float().numpy()[None]

    def q_values(self, outputs: np.ndarray) -> np.ndarray:
        return outputs @ self.mix

    def learn(self, outputs: np.ndarray, next_outputs: np.ndarray, batch: Batch, prioritized: bool) -> Learned:
        targets = batch.rewards[:, None] + batch.discounts[:, None] * next_outputs
        loss, gradient = loss_kernels.quantile_loss(outputs, targets, self.fractions, float(self.head.kappa))
        return gradient, loss, summary(loss, batch, outputs @ self.mix, targets @ self.mix)


class Categorical(Scalar):
    def __init__(self, head: Any):
        super().__init__(head)
        self.mix = head.atoms.cpu().float().numpy()

    def q_values(self, outputs: np.ndarray) -> np.ndarray:
        return loss_kernels.softmax(outputs) @ self.mix

    def q_gradient(self, outputs: np.ndarray) -> np.ndarray:
        probabilities = loss_kernels.softmax(outputs)
        return probabilities * (self.mix - (probabilities @ self.mix)[..., None])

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

    def learn(self, outputs: np.ndarray, next_outputs: np.ndarray, batch: Batch, prioritized: bool) -> Learned:
        probabilities, next_mass = loss_kernels.softmax(outputs), loss_kernels.softmax(next_outputs)
        support = float(self.head.v_min), float(self.head.v_max)
        targets, clipped = loss_kernels.categorical_projection(next_mass, batch.rewards, batch.discounts, *support)
        loss, gradient = loss_kernels.cross_entropy(outputs, probabilities, targets)
        priorities = loss
        if prioritized:
            priorities = np.maximum(loss + (targets * np.log(np.maximum(targets, 1e-30))).sum(axis=1), 0)
        target_values = batch.rewards + batch.discounts * (next_mass @ self.mix)
        logged = summary(loss, batch, probabilities @ self.mix, target_values)
        logged["clipped_mass"] = float(clipped.sum()) / len(clipped)
        return gradient, priorities, logged


FUSED_HEADS: dict[type, type[Scalar]] = {ScalarHead: Scalar, QuantileHead: Quantile, CategoricalHead: Categorical}
