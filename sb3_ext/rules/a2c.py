"""A2C's update, and what epsilon adds to it."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.type_aliases import RolloutBufferSamples
from stable_baselines3.common.utils import obs_as_tensor

from sb3_ext import losses
from sb3_ext.envs.observations import count, map_observations
from sb3_ext.fused.engine import Loss
from sb3_ext.rules.base import Replayed
from sb3_ext.utils.type_aliases import Observations, Tensors


class ActorCriticRule(Replayed):
    def act(self, observations: Tensors) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """Drawn actions, the values, and the actions' log-probabilities."""
        return self.policy(observations)

    def choose(self, observations: Tensors, deterministic: bool) -> th.Tensor:
        return self.policy._predict(observations, deterministic=deterministic)

    def values(self, observations: Tensors) -> th.Tensor:
        return self.policy.predict_values(observations)

    def update(self, samples: RolloutBufferSamples, normalizes: bool) -> dict[str, float]:
        inputs = samples.observations, samples.actions, samples.advantages, samples.returns, normalizes
        return self.engine.descend(self.loss, self.loss, inputs, self.policy.optimizer, self.settings.max_grad_norm)[0]

    def try_update(self, observations: Observations, rng: np.random.Generator) -> None:
        actions, *_ = self.engine.run(self.act, observations, replays=False)
        numbers = rng.random(count(observations), np.float32)
        self.update(RolloutBufferSamples(observations, actions.astype(np.float32), *[numbers] * 4), False)  # type: ignore[arg-type]

    def loss(
        self, observations: Tensors, actions: th.Tensor, advantages: th.Tensor, returns: th.Tensor, normalizes: bool
    ) -> Loss:
        policy, settings = self.policy, self.settings
        actions = actions.long().flatten() if isinstance(policy.action_space, spaces.Discrete) else actions
        values, log_probs, entropies = policy.evaluate_actions(observations, actions)
        if normalizes:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        logged = {
            "policy_loss": -(advantages * log_probs).mean(),
            "value_loss": losses.td_loss(values.flatten(), returns, None).mean(),
            "entropy_loss": log_probs.mean() if entropies is None else -entropies.mean(),
        }
        loss = logged["policy_loss"] + settings.vf_coef * logged["value_loss"]
        if settings.ent_coef:
            loss = loss + settings.ent_coef * logged["entropy_loss"]
        return Loss(loss, logged)


def spread(exploration_eps: Any, n: int) -> np.ndarray:
    """An epsilon for each of ``n`` environments."""
    given = np.array(exploration_eps, dtype=float)
    if given.ndim and len(given) != n:
        raise ValueError(f"`exploration_eps` has {len(given)} entries for {n} environments")
    return given if given.ndim else np.linspace(given, 0, n)[::-1]


def correct_for_epsilon(buffer: RolloutBuffer, policy: Any, epsilons: np.ndarray, normalizes: bool) -> None:
    """Turn a full buffer's returns and advantages into those of the policy's own actions."""
    ratios = _probability_ratios(buffer, policy, epsilons)
    advantages = _weigh_later_steps(buffer, ratios)
    buffer.returns = buffer.values + ratios * advantages
    if normalizes:  # Ahead of the ratios: a baseline that is taken off after them would bias the gradient.
        advantages = (advantages - advantages.mean()) / (advantages.std(ddof=1) + 1e-8)
    buffer.advantages = ratios * advantages


@th.no_grad()
def _probability_ratios(buffer: RolloutBuffer, policy: Any, epsilons: np.ndarray) -> np.ndarray:
    """``(steps, n_envs)``: how much likelier the policy is to take each action than the explorer was."""
    observations = map_observations(lambda array: array.reshape(-1, *array.shape[2:]), buffer.observations)
    policy.set_training_mode(False)
    distribution = policy.get_distribution(obs_as_tensor(observations, policy.device))
    log_probs = distribution.log_prob(th.as_tensor(buffer.actions.ravel(), device=policy.device))
    buffer.log_probs = log_probs.cpu().numpy().reshape(buffer.rewards.shape)
    own = np.exp(buffer.log_probs, dtype=float)
    return (own / ((1 - epsilons) * own + epsilons / policy.action_space.n)).astype(np.float32)


def _weigh_later_steps(buffer: RolloutBuffer, ratios: np.ndarray) -> np.ndarray:
    """Turn the buffer's ``A[t] = delta[t] + decay * A[t+1]`` into ``B[t] = delta[t] + decay * ratios[t+1] * B[t+1]``.

    That is V-trace (Espeholt et al. 2018) without its clipping, which would bias the gradient. A ratio is at most
    ``1 / (1 - epsilon)`` anyway.
    """
    plain, weighted = buffer.advantages, buffer.advantages.copy()
    for step in reversed(range(len(plain) - 1)):
        decay = buffer.gamma * buffer.gae_lambda * (1 - buffer.episode_starts[step + 1])
        weighted[step] += decay * (ratios[step + 1] * weighted[step + 1] - plain[step + 1])
    return weighted
