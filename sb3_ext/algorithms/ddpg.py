"""Deep deterministic policy gradients."""

from typing import ClassVar

import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.td3 import policies as stock

from sb3_ext.algorithms.base import arguments
from sb3_ext.algorithms.critics import WithCritics
from sb3_ext.algorithms.twins import twin_of
from sb3_ext.policies import continuous as policies
from sb3_ext.policies.scale import V_MAX, V_MIN
from sb3_ext.registry import register
from sb3_ext.rules.ddpg import DDPGRule
from sb3_ext.schedules import ScheduleLike
from sb3_ext.settings import cleaned
from sb3_ext.utils.checks import Keywords


# The huge errors of a random start would drown the small ones that matter near the optimum, but for `huber_delta`.
@register("ext_ddpg", auto={"huber_delta": 0.1}, search={"critic_learning_rate": (1e-4, 5e-3)})
@twin_of(sb3.DDPG)
class DDPG(WithCritics):
    """DDPG (Lillicrap et al. 2016), with the arguments and defaults of SB3's.

    ``options`` are those of ``OffPolicy``.

    :param action_noise: SB3's Gaussian or Ornstein-Uhlenbeck noise.
    :param critic_learning_rate: The critic's own step size (schedule); by default ``learning_rate``.
    :param actor_learning_starts: Until this environment step only the critic learns.
    :param target_update_interval: Gradient steps between two updates of the target networks.
    :param action_noise_std: Gaussian action noise in [-1, 1] units (schedule).
    :param huber_delta: The TD error at which the loss turns from quadratic to linear; ``None`` is the squared error.
    :param n_atoms: Makes the critic categorical, as C51's network is, with this many returns in its support.
    :param v_min: The lowest of them. ``auto_scale`` chooses the support by itself.
    :param v_max: The highest of them.
    :param cvar_alpha: The actor climbs the mean of this worst share of the returns; 1 is the plain mean.
    :param saturation_penalty: The actor pays this times the mean square of its outputs before the tanh. It keeps
        them from sticking at the bounds of the actions, where their gradient vanishes.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": policies.DDPGPolicy,
        "CnnPolicy": policies.DDPGCnnPolicy,
        "MultiInputPolicy": policies.DDPGMultiInputPolicy,
    }
    _stock_policies: ClassVar[dict[type, str]] = {getattr(stock, name): name for name in policy_aliases}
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
        if cleaned("n_atoms", n_atoms):
            options.setdefault("auto_scale", None)
        super().__init__(**arguments(locals()))

    def _check_settings(self) -> None:
        super()._check_settings()
        if self._trainer.settings.saturation_penalty and not issubclass(self.policy_class, policies.DDPGPolicy):
            raise ValueError("`saturation_penalty` needs a policy derived from `policy_aliases['MlpPolicy']`")
