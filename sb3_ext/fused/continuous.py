"""The fused updates for continuous actions. They mirror ``sb3_ext.learners.continuous``."""

from typing import Any

import numpy as np
import torch as th

from sb3_ext._jit import kernel
from sb3_ext._spaces import Random
from sb3_ext.fused.heads import FUSED_HEADS
from sb3_ext.fused.learner import FusedLearner, summary
from sb3_ext.fused.mlp import Pass
from sb3_ext.fused.program import LINEAR, TANH
from sb3_ext.kernels import loss_kernels
from sb3_ext.learners.base import Clock, Update
from sb3_ext.learners.continuous import conservative_weight, least_slope, trains_actor
from sb3_ext.replay.batch import Batch


def _cloning(actions: np.ndarray, wanted: np.ndarray, scale: np.ndarray) -> tuple[float, np.ndarray]:
    """The cloning loss, summed with ``scale`` per sample, and its gradient for ``actions``."""
    errors = actions - wanted
    scaled = errors * (scale / errors.shape[1])[:, None]
    return float((scaled * errors).sum()), 2 * scaled


@kernel
def _back_through_tanh(grads: np.ndarray, actions: np.ndarray, raw: np.ndarray, penalty: float) -> None:
    """Also adds the gradient of ``penalty * mean(raw ** 2)``."""
    pull = np.float32(2 * penalty / raw.size)
    for b in range(len(grads)):
        for j in range(grads.shape[1]):
            grads[b, j] *= np.float32(1) - actions[b, j] * actions[b, j]
            grads[b, j] += pull * raw[b, j]


@kernel
def _smooth(actions: np.ndarray, noise: np.ndarray, limit: float) -> None:
    for b in range(len(actions)):
        for j in range(actions.shape[1]):
            actions[b, j] = min(max(actions[b, j] + min(max(noise[b, j], -limit), limit), -1), 1)


@kernel
def _keep_lower(outputs: np.ndarray, values: np.ndarray, other_outputs: np.ndarray, other_values: np.ndarray) -> None:
    for b in range(len(outputs)):
        for k in range(outputs.shape[1] if other_values[b] < values[b] else 0):
            outputs[b, k] = other_outputs[b, k]


class FusedNAF(FusedLearner):
    def __init__(self, *arguments: Any):
        super().__init__(*arguments)
        size = self.online.network.action_dim
        self.mu, self.entries = slice(1, 1 + size), slice(1 + size, None)

    def _read(self, outputs: np.ndarray) -> np.ndarray:
        return np.tanh(outputs[:, self.mu])

    def _advantage(self, outputs: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return loss_kernels.quadratic_advantage(offsets, np.ascontiguousarray(outputs[:, self.entries]))

    def update(self, batch: Batch, clock: Clock, rng: Random) -> Update:
        online = self.online
        online.perturb(None)
        next_outputs = self.target.run(online.features(batch.next_observations)).outputs
        next_values = next_outputs[:, 0]
        if batch.follows_expert is not None:
            advantages = self._advantage(next_outputs, batch.next_expert_actions - self._read(next_outputs))[0]
            next_values = next_values + batch.follows_expert * advantages
        targets = batch.rewards + batch.discounts * next_values

        run = online.run(online.features(batch.observations))
        mu = self._read(run.outputs)
        advantages, d_offsets, d_entries = self._advantage(run.outputs, batch.actions - mu)
        values = run.outputs[:, 0] + advantages
        loss, gradient = loss_kernels.td_loss(values, targets, float(self.settings.huber_delta or 0))
        logged = summary(loss, batch, values, targets)
        scale = batch.weights / len(values)
        d_values = (gradient * scale)[:, None]
        d_mu = -d_values * d_offsets
        if batch.expert_actions is not None:
            logged["cloning_loss"], d_cloning = _cloning(mu, batch.expert_actions, scale * batch.cloning_weights)
            d_mu += d_cloning
        # As `RecoveringTanh`.
        d_mu *= np.maximum(1 - mu * mu, least_slope(clock) * (d_mu * mu > 0), dtype=np.float32)
        np.concatenate((d_values, d_mu, d_values * d_entries), axis=1, out=run.d_outputs)
        run.backward()
        online.step(self.settings.max_grad_norm)
        return np.abs(targets - values), logged


class FusedDDPG(FusedLearner):
    def __init__(self, *arguments: Any):
        super().__init__(*arguments)
        self.critic, self.critic_target = self.pairs[1]
        self.critics = range(len(self.critic.mlps))
        self._noise: tuple[Any, np.ndarray] = None, np.empty(0)  # A tensor, and the same as an array.
        last = self.online.mlps[0][-1]  # Its tanh is applied here, since the penalty is on what goes into that.
        self.squashes = last.activation == TANH
        if self.squashes:
            last.activation = LINEAR

    def use_head(self, head: Any) -> None:
        self.head = FUSED_HEADS[type(head)](head)

    def _read(self, outputs: np.ndarray) -> np.ndarray:
        return np.tanh(outputs) if self.squashes else outputs

    def update(self, batch: Batch, clock: Clock, rng: Random) -> Update:
        self.online.perturb(None)
        features, targets = self.online.features(batch.observations), self.head.targets(self._bootstrap(batch), batch)
        loss = 0.0
        for index in reversed(self.critics):  # The first critic's values are the ones to report.
            run = self.critic.run(features, batch.actions, index)
            priorities, logged = self.head.learn(run.outputs, targets, batch, run.d_outputs, self.settings.prioritized)
            loss += logged["loss"]
            run.backward()
        self.critic.step(None)
        logged["loss"] = logged["critic_loss"] = loss
        if trains_actor(clock, self.settings):
            self._update_actor(batch, features, batch.weights / len(features), logged)
        return priorities, logged

    def _bootstrap(self, batch: Batch) -> np.ndarray:
        features, settings = self.online.features(batch.next_observations), self.settings
        actions = self.target.run(features).outputs if settings.target_actor else self._act(features)[1]
        if settings.target_policy_noise:
            if self._noise[1].shape != actions.shape:
                self._noise = (tensor := th.empty(actions.shape, dtype=th.float32)), tensor.numpy()
            self._noise[0].normal_(0, settings.target_policy_noise)  # As `target_noise` draws it.
            _smooth(actions, self._noise[1], float(settings.target_noise_clip))
        if batch.follows_expert is not None:
            actions = np.where(batch.follows_expert[:, None], batch.next_expert_actions, actions)
        each = [self.critic_target.run(features, actions, index).outputs for index in self.critics]
        for other in each[1:]:
            _keep_lower(each[0], self.head.q_values(each[0]), other, self.head.q_values(other))
        return each[0]

    def _act(self, features: np.ndarray) -> tuple[Pass, np.ndarray]:
        run = self.online.run(features)
        return run, self._read(run.outputs)

    def _scores(self, features: np.ndarray, actions: np.ndarray) -> tuple[list[Pass], np.ndarray]:
        climbed = self.critics if self.settings.twin_objective == "mean" else [0]
        runs = [self.critic.run(features, actions, index) for index in climbed]
        first, *others = (self.head.scores(run.outputs[:, None]).ravel() for run in runs)
        return runs, sum(others, first) / len(runs)

    def _update_actor(self, batch: Batch, features: np.ndarray, scale: np.ndarray, logged: dict[str, float]) -> None:
        filters = batch.expert_actions is not None and self.settings.q_filter
        expert_scores = self._scores(features, batch.expert_actions)[1] if filters else None
        actor, actions = self._act(features)
        critics, scores = self._scores(features, actions)
        logged["actor_loss"] = -float(scale @ scores)
        actor.d_outputs.fill(0)
        for critic in critics:
            np.multiply(self.head.score_gradient(critic.outputs), scale[:, None] / -len(critics), critic.d_outputs)
            critic.backward_to_inputs()
            actor.d_outputs += critic.d_inputs[:, features.shape[1] :]
        if batch.expert_actions is not None:
            weights = scale * batch.cloning_weights * (True if expert_scores is None else expert_scores > scores)
            logged["cloning_loss"], d_cloning = _cloning(actions, batch.expert_actions, weights)
            actor.d_outputs += d_cloning
        if batch.conservatism:
            logged["conservative_loss"], d_distance = _cloning(actions, batch.actions, scale)
            actor.d_outputs += conservative_weight(scores, batch) * d_distance
        if self.squashes:
            _back_through_tanh(actor.d_outputs, actions, actor.outputs, self.settings.saturation_penalty)
        actor.backward()
        self.online.step(None)
