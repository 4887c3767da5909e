"""The updates of NAF, and of DDPG, TD3 and D4PG."""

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
_ALPHA = 2.5


def least_slope(clock: Clock) -> float:
    """High while mu is apt to stick at a bound. Then low, or noisy targets would hold mu away from the bounds."""
    return max(1 - clock.n_updates / _RECOVERY_UPDATES, _LAST_LEAST_SLOPE)


def trains_actor(clock: Clock, settings: Settings) -> bool:
    has_started = clock.pretraining or clock.num_timesteps >= settings.actor_learning_starts
    return has_started and (clock.n_updates + 1) % settings.policy_delay == 0


def target_noise(shape: Any, settings: Settings) -> th.Tensor:
    """From torch's generator, so that a seed gives SB3's run."""
    limit = settings.target_noise_clip
    return th.empty(shape).normal_(0, settings.target_policy_noise).clamp_(-limit, limit)


def conservative_weight(scores: Any, batch: Batch) -> Any:
    """TD3+BC (Fujimoto and Gu 2021): the weight of the distance to the logged actions has the values' own size."""
    return batch.conservatism * abs(scores).mean() / _ALPHA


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
        return self.head.q_values(self.networks[1].online.q1_forward(observations, actions))

    def step(self, batch: Batch, clock: Clock, rng: Random) -> Update:
        critic, head = self.networks[1], self.head
        with th.no_grad():
            next_outputs = self._bootstrap(batch)
        outputs = critic.online(batch.observations, batch.actions)
        learned = [head.learn(each, next_outputs, batch.rewards, batch.discounts) for each in outputs]
        loss = (batch.weights * sum(each.loss for each in learned)).mean()
        self.descend(critic.optimizer, loss)
        logged = summary(loss, head.q_values(outputs[0]), batch.rewards + batch.discounts * head.q_values(next_outputs))
        logged.update({name: values.mean() for name, values in (learned[0].logged or {}).items()})
        logged["critic_loss"] = logged["loss"]
        if trains_actor(clock, self.settings):
            logged.update(self._step_actor(batch))
        return learned[0].priorities, logged

    def _bootstrap(self, batch: Batch) -> th.Tensor:
        """The lower target critic's outputs for the next action, ``(B, K)``."""
        actor, critic = self.networks
        actions = (actor.target if self.settings.target_actor else actor.online)(batch.next_observations)
        if self.settings.target_policy_noise:
            actions = actions + target_noise(actions.shape, self.settings).to(actions)
        actions = actions.clamp(-1, 1)
        if batch.follows_expert is not None:
            actions = th.where(batch.follows_expert[:, None], batch.next_expert_actions, actions)
        outputs = th.stack(critic.target(batch.next_observations, actions), dim=1)
        return outputs.take_along_dim(self.head.q_values(outputs).argmin(dim=1)[:, None, None], dim=1).squeeze(1)

    def _scores(self, observations: Any, actions: th.Tensor) -> th.Tensor:
        """What the actor climbs, ``(B,)``."""
        critic, climbs_all = self.networks[1].online, self.settings.twin_objective == "mean"
        outputs = critic(observations, actions) if climbs_all else [critic.q1_forward(observations, actions)]
        return self.head.scores(th.stack(outputs, dim=1)).mean(dim=1)

    def _step_actor(self, batch: Batch) -> dict[str, th.Tensor]:
        (actor, critic), penalty = self.networks, self.settings.saturation_penalty
        raw = actor.online.before_tanh(batch.observations) if penalty else None
        actions = actor.online(batch.observations) if raw is None else raw.tanh()
        scores = self._scores(batch.observations, actions)
        loss = -(batch.weights * scores).mean()
        logged = {"actor_loss": loss.detach()}
        if raw is not None:
            loss = loss + penalty * raw.square().mean()
        if batch.expert_actions is not None:
            with th.no_grad():
                filters = self.settings.q_filter
                better = self._scores(batch.observations, batch.expert_actions) > scores if filters else 1.0
            cloning = _cloning_loss(actions, batch, better)
            loss, logged["cloning_loss"] = loss + cloning, cloning.detach()
        if batch.conservatism:
            distance = (batch.weights * losses.cloning_loss(actions, batch.actions)).mean()
            loss = loss + conservative_weight(scores.detach(), batch) * distance
            logged["conservative_loss"] = distance.detach()
        # A module that the two share is stepped once: by the critic, if its loss reaches it.
        self.descend(actor.optimizer, loss, spared={p for p in parameters_of(critic.optimizer) if p.grad is not None})
        return logged
