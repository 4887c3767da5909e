"""DDPG: a deterministic actor that maximises a learnt critic.

This file has the defaults, and the options that TD3 and D4PG inherit. ``sb3_ext.rules.ddpg`` has the update.
"""

from typing import ClassVar

import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.td3 import policies as sb3_policies

from sb3_ext.algorithms.base import arguments
from sb3_ext.algorithms.critics import WithCritics
from sb3_ext.algorithms.twins import twin_of
from sb3_ext.policies import continuous as policies
from sb3_ext.policies.return_scale import V_MAX, V_MIN
from sb3_ext.registry import register
from sb3_ext.rules.ddpg import DDPGRule
from sb3_ext.schedules import ScheduleLike
from sb3_ext.settings import cleaned
from sb3_ext.utils.checks import Keywords


@register(
    "ext_ddpg",
    auto={
        "huber_delta": 0.1,  # Or the huge errors of a random start would drown the small ones near the optimum.
        "saturation_penalty": 0.003,  # Or the actor could follow an untrained critic to a bound, and never come back.
    },
    search={"critic_learning_rate": (1e-4, 5e-3)},
)
@twin_of(sb3.DDPG)
class DDPG(WithCritics):
    """DDPG (Lillicrap et al. 2016), with the arguments and defaults of SB3's.

    ``options`` are those of ``OffPolicy``.

    :param action_noise: SB3's Gaussian or Ornstein-Uhlenbeck noise, which is added to the actions while training.
    :param critic_learning_rate: A separate step size for the critic (schedule); by default ``learning_rate``.
    :param actor_learning_starts: Until this environment step, only the critic learns.
    :param target_update_interval: The number of gradient steps between two updates of the target networks.
    :param action_noise_std: The standard deviation of Gaussian noise on actions that are scaled to [-1, 1] (schedule).
        It is a plain-number alternative to ``action_noise``.
    :param huber_delta: The TD error at which the loss turns from quadratic to linear, which limits the pull of rare
        large errors. ``None`` uses the squared error throughout.
    :param n_atoms: Makes the critic categorical, as in C51: it learns the probabilities of this many evenly spaced
        returns, its support.
    :param v_min: The lowest return in that support. Leave it out with ``auto_scale``, which chooses the support.
    :param v_max: The highest return in that support.
    :param cvar_alpha: Lower it to avoid risk, with critics that learn a distribution. The actor maximises the mean of
        this worst share of the returns, such as the worst quarter for 0.25. With 1 that is the plain mean.
    :param saturation_penalty: The weight of a penalty on the mean square of the actor's outputs before the tanh. Try
        0.003 if the actions stick at their bounds, where the gradient of the tanh vanishes.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": policies.DDPGPolicy,
        "CnnPolicy": policies.DDPGCnnPolicy,
        "MultiInputPolicy": policies.DDPGMultiInputPolicy,
    }
    _sb3_policies: ClassVar[dict[type, str]] = {getattr(sb3_policies, name): name for name in policy_aliases}
    rule_class = DDPGRule
    _default_policy_kwargs: ClassVar[Keywords] = {"n_critics": 1}

    actor: policies.Actor
    actor_target: policies.Actor
    critic: policies.Critic
    critic_target: policies.Critic

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        learning_rate: ScheduleLike = 1e-3,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 256,
        tau: float = 0.005,
        gamma: ScheduleLike = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: Keywords | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        tensorboard_log: str | None = None,
        policy_kwargs: Keywords | None = None,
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
        n_atoms: int | None = None,
        v_min: float = V_MIN,
        v_max: float = V_MAX,
        cvar_alpha: float = 1.0,
        saturation_penalty: float = 0.0,
        **options: object,
    ):
        if cleaned("n_atoms", n_atoms):  # A categorical critic needs a support, which `auto_scale` finds.
            options.setdefault("auto_scale", None)
        super().__init__(**arguments(locals()))

    def _check_settings(self) -> None:
        super()._check_settings()
        if self._trainer.settings.saturation_penalty and not issubclass(self.policy_class, policies.DDPGPolicy):
            raise ValueError(
                "`saturation_penalty` needs a policy derived from `policy_aliases['MlpPolicy']`. "
                "Derive your policy class from that, or leave the penalty out."
            )
