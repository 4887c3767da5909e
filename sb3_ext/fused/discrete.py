"""The fused update for discrete actions. It mirrors ``sb3_ext.learners.discrete``."""

from typing import Any

import numpy as np
import torch as th

from sb3_ext import losses
from sb3_ext._jit import kernel
from sb3_ext._spaces import Random
from sb3_ext.fused.chosen import ChosenOutputs
from sb3_ext.fused.heads import FUSED_HEADS, Scalar
from sb3_ext.fused.learner import FusedLearner
from sb3_ext.kernels import loss_kernels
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
    size = raw.shape[1] // columns
    outputs, shift = np.empty((len(raw), n_actions, size), f32), np.empty(size, f32)
    for b in range(len(raw)):
        row = raw[b]
        for a in range(n_actions):
            out = outputs[b, a]
            for k in range(size):
                out[k] = row[np.uintp(k * columns + a)]
        for branch in range(len(bounds) - 1 if dueling != _PLAIN else 0):
            own = outputs[b, bounds[branch] : bounds[branch + 1]]
            share = f32((dueling == _AVG) / len(own))
            shift[:] = -np.inf if dueling == _MAX else 0
            for out in own:
                for k in range(size):
                    shift[k] = max(shift[k], out[k]) if dueling == _MAX else shift[k] + share * out[k]
            for k in range(size):
                shift[k] = row[np.uintp(k * columns + n_actions)] - shift[k]
            for out in own:
                for k in range(size):
                    out[k] += shift[k]
    return outputs


@kernel
def _back_per_action(grads: np.ndarray, raw: np.ndarray, bounds: np.ndarray, dueling: int, d_raw: np.ndarray) -> None:
    _, n_actions, size = grads.shape
    columns = n_actions + (dueling != _PLAIN)
    total, d_value = np.empty(size, f32), np.empty(size, f32)
    for b in range(len(raw)):
        row, d_row, d_value[:] = raw[b], d_raw[b], 0
        for branch in range(len(bounds) - 1):
            first, end, total[:] = bounds[branch], bounds[branch + 1], 0
            for own in grads[b, first:end]:
                for k in range(size):
                    total[k] += own[k]
                    d_value[k] += own[k]
            share = f32((dueling == _AVG) / (end - first))
            for a in range(first, end):
                own = grads[b, a]
                for k in range(size):
                    d_row[np.uintp(k * columns + a)] = own[k] - share * total[k]
            for k in range(size if dueling == _MAX else 0):
                best = k * columns + first
                for at in range(best, k * columns + end):
                    best = at if row[at] > row[best] else best
                d_row[best] -= total[k]
        for k in range(size if dueling != _PLAIN else 0):
            d_row[np.uintp(k * columns + n_actions)] = d_value[k]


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
def _back_select(gradient: np.ndarray, actions: np.ndarray, n_actions: int) -> np.ndarray:
    grads = np.zeros((len(gradient), n_actions, gradient.shape[1]), f32)
    for b in range(len(gradient)):
        for k in range(gradient.shape[1]):
            grads[b, actions[b], k] = gradient[b, k]
    return grads


@kernel
def _q_learning(
    values: np.ndarray,
    next_values: np.ndarray,
    next_scores: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    discounts: np.ndarray,
    weights: np.ndarray,
    huber_delta: float,
    grads: np.ndarray,
    errors: np.ndarray,
) -> tuple[float, float, float]:
    """All between the forward and the backward pass of plain DQN, whose update is so short that each call counts."""
    taken, targets = np.empty(len(values), f32), np.empty(len(values), f32)
    for b in range(len(values)):
        if not 0 <= actions[b] < values.shape[1]:
            raise IndexError("The replay buffer holds an action outside the action space")
        best = 0
        for a in range(values.shape[1]):
            best, grads[b, a] = a if next_scores[b, a] > next_scores[b, best] else best, 0
        taken[b], targets[b] = values[b, actions[b]], rewards[b] + discounts[b] * next_values[b, best]
    loss, gradient = loss_kernels.td_loss(taken, targets, huber_delta)
    for b in range(len(values)):
        grads[b, actions[b]], errors[b] = weights[b] / f32(len(values)) * gradient[b], abs(targets[b] - taken[b])
    return loss_kernels.summary(loss, weights, taken, targets)


@kernel
def _conservative(
    values: np.ndarray, actions: np.ndarray, weights: np.ndarray, bounds: np.ndarray
) -> tuple[float, np.ndarray]:
    """The weighted mean of ``sb3_ext.losses.conservative_loss`` over samples and branches, and its gradient."""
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
        is_plain = self.dueling == _PLAIN and not self.actions.shape
        self.gives_values = is_plain and type(self.head) is Scalar
        self.chosen = ChosenOutputs(self.online, self.n_actions) if is_plain and not self.gives_values else None

    def use_head(self, head: Any) -> None:
        self.head = FUSED_HEADS[type(head)](head)

    def _arranged(self, raw: np.ndarray) -> np.ndarray:
        if raw.shape[1] == self.n_actions:  # Plain DQN. The view holds until the network's next pass.
            return raw.reshape(-1, self.n_actions, 1)
        return _per_action(raw, self.bounds, self.dueling)

    def _read(self, outputs: np.ndarray) -> np.ndarray:
        return outputs if self.gives_values else self.head.scores(self._arranged(outputs))

    def _select(self, outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        if actions.ndim == 1:
            return _select(outputs, actions)
        return self.head.joint(outputs[np.arange(len(outputs))[:, None], actions])

    def _back_select(self, gradient: np.ndarray, outputs: np.ndarray, batch: Batch) -> np.ndarray:
        if batch.actions.ndim == 1:
            return _back_select(gradient, batch.actions, self.n_actions)
        grads, taken = np.zeros(outputs.shape, f32), (np.arange(len(outputs))[:, None], batch.actions)
        grads[taken] = self.head.back_joint(gradient, outputs[taken])
        return grads

    def update(self, batch: Batch, clock: Clock, rng: Random) -> Update:
        settings, online = self.settings, self.online
        online.perturb(None, rng)
        self.target.perturb(None, rng)
        features = online.features(batch.observations)
        needs_all = batch.expert_actions is not None or batch.conservatism
        has_plain_target = batch.next_masks is None and batch.follows_expert is None and not settings.munchausen
        if self.gives_values and has_plain_target and not needs_all:
            learned = self._learn_values(features, batch)
        elif self.chosen is not None and not needs_all:
            learned = self._learn_chosen(self.chosen, features, batch)
        else:
            learned = self._learn_all(features, batch)
        online.step(settings.max_grad_norm)
        return learned

    def _learn_values(self, features: np.ndarray, batch: Batch) -> Update:
        next_features, errors = self.online.features(batch.next_observations), np.empty(len(features), f32)
        next_values = self.target.run(next_features).outputs
        scores = self.online.run(next_features).outputs.copy() if self.settings.double_q else next_values
        run, delta = self.online.run(features), float(self.head.head.huber_delta or 0)
        steps = batch.actions, batch.rewards, batch.discounts, batch.weights
        loss, mean_q, td_error = _q_learning(run.outputs, next_values, scores, *steps, delta, run.d_outputs, errors)
        run.backward()
        return errors, {"loss": loss, "mean_q": mean_q, "td_error": td_error}

    def _learn_chosen(self, chosen: ChosenOutputs, features: np.ndarray, batch: Batch) -> Update:
        targets, run = self.head.targets(self._bootstrap(batch, features), batch), chosen.hidden(features)
        taken = chosen.forward(run, batch.actions)
        gradient = np.empty_like(taken)
        learned = self.head.learn(taken, targets, batch, gradient, self.settings.prioritized)
        chosen.backward(run, batch.actions, gradient)
        return learned

    def _learn_all(self, features: np.ndarray, batch: Batch) -> Update:
        targets = self.head.targets(self._bootstrap(batch, features), batch)
        run = self.online.run(features)
        outputs = self._arranged(run.outputs)
        taken = self._select(outputs, batch.actions)
        gradient = np.empty_like(taken)
        priorities, logged = self.head.learn(taken, targets, batch, gradient, self.settings.prioritized)
        grads = self._back_select(gradient, outputs, batch)
        if batch.expert_actions is not None:
            logged["cloning_loss"] = self._add_margin(outputs, batch, grads)
        if batch.conservatism:
            logged["conservative_loss"] = self._add_conservative(outputs, batch, grads)
        _back_per_action(grads, run.outputs, self.bounds, self.dueling, run.d_outputs)
        run.backward()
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
        """As ``_add_margin``."""
        scaled, actions = self.head.q_values(outputs) / f32(batch.value_unit), batch.actions.reshape(len(outputs), -1)
        if batch.masks is not None:
            scaled[~batch.masks] = -np.inf
        loss, d_q = _conservative(scaled, actions, batch.weights, self.bounds)
        grads += (f32(conservative_push(self.head.head, batch)) * d_q)[:, :, None] * self.head.q_gradient(outputs)
        return loss


def _in_torch(function: Any, *arrays: np.ndarray | None) -> np.ndarray:
    """For small steps without gradient, which are not worth a second implementation."""
    return function(*(None if array is None else th.from_numpy(array) for array in arrays)).numpy()
