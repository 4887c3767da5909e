"""Proximal policy optimisation: several epochs of minibatches on each rollout. The update is in ``rules/ppo.py``."""

from typing import Any, ClassVar, TypeVar

import numpy as np
import sb3_contrib
import stable_baselines3 as sb3
import torch as th
from gymnasium.vector import VectorEnv
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.algorithms import grid_presets
from sb3_ext.algorithms.base import arguments
from sb3_ext.algorithms.on_policy import OnPolicy, TakesStructuredActions
from sb3_ext.algorithms.twins import twin_of
from sb3_ext.envs.vec_envs import make_if_id
from sb3_ext.policies import actor_critic as policies
from sb3_ext.registry import register
from sb3_ext.rules.ppo import PPORule
from sb3_ext.schedules import ScheduleLike, schedule_value
from sb3_ext.settings import cleaned
from sb3_ext.training.update_log import check_converging
from sb3_ext.utils.checks import Keywords

SelfPPO = TypeVar("SelfPPO", bound="PPO")
SelfMaskablePPO = TypeVar("SelfMaskablePPO", bound="MaskablePPO")
_CLIP_RANGES = ("clip_range", "clip_range_vf")


@register(
    "ext_ppo",
    auto={
        # Twice SB3's batch takes half the time, and a learning rate that starts higher and falls makes up for it.
        "learning_rate": "linear(start=1e-3, end=2e-5)",
        "n_steps": 2048,
        "batch_size": 128,
        # A longer horizon than SB3's, and advantages that rely more on the critic and so have less noise.
        "gamma": 0.995,
        "gae_lambda": 0.85,
    },
    auto_by_grid=grid_presets.PPO,
    search={
        "n_steps": [128, 256, 512, 1024, 2048],
        "batch_size": [32, 64, 128, 256],
        "n_epochs": [5, 10, 20],
        "gae_lambda": [0.8, 0.9, 0.95, 0.98],
        "clip_range": [0.1, 0.2, 0.3],
        "ent_coef": (1e-6, 0.05),
    },
)
class PPO(OnPolicy, sb3.PPO, TakesStructuredActions):
    """PPO (Schulman et al. 2017), with the arguments and defaults of SB3's.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or a policy class.
    :param env: The environment or its id, a ``VecEnv``, or a Gymnasium ``VectorEnv``.
    :param learning_rate: The optimiser's step size (schedule).
    :param n_steps: The length of a rollout: steps in each environment between two updates.
    :param batch_size: Steps in each gradient step. It should divide ``n_steps`` times the number of environments.
    :param n_epochs: How often an update goes through its rollout.
    :param gamma: The discount factor.
    :param gae_lambda: From one-step advantages at 0 to those of the whole rollout at 1.
    :param clip_range: How far an update may profit from changing an action's probability, as a share (schedule).
        Lower it if the return collapses now and then.
    :param clip_range_vf: How far an update may move a value, in the units of the reward (schedule). ``None`` sets no
        limit.
    :param normalize_advantage: Give each minibatch's advantages a mean of 0 and a standard deviation of 1.
    :param ent_coef: The weight of the entropy bonus. Raise it if the policy stops exploring too early.
    :param vf_coef: The weight of the value loss.
    :param max_grad_norm: The gradient is shortened to this length; ``None`` leaves it alone.
    :param use_sde: Explore with noise that depends on the state (gSDE). For a Box action space.
    :param sde_sample_freq: Steps between two draws of that noise; -1 draws once for each rollout.
    :param rollout_buffer_class: Another buffer than the one that SB3 picks for the observation space.
    :param rollout_buffer_kwargs: Keywords for the buffer's class.
    :param target_kl: An update stops once the policy's KL divergence from the one that collected the rollout is 1.5
        times this. ``None`` sets no limit.
    :param stats_window_size: How many of the latest episodes the logged means cover.
    :param tensorboard_log: A folder for TensorBoard's files; ``None`` writes none.
    :param policy_kwargs: Keywords for the policy class, such as ``net_arch`` or ``optimizer_class``.
    :param verbose: 0 prints nothing, and 1 prints the logs.
    :param seed: Seeds the weights, the exploration, the sampling and the environment.
    :param device: A torch device; ``"auto"`` takes a GPU if there is one.
    :param options: Those of ``OnPolicy``.
    """

    rule_class = PPORule

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: ScheduleLike = 3e-4,
        n_steps: int = 2048,
        batch_size: int = 64,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: ScheduleLike = 0.2,
        clip_range_vf: ScheduleLike | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: Keywords | None = None,
        target_kl: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: Keywords | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        **options: object,
    ):
        super().__init__(**arguments(locals()))

    @classmethod
    def auto(cls: type[SelfPPO], env: GymEnv | str, **overrides: Any) -> SelfPPO:
        """Build a model with one setting for all tasks, whatever units their observations, actions and rewards have.

        It turns ``auto_scale`` on, and chooses the policy from the observation space. It uses action masks if the
        environment has ``action_masks()``, or its observation has an ``action_mask``. A rollout has 2,048 steps in
        all, however many environments share them.

        :param env: The environment, or its id.
        :param overrides: Any of the constructor's arguments. ``policy_kwargs`` are added to those chosen here.
        """
        env = cls._wrap_env(env) if isinstance(env, VectorEnv) else make_if_id(env)
        return cls._build_with_presets(env, env, overrides)

    def _complete_settings(self) -> None:
        super()._complete_settings()
        for name in _CLIP_RANGES:
            self._apply_setting(name)

    def _apply_setting(self, name: str) -> None:
        super()._apply_setting(name)
        if name in _CLIP_RANGES and isinstance(getattr(self, name), float):
            setattr(self, name, FloatSchedule(getattr(self, name)))  # As in SB3, programs may call it.

    def _check_settings(self) -> None:
        super()._check_settings()
        settings = self._trainer.settings
        if settings.normalize_advantage and settings.batch_size == 1:
            raise ValueError("`normalize_advantage` needs a `batch_size` of at least 2")
        if settings.clip_range_vf is not None and schedule_value(settings.clip_range_vf, 1.0) == 0:
            raise ValueError("`clip_range_vf=0` would keep the critic from learning. Pass `None` for no clipping.")

    def learn(
        self: SelfPPO,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "PPO",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfPPO:
        """Train, as in SB3."""
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)

    def train(self) -> None:
        """Go through the rollout ``n_epochs`` times, with a gradient step for each minibatch."""
        trainer = self._trainer
        rule = trainer.rule()
        assert isinstance(rule, PPORule)
        trainer.prepare_update(self.rollout_buffer)
        self._update_learning_rate(self.policy.optimizer)
        clip_ranges = self._current_clip_ranges()
        clip_range = np.full(1, clip_ranges["clip_range"], np.float32)
        value_clip_range = None
        if "clip_range_vf" in clip_ranges:
            value_clip_range = np.full(1, clip_ranges["clip_range_vf"] / trainer.rollout_scaling.unit(), np.float32)

        reports: list[dict[str, float]] = []
        for epoch in range(trainer.settings.n_epochs):
            epoch_start = len(reports)
            for batch in trainer.minibatches(self.rollout_buffer, trainer.settings.batch_size):
                reports.append(rule.update(batch, clip_range, value_clip_range))
                if rule.has_moved_too_far(reports[-1]):
                    break
            self._n_updates += 1
            if rule.has_moved_too_far(reports[-1]):
                if self.verbose >= 1:
                    print(f"Early stopping at step {epoch} due to reaching max kl: {reports[-1]['approx_kl']:.2f}")
                break

        logged = _means(reports)
        check_converging(logged["loss"], self.num_timesteps)
        # As in SB3, these two are not means over the whole update.
        logged["approx_kl"] = _means(reports[epoch_start:])["approx_kl"]
        logged["loss"] = float(reports[-1]["loss"])
        self._record_update(logged | clip_ranges)

    def _current_clip_ranges(self) -> dict[str, float]:
        """Read the schedules of ``clip_range`` and, if it is set, ``clip_range_vf``."""
        schedules = {name: getattr(self, name) for name in _CLIP_RANGES if getattr(self, name) is not None}
        return {name: schedule(self._current_progress_remaining) for name, schedule in schedules.items()}


def _means(reports: list[dict[str, float]]) -> dict[str, float]:
    """Average the minibatches' reports name by name. Off the CPU they hold tensors, which are then read only once."""
    return {name: float(sum(report[name] for report in reports)) / len(reports) for name in reports[0]}


@twin_of(sb3_contrib.MaskablePPO)
@register()
class MaskablePPO(PPO):
    """``PPO`` with ``use_masking=True``, and with the arguments and defaults of sb3-contrib's class.

    :param batch_size: Steps in each gradient step; ``None`` takes the whole rollout.
    :param options: Those of ``OnPolicy``.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = dict(policies.MASKABLE_POLICIES)

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str,
        learning_rate: ScheduleLike = 3e-4,
        n_steps: int = 2048,
        batch_size: int | None = 64,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: ScheduleLike = 0.2,
        clip_range_vf: ScheduleLike | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: Keywords | None = None,
        target_kl: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: Keywords | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        **options: object,
    ):
        if batch_size is None:
            batch_size = cleaned("n_steps", n_steps) * getattr(env, "num_envs", 1)
        options.setdefault("use_masking", True)
        super().__init__(**arguments(locals()))

    def learn(  # type: ignore[override]
        self: SelfMaskablePPO,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "MaskablePPO",
        reset_num_timesteps: bool = True,
        use_masking: bool = True,
        progress_bar: bool = False,
    ) -> SelfMaskablePPO:
        """Train, as in sb3-contrib.

        :param use_masking: ``False`` allows every action. The model keeps this as its ``use_masking``.
        """
        self.use_masking = use_masking
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        use_masking: bool | None = None,
    ) -> bool:
        """Fill the buffer, as in sb3-contrib.

        :param use_masking: A new value for the model's ``use_masking``.
        """
        if use_masking is not None:
            self.use_masking = use_masking
        return super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps)
