"""The fused update for discrete actions. It mirrors :mod:`sb3_ext.learners.discrete`."""

from typing import Any

import numpy as np
import torch as th

from sb3_ext import losses
from sb3_ext._jit import kernel
from sb3_ext._spaces import Random, best_actions
from sb3_ext.fused.heads import FUSED_HEADS
from sb3_ext.fused.learner import FusedLearner
from sb3_ext.learners.base import Clock, Update
from sb3_ext.replay.batch import Batch

f32 = np.float32
_PLAIN, _AVG, _MAX, _NAIVE = range(4)
_DUELING = {None: _PLAIN, "avg": _AVG, "max": _MAX, "naive": _NAIVE}


@kernel
def _per_action(raw: np.ndarray, n_actions: int, dueling: int) -> np.ndarray:
    """The last layer's ``(B, K * columns)`` -> ``(B, A, K)``, with the dueling streams joined."""
    columns = n_actions + (dueling != _PLAIN)
    outputs = np.empty((len(raw), n_actions, raw.shape[1] // columns), f32)
    shift = np.zeros(outputs.shape[2], f32)
    for b in range(len(raw)):
        row = raw[b].reshape(-1, columns)
        for k in range(len(row) if dueling != _PLAIN else 0):
            total, largest = f32(0), row[k, 0]
            for a in range(n_actions):
                total += row[k, a]
                largest = max(largest, row[k, a])
            baseline = total / f32(n_actions) if dueling == _AVG else largest if dueling == _MAX else f32(0)
            shift[k] = row[k, n_actions] - baseline
        for a in range(n_actions):
            for k in range(len(row)):
                outputs[b, a, k] = row[k, a] + shift[k]
    return outputs


@kernel
def _back_per_action(grads: np.ndarray, raw: np.ndarray, dueling: int, d_raw: np.ndarray) -> None:
    n_actions = grads.shape[1]
    columns = n_actions + (dueling != _PLAIN)
    for b in range(len(raw)):
        row, d_row = raw[b].reshape(-1, columns), d_raw[b].reshape(-1, columns)
        for a in range(n_actions):
            for k in range(len(row)):
                d_row[k, a] = grads[b, a, k]
        for k in range(len(row) if dueling != _PLAIN else 0):
            total, best = f32(0), 0
            for a in range(n_actions):
                total += d_row[k, a]
                best = a if row[k, a] > row[k, best] else best
            d_row[k, n_actions] = total
            if dueling == _MAX:
                d_row[k, best] -= total
            elif dueling == _AVG:
                for a in range(n_actions):
                    d_row[k, a] -= total / f32(n_actions)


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


class FusedDiscrete(FusedLearner):
    def __init__(self, *arguments: Any):
        super().__init__(*arguments)
        network = self.online.network
        self.n_actions, self.dueling = int(network.action_space.n), _DUELING[network.dueling]

    def use_head(self, head: Any) -> None:
        self.head = FUSED_HEADS[type(head)](head)

    def _arranged(self, raw: np.ndarray) -> np.ndarray:
        if raw.shape[1] == self.n_actions:  # Plain DQN. The view holds until the network's next pass.
            return raw.reshape(-1, self.n_actions, 1)
        return _per_action(raw, self.n_actions, self.dueling)

    def _read(self, outputs: np.ndarray) -> np.ndarray:
        return self.head.scores(self._arranged(outputs))

    def update(self, batch: Batch, clock: Clock, rng: Random) -> Update:
        settings, head, online = self.settings, self.head, self.online
        online.perturb(None, rng)
        self.target.perturb(None, rng)
        features = online.features(batch.observations)
        next_outputs = self._bootstrap(batch, features)
        run = online.run(features)
        outputs = self._arranged(run.outputs)
        taken = _select(outputs, batch.actions)
        gradient, priorities, logged = head.learn(taken, next_outputs, batch, settings.prioritized)
        grads = _back_select(gradient, batch.actions, batch.weights, self.n_actions)
        if batch.expert_actions is not None:
            logged["cloning_loss"] = self._add_margin(outputs, batch, grads)
        _back_per_action(grads, run.outputs, self.dueling, run.d_outputs)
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
            chosen = _select(outputs, best_actions(scores, batch.next_masks))
        if batch.follows_expert is not None:
            chosen = np.where(batch.follows_expert[:, None], _select(outputs, batch.next_expert_actions), chosen)
        return chosen

    def _add_margin(self, outputs: np.ndarray, batch: Batch, grads: np.ndarray) -> float:
        """Add the large-margin loss's gradient to ``grads``, and return that loss."""
        rows, expert_actions = np.arange(len(outputs)), batch.expert_actions
        q_values = self.head.q_values(outputs)
        rivals = q_values + f32(self.settings.expert_margin)
        if batch.masks is not None:
            rivals[~batch.masks] = -np.inf
        rivals[rows, expert_actions] = q_values[rows, expert_actions]
        best = rivals.argmax(axis=1)
        scale = batch.weights * batch.cloning_weights / f32(len(rows))
        d_q = np.zeros(q_values.shape, f32)
        d_q[rows, best] = scale
        d_q[rows, expert_actions] -= scale
        grads += d_q[:, :, None] * self.head.q_gradient(outputs)
        return float(scale @ (rivals[rows, best] - q_values[rows, expert_actions]))


def _in_torch(function: Any, *arrays: np.ndarray | None) -> np.ndarray:
    """For small steps without gradient, which are not worth a second implementation."""
    return function(*(None if array is None else th.from_numpy(array) for array in arrays)).numpy()
