"""The updates of SAC and TQC: DDPG's, with an actor that draws its actions and is paid for their entropy."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch as th
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution, StateDependentNoiseDistribution
from stable_baselines3.common.preprocessing import get_action_dim
from torch import nn

from sb3_ext import losses
from sb3_ext.envs.observations import map_observations
from sb3_ext.fused import operators
from sb3_ext.fused.engine import Loss
from sb3_ext.policies.layers import BatchNorm, UnitLinear
from sb3_ext.replay.batch import Batch
from sb3_ext.rules.base import Clock, Update
from sb3_ext.rules.ddpg import DDPGRule
from sb3_ext.utils.type_aliases import Observations, Tensors
from sb3_ext.utils.user_code import is_overridden

_EPSILON = 1e-6  # SB3's, under a root or a logarithm.


def draws_as_sb3(actor: nn.Module) -> bool:
    """Whether the actor's actions follow from its ``get_action_dist_params`` and one draw of normal noise."""
    is_stock = type(actor.action_dist) in (SquashedDiagGaussianDistribution, StateDependentNoiseDistribution)
    return is_stock and not is_overridden(actor, "forward", "action_log_prob")


@contextmanager
def _batch_statistics(network: nn.Module, are_used: bool) -> Iterator[None]:
    """For the layers that ``batch_norm`` adds."""
    modes = {layer: layer.training for layer in network.modules() if isinstance(layer, BatchNorm)}
    for layer in modes:
        layer.training = are_used
    try:
        yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode


def _both(first: Tensors, second: Tensors) -> Tensors:
    return map_observations(lambda *halves: th.cat(halves), first, second)


class SACRule(DDPGRule):
    """The policy holds the temperature: ``ent_coef_tensor``, or if it is learnt, ``log_ent_coef`` and its optimiser."""

    is_stochastic = True

    @cached_property
    def _action_dim(self) -> int:
        return get_action_dim(self.policy.action_space)

    def normal(self, rows: int) -> np.ndarray:
        """Draw noise for ``rows`` actions. It is from torch's generator, so that a seed gives SB3's run."""
        return th.randn(rows, self._action_dim, dtype=th.float32).numpy()

    def forward(self, observations: Tensors) -> th.Tensor:
        return self.policy.actor(observations, deterministic=True)

    def explore(self, observations: Observations, noise: np.ndarray) -> np.ndarray:
        """The actions that this standard normal noise gives."""
        return self.engine.run(self._explore, observations, noise)

    def _explore(self, observations: Tensors, noise: th.Tensor) -> th.Tensor:
        return self._draw(observations, noise)[0]

    def _draw(self, observations: Tensors, noise: th.Tensor) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """Actions, the logarithms of their densities, and the actions without noise.

        :param noise: One for each sample and entry. For gSDE, one for each of the actor's features and each entry.
        """
        actor = self.policy.actor
        if not draws_as_sb3(actor):
            if self.settings.use_sde:
                actor.reset_noise()
            actions, log_densities = actor.action_log_prob(observations)
            return actions, log_densities.flatten(), actions
        mean, log_std, more = actor.get_action_dist_params(observations)
        if self.settings.use_sde:
            features, std = more["latent_sde"], actor.get_std()
            offset, spread = features @ (std * noise), (features.square() @ std.square() + _EPSILON).sqrt()
            noise, log_std = offset / spread, spread.log()
        else:
            offset = log_std.exp() * noise
        actions = (mean + offset).tanh()
        surprises = 0.5 * noise.square() + log_std + (1 - actions.square() + _EPSILON).log() + math.log(2 * math.pi) / 2
        return actions, -surprises.sum(dim=1), mean.tanh()

    def _temperature(self) -> th.Tensor:
        policy = self.policy
        return policy.ent_coef_tensor if policy.log_ent_coef is None else policy.log_ent_coef.detach().exp()

    def update(self, batch: Batch[np.ndarray], clock: Clock, rng: np.random.Generator) -> Update:
        policy, settings = self.policy, self.settings
        actor, critic = policy._modules["actor"], policy._modules["critic"]
        rows = actor.action_dist.latent_sde_dim if settings.use_sde else len(batch.rewards)
        noise = self.normal(rows)  # In SB3's order.
        next_noise = noise if settings.use_sde else self.normal(rows)

        update = self.descend(self.soft_critic_loss, critic.optimizer, batch, next_noise)
        update.logged["critic_loss"] = update.logged["loss"]
        if settings.batch_norm:
            self.engine.run(self._shorten_critic)
        if self._is_actor_due(clock):
            logged, log_densities = self.descend(
                self.soft_actor_loss, actor.optimizer, batch, noise, left_out=self._critics_own
            )
            if policy.log_ent_coef is not None:
                loss, optimizer = self.temperature_loss, policy.ent_coef_optimizer
                logged |= self.engine.descend(loss, loss, [log_densities], optimizer)[0]
            update.logged.update(logged)
        return update

    def soft_critic_loss(self, batch: Batch[th.Tensor], noise: th.Tensor) -> Loss:
        critic, size = self.networks[1], len(batch.rewards)
        with th.no_grad():
            next_actions, log_densities, _ = self._draw(batch.next_observations, noise)
            if batch.follows_expert is not None and batch.next_expert_actions is not None:
                next_actions = th.where(batch.follows_expert[:, None], batch.next_expert_actions, next_actions)
                log_densities = log_densities.masked_fill(batch.follows_expert, 0)
            rewards = batch.rewards - batch.discounts * self._temperature() * log_densities
        if self.settings.batch_norm:
            # Both see both halves as one batch (Bhatt et al. 2024). Statistics of its own would hide what sets a half
            # apart: the actions of one are the behaviour's, and those of the other the policy's.
            both = _both(batch.observations, batch.next_observations), th.cat([batch.actions, next_actions])
            with th.no_grad(), _batch_statistics(critic.target, True):
                next_outputs = critic.target.outputs_for(slice(size, None), *both)
            outputs = critic.online.outputs_for(slice(size), *both)
        else:
            with th.no_grad():
                next_outputs = self._each(critic.target, batch.next_observations, next_actions)
            outputs = self._each(critic.online, batch.observations, batch.actions)
        return self._fit(batch, outputs, self._cautious(next_outputs), rewards, self._share(outputs))

    def _share(self, outputs: Sequence[th.Tensor]) -> float:
        """What the sum of the critics' losses is multiplied by."""
        return 0.5

    def soft_actor_loss(self, batch: Batch[th.Tensor], noise: th.Tensor) -> Loss:
        actions, log_densities, modes = self._draw(batch.observations, noise)
        temperature = self._temperature()
        with _batch_statistics(self.policy.critic, False):
            scores = self._scores(batch.observations, actions)
            loss = (batch.weights * (temperature * log_densities - scores)).mean()
            logged = {"actor_loss": loss, "ent_coef": temperature.reshape(())}
            # Pulling at the drawn actions would work against the entropy.
            return self._guided(Loss(loss, logged), batch, modes, scores)._replace(per_sample=log_densities)

    def temperature_loss(self, log_densities: th.Tensor) -> Loss:
        loss = -(self.policy.log_ent_coef * (log_densities + self.settings.target_entropy)).mean()
        return Loss(loss, {"ent_coef_loss": loss})

    def _shorten_critic(self) -> tuple[()]:
        return UnitLinear.shorten_all(self.policy.critic)


class TQCRule(SACRule):
    def _each(self, critic: nn.Module, observations: Tensors, actions: th.Tensor) -> Sequence[th.Tensor]:
        return critic(observations, actions).unbind(1)

    def first_outputs(self, observations: Tensors, actions: th.Tensor | None) -> th.Tensor:
        return self.policy.critic(observations, actions)[:, 0]

    def _cautious(self, outputs: Sequence[th.Tensor]) -> th.Tensor:
        """The quantiles of all critics, without the highest (Kuznetsov et al. 2020)."""
        without_largest = (losses if self.settings.backend == "torch" else operators).without_largest
        return without_largest(th.cat([*outputs], dim=1), self.settings.top_quantiles_to_drop_per_net * len(outputs))

    def _share(self, outputs: Sequence[th.Tensor]) -> float:
        return 1 / (len(outputs) * self.head.n_outputs)
