"""Advantage actor-critic: one gradient step on each short rollout. The update is in ``rules/a2c.py``."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback

from sb3_ext.algorithms.base import arguments
from sb3_ext.algorithms.on_policy import OnPolicy, TakesStructuredActions
from sb3_ext.registry import register
from sb3_ext.rules import a2c
from sb3_ext.schedules import ScheduleLike
from sb3_ext.training.update_log import check_converging
from sb3_ext.utils.checks import Keywords

SelfA2C = TypeVar("SelfA2C", bound="A2C")


@register(
    "ext_a2c",
    search={
        "n_steps": [5, 8, 16, 32, 64],
        "gae_lambda": [0.9, 0.95, 1.0],
        "ent_coef": (1e-6, 0.05),
        "vf_coef": (0.1, 1.0),
        "max_grad_norm": (0.3, 5.0),
        "normalize_advantage": [False, True],
    },
)
class A2C(OnPolicy, sb3.A2C, TakesStructuredActions):
    """A2C (Mnih et al. 2016), with the arguments and defaults of SB3's.

    Random actions would bias the policy gradient, so with ``exploration_eps`` each step is weighted by
    ``ratio = pi(a) / ((1 - epsilon) * pi(a) + epsilon / n_actions)``, as in V-trace without clipping:
    ``advantage[t] = ratio[t] * (td_error[t] + gamma * gae_lambda * advantage[t + 1])``. Ratios multiply along a
    rollout, so keep ``n_steps`` short when epsilon is large. ``predict`` never uses epsilon.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or a policy class.
    :param env: The environment, or its id.
    :param learning_rate: The optimiser's step size (schedule).
    :param n_steps: Steps in each environment between two updates.
    :param gamma: The discount factor.
    :param gae_lambda: From one-step advantages at 0 to those of the whole rollout at 1.
    :param ent_coef: The weight of the entropy bonus.
    :param vf_coef: The weight of the value loss.
    :param max_grad_norm: The gradient is shortened to this length; ``None`` leaves it alone.
    :param rms_prop_eps: Added to RMSprop's denominator.
    :param use_rms_prop: Optimise with RMSprop and not Adam, unless ``policy_kwargs`` names an optimiser.
    :param use_sde: Explore with noise that depends on the state (gSDE). For a Box action space.
    :param sde_sample_freq: Steps between two draws of that noise; -1 draws once for each rollout.
    :param rollout_buffer_class: Another buffer than the one that SB3 picks for the observation space.
    :param rollout_buffer_kwargs: Keywords for the buffer's class.
    :param normalize_advantage: Give each batch's advantages a mean of 0 and a standard deviation of 1.
    :param stats_window_size: How many of the latest episodes the logged means cover.
    :param tensorboard_log: A folder for TensorBoard's files; ``None`` writes none.
    :param policy_kwargs: Keywords for the policy class, such as ``net_arch`` or ``optimizer_class``.
    :param verbose: 0 prints nothing, and 1 prints the logs.
    :param seed: Seeds the weights, the exploration, the sampling and the environment.
    :param device: A torch device; ``"auto"`` takes a GPU if there is one.
    :param exploration_eps: Each environment's probability of a uniformly random action: a list, or a number to spread
        them evenly from 0 up to it. A single environment gets the number itself. For a Discrete action space.
    :param exploration_eps_jitter: The standard deviation of Gaussian noise on each epsilon, drawn for each rollout.
    :param options: Those of ``OnPolicy``.
    """

    rule_class = a2c.A2CRule

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: ScheduleLike = 7e-4,
        n_steps: int = 5,
        gamma: float = 0.99,
        gae_lambda: float = 1.0,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        rms_prop_eps: float = 1e-5,
        use_rms_prop: bool = True,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: Keywords | None = None,
        normalize_advantage: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: Keywords | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        exploration_eps: float | Sequence[float] | None = None,
        exploration_eps_jitter: float = 0.0,
        **options: Any,
    ):
        options = arguments(locals())
        self.exploration_eps = options.pop("exploration_eps")
        self.exploration_eps_jitter = options.pop("exploration_eps_jitter")
        super().__init__(**options)

    def _apply_override(self, name: str) -> None:
        super()._apply_override(name)
        # Only the constructor reads these two, to fill in `policy_kwargs`.
        optimizer = self.policy.optimizer
        is_rms_prop = isinstance(optimizer, th.optim.RMSprop | RMSpropTFLike)
        settings = self._trainer.settings
        changes_class = name == "use_rms_prop" and settings.use_rms_prop != is_rms_prop
        changes_eps = name == "rms_prop_eps" and is_rms_prop and settings.rms_prop_eps != optimizer.defaults["eps"]
        if changes_class or changes_eps:
            raise ValueError(
                f"`{name}` cannot change a saved model's optimiser. Pass `policy_kwargs` with `optimizer_class` or "
                "`optimizer_kwargs`."
            )

    def _check_settings(self) -> None:
        super()._check_settings()
        settings = self._trainer.settings
        if settings.exploration_eps is None:
            if settings.exploration_eps_jitter:
                raise ValueError("`exploration_eps_jitter` has no effect without `exploration_eps=`")
        elif settings.use_masking:
            raise ValueError("`exploration_eps` and `use_masking` exclude each other: use one")
        elif not isinstance(self.action_space, spaces.Discrete):
            raise ValueError(f"`exploration_eps` needs a Discrete action space, not {self.action_space}")
        elif not self.num_timesteps:  # A trained model may be loaded with any number of environments, to predict.
            self._epsilon_per_env()

    def _epsilon_per_env(self) -> np.ndarray:
        """Give each environment's epsilon before jitter, or raise if ``exploration_eps`` has the wrong length."""
        exploration_eps = self._trainer.settings.exploration_eps
        assert exploration_eps is not None
        return a2c.epsilon_per_env(exploration_eps, self._n_explorers())

    def _n_explorers(self) -> int:
        """How many environments each need an epsilon."""
        return self.n_envs

    def _draw_epsilons(self) -> np.ndarray | None:
        settings = self._trainer.settings
        if settings.exploration_eps is None:
            return None
        return np.random.normal(self._epsilon_per_env(), settings.exploration_eps_jitter).clip(0, 1)

    def learn(
        self: SelfA2C,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 100,
        tb_log_name: str = "A2C",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfA2C:
        """Train, as in SB3. ``exploration_eps`` applies only here, and never in ``predict``."""
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)

    def train(self) -> None:
        """Take one gradient step on the rollout, whose advantages and returns are corrected for any random actions."""
        trainer = self._trainer
        epsilons = trainer.open_rollout.epsilons
        normalizes = trainer.settings.normalize_advantage
        if epsilons is not None:
            a2c.correct_for_epsilon(self.rollout_buffer, self.policy, epsilons, normalizes)
            normalizes = False  # The correction has done that.
        trainer.prepare_update(self.rollout_buffer)
        self._update_learning_rate(self.policy.optimizer)
        rule = trainer.rule()
        assert isinstance(rule, a2c.A2CRule)
        for batch in trainer.minibatches(self.rollout_buffer, batch_size=None):  # One, which is the whole rollout.
            logged = {name: float(value) for name, value in rule.update(batch, normalizes).items()}
        check_converging(sum(logged.values()), self.num_timesteps)
        self._n_updates += 1
        self._record_update(logged)
