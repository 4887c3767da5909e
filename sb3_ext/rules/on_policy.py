"""What the on-policy update rules share: running one of SB3's actor-critic policies, and the terms of their losses."""

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ext.envs.actions import branch_sizes
from sb3_ext.envs.observations import count_rows
from sb3_ext.replay.rollouts import RolloutBatch
from sb3_ext.rules.base import BaseRule
from sb3_ext.utils.type_aliases import Observations, Tensors


class OnPolicyRule(BaseRule):
    """Runs an ``ActorCriticPolicy``. A subclass adds the update."""

    def act(self, observations: Tensors, masks: th.Tensor | None) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """Draw actions. Returns them with the values ``(B, 1)`` and the actions' log-probabilities ``(B,)``."""
        return self.policy(observations, **self._mask_argument(masks))

    def choose(self, observations: Tensors, deterministic: bool, masks: th.Tensor | None) -> th.Tensor:
        """Give the actions of ``predict``, before they are brought into the action space."""
        return self.policy._predict(observations, deterministic=deterministic, **self._mask_argument(masks))

    def values(self, observations: Tensors) -> th.Tensor:
        """Give the value of each observation, ``(B, 1)``."""
        return self.policy.predict_values(observations)

    def evaluate(
        self, observations: Tensors, actions: th.Tensor, masks: th.Tensor | None
    ) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """Evaluate stored actions under the present policy.

        :return: The values ``(B,)``, the actions' log-probabilities ``(B,)``, and the entropy loss, which is minus the
            policy's mean entropy.
        """
        if isinstance(self.policy.action_space, spaces.Discrete):  # The buffer holds them as a column of floats.
            actions = actions.long().flatten()
        values, log_probs, entropies = self.policy.evaluate_actions(observations, actions, **self._mask_argument(masks))
        # Where the entropy has no closed form, the log-probabilities of the drawn actions estimate it.
        entropy_loss = log_probs.mean() if entropies is None else -entropies.mean()
        return values.flatten(), log_probs, entropy_loss

    @staticmethod
    def _mask_argument(masks: th.Tensor | None) -> dict[str, th.Tensor]:
        """Give the keyword for a maskable policy's methods, or none without masks: other policies do not take it."""
        return {} if masks is None else {"action_masks": masks}

    def made_up_batch(self, observations: Observations, rng: np.random.Generator) -> RolloutBatch:
        """Build a batch of the right shapes around these observations, for ``try_update``."""
        n_rows = count_rows(observations)
        masks = None
        if self.settings.use_masking:
            masks = np.ones((n_rows, sum(branch_sizes(self.policy.action_space))), np.float32)
        actions, *_ = self.engine.run(self.act, observations, masks, may_fuse=False)
        numbers = rng.random(n_rows, np.float32)
        return RolloutBatch(observations, actions.astype(np.float32), numbers, numbers, numbers, numbers, masks)


def standardized(advantages: th.Tensor) -> th.Tensor:
    """Give a batch's advantages a mean of 0 and a standard deviation of 1."""
    return (advantages - advantages.mean()) / (advantages.std() + 1e-8)
