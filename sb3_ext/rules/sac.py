"""The updates of SAC (Haarnoja et al. 2018) and TQC (Kuznetsov et al. 2020).

Both are DDPG's update with an actor that draws its actions from a squashed Gaussian, and is rewarded for their entropy.
The weight of the entropy is the *temperature*, SB3's ``ent_coef``. All noise is drawn outside the losses and passed in,
so that they can be traced.
"""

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

# Keeps a square root or a logarithm away from 0. This is SB3's value.
_EPSILON = 1e-6
# The constant term in the negative log-density of a standard normal.
_LOG_SQRT_2_PI = math.log(2 * math.pi) / 2


def draws_as_sb3(actor: nn.Module) -> bool:
    """Return whether the actor's actions follow from its ``get_action_dist_params`` and one draw of normal noise."""
    is_sb3s = type(actor.action_dist) in (SquashedDiagGaussianDistribution, StateDependentNoiseDistribution)
    return is_sb3s and not is_overridden(actor, "forward", "action_log_prob")


@contextmanager
def _batch_norm_mode(network: nn.Module, training: bool) -> Iterator[None]:
    """Make the layers that ``batch_norm`` adds use the batch's statistics if ``training``, else their running ones."""
    old_modes = {layer: layer.training for layer in network.modules() if isinstance(layer, BatchNorm)}
    for layer in old_modes:
        layer.training = training
    try:
        yield
    finally:
        for layer, mode in old_modes.items():
            layer.training = mode


def _concatenate(first: Tensors, second: Tensors) -> Tensors:
    return map_observations(lambda *halves: th.cat(halves), first, second)


class SACRule(DDPGRule):
    """The update rule of SAC.

    The policy holds the temperature: as ``ent_coef_tensor`` if it is fixed, and else as ``log_ent_coef`` with its
    ``ent_coef_optimizer``.
    """

    is_stochastic = True

    # ---- Drawing actions

    @cached_property
    def _action_dim(self) -> int:
        return get_action_dim(self.policy.action_space)

    def standard_normal(self, n_rows: int) -> np.ndarray:
        """Draw noise ``(n_rows, D)``. It is from torch's generator, so that a seed gives SB3's run."""
        return th.randn(n_rows, self._action_dim, dtype=th.float32).numpy()

    def forward(self, observations: Tensors) -> th.Tensor:
        """Return the actor's actions without noise, ``(B, D)`` in [-1, 1]."""
        return self.policy.actor(observations, deterministic=True)

    def explore(self, observations: Observations, noise: np.ndarray) -> np.ndarray:
        """Return the actions ``(B, D)`` that the actor draws with this standard normal ``noise``."""
        return self.engine.run(self._explore, observations, noise)

    def _explore(self, observations: Tensors, noise: th.Tensor) -> th.Tensor:
        actions, _, _ = self._draw_actions(observations, noise)
        return actions

    def _draw_actions(self, observations: Tensors, noise: th.Tensor) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """Draw actions by the reparameterisation trick.

        :param noise: Standard normal, ``(B, D)``. For gSDE it has a row for each of the actor's features instead.
        :return: The actions ``(B, D)``, their log-probabilities ``(B,)``, and the actions without noise ``(B, D)``.
        """
        actor = self.policy.actor
        if not draws_as_sb3(actor):  # The user's actor draws its own noise, and offers no noiseless action here.
            if self.settings.use_sde:
                actor.reset_noise()
            actions, log_probs = actor.action_log_prob(observations)
            return actions, log_probs.flatten(), actions

        mean, log_std, extras = actor.get_action_dist_params(observations)
        if self.settings.use_sde:
            # gSDE (Raffin et al. 2021): the offset is a random linear function of the actor's features.
            features = extras["latent_sde"]
            weight_std = actor.get_std()
            offset = features @ (weight_std * noise)
            offset_std = (features.square() @ weight_std.square() + _EPSILON).sqrt()
            noise = offset / offset_std
            log_std = offset_std.log()
        else:
            offset = log_std.exp() * noise
        actions = (mean + offset).tanh()

        # The Gaussian's density, corrected for the squashing by tanh.
        gaussian_terms = 0.5 * noise.square() + log_std
        log_tanh_slopes = (1 - actions.square() + _EPSILON).log()
        neg_log_probs = gaussian_terms + log_tanh_slopes + _LOG_SQRT_2_PI
        return actions, -neg_log_probs.sum(dim=1), mean.tanh()

    # ---- Updating

    def update(self, batch: Batch[np.ndarray], clock: Clock, rng: np.random.Generator) -> Update:
        """Take a gradient step on the critics, and then on the actor and the temperature if those are due."""
        policy = self.policy
        settings = self.settings
        actor = policy._modules["actor"]
        critic = policy._modules["critic"]

        # Draw the noise in SB3's order. With gSDE, one matrix serves the whole update.
        if settings.use_sde:
            noise = self.standard_normal(actor.action_dist.latent_sde_dim)
            next_noise = noise
        else:
            batch_size = len(batch.rewards)
            noise = self.standard_normal(batch_size)
            next_noise = self.standard_normal(batch_size)

        update = self.descend(self.soft_critic_loss, critic.optimizer, batch, next_noise)
        update.logged["critic_loss"] = update.logged["loss"]
        if settings.batch_norm:
            self.engine.run(self._normalize_critic_weights)

        if self._is_actor_due(clock):
            logged, log_probs = self.descend(
                self.soft_actor_loss, actor.optimizer, batch, noise, left_out=self._stepped_by_critic
            )
            if policy.log_ent_coef is not None:
                loss = self.temperature_loss  # It takes no batch, so it goes straight to the engine.
                temperature_logged, _ = self.engine.descend(loss, loss, [log_probs], policy.ent_coef_optimizer)
                logged |= temperature_logged
            update.logged.update(logged)
        return update

    def _temperature(self) -> th.Tensor:
        """Return the current temperature, without gradient."""
        policy = self.policy
        if policy.log_ent_coef is None:
            return policy.ent_coef_tensor
        return policy.log_ent_coef.detach().exp()

    def soft_critic_loss(self, batch: Batch[th.Tensor], noise: th.Tensor) -> Loss:
        """Return the critics' TD loss, towards targets with an entropy bonus. ``noise`` draws the next actions."""
        critic = self.networks[1]

        # Draw the next actions. Their entropy bonus goes into the rewards, so that it works with any head.
        with th.no_grad():
            next_actions, log_probs, _ = self._draw_actions(batch.next_observations, noise)
            if batch.follows_expert is not None and batch.next_expert_actions is not None:
                next_actions = th.where(batch.follows_expert[:, None], batch.next_expert_actions, next_actions)
                log_probs = log_probs.masked_fill(batch.follows_expert, 0)  # The expert's actions earn no bonus.
            rewards = batch.rewards - batch.discounts * self._temperature() * log_probs

        # Evaluate the next actions with the target critics, and the taken ones with the online critics.
        if self.settings.batch_norm:
            # As in CrossQ (Bhatt et al. 2024), each network sees both as one batch. Separate statistics would hide what
            # sets the halves apart: the actions of one are the behaviour's, and those of the other the policy's.
            batch_size = len(batch.rewards)
            all_observations = _concatenate(batch.observations, batch.next_observations)
            all_actions = th.cat([batch.actions, next_actions])
            with th.no_grad(), _batch_norm_mode(critic.target, training=True):
                next_outputs = critic.target.outputs_for(slice(batch_size, None), all_observations, all_actions)
            outputs = critic.online.outputs_for(slice(batch_size), all_observations, all_actions)
        else:
            with th.no_grad():
                next_outputs = self._critic_outputs(critic.target, batch.next_observations, next_actions)
            outputs = self._critic_outputs(critic.online, batch.observations, batch.actions)

        cautious_outputs = self._min_over_critics(next_outputs)
        return self._td_loss(batch, outputs, cautious_outputs, rewards, self._critic_loss_factor(len(outputs)))

    def _critic_loss_factor(self, n_critics: int) -> float:
        """Return what the sum of the critics' losses is multiplied by, to match the SB3 twin."""
        return 0.5

    def soft_actor_loss(self, batch: Batch[th.Tensor], noise: th.Tensor) -> Loss:
        """Return the mean of ``temperature * log pi(a|s) - Q(s, a)`` for the actions that ``noise`` draws.

        The result's ``per_sample`` holds the log-probabilities, for ``temperature_loss``.
        """
        actions, log_probs, noiseless_actions = self._draw_actions(batch.observations, noise)
        temperature = self._temperature()
        with _batch_norm_mode(self.policy.critic, training=False):
            scores = self._action_scores(batch.observations, actions)
            loss = (batch.weights * (temperature * log_probs - scores)).mean()
            logged = {"actor_loss": loss, "ent_coef": temperature.reshape(())}
            # Cloning pulls at the noiseless actions. Pulling at the drawn ones would work against the entropy.
            total = self._add_cloning_terms(loss, logged, batch, noiseless_actions, scores)
        return Loss(total.value, total.logged, per_sample=log_probs)

    def temperature_loss(self, log_probs: th.Tensor) -> Loss:
        """Return the loss that raises the temperature while the entropy is below ``target_entropy``, else lowers it."""
        loss = -(self.policy.log_ent_coef * (log_probs + self.settings.target_entropy)).mean()
        return Loss(loss, {"ent_coef_loss": loss})

    def _normalize_critic_weights(self) -> tuple[()]:
        """Bring each row of the weights in the critics' ``UnitLinear`` layers back to unit length."""
        return UnitLinear.normalize_all_rows(self.policy.critic)


class TQCRule(SACRule):
    """The update rule of TQC. Its critic module gives ``K`` quantiles for each critic, as ``(B, n_critics, K)``."""

    def first_outputs(self, observations: Tensors, actions: th.Tensor | None) -> th.Tensor:
        """Return the first critic's quantiles, ``(B, K)``."""
        return self.policy.critic(observations, actions)[:, 0]

    def _critic_outputs(self, critic: nn.Module, observations: Tensors, actions: th.Tensor) -> Sequence[th.Tensor]:
        return critic(observations, actions).unbind(1)

    def _min_over_critics(self, outputs: Sequence[th.Tensor]) -> th.Tensor:
        """In place of a minimum, pool the quantiles of all critics and drop the highest."""
        functions = losses if self.settings.backend == "torch" else operators  # The same formula, compiled.
        n_dropped = self.settings.top_quantiles_to_drop_per_net * len(outputs)
        return functions.without_largest(th.cat(list(outputs), dim=1), n_dropped)

    def _critic_loss_factor(self, n_critics: int) -> float:
        """Turn the sum over critics and quantiles into their mean, as sb3-contrib's loss is."""
        return 1 / (n_critics * self.head.n_outputs)
