"""Soft actor-critic, and truncated quantile critics on top of it."""

from typing import ClassVar

import sb3_contrib
import stable_baselines3 as sb3
import torch as th
from sb3_contrib.tqc import policies as stock_tqc
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.sac import policies as stock_sac

from sb3_ext.algorithms.base import arguments
from sb3_ext.algorithms.critics import WithCritics
from sb3_ext.algorithms.parallel_training import adapting_parallel_callbacks
from sb3_ext.algorithms.twins import twin_of
from sb3_ext.policies import soft as policies
from sb3_ext.policies.continuous import Critic
from sb3_ext.policies.heads import Head, QuantileHead
from sb3_ext.policies.scale import V_MAX, V_MIN
from sb3_ext.registry import register
from sb3_ext.rules.sac import SACRule, TQCRule
from sb3_ext.schedules import ScheduleLike
from sb3_ext.settings import MAX_ATOMS, cleaned
from sb3_ext.training.sac import SoftTrainer, set_temperature
from sb3_ext.training.views import views
from sb3_ext.utils.checks import Keywords, checked, integer

_DEFAULT_QUANTILES = 25  # Of sb3-contrib's policy.


@register(
    "ext_sac",
    auto={
        "learning_rate": "linear(start=2e-3, end=5e-5)",
        "learning_starts": 3000,
        "gamma": 0.99,
        "n_steps": 1,  # With 2, HalfCheetah levels off early.
        "tau": 0.03,
        "recency": 1.0,
        "n_atoms": 51,
        "layer_norm": False,
        "batch_norm": True,
        "policy_kwargs": {"net_arch": [128, 128]},
        "policy_delay": 3,
        "target_entropy": "auto_0.5",
        "action_noise_std": None,
        "noise_repeat": 32,
    },
    search={
        **dict.fromkeys(["huber_delta", "layer_norm", "noise", "noise_scale", "prioritized", "priority_alpha"]),
        "recency": [0.0, 1.0, 3.0],
        "policy_delay": [1, 2, 3],
        "target_entropy": ["auto_0.25", "auto_0.5", "auto"],
    },
)
@views(log_ent_coef="policy.log_ent_coef", ent_coef_optimizer="policy.ent_coef_optimizer")
@twin_of(sb3.SAC)
class SAC(WithCritics):
    """SAC (Haarnoja et al. 2018), with the arguments and defaults of SB3's.

    ``options`` are those of ``OffPolicy``. Values include the bonus for entropy; an n-step return has that of its
    last step.

    :param action_noise: SB3's Gaussian or Ornstein-Uhlenbeck noise, on top of the policy's own.
    :param ent_coef: The temperature, which weighs entropy against reward. ``"auto"`` learns it from 1, and
        ``"auto_0.1"`` from 0.1. With ``auto_scale`` the reward is the scaled one, and ``"auto"`` starts at 0.01.
    :param target_update_interval: Gradient steps between two updates of the target networks.
    :param target_entropy: What a learnt temperature aims at. ``"auto"`` is -1 for each entry of the action, and
        ``"auto_0.5"`` is -0.5.
    :param use_sde: Explore with noise that depends on the state (gSDE, Raffin et al. 2021).
    :param sde_sample_freq: Steps between two draws of that noise; it is also drawn as each rollout starts.
    :param use_sde_at_warmup: Use it in the warm-up too, in place of random actions.
    :param batch_norm: The critics of XQC (Palenicek et al. 2025): batch normalisation of the inputs and the hidden
        layers, whose weights stay at unit length. They see a batch and its next steps together. The actor gets layer
        normalisation.
    :param noise_repeat: The most steps for which a draw of the policy's noise is held; the chance of ``k`` steps goes
        as ``1 / k^2``. The warm-up holds one entry of its random actions at a time, for any such ``k`` alike.
    :param policy_delay: Updates of the critics for each one of the actor and the temperature.
    :param twin_objective: The actor climbs the ``"min"`` of the critics, their ``"mean"``, or the ``"first"``.
    :param critic_learning_rate: The critic's own step size (schedule); by default ``learning_rate``.
    :param actor_learning_starts: Until this environment step only the critic learns.
    :param action_noise_std: Gaussian action noise in [-1, 1] units (schedule), on top of the policy's own.
    :param huber_delta: The TD error at which the loss turns from quadratic to linear; ``None`` is the squared error.
    :param n_atoms: Makes the critics categorical, with this many returns in their support.
    :param v_min: The lowest of them. ``auto_scale`` chooses the support by itself.
    :param v_max: The highest of them.
    :param cvar_alpha: The actor climbs the mean of this worst share of the returns; 1 is the plain mean.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": policies.SACPolicy,
        "CnnPolicy": policies.SACCnnPolicy,
        "MultiInputPolicy": policies.SACMultiInputPolicy,
    }
    _stock_policies: ClassVar[dict[type, str]] = {getattr(stock_sac, name): name for name in policy_aliases}
    _trainer_class = SoftTrainer
    rule_class: ClassVar[type[SACRule]] = SACRule

    actor: policies.SoftActor
    critic: Critic
    critic_target: Critic
    ent_coef: float | str
    target_entropy: float | str
    log_ent_coef: th.Tensor | None
    ent_coef_optimizer: th.optim.Adam | None

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        learning_rate: ScheduleLike = 3e-4,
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
        ent_coef: str | float = "auto",
        target_update_interval: int = 1,
        target_entropy: str | float = "auto",
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        use_sde_at_warmup: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: Keywords | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        batch_norm: bool = False,
        noise_repeat: int = 1,
        policy_delay: int = 1,
        twin_objective: str = "min",
        critic_learning_rate: ScheduleLike | None = None,
        actor_learning_starts: int = 0,
        action_noise_std: ScheduleLike | None = None,
        huber_delta: float | None = None,
        n_atoms: int | None = None,
        v_min: float = V_MIN,
        v_max: float = V_MAX,
        cvar_alpha: float = 1.0,
        **options: object,
    ):
        if cleaned("n_atoms", n_atoms):
            options.setdefault("auto_scale", None)
        super().__init__(**arguments(locals()))

    @property
    def ent_coef_tensor(self) -> th.Tensor | None:
        """A fixed temperature. Assigning it sets ``ent_coef``."""
        return self.policy.ent_coef_tensor

    @ent_coef_tensor.setter
    def ent_coef_tensor(self, value: th.Tensor) -> None:
        self.ent_coef = float(value)

    def _complete_settings(self) -> None:
        settings = self._trainer.settings
        if settings.batch_norm and self.layer_norm is None:
            self.layer_norm = False
        super()._complete_settings()
        self.policy_kwargs["use_sde"] = settings.use_sde
        self.target_entropy = self._entropy_wanted()

    def _entropy_wanted(self) -> float:
        if isinstance(wanted := self._trainer.settings.target_entropy, str):
            return -float(wanted.partition("_")[2] or 1) * get_action_dim(self.action_space)
        return wanted

    def _check_settings(self) -> None:
        super()._check_settings()
        settings = self._trainer.settings
        if not isinstance(settings.ent_coef, str) and settings.ent_coef < 0:
            raise ValueError(f"`ent_coef` must not be negative, not {settings.ent_coef}")
        if settings.batch_norm and settings.layer_norm:
            raise ValueError("`batch_norm` and `layer_norm` exclude each other: use one")
        if settings.batch_norm and settings.batch_size < 2:
            raise ValueError("`batch_norm` needs a `batch_size` of at least 2")
        explores_otherwise = {"noise_repeat": settings.noise_repeat > 1, "param_noise": settings.param_noise}
        for name, is_on in {**explores_otherwise, "explorer": settings.explorer is not None}.items():
            if settings.use_sde and is_on:
                raise ValueError(f"`use_sde` and `{name}` exclude each other: use one")

    def _apply_setting(self, name: str) -> None:
        super()._apply_setting(name)
        if name == "ent_coef":
            set_temperature(self._trainer.plain_policy(), self.ent_coef, bool(self.auto_scale), self.lr_schedule(1))
        elif name == "target_entropy":
            self.target_entropy = self._entropy_wanted()

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        with adapting_parallel_callbacks(self, callback):
            return super()._init_callback(callback, progress_bar)

    def _policy_options(self) -> Keywords:
        return {**super()._policy_options(), "batch_norm": self._trainer.settings.batch_norm}

    def _build_policy(self) -> None:
        super()._build_policy()
        self._apply_setting("ent_coef")

    @classmethod
    def _statistics_names(cls) -> dict[str, str]:
        return {"critic": "batch_norm_stats"}

    @classmethod
    def _aliases(cls) -> list[str]:
        return ["actor", *super()._aliases()]

    def _create_aliases(self) -> None:
        super()._create_aliases()
        vars(self)["actor"] = self.policy.actor

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "log_ent_coef", "ent_coef_optimizer"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, variables = super()._get_torch_save_params()
        if self.log_ent_coef is None:
            return state_dicts, variables
        return [*state_dicts, "ent_coef_optimizer"], [*variables, "log_ent_coef"]


@register("ext_tqc", auto={"n_atoms": None}, search={"top_quantiles_to_drop_per_net": [0, 1, 2, 5]})
@twin_of(sb3_contrib.TQC)
class TQC(SAC):
    """TQC (Kuznetsov et al. 2020), with the arguments and defaults of sb3-contrib's.

    It is ``SAC`` with critics that learn quantiles, 25 each unless ``policy_kwargs`` has ``n_quantiles``. ``options``
    are those of ``SAC`` and ``OffPolicy``, apart from ``n_atoms`` and ``huber_delta``.

    :param top_quantiles_to_drop_per_net: A target leaves out the highest of all critics' quantiles: this many for
        each critic.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": policies.TQCPolicy,
        "CnnPolicy": policies.TQCCnnPolicy,
        "MultiInputPolicy": policies.TQCMultiInputPolicy,
    }
    _stock_policies: ClassVar[dict[type, str]] = {getattr(stock_tqc, name): name for name in policy_aliases}
    rule_class = TQCRule

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        learning_rate: ScheduleLike = 3e-4,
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
        ent_coef: str | float = "auto",
        target_update_interval: int = 1,
        target_entropy: str | float = "auto",
        top_quantiles_to_drop_per_net: int = 2,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        use_sde_at_warmup: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: Keywords | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        twin_objective: str = "mean",
        **options: object,
    ):
        super().__init__(**arguments(locals()))

    def _check_settings(self) -> None:
        super()._check_settings()
        settings = self._trainer.settings
        if (settings.n_atoms, settings.v_min, settings.v_max) != (None, V_MIN, V_MAX):
            raise ValueError("TQC's critics learn quantiles. `n_atoms`, `v_min` and `v_max` are for SAC.")
        if settings.top_quantiles_to_drop_per_net >= (count := self._head().n_outputs):
            raise ValueError(f"`top_quantiles_to_drop_per_net` must be below the {count} quantiles of a critic")

    def _head(self) -> Head:
        critic = getattr(getattr(self, "policy", None), "critic", None)  # A policy of the user's has its own default.
        count = getattr(critic, "n_quantiles", self.policy_kwargs.get("n_quantiles", _DEFAULT_QUANTILES))
        return QuantileHead(checked("n_quantiles", count, integer(1, MAX_ATOMS)))

    def _build_policy(self) -> None:
        super()._build_policy()
        self._replace_head()
