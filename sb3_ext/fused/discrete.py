"""The fused update for discrete actions. It mirrors :mod:`sb3_ext.learners.discrete`."""

from typing import Any

import numpy as np
import torch as th

from sb3_ext import losses
from sb3_ext._jit import kernel
from sb3_ext._spaces import Random
from sb3_ext.fused.heads import FUSED_HEADS
from sb3_ext.fused.learner import FusedLearner
from sb3_ext.learners.base import Clock, Update
from sb3_ext.learners.discrete import conservative_push
from sb3_ext.replay.batch import Batch

f32 = np.float32
_PLAIN, _AVG, _MAX, _NAIVE = range(4)
_DUELING = {None: _PLAIN, "avg": _AVG, "max": _MAX, "naive": _NAIVE}


@kernel
def _per_action(raw: np.ndarray, bounds: np.ndarray, dueling: int) -> np.ndarray:
    """The last layer's ``(B, K * columns)`` -> ``(B, A, K)``, with the dueling streams joined in each branch."""
    n_actions = bounds[-1]
    columns = n_actions + (dueling != _PLAIN)
    outputs = np.empty((len(raw), n_actions, raw.shape[1] // columns), f32)
    shift = np.zeros(outputs.shape[2], f32)
    for branch in range(len(bounds) - 1):
        first, size = np.uint32(bounds[branch]), bounds[branch + 1] - bounds[branch]
        for b in range(len(raw)):
            row = raw[b].reshape(-1, columns)
            for k in range(len(row) if dueling != _PLAIN else 0):
                total, largest = f32(0), row[k, first]
                for a in range(size):
                    total += row[k, first + a]
                    largest = max(largest, row[k, first + a])
                baseline = total / f32(size) if dueling == _AVG else largest if dueling == _MAX else f32(0)
                shift[k] = row[k, n_actions] - baseline
            for a in range(size):
                for k in range(len(row)):
                    outputs[b, first + a, k] = row[k, first + a] + shift[k]
    return outputs


@kernel
def _back_per_action(grads: np.ndarray, raw: np.ndarray, bounds: np.ndarray, dueling: int, d_raw: np.ndarray) -> None:
    n_actions = grads.shape[1]
    columns = n_actions + (dueling != _PLAIN)
    for branch in range(len(bounds) - 1):
        first, size = np.uint32(bounds[branch]), bounds[branch + 1] - bounds[branch]
        for b in range(len(raw)):
            row, d_row = raw[b].reshape(-1, columns), d_raw[b].reshape(-1, columns)
            for a in range(size):
                for k in range(len(row)):
                    d_row[k, first + a] = grads[b, first + a, k]
            for k in range(len(row) if dueling != _PLAIN else 0):
                total, best = f32(0), 0
                for a in range(size):
                    total += d_row[k, first + a]
                    best = a if row[k, first + a] > row[k, first + best] else best
                d_row[k, n_actions] = d_row[k, n_actions] + total if branch else total
                if dueling == _MAX:
                    d_row[k, first + best] -= total
                elif dueling == _AVG:
                    for a in range(size):
                        d_row[k, first + a] -= total / f32(size)


@kernel
def _select(outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
    chosen = np.empty((len(outputs), outputs.shape[2]), f32)
    for b in range(len(outputs)):
        if not 0 <= actions[b] < outputs.shape[1]:
            raise IndexError("The replay buffer holds an action outside the action space")
        for k in range(outputs.shape[2]):
            chosen[b, k] = outputs[b, actions[b], k]
    return chosen


@kernel
def _back_select(gradient: np.ndarray, actions: np.ndarray, weights: np.ndarray, n_actions: int) -> np.ndarray:
    """The gradient of ``mean(weights * loss)`` for all actions' outputs."""
    grads = np.zeros((len(gradient), n_actions, gradient.shape[1]), f32)
    for b in range(len(gradient)):
        scale = weights[b] / f32(len(gradient))
        for k in range(gradient.shape[1]):
            grads[b, actions[b], k] = scale * gradient[b, k]
    return grads


@kernel
def _conservative(
    values: np.ndarray, actions: np.ndarray, weights: np.ndarray, bounds: np.ndarray
) -> tuple[float, np.ndarray]:
    """The weighted mean of :func:`sb3_ext.losses.conservative_loss` over samples and branches, and its gradient."""
    loss, gradient = 0.0, np.empty(values.shape, f32)
    for b in range(len(values)):
        share = weights[b] / actions.size
        for branch in range(len(bounds) - 1):
            columns, largest, total = range(bounds[branch], bounds[branch + 1]), f32(-np.inf), 0.0
            for a in columns:
                largest = max(largest, values[b, a])
            for a in columns:
                gradient[b, a] = np.exp(values[b, a] - largest)
                total += gradient[b, a]
            for a in columns:
                gradient[b, a] = share * (gradient[b, a] / total - (a == actions[b, branch]))
            loss += share * (np.log(total) + largest - values[b, actions[b, branch]])
    return loss, gradient


class FusedDiscrete(FusedLearner):
    def __init__(self, *arguments: Any):
        super().__init__(*arguments)
        network = self.online.network
        self.actions, self.dueling = network.actions, _DUELING[network.dueling]
        self.n_actions, self.bounds = self.actions.n, np.cumsum([0, *self.actions.sizes])

    def use_head(self, head: Any) -> None:
        self.head = FUSED_HEADS[type(head)](head)

    def _arranged(self, raw: np.ndarray) -> np.ndarray:
        if raw.shape[1] == self.n_actions:  # Plain DQN. The view holds until the network's next pass.
            return raw.reshape(-1, self.n_actions, 1)
        return _per_action(raw, self.bounds, self.dueling)

    def _read(self, outputs: np.ndarray) -> np.ndarray:
        return self.head.scores(self._arranged(outputs))

    def _select(self, outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        if actions.ndim == 1:
            return _select(outputs, actions)
        return self.head.joint(outputs[np.arange(len(outputs))[:, None], actions])

    def _back_select(self, gradient: np.ndarray, outputs: np.ndarray, batch: Batch) -> np.ndarray:
        if batch.actions.ndim == 1:
            return _back_select(gradient, batch.actions, batch.weights, self.n_actions)
        grads, taken = np.zeros(outputs.shape, f32), (np.arange(len(outputs))[:, None], batch.actions)
        grads[taken] = self.head.back_joint(gradient * (batch.weights / f32(len(outputs)))[:, None], outputs[taken])
        return grads

    def update(self, batch: Batch, clock: Clock, rng: Random) -> Update:
        settings, head, online = self.settings, self.head, self.online
        online.perturb(None, rng)
        self.target.perturb(None, rng)
        features = online.features(batch.observations)
        next_outputs = self._bootstrap(batch, features)
        run = online.run(features)
        outputs = self._arranged(run.outputs)
        taken = self._select(outputs, batch.actions)
        gradient, priorities, logged = head.learn(taken, next_outputs, batch, settings.prioritized)
        grads = self._back_select(gradient, outputs, batch)
        if batch.expert_actions is not None:
            logged["cloning_loss"] = self._add_margin(outputs, batch, grads)
        if batch.conservatism:
            logged["conservative_loss"] = self._add_conservative(outputs, batch, grads)
        _back_per_action(grads, run.outputs, self.bounds, self.dueling, run.d_outputs)
        run.backward()
        online.step(settings.max_grad_norm)
        return priorities, logged

    def _bootstrap(self, batch: Batch, features: np.ndarray) -> np.ndarray:
        """The target network's outputs for the next action. Munchausen also adds its bonus to the rewards."""
        next_features = self.online.features(batch.next_observations)
        outputs = self._arranged(self.target.run(next_features).outputs)
        scores = (
            self._read(self.online.run(next_features).outputs) if self.settings.double_q else self.head.scores(outputs)
        )
        if self.settings.munchausen:
            outputs, scores = outputs.copy(), scores.copy()
            current = self._read(self.target.run(features).outputs)
            batch.rewards = batch.rewards + _in_torch(losses.munchausen_bonus, current, batch.actions, batch.masks)
            chosen = _in_torch(losses.soft_value, outputs, scores, batch.next_masks)
        else:
            chosen = self._select(outputs, self.actions.best(scores, batch.next_masks))
        if batch.follows_expert is not None:
            chosen = np.where(batch.follows_expert[:, None], self._select(outputs, batch.next_expert_actions), chosen)
        return chosen

    def _add_margin(self, outputs: np.ndarray, batch: Batch, grads: np.ndarray) -> float:
        """Add the large-margin loss's gradient to ``grads``, and return that loss."""
        rows, expert_actions = np.arange(len(outputs))[:, None], batch.expert_actions.reshape(len(outputs), -1)
        q_values = self.head.q_values(outputs)
        rivals = q_values + f32(self.settings.expert_margin)
        if batch.masks is not None:
            rivals[~batch.masks] = -np.inf
        rivals[rows, expert_actions] = q_values[rows, expert_actions]
        best = self.actions.best(rivals, None).reshape(expert_actions.shape)
        scale = (batch.weights * batch.cloning_weights / f32(best.size))[:, None]
        d_q = np.zeros(q_values.shape, f32)
        d_q[rows, best] = scale
        d_q[rows, expert_actions] -= scale
        grads += d_q[:, :, None] * self.head.q_gradient(outputs)
        return float((scale * (rivals[rows, best] - q_values[rows, expert_actions])).sum())

    def _add_conservative(self, outputs: np.ndarray, batch: Batch, grads: np.ndarray) -> float:
        """As :meth:`_add_margin`."""
        scaled, actions = self.head.q_values(outputs) / f32(batch.value_unit), batch.actions.reshape(len(outputs), -1)
        if batch.masks is not None:
            scaled[~batch.masks] = -np.inf
        loss, d_q = _conservative(scaled, actions, batch.weights, self.bounds)
        grads += (f32(conservative_push(self.head.head, batch)) * d_q)[:, :, None] * self.head.q_gradient(outputs)
        return loss


def _in_torch(function: Any, *arrays: np.ndarray | None) -> np.ndarray:
    """For small steps without gradient, which are not worth a second implementation."""
    return function(*(None if array is None else th.from_numpy(array) for array in arrays)).numpy()
