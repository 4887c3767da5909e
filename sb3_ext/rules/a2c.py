"""The update of A2C (Mnih et al. 2016), and its correction for the random actions of ``exploration_eps``."""

from collections.abc import Sequence

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import obs_as_tensor

from sb3_ext import losses
from sb3_ext.envs.observations import map_observations
from sb3_ext.fused.engine import Loss
from sb3_ext.replay.rollouts import RolloutBatch
from sb3_ext.rules.on_policy import OnPolicyRule, standardized
from sb3_ext.utils.type_aliases import Observations, Tensors


class A2CRule(OnPolicyRule):
    """One gradient step on a whole rollout."""

    def update(self, batch: RolloutBatch, normalizes: bool) -> dict[str, float]:
        """Take the step, and return the terms of the loss by name.

        :param normalizes: Whether to standardise the advantages first.
        """
        inputs = batch.observations, batch.actions, batch.action_masks, batch.advantages, batch.returns, normalizes
        logged, _ = self.engine.descend(
            self.loss, self.loss, inputs, self.policy.optimizer, self.settings.max_grad_norm
        )
        return logged

    def try_update(self, observations: Observations, rng: np.random.Generator) -> None:
        self.update(self.made_up_batch(observations, rng), normalizes=False)

    def loss(
        self,
        observations: Tensors,
        actions: th.Tensor,
        masks: th.Tensor | None,
        advantages: th.Tensor,
        returns: th.Tensor,
        normalizes: bool,
    ) -> Loss:
        """Compute the loss of a batch. ``advantages`` and ``returns`` are ``(B,)``."""
        values, log_probs, entropy_loss = self.evaluate(observations, actions, masks)
        if normalizes:
            advantages = standardized(advantages)
        # The policy gradient: make each action likelier in proportion to its advantage.
        policy_loss = -(advantages * log_probs).mean()
        # The critic regresses on the returns.
        value_loss = losses.td_loss(values, returns, None).mean()
        loss = policy_loss + self.settings.vf_coef * value_loss
        if self.settings.ent_coef:
            loss = loss + self.settings.ent_coef * entropy_loss
        return Loss(loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy_loss": entropy_loss})


def epsilon_per_env(exploration_eps: float | Sequence[float], n_envs: int) -> np.ndarray:
    """Give each environment its epsilon: from a list, or spread evenly from 0 up to a number."""
    given = np.array(exploration_eps, dtype=float)
    if given.ndim == 0:
        return np.linspace(given, 0, n_envs)[::-1]  # Reversed, so that a single environment gets the number itself.
    if len(given) != n_envs:
        raise ValueError(f"`exploration_eps` has {len(given)} entries for {n_envs} environments. Give one for each.")
    return given


def correct_for_epsilon(
    buffer: RolloutBuffer, policy: ActorCriticPolicy, epsilons: np.ndarray, normalizes: bool
) -> None:
    """Turn a full buffer's returns and advantages into those of the policy's own actions, by importance sampling."""
    ratios = _probability_ratios(buffer, policy, epsilons)
    advantages = _weigh_later_steps(buffer, ratios)
    buffer.returns = buffer.values + ratios * advantages
    if normalizes:  # Ahead of the ratios: a baseline that is taken off after them would bias the gradient.
        advantages = (advantages - advantages.mean()) / (advantages.std(ddof=1) + 1e-8)
    buffer.advantages = ratios * advantages


@th.no_grad()
def _probability_ratios(buffer: RolloutBuffer, policy: ActorCriticPolicy, epsilons: np.ndarray) -> np.ndarray:
    """``(steps, n_envs)``: each action's probability under the policy, over that under the policy with epsilon."""
    assert isinstance(policy.action_space, spaces.Discrete)
    observations = map_observations(lambda array: array.reshape(-1, *array.shape[2:]), buffer.observations)
    policy.set_training_mode(False)
    distribution = policy.get_distribution(obs_as_tensor(observations, policy.device))
    log_probs = distribution.log_prob(th.as_tensor(buffer.actions.ravel(), device=policy.device))
    # The stored ones are those of the actions that the random ones replaced.
    buffer.log_probs = log_probs.cpu().numpy().reshape(buffer.rewards.shape)
    probabilities = np.exp(buffer.log_probs, dtype=float)
    behaviour_probabilities = (1 - epsilons) * probabilities + epsilons / policy.action_space.n
    return (probabilities / behaviour_probabilities).astype(np.float32)


def _weigh_later_steps(buffer: RolloutBuffer, ratios: np.ndarray) -> np.ndarray:
    """Turn the buffer's ``A[t] = delta[t] + decay * A[t+1]`` into ``B[t] = delta[t] + decay * ratios[t+1] * B[t+1]``.

    That is V-trace (Espeholt et al. 2018) without its clipping, which would bias the gradient. A ratio is at most
    ``1 / (1 - epsilon)`` anyway.
    """
    plain = buffer.advantages
    weighted = plain.copy()
    for step in reversed(range(len(plain) - 1)):
        decay = buffer.gamma * buffer.gae_lambda * (1 - buffer.episode_starts[step + 1])
        weighted[step] += decay * (ratios[step + 1] * weighted[step + 1] - plain[step + 1])
    return weighted
