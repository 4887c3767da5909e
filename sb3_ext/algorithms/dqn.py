"""DQN: Q-learning with one output for each action, its expected return.

This file has only the defaults and the head. ``discrete.py`` has the options, and ``sb3_ext.rules.q_learning`` the
update.
"""

from typing import TypeVar

import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv

from sb3_ext.algorithms import grid_presets
from sb3_ext.algorithms.base import arguments
from sb3_ext.algorithms.discrete import DiscreteAlgorithm
from sb3_ext.algorithms.twins import twin_of
from sb3_ext.policies.discrete import QNetwork
from sb3_ext.policies.heads import Head, ScalarHead
from sb3_ext.registry import register
from sb3_ext.schedules import ScheduleLike
from sb3_ext.utils.checks import Keywords

SelfDQN = TypeVar("SelfDQN", bound="DQN")


@register(
    "ext_dqn", auto={"huber_delta": None}, search={"huber_delta": [None, 1.0, 10.0]}, auto_by_grid=grid_presets.DQN
)
@twin_of(sb3.DQN)
class DQN(DiscreteAlgorithm):
    """DQN (Mnih et al. 2015), with the arguments and defaults of SB3's.

    ``options`` are those of ``DiscreteAlgorithm`` and ``OffPolicy``.

    :param huber_delta: The TD error at which the loss turns from quadratic to linear, which limits the pull of rare
        large errors. ``None`` uses the squared error throughout.
    """

    q_net: QNetwork
    q_net_target: QNetwork

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        learning_rate: ScheduleLike = 1e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 32,
        tau: float = 1.0,
        gamma: ScheduleLike = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: Keywords | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        target_update_interval: int = 10_000,
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        max_grad_norm: float | None = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: Keywords | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        huber_delta: float | None = 1.0,
        **options: object,
    ):
        super().__init__(**arguments(locals()))

    @classmethod
    def _build_with_presets(
        cls: type[SelfDQN], env: GymEnv | None, env_to_inspect: object, overrides: Keywords
    ) -> SelfDQN:
        # Munchausen's target was chosen for DQN's own head and rule. Those of a subclass may not take it.
        if cls.make_head is not DQN.make_head or cls.rule_class is not DQN.rule_class:
            overrides = {"munchausen": False, **overrides}
        return super()._build_with_presets(env, env_to_inspect, overrides)

    def make_head(self) -> Head:
        """Create a head that learns the mean return."""
        return ScalarHead(self._trainer.settings.huber_delta)
