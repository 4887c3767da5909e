"""The updates of NAF and of DDPG."""

from typing import Any

import torch as th

from sb3_ext import losses
from sb3_ext._spaces import Random
from sb3_ext.kernels import autograd
from sb3_ext.learners.base import Clock, TorchLearner, Update, parameters_of, summary
from sb3_ext.replay.batch import Batch
from sb3_ext.settings import Settings

# The floor on the slope of the tanh in NAF's mu falls from 1 to its last value over about this many updates.
_RECOVERY_UPDATES = 20_000
_LAST_LEAST_SLOPE = 0.1


def least_slope(clock: Clock) -> float:
    """High while mu is apt to stick at a bound. Then low, or noisy targets would hold mu away from the bounds."""
    return max(1 - clock.n_updates / _RECOVERY_UPDATES, _LAST_LEAST_SLOPE)


def trains_actor(clock: Clock, settings: Settings) -> bool:
    return clock.pretraining or clock.num_timesteps >= settings.actor_learning_starts


def _cloning_loss(actions: th.Tensor, batch: Batch, chosen: th.Tensor | float = 1.0) -> th.Tensor:
    return (batch.weights * batch.cloning_weights * chosen * losses.cloning_loss(actions, batch.expert_actions)).mean()


class NAFLearner(TorchLearner):
    def forward(self, observations: Any) -> th.Tensor:
        return self.networks[0].online(observations)[1]

    def q_values(self, observations: Any, actions: Any = None) -> th.Tensor:
        value, mu, entries = self.networks[0].online(observations)
        return value + losses.quadratic_advantage(actions - mu, entries)

    def step(self, batch: Batch, clock: Clock, rng: Random) -> Update:
        online, target, optimizer = self.networks[0]
        advantage = losses.quadratic_advantage if self.settings.backend == "torch" else autograd.quadratic_advantage
        with th.no_grad():
            next_values, mu, entries = target(batch.next_observations)
            if batch.follows_expert is not None:
                next_values = next_values + batch.follows_expert * advantage(batch.next_expert_actions - mu, entries)
            targets = batch.rewards + batch.discounts * next_values
        value, mu, entries = online(batch.observations, least_slope=least_slope(clock))
        values = value + advantage(batch.actions - mu, entries)
        loss = (batch.weights * losses.td_loss(values, targets, self.settings.huber_delta)).mean()
        logged = summary(loss, values, targets)
        if batch.expert_actions is not None:
            cloning = _cloning_loss(mu, batch)
            loss, logged["cloning_loss"] = loss + cloning, cloning.detach()
        self.descend(optimizer, loss)
        return (targets - values.detach()).abs(), logged


class DDPGLearner(TorchLearner):
    def forward(self, observations: Any) -> th.Tensor:
        return self.networks[0].online(observations)

    def q_values(self, observations: Any, actions: Any = None) -> th.Tensor:
        return self.networks[1].online.q1_forward(observations, actions).squeeze(1)

    def step(self, batch: Batch, clock: Clock, rng: Random) -> Update:
        (actor, critic), huber_delta = self.networks, self.settings.huber_delta
        with th.no_grad():
            next_actions = actor.target(batch.next_observations).clamp(-1, 1)
            if batch.follows_expert is not None:
                next_actions = th.where(batch.follows_expert[:, None], batch.next_expert_actions, next_actions)
            next_values = th.cat(critic.target(batch.next_observations, next_actions), dim=1).amin(dim=1)
            targets = batch.rewards + batch.discounts * next_values
        values = [value.squeeze(1) for value in critic.online(batch.observations, batch.actions)]
        loss = (batch.weights * sum(losses.td_loss(value, targets, huber_delta) for value in values)).mean()
        self.descend(critic.optimizer, loss)
        logged = {**summary(loss, values[0], targets), "critic_loss": loss.detach()}
        if trains_actor(clock, self.settings):
            logged.update(self._step_actor(batch))
        return (targets - values[0].detach()).abs(), logged

    def _step_actor(self, batch: Batch) -> dict[str, th.Tensor]:
        actor, critic = self.networks
        actions = actor.online(batch.observations)
        values = self.q_values(batch.observations, actions)
        loss = -(batch.weights * values).mean()
        logged = {"actor_loss": loss.detach()}
        if batch.expert_actions is not None:
            with th.no_grad():
                filters = self.settings.q_filter
                better = self.q_values(batch.observations, batch.expert_actions) > values if filters else 1.0
            cloning = _cloning_loss(actions, batch, better)
            loss, logged["cloning_loss"] = loss + cloning, cloning.detach()
        # A module that the two share is stepped once: by the critic, if its loss reaches it.
        self.descend(actor.optimizer, loss, spared={p for p in parameters_of(critic.optimizer) if p.grad is not None})
        return logged
