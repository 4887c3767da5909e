"""TD3, which is DDPG with twin critics, delayed actor updates and noisy targets; and D4PG on top of it.

Both use DDPG's update rule, ``sb3_ext.rules.ddpg``, with other settings.
"""

from typing import ClassVar

import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv

from sb3_ext.algorithms.base import arguments
from sb3_ext.algorithms.ddpg import DDPG
from sb3_ext.algorithms.twins import twin_of
from sb3_ext.policies.continuous import Actor
from sb3_ext.registry import register
from sb3_ext.schedules import ScheduleLike, linear
from sb3_ext.utils.checks import Keywords

# Multiplies the initial weights of the last layer of D4PG's actor, so that actions start near the middle of their
# range. From far off the middle, walking robots learn only to fall. The value was found by trial.
_D4PG_OUTPUT_INIT_SCALE = 0.01


@register(
    "ext_td3", search={"policy_delay": [1, 2, 4], "target_policy_noise": (0.02, 0.4), "target_actor": [False, True]}
)
@twin_of(sb3.TD3)
class TD3(DDPG):
    """TD3 (Fujimoto et al. 2018), with the arguments and defaults of SB3's.

    ``options`` are those of ``DDPG`` and ``OffPolicy``. ``target_update_interval`` counts actor updates.

    :param policy_delay: The number of critic updates for each update of the actor and the target networks.
    :param target_policy_noise: The standard deviation of Gaussian noise on the target's next action, which is scaled to
        [-1, 1].
    :param target_noise_clip: That noise is clipped at plus and minus this.
    :param twin_objective: What the actor maximises: the ``"first"`` critic, or the ``"mean"`` or ``"min"`` of all.
    :param target_actor: Take the target's next action from the actor's target network. With ``False`` it comes from the
        actor itself, so the critics follow the actor's changes sooner.
    """

    _default_policy_kwargs: ClassVar[Keywords] = {}  # Undoes DDPG's single critic: the policy's default is two.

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
        policy_delay: int = 2,
        target_policy_noise: float = 0.2,
        target_noise_clip: float = 0.5,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: Keywords | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        twin_objective: str = "first",
        target_actor: bool = True,
        **options: object,
    ):
        super().__init__(**arguments(locals()))


@register("d4pg", auto={"huber_delta": None}, search={"huber_delta": None, "n_atoms": [21, 51, 101]})
class D4PG(TD3):
    """D4PG (Barth-Maron et al. 2018): ``TD3`` with a categorical critic, and defaults that work untuned.

    The networks have two layers of 128 units. Unless you set another way of exploring, it adds Gaussian action noise
    whose standard deviation falls from 0.3 to 0.1. The arguments are those of ``TD3``, ``DDPG`` and ``OffPolicy``.
    """

    _default_policy_kwargs: ClassVar[Keywords] = {"net_arch": [128, 128]}
    _default_noise_std = linear(0.3, 0.1)

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        learning_rate: ScheduleLike = "linear(start=1e-3, end=3e-5)",
        buffer_size: int = 1_000_000,
        learning_starts: int = 1000,
        batch_size: int = 128,
        tau: float = 0.05,
        gamma: ScheduleLike = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: ActionNoise | None = None,
        *,
        n_steps: int = 3,
        n_atoms: int | None = 51,
        target_policy_noise: float = 0.15,
        target_noise_clip: float = 0.3,
        twin_objective: str = "mean",
        target_actor: bool = False,
        saturation_penalty: float = 0.003,
        layer_norm: bool | None = True,
        auto_scale: bool | None = None,
        **options: object,
    ):
        super().__init__(**arguments(locals()))

    def _build_policy(self) -> None:
        super()._build_policy()
        if type(self.policy.actor) is not Actor:  # The user's actor keeps its own initialisation.
            return
        for actor in (self.policy.actor, self.policy.actor_target):
            output_layer = actor.mu[-2]  # The last module is the tanh.
            for parameter in output_layer.parameters():
                parameter.data *= _D4PG_OUTPUT_INIT_SCALE
