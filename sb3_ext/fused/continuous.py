"""The fused updates for continuous actions. They mirror :mod:`sb3_ext.learners.continuous`."""

from typing import Any

import numpy as np

from sb3_ext._spaces import Random
from sb3_ext.fused.learner import FusedLearner, summary
from sb3_ext.kernels import loss_kernels
from sb3_ext.learners.base import Clock, Update
from sb3_ext.learners.continuous import least_slope, trains_actor
from sb3_ext.replay.batch import Batch


def _cloning(actions: np.ndarray, batch: Batch, scale: np.ndarray) -> tuple[float, np.ndarray]:
    """The cloning loss, summed with ``scale`` per sample, and its gradient for ``actions``."""
    errors = actions - batch.expert_actions
    scaled = errors * (scale / errors.shape[1])[:, None]
    return float((scaled * errors).sum()), 2 * scaled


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
            logged["cloning_loss"], d_cloning = _cloning(mu, batch, scale * batch.cloning_weights)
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

    def _read(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def update(self, batch: Batch, clock: Clock, rng: Random) -> Update:
        features, next_features = map(self.online.features, (batch.observations, batch.next_observations))
        next_actions = self.target.run(next_features).outputs
        if batch.follows_expert is not None:
            next_actions = np.where(batch.follows_expert[:, None], batch.next_expert_actions, next_actions)
        next_values = [self.critic_target.run(next_features, next_actions, i).outputs.ravel() for i in self.critics]
        targets = batch.rewards + batch.discounts * np.minimum.reduce(next_values)

        scale, total_loss = batch.weights / len(targets), np.zeros_like(targets)
        for index in reversed(self.critics):  # The first critic's values are the ones to report.
            run = self.critic.run(features, batch.actions, index)
            values = run.outputs.ravel()
            loss, gradient = loss_kernels.td_loss(values, targets, float(self.settings.huber_delta or 0))
            total_loss += loss
            np.multiply(gradient, scale, run.d_outputs.ravel())
            run.backward()
        self.critic.step(None)
        priorities, logged = np.abs(targets - values), summary(total_loss, batch, values, targets)
        logged["critic_loss"] = logged["loss"]
        if trains_actor(clock, self.settings):
            self._update_actor(batch, features, scale, logged)
        return priorities, logged

    def _update_actor(self, batch: Batch, features: np.ndarray, scale: np.ndarray, logged: dict[str, float]) -> None:
        filters = batch.expert_actions is not None and self.settings.q_filter
        expert_values = self.critic.run(features, batch.expert_actions).outputs.ravel().copy() if filters else None
        self.online.perturb(None)
        actor = self.online.run(features)
        critic = self.critic.run(features, actor.outputs)
        values = critic.outputs.ravel()
        logged["actor_loss"] = -float(scale @ values)
        critic.d_outputs[:, 0] = -scale
        actor.d_outputs[...] = critic.backward_to_inputs()[:, features.shape[1] :]
        if batch.expert_actions is not None:
            weights = scale * batch.cloning_weights * (True if expert_values is None else expert_values > values)
            logged["cloning_loss"], d_cloning = _cloning(actor.outputs, batch, weights)
            actor.d_outputs += d_cloning
        actor.backward()
        self.online.step(None)
