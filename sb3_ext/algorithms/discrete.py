"""Value-based learning with discrete actions: everything but the head."""

import warnings
from abc import abstractmethod
from collections.abc import Collection
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.dqn import policies as stock

from sb3_ext.algorithms.base import arguments
from sb3_ext.algorithms.off_policy import OffPolicy
from sb3_ext.envs import masking
from sb3_ext.envs.actions import DISCRETE_SPACES
from sb3_ext.envs.any_env import seed_next_reset
from sb3_ext.policies import discrete as policies
from sb3_ext.policies.base import Policy
from sb3_ext.policies.heads import CategoricalHead, Head, ImplicitQuantileHead, QuantileHead, ScalarHead
from sb3_ext.rules.base import Rule
from sb3_ext.rules.q_learning import DiscreteRule
from sb3_ext.schedules import ScheduleLike, linear
from sb3_ext.settings import DiscreteOptions, OffPolicyOptions
from sb3_ext.training.behaviour import missing_start
from sb3_ext.training.off_policy import DiscreteTrainer
from sb3_ext.training.views import views
from sb3_ext.utils.checks import Keywords
from sb3_ext.utils.type_aliases import Observations, Recalled, Starts

_EPSILON_SETTINGS = ("exploration_initial_eps", "exploration_final_eps", "exploration_fraction")


@views(exploration_rate="epsilon", exploration_schedule="epsilon_schedule", _n_calls="n_vector_steps")
class DiscreteAlgorithm(OffPolicy):
    """The base of DQN, C51, QRDQN, IQN and Rainbow. See ``OffPolicy`` for the options of all algorithms.

    :param target_update_interval: Environment steps between two updates of the target network.
    :param exploration_fraction: The share of training over which epsilon falls.
    :param exploration_initial_eps: Epsilon at the start.
    :param exploration_final_eps: Epsilon at the end.
    :param max_grad_norm: The gradient is shortened to this length; ``None`` leaves it alone.
    :param double_q: The online network chooses the target's next action, and the target network values it.
    :param dueling: Split the output into value and advantages: ``"avg"`` (or ``True``), ``"max"`` or ``"naive"``,
        for V + A less the mean of A, its maximum, or nothing. The streams part at the last layer, and join atom by atom
        or quantile by quantile, before any softmax. So with ``"max"``, V is not the greedy action's distribution.
    :param noisy: Learn factorised Gaussian noise in the fully connected layers. It is drawn for each update, and for
        acting is held for an episode, or 100 steps at most. Epsilon still applies: set it to 0 for noise alone.
    :param munchausen: Add ``0.9 * clip(0.03 * log pi(a), -1, 0)`` to the first of n rewards, and bootstrap from the
        soft value.
    :param use_masking: Respect the environment's ``action_masks()``, or else the ``action_mask`` in its Dict
        observation or in its ``info``.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": policies.DQNPolicy,
        "CnnPolicy": policies.DQNCnnPolicy,
        "MultiInputPolicy": policies.DQNMultiInputPolicy,
    }
    _stock_policies: ClassVar[dict[type, str]] = {getattr(stock, name): name for name in policy_aliases}
    _action_space_classes = DISCRETE_SPACES
    _advice_for_other_spaces = "Use SAC, TQC, D4PG, TD3, NAF or DDPG for a Box."
    _trainer_class = DiscreteTrainer
    rule_class: ClassVar[type[Rule]] = DiscreteRule
    registration = replace(OffPolicy.registration, options=(OffPolicyOptions, DiscreteOptions)).extended(
        auto={
            "learning_rate": "linear(start=2e-3, end=2e-5)",
            "buffer_size": 100_000,
            "n_steps": 3,
            "train_freq": 4,
            "target_update_interval": 100,
            "exploration_initial_eps": 1.0,
            "exploration_fraction": 0.2,
            "exploration_final_eps": 0.02,
            "double_q": True,
            "dueling": "avg",
        },
        search={
            "target_update_interval": [10, 50, 250, 1000, 5000],
            "target": ["plain", "double", "munchausen"],
            "dueling": [None, "avg", "max"],
            "exploration": ["epsilon", "noisy", "param_noise"],
            "exploration_fraction": (0.02, 0.5),
            "exploration_final_eps": (0.005, 0.2),
        },
    )

    target_update_interval: int

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        learning_rate: ScheduleLike = "linear(start=5e-3, end=1e-4)",
        buffer_size: int = 100_000,
        learning_starts: int = 1000,
        batch_size: int = 128,
        tau: float = 1.0,
        gamma: ScheduleLike = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        *,
        n_steps: int = 1,
        target_update_interval: int = 16,
        exploration_fraction: float = 0.2,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        max_grad_norm: float | None = 10,
        **options: object,
    ):
        super().__init__(**arguments(locals()))

    @abstractmethod
    def make_head(self) -> Head:
        """What the network's outputs mean. Override this to add a head of your own."""

    def _setup_model(self) -> None:
        super()._setup_model()
        self._apply_setting("exploration_fraction")
        if self.n_envs > self.target_update_interval:
            warnings.warn(
                f"The number of environments used is greater than `target_update_interval` ({self.n_envs} > "
                f"{self.target_update_interval}), so the target network is updated at every step.",
                stacklevel=2,
            )

    def _check_given(self, names: Collection[str]) -> None:
        super()._check_given(names)
        env = self.env if self._trainer.is_space_inferred is None else None
        if "use_masking" in names and self.use_masking and env is not None:
            if not (reader := masking.Reader(env)).is_offered():  # Only a reset can tell.
                env.unwrapped.reset()
                self._trainer.observations = None  # type: ignore[assignment]
                if self.seed is not None:
                    seed_next_reset(env, self.seed)
            reader.check_offered()

    def _head(self) -> Head:
        return self.make_head()

    def _check_settings(self) -> None:
        super()._check_settings()
        settings = self._trainer.settings
        if settings.munchausen and settings.double_q:
            raise ValueError("`munchausen` has no next action for `double_q` to choose: use one of them")
        if settings.munchausen and not isinstance(self._trainer.backend.head, ScalarHead | QuantileHead):
            raise ValueError(f"`munchausen` does not work with {type(self).__name__}: use DQN, QRDQN or IQN")
        if settings.q_filter:
            raise ValueError("`q_filter` is for classes with a critic. Discrete ones clone with `expert_margin`.")
        if not isinstance(self.action_space, spaces.Discrete):
            self._check_branches()

    def _check_branches(self) -> None:
        """A branch's own greedy choice is the joint one only where a value is a mean over branches."""
        settings, heads = self._trainer.settings, (ScalarHead, CategoricalHead, QuantileHead, ImplicitQuantileHead)
        for what, is_used in {
            "`munchausen`": settings.munchausen,
            "`cvar_alpha`": settings.cvar_alpha not in (None, 1),
            "A head of your own": type(self._trainer.backend.head) not in heads,
            "A policy class derived from SB3's": not issubclass(self.policy_class, Policy),
        }.items():
            if is_used:
                raise ValueError(f"{what} needs a Discrete action space, not {self.action_space}")

    def _apply_setting(self, name: str) -> None:
        super()._apply_setting(name)
        if name in _EPSILON_SETTINGS:
            self.exploration_schedule = linear(*(getattr(self, setting) for setting in _EPSILON_SETTINGS))

    def _policy_options(self) -> Keywords:
        own = {"head": self._trainer.backend.head, "dueling": self._trainer.settings.dueling, "noisy": self.noisy}
        return super()._policy_options() | own

    def predict(
        self,
        observation: Observations,
        state: Recalled = None,
        episode_start: Starts = None,
        deterministic: bool = True,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, Recalled]:
        """The best action for one observation or a batch.

        :param observation: Normalised if the model was trained so, unless it was loaded with ``normalize=True``.
            A model that learnt from a table also takes its rows by name, as ``decide`` does.
        :param state: With ``memory``, what the last call returned. Without, it is returned as it is.
        :param episode_start: With ``memory``, whether each observation is its episode's first.
        :param deterministic: ``False`` explores as training does, by epsilon and the noisy layers' noise.
        :param action_masks: True for each allowed action: one row, or one for each observation. A model with
            ``use_masking`` needs them, unless the observation has an ``action_mask``.
        """
        if action_masks is None and self.use_masking and (names := self._trainer.names).is_table(observation):
            action_masks = names.read(observation, self.observation_space, with_masks=True).masks
        (observation, states), rule, masks = (
            self._recalled(observation, state, episode_start),
            self._trainer.rule(),
            None,
        )
        if action_masks is None and self.use_masking:
            if not masking.is_observed(self.observation_space, self.action_space):
                raise ValueError(
                    "This model was trained with masks, so it knows nothing of the actions that they bar. Pass "
                    "`action_masks=env.action_masks()` or `=info['action_mask']`, or play it with `sb3_ext.evaluate` "
                    "or sb3-contrib's `evaluate_policy`."
                )
            action_masks = masking.observed(observation) if isinstance(observation, dict) else None
        space: Any = self._trainer.behaviour.actions
        if action_masks is None and rule.chooses_itself():
            actions, state = rule.policy_predict(observation, state, episode_start, deterministic)
            actions = np.asarray(actions + missing_start(rule.policy, space))
        else:
            scores, is_batch = rule.outputs_for(observation, None if deterministic else rule.draw_noise(np.random))
            if action_masks is not None:
                masks = masking.as_masks(action_masks, len(scores), space, "`action_masks`")
            actions = space.choose(scores, masks).reshape((-1, *space.shape) if is_batch else space.shape)
        if not deterministic and np.count_nonzero(explores := np.random.random(actions.shape) < self.exploration_rate):
            rng, n = np.random.default_rng(np.random.randint(2**31)), actions.size // len(space.sizes)
            actions = np.where(explores, space.random(rng, n, masks).reshape(actions.shape), actions)
        return space.to_env(actions), state if states is None else self._next_state(states, actions)

    def q_values(
        self, observation: Observations, *, state: Recalled = None, episode_start: Starts = None
    ) -> np.ndarray:
        """The expected return of each action: ``(B, actions)``, or ``(actions,)`` for a single observation.

        For ``MultiDiscrete`` and ``MultiBinary``, the entries' choices lie side by side, and an action's value is the
        mean of those that it makes.

        :param observation: One observation or a batch, as for ``predict``.
        :param state: With ``memory``, as for ``predict``.
        :param episode_start: Likewise.
        """
        rule, tensors, is_batch = self._inspect(observation, state, episode_start)
        values = self._trainer.scaling.in_env_units(rule.inspect(rule.q_values, tensors))
        return values if is_batch else values[0]

    def return_distribution(
        self, observation: Observations, *, state: Recalled = None, episode_start: Starts = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns and their probabilities: each ``(B, actions, K)``, or ``(actions, K)`` for a single observation.

        :param observation: One observation or a batch, as for ``predict``.
        :param state: With ``memory``, as for ``predict``.
        :param episode_start: Likewise.
        """
        rule, tensors, is_batch = self._inspect(observation, state, episode_start)
        values, probabilities = rule.inspect(
            lambda batch: rule.head.distribution(rule.head.outputs(rule.networks[0].online, batch)), tensors
        )
        if not is_batch:
            values = values[0]
            probabilities = probabilities[0]
        return self._trainer.scaling.in_env_units(values), probabilities
