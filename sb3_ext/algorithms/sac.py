"""SAC, whose stochastic actor is rewarded for entropy, and TQC, which is SAC with critics that learn quantiles.

This file has their defaults and options, and SB3's attributes for the temperature, which lives in the policy.
``sb3_ext.rules.sac`` has the updates.
"""

from typing import ClassVar

import sb3_contrib
import stable_baselines3 as sb3
import torch as th
from sb3_contrib.tqc import policies as sb3_tqc_policies
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.sac import policies as sb3_sac_policies

from sb3_ext.algorithms.base import arguments
from sb3_ext.algorithms.critics import WithCritics
from sb3_ext.algorithms.parallel_training import adapting_parallel_callbacks
from sb3_ext.algorithms.twins import twin_of
from sb3_ext.policies import soft as policies
from sb3_ext.policies.continuous import Critic
from sb3_ext.policies.heads import Head, QuantileHead
from sb3_ext.policies.return_scale import V_MAX, V_MIN
from sb3_ext.registry import register
from sb3_ext.rules.sac import SACRule, TQCRule
from sb3_ext.schedules import ScheduleLike
from sb3_ext.settings import MAX_ATOMS, cleaned
from sb3_ext.training.sac import SACTrainer, set_temperature
from sb3_ext.training.views import views
from sb3_ext.utils.checks import Keywords, checked, integer

# The number of quantiles for each of TQC's critics, as in sb3-contrib's policy.
_DEFAULT_QUANTILES = 25


@register(
    "ext_sac",
    # A small version of XQC (Palenicek et al. 2025): categorical critics with batch normalisation, and a delayed actor.
    auto={
        "learning_rate": "linear(start=2e-3, end=5e-5)",
        "learning_starts": 3000,
        "gamma": 0.99,
        "n_steps": 1,  # With 2, HalfCheetah levels off early.
        "tau": 0.03,
        "recency": 5.0,
        "n_atoms": 51,
        "layer_norm": False,
        "batch_norm": True,
        "policy_kwargs": {"net_arch": [128, 128]},
        "policy_delay": 3,
        "target_entropy": "auto_0.5",
        "action_noise_std": None,
        # Not `noise_repeat`: the actor's noise is widest in unfamiliar states, so a held draw can derail a plant.
        "warm_up_repeat": 32,
    },
    search={
        # Not searched: these clash with the settings above, or add noise that a stochastic actor does not need.
        "huber_delta": None,
        "layer_norm": None,
        "noise": None,
        "noise_scale": None,
        "prioritized": None,
        "priority_alpha": None,
        "recency": [0.0, 1.0, 5.0],
        "policy_delay": [1, 2, 3],
        "target_entropy": ["auto_0.25", "auto_0.5", "auto"],
    },
)
@views(log_ent_coef="policy.log_ent_coef", ent_coef_optimizer="policy.ent_coef_optimizer")
@twin_of(sb3.SAC)
class SAC(WithCritics):
    """SAC (Haarnoja et al. 2018), with the arguments and defaults of SB3's.

    ``options`` are those of ``OffPolicy``. Values include the entropy bonus. An n-step return includes only the bonus
    of its last step.

    :param action_noise: SB3's Gaussian or Ornstein-Uhlenbeck noise, which is added to the policy's own.
    :param ent_coef: The temperature, which weighs entropy against reward. ``"auto"`` learns it starting from 1, and
        ``"auto_0.1"`` starting from 0.1. With ``auto_scale`` it applies to the scaled reward, and ``"auto"`` starts
        from 0.01.
    :param target_update_interval: The number of gradient steps between two updates of the target networks.
    :param target_entropy: The policy's entropy that a learnt temperature aims at. ``"auto"`` is -1 for each entry of
        the action, and ``"auto_0.5"`` is -0.5 for each.
    :param use_sde: Explore with noise that depends on the state (gSDE, Raffin et al. 2021).
    :param sde_sample_freq: The number of steps between two draws of that noise. It is also drawn as a rollout starts.
    :param use_sde_at_warmup: Explore with gSDE in the warm-up too, in place of uniformly random actions.
    :param batch_norm: Use the critics of XQC (Palenicek et al. 2025). They apply batch normalisation to their inputs
        and hidden layers, and keep those layers' weights at unit length. A batch and its next steps pass through them
        together. The actor gets layer normalisation.
    :param noise_repeat: Keep each draw of the policy's noise for up to this many steps, so that exploration pushes one
        way for a while. The probability of ``k`` steps is in proportion to ``1 / k^2``. Try it if the reward is never
        found. A large draw that is kept can drive a plant far from its set point, even late in training.
    :param warm_up_repeat: In the warm-up, one dimension of the action at a time holds its random value for up to this
        many steps, so that the warm-up gets far from the first state. 1 turns this off, and the default is
        ``noise_repeat``. With ``use_sde_at_warmup`` there are no random actions, so it has no effect.
    :param policy_delay: The number of critic updates for each update of the actor and the temperature.
    :param twin_objective: What the actor maximises: the ``"min"`` of the critics, their ``"mean"``, or the ``"first"``.
    :param critic_learning_rate: A separate step size for the critics (schedule); by default ``learning_rate``.
    :param actor_learning_starts: Until this environment step, only the critics learn.
    :param action_noise_std: The standard deviation of Gaussian noise on actions that are scaled to [-1, 1] (schedule).
        It is added to the policy's own noise.
    :param huber_delta: The TD error at which the loss turns from quadratic to linear, which limits the pull of rare
        large errors. ``None`` uses the squared error throughout.
    :param n_atoms: Makes the critics categorical, as in C51: they learn the probabilities of this many evenly spaced
        returns, their support.
    :param v_min: The lowest return in that support. Leave it out with ``auto_scale``, which chooses the support.
    :param v_max: The highest return in that support.
    :param cvar_alpha: Lower it to avoid risk, with critics that learn a distribution. The actor maximises the mean of
        this worst share of the returns, such as the worst quarter for 0.25. With 1 that is the plain mean.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": policies.SACPolicy,
        "CnnPolicy": policies.SACCnnPolicy,
        "MultiInputPolicy": policies.SACMultiInputPolicy,
    }
    _sb3_policies: ClassVar[dict[type, str]] = {getattr(sb3_sac_policies, name): name for name in policy_aliases}
    _trainer_class = SACTrainer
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
        warm_up_repeat: int | None = None,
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
        if cleaned("n_atoms", n_atoms):  # A categorical critic needs a support, which `auto_scale` finds.
            options.setdefault("auto_scale", None)
        super().__init__(**arguments(locals()))

    @property
    def ent_coef_tensor(self) -> th.Tensor | None:
        """SB3's attribute for a temperature that is not learnt. Assigning it sets ``ent_coef``."""
        return self.policy.ent_coef_tensor

    @ent_coef_tensor.setter
    def ent_coef_tensor(self, value: th.Tensor) -> None:
        self.ent_coef = float(value)

    # ---- Settings

    def _complete_settings(self) -> None:
        settings = self._trainer.settings
        if settings.batch_norm and self.layer_norm is None:  # Or `param_noise` would turn on both kinds.
            self.layer_norm = False
        super()._complete_settings()
        self.policy_kwargs["use_sde"] = settings.use_sde
        self.target_entropy = self._target_entropy_as_number()

    def _target_entropy_as_number(self) -> float:
        """Work out ``target_entropy``, which may be given as ``"auto"`` or as, say, ``"auto_0.5"``."""
        target_entropy = self._trainer.settings.target_entropy
        if not isinstance(target_entropy, str):
            return target_entropy
        _, _, factor = target_entropy.partition("_")
        return -float(factor or 1) * get_action_dim(self._trainer.actions.space)

    def _check_settings(self) -> None:
        super()._check_settings()
        settings = self._trainer.settings
        if not isinstance(settings.ent_coef, str) and settings.ent_coef < 0:
            raise ValueError(f"`ent_coef` must not be negative, not {settings.ent_coef}")
        if settings.batch_norm and settings.layer_norm:
            raise ValueError("`batch_norm` and `layer_norm` exclude each other: use one")
        if settings.batch_norm and settings.batch_size < 2:
            raise ValueError("`batch_norm` needs a `batch_size` of at least 2")
        if settings.use_sde and settings.noise_repeat > 1:
            raise ValueError("`use_sde` and `noise_repeat` exclude each other: use one")
        if settings.use_sde and settings.param_noise:
            raise ValueError("`use_sde` and `param_noise` exclude each other: use one")
        if settings.use_sde and settings.explorer is not None:
            raise ValueError("`use_sde` and `explorer` exclude each other: use one")

    def _apply_setting(self, name: str) -> None:
        super()._apply_setting(name)
        if name == "ent_coef":
            initial_learning_rate = self.lr_schedule(1)
            set_temperature(self._trainer.plain_policy(), self.ent_coef, bool(self.auto_scale), initial_learning_rate)
        elif name == "target_entropy":
            self.target_entropy = self._target_entropy_as_number()

    # ---- The networks

    def _policy_options(self) -> Keywords:
        return {**super()._policy_options(), "batch_norm": self._trainer.settings.batch_norm}

    def _build_policy(self) -> None:
        super()._build_policy()
        self._apply_setting("ent_coef")  # This gives the policy its temperature.

    @classmethod
    def _batch_norm_aliases(cls) -> dict[str, str]:
        """List only the critic. The actor has no target network, so the next two methods add its alias."""
        return {"critic": "batch_norm_stats"}

    @classmethod
    def _aliases(cls) -> list[str]:
        return ["actor", *super()._aliases()]

    def _create_aliases(self) -> None:
        super()._create_aliases()
        vars(self)["actor"] = self.policy.actor

    # ---- Files and callbacks

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "log_ent_coef", "ent_coef_optimizer"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        """Add the temperature and its optimiser, if the temperature is learnt."""
        state_dicts, variables = super()._get_torch_save_params()
        if self.log_ent_coef is None:
            return state_dicts, variables
        return [*state_dicts, "ent_coef_optimizer"], [*variables, "log_ent_coef"]

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        """Initialise the callbacks as SB3 does, with support for the zoo's ``ParallelTrainCallback``."""
        with adapting_parallel_callbacks(self, callback):
            return super()._init_callback(callback, progress_bar)


@register("ext_tqc", auto={"n_atoms": None}, search={"top_quantiles_to_drop_per_net": [0, 1, 2, 5]})
@twin_of(sb3_contrib.TQC)
class TQC(SAC):
    """TQC (Kuznetsov et al. 2020), with the arguments and defaults of sb3-contrib's.

    It is ``SAC`` with critics that learn quantiles, 25 each unless ``policy_kwargs`` has ``n_quantiles``. ``options``
    are those of ``SAC`` and ``OffPolicy``, apart from ``n_atoms`` and ``huber_delta``.

    :param top_quantiles_to_drop_per_net: Counters overestimation. A target pools the quantiles of all critics, and
        leaves out the highest: this number times the number of critics.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": policies.TQCPolicy,
        "CnnPolicy": policies.TQCCnnPolicy,
        "MultiInputPolicy": policies.TQCMultiInputPolicy,
    }
    _sb3_policies: ClassVar[dict[type, str]] = {getattr(sb3_tqc_policies, name): name for name in policy_aliases}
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
        n_quantiles = self._head().n_outputs
        if settings.top_quantiles_to_drop_per_net >= n_quantiles:
            raise ValueError(f"`top_quantiles_to_drop_per_net` must be below the {n_quantiles} quantiles of a critic")

    def _head(self) -> Head:
        n_quantiles = self.policy_kwargs.get("n_quantiles", _DEFAULT_QUANTILES)
        # Once the critic is built, its number counts, since the user's policy class may have its own default.
        policy = getattr(self, "policy", None)
        critic = getattr(policy, "critic", None)
        n_quantiles = getattr(critic, "n_quantiles", n_quantiles)
        return QuantileHead(checked("n_quantiles", n_quantiles, integer(1, MAX_ATOMS)))

    def _build_policy(self) -> None:
        super()._build_policy()
        self._replace_head()  # Only now is the critic's number of quantiles certain.
