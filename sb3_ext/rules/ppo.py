"""The update of PPO (Schulman et al. 2017): a policy gradient that gains nothing far from the old policy."""

import numpy as np
import torch as th

from sb3_ext import losses
from sb3_ext.fused.engine import Loss
from sb3_ext.replay.rollouts import RolloutBatch
from sb3_ext.rules.on_policy import OnPolicyRule, standardized
from sb3_ext.utils.type_aliases import Observations, Tensors

# As in SB3, an update stops once the policy has moved this many times as far as `target_kl`.
KL_TOLERANCE = 1.5


class PPORule(OnPolicyRule):
    """One gradient step on a minibatch of a rollout."""

    def update(
        self, batch: RolloutBatch, clip_range: np.ndarray, value_clip_range: np.ndarray | None
    ) -> dict[str, float]:
        """Take the step, unless ``has_moved_too_far``. Returns the terms of the loss and its diagnostics by name.

        :param clip_range: ``(1,)``: how far the ratio of new to old probabilities may get from 1. It is an array, so
            that one recording serves all values of a schedule.
        :param value_clip_range: ``(1,)``: how far a value may get from the old one, or None for any distance.
        """
        inputs = (*batch, clip_range, value_clip_range)
        skips_step = None if self.settings.target_kl is None else self.has_moved_too_far
        optimizer = self.policy.optimizer
        logged, _ = self.engine.descend(
            self.loss, self.loss, inputs, optimizer, self.settings.max_grad_norm, skips_step=skips_step
        )
        return logged

    def has_moved_too_far(self, logged: dict[str, float]) -> bool:
        """Whether a minibatch shows the policy further from the one that collected the rollout than ``target_kl``."""
        target_kl = self.settings.target_kl
        return target_kl is not None and bool(logged["approx_kl"] > KL_TOLERANCE * target_kl)

    def try_update(self, observations: Observations, rng: np.random.Generator) -> None:
        self.update(self.made_up_batch(observations, rng), np.full(1, 0.2, np.float32), None)

    def loss(
        self,
        observations: Tensors,
        actions: th.Tensor,
        old_values: th.Tensor,
        old_log_probs: th.Tensor,
        advantages: th.Tensor,
        returns: th.Tensor,
        action_masks: th.Tensor | None,
        clip_range: th.Tensor,
        value_clip_range: th.Tensor | None,
    ) -> Loss:
        """Compute the loss of a ``RolloutBatch``."""
        settings = self.settings
        values, log_probs, entropy_loss = self.evaluate(observations, actions, action_masks)
        if settings.normalize_advantage and len(advantages) > 1:
            advantages = standardized(advantages)

        # The clipped surrogate objective.
        log_ratios = log_probs - old_log_probs
        ratios = log_ratios.exp()
        policy_loss = -losses.clipped_surrogate(ratios, advantages, clip_range).mean()

        # The critic regresses on the returns, optionally within a distance of its old values.
        if value_clip_range is not None:
            change = values - old_values
            values = old_values + th.where(change.abs() <= value_clip_range, change, change.sign() * value_clip_range)
        value_loss = losses.td_loss(values, returns, None).mean()

        loss = policy_loss
        if settings.ent_coef:
            loss = loss + settings.ent_coef * entropy_loss
        loss = loss + settings.vf_coef * value_loss

        with th.no_grad():
            approx_kl = (ratios - 1 - log_ratios).mean()  # Schulman's estimator, which is never negative.
            clip_fraction = ((ratios - 1).abs() > clip_range).float().mean()
        logged = {
            "loss": loss,
            "policy_gradient_loss": policy_loss,
            "value_loss": value_loss,
            "entropy_loss": entropy_loss,
            "approx_kl": approx_kl,
            "clip_fraction": clip_fraction,
        }
        return Loss(loss, logged)
