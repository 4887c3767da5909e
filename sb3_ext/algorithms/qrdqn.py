"""QR-DQN and IQN, which learn the distribution of the return by quantile regression.

QR-DQN has an output for each of a fixed set of quantiles. IQN's network takes the quantile's fraction as an input.
``discrete.py`` has their options, and ``sb3_ext.rules.q_learning`` their update.
"""

from typing import Any, ClassVar

import sb3_contrib
import torch as th
from sb3_contrib.qrdqn import policies as sb3_policies
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv

from sb3_ext.algorithms.base import arguments
from sb3_ext.algorithms.discrete import DiscreteAlgorithm
from sb3_ext.algorithms.twins import twin_of
from sb3_ext.policies import discrete as policies
from sb3_ext.policies.heads import Head, ImplicitQuantileHead, QuantileHead
from sb3_ext.registry import register
from sb3_ext.rules.q_learning import QuantileRule
from sb3_ext.schedules import ScheduleLike
from sb3_ext.settings import cleaned
from sb3_ext.utils.checks import Keywords

# Adam's epsilon is this over the batch size, as in the QR-DQN paper and in sb3-contrib.
_ADAM_EPS_TIMES_BATCH_SIZE = 0.01


class _QuantileAlgorithm(DiscreteAlgorithm):
    """The base of QRDQN and IQN.

    The number of quantiles may be given as ``n_quantiles``, or inside ``policy_kwargs`` as in sb3-contrib. This class
    keeps the two in agreement.
    """

    rule_class = QuantileRule
    _head_class: ClassVar[type[QuantileHead]]
    _default_quantiles: ClassVar[int]

    n_quantiles: int | None
    quantile_net: policies.QuantileNetwork
    quantile_net_target: policies.QuantileNetwork

    def make_head(self) -> Head:
        """Create a head that learns quantiles of the return."""
        settings = self._trainer.settings
        return self._head_class(settings.n_quantiles, settings.kappa)

    def _complete_settings(self) -> None:
        self._choose_n_quantiles()
        if "optimizer_class" not in self.policy_kwargs:
            given = self.policy_kwargs.get("optimizer_kwargs") or {}
            self.policy_kwargs["optimizer_class"] = th.optim.Adam
            self.policy_kwargs["optimizer_kwargs"] = {"eps": _ADAM_EPS_TIMES_BATCH_SIZE / self.batch_size, **given}
        super()._complete_settings()

    def _choose_n_quantiles(self) -> None:
        """Take the number of quantiles from the argument, from ``policy_kwargs``, or from the class's default."""
        in_policy_kwargs = cleaned("n_quantiles", self.policy_kwargs.get("n_quantiles"))
        if in_policy_kwargs is not None and self.n_quantiles is not None and in_policy_kwargs != self.n_quantiles:
            raise ValueError(
                f"`n_quantiles={self.n_quantiles}` conflicts with the {in_policy_kwargs} in `policy_kwargs`. "
                "Give it in one place."
            )
        self.n_quantiles = self.n_quantiles or in_policy_kwargs or self._default_quantiles
        # As in sb3-contrib, a policy is not told that library's default, since the user's class may have its own.
        if in_policy_kwargs is not None or self.n_quantiles != QRDQN._default_quantiles:
            self.policy_kwargs["n_quantiles"] = self.n_quantiles
        self._trainer.settings.n_quantiles = self.n_quantiles  # The head is made before the settings are read again.

    def _build_policy(self) -> None:
        super()._build_policy()
        if self.policy.n_quantiles != self.n_quantiles:  # The user's policy class has chosen its own number.
            self.n_quantiles = self.policy.n_quantiles
            self._trainer.settings.n_quantiles = self.n_quantiles
            self._replace_head()


@register("ext_qrdqn", auto={"n_quantiles": 10}, search={"n_quantiles": [10, 25, 50, 100], "kappa": [0.0, 1.0]})
@twin_of(sb3_contrib.QRDQN)
class QRDQN(_QuantileAlgorithm):
    """QR-DQN (Dabney et al. 2018), with the arguments and defaults of sb3-contrib's.

    ``options`` are those of ``DiscreteAlgorithm`` and ``OffPolicy``.

    :param n_quantiles: How many quantiles each action has; 200 unless ``policy_kwargs`` gives it.
    :param kappa: The error at which the quantile Huber loss turns from quadratic to linear; 0 is plain quantile
        regression.
    :param cvar_alpha: Lower it to avoid risk. Actions are chosen by the mean of this worst share of their returns, such
        as the worst quarter for 0.25. With 1 that is the plain mean.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": policies.QRDQNPolicy,
        "CnnPolicy": policies.QRDQNCnnPolicy,
        "MultiInputPolicy": policies.QRDQNMultiInputPolicy,
    }
    _sb3_policies: ClassVar[dict[type, str]] = {getattr(sb3_policies, name): name for name in policy_aliases}
    _head_class = QuantileHead
    _default_quantiles = 200

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        learning_rate: ScheduleLike = 5e-5,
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
        exploration_fraction: float = 0.005,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.01,
        max_grad_norm: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: Keywords | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        n_quantiles: int | None = None,
        kappa: float = 1.0,
        cvar_alpha: float = 1.0,
        **options: object,
    ):
        super().__init__(**arguments(locals()))


@register("iqn", auto={"n_quantiles": 8}, search={"n_quantiles": [8, 16, 32], "kappa": [0.0, 1.0]})
class IQN(_QuantileAlgorithm):
    """Implicit quantile networks (Dabney et al. 2018): learns the return at any fraction of its distribution.

    A fraction, such as 0.5 for the median, is embedded with cosines and multiplied into the features before the last
    hidden layer. An update divides [0, 1] into ``n_quantiles`` equal parts, and draws one fraction from each. It uses
    those for the whole batch, whereas the paper draws anew for each sample.

    ``args`` and ``options`` are those of ``DiscreteAlgorithm`` and ``OffPolicy``.

    :param n_quantiles: How many fractions an update draws, and the size of the fixed grid that actions are chosen
        on; 16 unless ``policy_kwargs`` gives it.
    :param kappa: The error at which the quantile Huber loss turns from quadratic to linear; 0 is plain quantile
        regression.
    :param cvar_alpha: Lower it to avoid risk. Actions are chosen by the mean of this worst share of their returns, such
        as the worst quarter for 0.25. With 1 that is the plain mean.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": policies.IQNPolicy,
        "CnnPolicy": policies.IQNCnnPolicy,
        "MultiInputPolicy": policies.IQNMultiInputPolicy,
    }
    _sb3_policies: ClassVar[dict[type, str]] = {}  # None of SB3's policies takes a fraction.
    _head_class = ImplicitQuantileHead
    _default_quantiles = 16

    def __init__(
        self,
        *args: Any,
        n_quantiles: int | None = None,
        kappa: float = 1.0,
        cvar_alpha: float = 1.0,
        auto_scale: bool | None = None,
        **options: object,
    ):
        super().__init__(*args, **arguments(locals()))
