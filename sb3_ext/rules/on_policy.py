"""What the on-policy update rules share: running one of SB3's actor-critic policies, and the terms of their losses."""

import torch as th
from gymnasium import spaces

from sb3_ext.rules.base import BaseRule
from sb3_ext.utils.type_aliases import Tensors


class OnPolicyRule(BaseRule):
    """Runs an ``ActorCriticPolicy``. A subclass adds the update."""

    def act(self, observations: Tensors) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """Draw actions. Returns them with the values ``(B, 1)`` and the actions' log-probabilities ``(B,)``."""
        return self.policy(observations)

    def choose(self, observations: Tensors, deterministic: bool) -> th.Tensor:
        """Give the actions of ``predict``, before they are brought into the action space."""
        return self.policy._predict(observations, deterministic=deterministic)

    def values(self, observations: Tensors) -> th.Tensor:
        """Give the value of each observation, ``(B, 1)``."""
        return self.policy.predict_values(observations)

    def evaluate(self, observations: Tensors, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """Evaluate stored actions under the present policy.

        :return: The values ``(B,)``, the actions' log-probabilities ``(B,)``, and the entropy loss, which is minus the
            policy's mean entropy.
        """
        if isinstance(self.policy.action_space, spaces.Discrete):  # The buffer holds them as a column of floats.
            actions = actions.long().flatten()
        values, log_probs, entropies = self.policy.evaluate_actions(observations, actions)
        # Where the entropy has no closed form, the log-probabilities of the drawn actions estimate it.
        entropy_loss = log_probs.mean() if entropies is None else -entropies.mean()
        return values.flatten(), log_probs, entropy_loss


def standardized(advantages: th.Tensor) -> th.Tensor:
    """Give a batch's advantages a mean of 0 and a standard deviation of 1."""
    return (advantages - advantages.mean()) / (advantages.std() + 1e-8)
