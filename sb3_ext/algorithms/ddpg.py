"""Deep deterministic policy gradients."""

from typing import Any, ClassVar

import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import update_learning_rate
from stable_baselines3.td3 import policies as stock

from sb3_ext.algorithms.base import arguments
from sb3_ext.algorithms.continuous import ContinuousAlgorithm
from sb3_ext.algorithms.inspection import register
from sb3_ext.fused.continuous import FusedDDPG
from sb3_ext.learners.base import Learner, Trained
from sb3_ext.learners.continuous import DDPGLearner
from sb3_ext.policies import continuous as policies
from sb3_ext.schedules import ScheduleLike, _value_at


@register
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
    _learner_classes = (DDPGLearner, FusedDDPG)
    _network_names: ClassVar[dict[str, str]] = {name: f"{name}_batch_norm_stats" for name in ("actor", "critic")}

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

    def _complete_settings(self) -> None:
        super()._complete_settings()
        self.policy_kwargs.setdefault("n_critics", 1)

    def _networks(self) -> list[Trained]:
        policy = self.policy
        actor, critic = policy.actor, policy.critic
        return [
            Trained(actor, policy.actor_target, actor.optimizer),
            Trained(critic, policy.critic_target, critic.optimizer),
        ]

    def _update_learning_rates(self, learner: Learner) -> None:
        super()._update_learning_rates(learner)
        if self.critic_learning_rate is not None:
            rate = _value_at(self.critic_learning_rate, self._current_progress_remaining)
            update_learning_rate(learner.networks[1].optimizer, rate)
            self.logger.record("train/critic_learning_rate", rate)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "actor.optimizer", "critic.optimizer"], []
