"""Deep deterministic policy gradients."""

from typing import Any, ClassVar

import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import get_parameters_by_name, update_learning_rate
from stable_baselines3.td3 import policies as stock
from torch import nn

from sb3_ext import losses
from sb3_ext.algorithms.continuous import ContinuousAlgorithm
from sb3_ext.algorithms.off_policy import arguments
from sb3_ext.fused.continuous import DDPGLearner
from sb3_ext.policies import continuous as policies
from sb3_ext.replay.batch import Batch
from sb3_ext.schedules import Schedule, ScheduleLike

_NETWORKS = ("actor", "actor_target", "critic", "critic_target")
_STATISTICS = tuple(f"{name}_batch_norm_stats{end}" for name in ("actor", "critic") for end in ("", "_target"))


class DDPG(ContinuousAlgorithm):
    """DDPG (Lillicrap et al. 2016), with the arguments and defaults of SB3's.

    ``options`` are those of :class:`OffPolicy`.

    :param action_noise: SB3's Gaussian or Ornstein-Uhlenbeck noise.
    :param critic_learning_rate: The critic's own step size (schedule); by default ``learning_rate``.
    :param actor_learning_starts: Until this environment step only the critic learns.
    :param target_update_interval: Gradient steps between two updates of the target networks.
    :param action_noise_std: Gaussian action noise in [-1, 1] units (schedule).
    :param huber_delta: The TD error at which the loss turns from quadratic to linear; ``None`` is the squared error.
    """

    policy_aliases: ClassVar[dict[str, Any]] = {
        "MlpPolicy": policies.DDPGPolicy,
        "CnnPolicy": policies.DDPGCnnPolicy,
        "MultiInputPolicy": policies.DDPGMultiInputPolicy,
    }
    _stock_policies: ClassVar[dict[type, str]] = {getattr(stock, name): name for name in policy_aliases}
    _learner_class = DDPGLearner

    critic_learning_rate: Schedule | None
    actor_learning_starts: int
    actor: policies.Actor
    actor_target: policies.Actor
    critic: policies.Critic
    critic_target: policies.Critic

    def __init__(
        self,
        policy: Any,
        env: GymEnv | str,
        learning_rate: ScheduleLike = 1e-3,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 256,
        tau: float = 0.005,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        critic_learning_rate: ScheduleLike | None = None,
        actor_learning_starts: int = 0,
        target_update_interval: int = 1,
        action_noise_std: ScheduleLike | None = None,
        huber_delta: float | None = None,
        **options: Any,
    ):
        super().__init__(**arguments(locals()))

    def _check_arguments(self) -> None:
        super()._check_arguments()
        self.policy_kwargs.setdefault("n_critics", 1)

    def _create_aliases(self) -> None:
        for name, statistics in zip(_NETWORKS, _STATISTICS, strict=True):
            setattr(self, name, getattr(self.policy, name))
            setattr(self, statistics, get_parameters_by_name(getattr(self, name), ["running_"]))

    def _networks(self) -> list[tuple[nn.Module, nn.Module, th.optim.Optimizer]]:
        policy = self.policy
        actor, critic = policy.actor, policy.critic
        return [(actor, policy.actor_target, actor.optimizer), (critic, policy.critic_target, critic.optimizer)]

    def _prepare_updates(self) -> None:
        super()._prepare_updates()
        if self.critic_learning_rate is not None:
            rate = self._scheduled(self.critic_learning_rate)
            update_learning_rate(self.policy.critic.optimizer, rate)
            self.logger.record("train/critic_learning_rate", rate)

    def _trains_actor(self) -> bool:
        return self._pretraining or self.num_timesteps >= self.actor_learning_starts

    def _torch_outputs(self, observations: Any) -> th.Tensor:
        return self.policy.actor(observations)

    def _torch_q_values(self, observations: Any, actions: th.Tensor) -> th.Tensor:
        return self.policy.critic.q1_forward(observations, actions).squeeze(1)

    def _torch_update(self, batch: Batch) -> tuple[th.Tensor, dict[str, th.Tensor]]:
        policy = self.policy
        with th.no_grad():
            next_actions = policy.actor_target(batch.next_observations).clamp(-1, 1)
            if batch.follows_expert is not None:
                next_actions = th.where(batch.follows_expert[:, None], batch.next_expert_actions, next_actions)
            next_values = th.cat(policy.critic_target(batch.next_observations, next_actions), dim=1).amin(dim=1)
            targets = batch.rewards + batch.discounts * next_values
        values = [value.squeeze(1) for value in policy.critic(batch.observations, batch.actions)]
        loss = (batch.weights * sum(losses.td_loss(value, targets, self.huber_delta) for value in values)).mean()
        self._descend(policy.critic.optimizer, loss)
        logged = {**self._summary(loss, values[0], targets), "critic_loss": loss.detach()}
        if self._trains_actor():
            logged.update(self._torch_update_actor(batch))
        return (targets - values[0].detach()).abs(), logged

    def _torch_update_actor(self, batch: Batch) -> dict[str, th.Tensor]:
        actor = self.policy.actor
        actions = actor(batch.observations)
        values = self._torch_q_values(batch.observations, actions)
        loss = -(batch.weights * values).mean()
        logged = {"actor_loss": loss.detach()}
        if batch.expert_actions is not None:
            with th.no_grad():
                better = (
                    self._torch_q_values(batch.observations, batch.expert_actions) > values if self.q_filter else 1.0
                )
            cloning = self._cloning_loss(actions, batch, better)
            loss, logged["cloning_loss"] = loss + cloning, cloning.detach()
        self._descend(actor.optimizer, loss)
        return logged

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *_NETWORKS, *_STATISTICS]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "actor.optimizer", "critic.optimizer"], []
