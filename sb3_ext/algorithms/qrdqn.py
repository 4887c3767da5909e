"""Distributional Q-learning by quantile regression: at fixed fractions, and at drawn ones."""

from typing import Any, ClassVar

import sb3_contrib
import torch as th
from sb3_contrib.qrdqn import policies as stock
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


class _QuantileAlgorithm(DiscreteAlgorithm):
    rule_class = QuantileRule
    _head_class: ClassVar[type[QuantileHead]]
    _default_quantiles: ClassVar[int]

    n_quantiles: int | None
    quantile_net: policies.QuantileNetwork
    quantile_net_target: policies.QuantileNetwork

    def make_head(self) -> Head:
        return self._head_class(self._trainer.settings.n_quantiles, self._trainer.settings.kappa)

    def _complete_settings(self) -> None:
        in_policy = cleaned("n_quantiles", self.policy_kwargs.get("n_quantiles"))
        if None not in (in_policy, self.n_quantiles) and in_policy != self.n_quantiles:
            raise ValueError(f"`n_quantiles={self.n_quantiles}` conflicts with the {in_policy} in `policy_kwargs`")
        self.n_quantiles = self.n_quantiles or in_policy or self._default_quantiles
        if in_policy is not None or self.n_quantiles != QRDQN._default_quantiles:
            self.policy_kwargs["n_quantiles"] = self.n_quantiles
        if "optimizer_class" not in self.policy_kwargs:  # The paper's Adam, as in sb3-contrib.
            keywords = {"eps": 0.01 / self.batch_size, **(self.policy_kwargs.get("optimizer_kwargs") or {})}
            self.policy_kwargs.update(optimizer_class=th.optim.Adam, optimizer_kwargs=keywords)
        self._trainer.settings.n_quantiles = self.n_quantiles
        super()._complete_settings()

    def _build_policy(self) -> None:
        super()._build_policy()
        if self.policy.n_quantiles != self.n_quantiles:  # A custom policy class fixed its own number.
            self.n_quantiles = self._trainer.settings.n_quantiles = self.policy.n_quantiles
            self._replace_head()


@register("ext_qrdqn", auto={"n_quantiles": 10}, search={"n_quantiles": [10, 25, 50, 100], "kappa": [0.0, 1.0]})
@twin_of(sb3_contrib.QRDQN)
class QRDQN(_QuantileAlgorithm):
    """QR-DQN (Dabney et al. 2018), with the arguments and defaults of sb3-contrib's.

    ``options`` are those of ``DiscreteAlgorithm`` and ``OffPolicy``.

    :param n_quantiles: How many quantiles each action has; 200 unless ``policy_kwargs`` gives it.
    :param kappa: The error at which the loss turns from quadratic to linear; 0 is plain quantile regression.
    :param cvar_alpha: Choose actions by the mean of this worst share of the returns; 1 is the plain mean.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": policies.QRDQNPolicy,
        "CnnPolicy": policies.QRDQNCnnPolicy,
        "MultiInputPolicy": policies.QRDQNMultiInputPolicy,
    }
    _stock_policies: ClassVar[dict[type, str]] = {getattr(stock, name): name for name in policy_aliases}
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

    The fractions' cosine embedding is multiplied in before the last hidden layer. An update draws one fraction
    from each equal share of [0, 1], and uses them for the whole batch, where the paper draws anew for each sample.

    ``args`` and ``options`` are those of ``DiscreteAlgorithm`` and ``OffPolicy``.

    :param n_quantiles: How many fractions an update draws, and the size of the fixed grid that actions are chosen
        on; 16 unless ``policy_kwargs`` gives it.
    :param kappa: The error at which the loss turns from quadratic to linear; 0 is plain quantile regression.
    :param cvar_alpha: Choose actions by the mean of this worst share of the returns; 1 is the plain mean.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": policies.IQNPolicy,
        "CnnPolicy": policies.IQNCnnPolicy,
        "MultiInputPolicy": policies.IQNMultiInputPolicy,
    }
    _stock_policies: ClassVar[dict[type, str]] = {}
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
