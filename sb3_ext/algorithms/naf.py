"""Q-learning for continuous actions, with an advantage that is quadratic in the action."""

from typing import Any, ClassVar

import torch as th
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.type_aliases import GymEnv
from torch import nn

from sb3_ext import losses
from sb3_ext.algorithms.continuous import ContinuousAlgorithm
from sb3_ext.algorithms.off_policy import arguments
from sb3_ext.fused import autograd
from sb3_ext.fused.continuous import NAFLearner
from sb3_ext.policies import continuous as policies
from sb3_ext.replay.batch import Batch
from sb3_ext.schedules import Schedule, ScheduleLike, linear

_DEFAULT_NOISE_STD = linear(0.3, 0.05)
# A full L has D (D + 1) / 2 outputs, which is 131,328 here.
_MAX_FULL_ACTIONS = 512
# The floor on the slope of mu's tanh falls from 1 to its last value over about this many updates.
_RECOVERY_UPDATES = 20_000
_LAST_LEAST_SLOPE = 0.1


class NAF(ContinuousAlgorithm):
    """Normalized advantage functions (Gu et al. 2016): ``Q(s, a) = V(s) - 1/2 (a - mu(s))' P(s) (a - mu(s))``.

    ``options`` are those of :class:`OffPolicy`.

    :param action_noise: SB3's Gaussian or Ornstein-Uhlenbeck noise.
    :param covariance: ``"full"`` lets P couple the action's entries; ``"diag"`` does not, and suits many entries.
    :param action_noise_std: Gaussian action noise in [-1, 1] units (schedule). With no other exploration set, it
        falls from 0.3 to 0.05.
    :param huber_delta: The TD error at which the loss turns from quadratic to linear; ``None`` is the squared error.
    :param target_update_interval: Gradient steps between two updates of the target network.
    :param max_grad_norm: The gradient is shortened to this length; ``None`` leaves it alone.
    """

    policy_aliases: ClassVar[dict[str, Any]] = {
        "MlpPolicy": policies.NAFPolicy,
        "CnnPolicy": policies.NAFCnnPolicy,
        "MultiInputPolicy": policies.NAFMultiInputPolicy,
    }
    _learner_class = NAFLearner

    covariance: str

    def __init__(
        self,
        policy: Any,
        env: GymEnv | str,
        learning_rate: ScheduleLike = "linear(start=2e-3, end=2e-4)",
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 128,
        tau: float = 0.01,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: ActionNoise | None = None,
        *,
        n_steps: int = 1,
        covariance: str = "full",
        action_noise_std: ScheduleLike | None = None,
        huber_delta: float | None = None,
        target_update_interval: int = 1,
        max_grad_norm: float | None = 10,
        **options: Any,
    ):
        super().__init__(**arguments(locals()))

    def _check_arguments(self) -> None:
        super()._check_arguments()
        if self.q_filter:
            raise ValueError("`q_filter` needs DDPG: NAF never rates another action above its own")
        if self.covariance == "full" and get_action_dim(self.action_space) > _MAX_FULL_ACTIONS:
            raise ValueError(f"`covariance='full'` takes {_MAX_FULL_ACTIONS} action entries at most: use 'diag'")

    def _policy_options(self) -> dict[str, Any]:
        return {**super()._policy_options(), "covariance": self.covariance}

    def _create_aliases(self) -> None:
        self.q_net, self.q_net_target = self.policy.q_net, self.policy.q_net_target

    def _networks(self) -> list[tuple[nn.Module, nn.Module, th.optim.Optimizer]]:
        return [(self.policy.q_net, self.policy.q_net_target, self.policy.optimizer)]

    def _noise_std(self) -> Schedule | None:
        explores = self.action_noise_std is not None or self.param_noise or self.explorer is not None
        return self.action_noise_std if explores else _DEFAULT_NOISE_STD

    def _least_slope(self) -> float:
        """High while mu is apt to stick at a bound. Then low, or noisy targets would hold mu away from the bounds."""
        return max(1 - self._n_updates / _RECOVERY_UPDATES, _LAST_LEAST_SLOPE)

    def _torch_outputs(self, observations: Any) -> th.Tensor:
        return self.policy.q_net(observations)[1]

    def _torch_q_values(self, observations: Any, actions: th.Tensor) -> th.Tensor:
        value, mu, entries = self.policy.q_net(observations)
        return value + losses.quadratic_advantage(actions - mu, entries)

    def _torch_update(self, batch: Batch) -> tuple[th.Tensor, dict[str, th.Tensor]]:
        online, target, optimizer = self._networks()[0]
        advantage = autograd.quadratic_advantage if self._compiles_losses() else losses.quadratic_advantage
        with th.no_grad():
            next_values, mu, entries = target(batch.next_observations)
            if batch.follows_expert is not None:
                next_values = next_values + batch.follows_expert * advantage(batch.next_expert_actions - mu, entries)
            targets = batch.rewards + batch.discounts * next_values
        self.policy.q_net._least_slope = self._least_slope()
        value, mu, entries = online(batch.observations)
        values = value + advantage(batch.actions - mu, entries)
        loss = (batch.weights * losses.td_loss(values, targets, self.huber_delta)).mean()
        logged = self._summary(loss, values, targets)
        if batch.expert_actions is not None:
            cloning = self._cloning_loss(mu, batch)
            loss, logged["cloning_loss"] = loss + cloning, cloning.detach()
        self._descend(optimizer, loss)
        return (targets - values.detach()).abs(), logged

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "q_net", "q_net_target"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []
