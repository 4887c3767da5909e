"""The base of the Q-learning algorithms, which are for discrete actions.

They share one update rule, ``sb3_ext.rules.q_learning``, and all its options. A subclass only chooses a head, which
says what the network's outputs mean: a mean return, the probabilities of fixed returns, or quantiles.
"""

import warnings
from abc import abstractmethod
from collections.abc import Collection
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn import policies as sb3_policies

from sb3_ext.algorithms import grid_presets
from sb3_ext.algorithms.base import arguments
from sb3_ext.algorithms.off_policy import OffPolicy
from sb3_ext.envs import masking
from sb3_ext.envs.action_structure import DISCRETE_SPACES
from sb3_ext.envs.any_env import seed_next_reset
from sb3_ext.policies import discrete as policies
from sb3_ext.policies.base import Policy
from sb3_ext.policies.heads import CategoricalHead, Head, ImplicitQuantileHead, QuantileHead, ScalarHead
from sb3_ext.rules.base import Rule
from sb3_ext.rules.q_learning import DiscreteRule
from sb3_ext.schedules import ScheduleLike, linear
from sb3_ext.settings import DiscreteOptions, OffPolicyOptions
from sb3_ext.training.behaviour import action_offset
from sb3_ext.training.off_policy import DiscreteTrainer
from sb3_ext.training.views import views
from sb3_ext.utils.checks import Keywords
from sb3_ext.utils.type_aliases import MemoryState, Observations, Starts, Tensors

_EPSILON_SETTINGS = ("exploration_initial_eps", "exploration_final_eps", "exploration_fraction")
_BUILT_IN_HEADS = (ScalarHead, CategoricalHead, QuantileHead, ImplicitQuantileHead)

SelfDiscrete = TypeVar("SelfDiscrete", bound="DiscreteAlgorithm")


@views(exploration_rate="epsilon", exploration_schedule="epsilon_schedule", _n_calls="n_vector_steps")
class DiscreteAlgorithm(OffPolicy):
    """The base of DQN, C51, QRDQN, IQN and Rainbow. See ``OffPolicy`` for the options of all algorithms.

    :param target_update_interval: The number of environment steps between two updates of the target network.
    :param exploration_fraction: The share of the run over which epsilon, the probability of a random action, falls.
        Raise it if ``rollout/exploration_rate`` is low before any reward has been found.
    :param exploration_initial_eps: Epsilon at the start.
    :param exploration_final_eps: Epsilon once it has fallen.
    :param max_grad_norm: The gradient's norm is clipped to this; ``None`` does not clip it.
    :param double_q: Double Q-learning: the online network chooses the target's next action, and the target network
        values it. Try it if the values creep upwards, above the returns that the policy earns.
    :param dueling: Learn a state's value V once for all its actions, and an advantage A for each action. The output is
        ``V + A - mean(A)`` for ``"avg"`` (or ``True``), ``V + A - max(A)`` for ``"max"``, and ``V + A`` for
        ``"naive"``. The two streams split at the last layer. They are joined for each atom or quantile, before any
        softmax, so with ``"max"`` V is not the distribution of the greedy action.
    :param noisy: Explore with learnt, factorised Gaussian noise in the fully connected layers. The noise is drawn anew
        for each update. For acting, a draw is kept for an episode, or 100 steps at most. Epsilon still applies: set
        both of its ends to 0 to explore by noise alone.
    :param munchausen: Munchausen Q-learning (Vieillard et al. 2020), which widens the difference in value between the
        best action and the others. Try it if the actions' values lie so close that small errors change the choice. It
        adds ``0.9 * clip(0.03 * log pi(a), -1, 0)`` to the first of the n rewards, and bootstraps from the soft value.
        ``DQN.auto`` turns it on for boards and frames.
    :param center_returns: With ``auto_scale``, centre the values on the policy's usual return, which resolves small
        costs on top of a large one. Turn it off for a game, whose values grow from 0 as the policy improves.
    :param use_masking: Never take or value an action that the environment forbids. The masks come from its
        ``action_masks()``, or else from the ``action_mask`` in its Dict observation or in its ``info``.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": policies.DQNPolicy,
        "CnnPolicy": policies.DQNCnnPolicy,
        "MultiInputPolicy": policies.DQNMultiInputPolicy,
    }
    _sb3_policies: ClassVar[dict[type, str]] = {getattr(sb3_policies, name): name for name in policy_aliases}
    _action_space_classes = DISCRETE_SPACES
    _advice_for_other_spaces = "Use SAC, TQC, D4PG, TD3, NAF, DDPG or PPO for a Box, also beside choices."
    _trainer_class = DiscreteTrainer
    rule_class: ClassVar[type[Rule]] = DiscreteRule
    registration = replace(OffPolicy.registration, options=(OffPolicyOptions, DiscreteOptions)).extended(
        auto={
            "learning_rate": "linear(start=2e-3, end=2e-5)",
            "buffer_size": 100_000,
            "n_steps": 3,
            "recency": 3.0,  # The large errors of the first, bad episodes would otherwise drown the small ones.
            "train_freq": 4,
            "target_update_interval": 100,
            "exploration_initial_eps": 1.0,
            "exploration_fraction": 0.2,
            "exploration_final_eps": 0.02,
            "double_q": True,
            "dueling": "avg",
        },
        # `target` and `exploration` are not settings. `sb3_ext.zoo.search` turns each choice into the switches for it.
        search={
            "target_update_interval": [10, 50, 250, 1000, 5000],
            "target": ["plain", "double", "munchausen"],
            "dueling": [None, "avg", "max"],
            "exploration": ["epsilon", "noisy", "param_noise"],
            "exploration_fraction": (0.02, 0.5),
            "exploration_final_eps": (0.005, 0.2),
        },
        auto_by_grid=grid_presets.DISCRETE,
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

    @classmethod
    def auto(cls: type[SelfDiscrete], env: GymEnv | str | None, **overrides: Any) -> SelfDiscrete:
        """Build a model with settings that work on a small task without tuning, as ``OffPolicy.auto`` describes.

        While nearly all rewards are 0, the model also acts at random wherever its episode repeats an observation.
        ``explorer=EpsilonGreedy`` explores by epsilon alone.

        :param env: The environment, or its id. ``None`` needs ``demonstrations`` and ``action_space``.
        :param overrides: Any of the constructor's arguments. ``policy_kwargs`` are added to those chosen here.
        """
        model = super().auto(env, **overrides)
        model._trainer.loop_breaker.is_on = True
        return model

    # ---- The head and the networks

    @abstractmethod
    def make_head(self) -> Head:
        """Create the head, which says what the network's outputs mean. Override this to use a head of your own."""

    def _head(self) -> Head:
        return self.make_head()

    def _policy_options(self) -> Keywords:
        return {
            **super()._policy_options(),
            "head": self._trainer.backend.head,
            "dueling": self._trainer.settings.dueling,
            "noisy": self.noisy,
        }

    def _setup_model(self) -> None:
        super()._setup_model()
        self._apply_setting("exploration_fraction")  # This builds epsilon's schedule.
        if self.n_envs > self.target_update_interval:
            warnings.warn(
                f"The number of environments used is greater than `target_update_interval` ({self.n_envs} > "
                f"{self.target_update_interval}), so the target network is updated at every step.",
                stacklevel=2,
            )

    # ---- Settings

    def _check_settings(self) -> None:
        super()._check_settings()
        settings = self._trainer.settings
        if settings.munchausen and settings.double_q:
            raise ValueError(
                "`munchausen` has no next action for `double_q` to choose: use one of them. `auto` turns one of the "
                "two on, so set that one to False first."
            )
        if settings.munchausen and not isinstance(self._trainer.backend.head, ScalarHead | QuantileHead):
            raise ValueError(f"`munchausen` does not work with {type(self).__name__}: use DQN, QRDQN or IQN")
        if settings.q_filter:
            raise ValueError(
                "`q_filter` is for classes with a critic. Leave it out: this class clones with `expert_margin`."
            )
        if not isinstance(self.action_space, spaces.Discrete):
            self._check_branches()

    def _check_branches(self) -> None:
        """Raise for what does not work with ``MultiDiscrete`` or ``MultiBinary`` actions.

        The network has a branch of outputs for each entry of such an action, and each branch chooses its own best. That
        gives the best action overall only if an action's value is the mean of its branches' values.
        """
        settings = self._trainer.settings
        is_used = {
            "`munchausen`": settings.munchausen,
            "`cvar_alpha`": settings.cvar_alpha not in (None, 1),
            "A head of your own": type(self._trainer.backend.head) not in _BUILT_IN_HEADS,
            "A policy class derived from SB3's": not issubclass(self.policy_class, Policy),
        }
        for feature in is_used:
            if is_used[feature]:
                raise ValueError(
                    f"{feature} needs a Discrete action space, not {self.action_space}. "
                    "Leave it out, or use a Discrete space of all combinations."
                )

    def _reject_unused_arguments(self, names: Collection[str]) -> None:
        super()._reject_unused_arguments(names)
        has_placeholder_env = self._trainer.is_space_inferred is not None
        if "use_masking" in names and self.use_masking and self.env is not None and not has_placeholder_env:
            self._check_env_has_masks(self.env)

    def _check_env_has_masks(self, env: VecEnv) -> None:
        """Raise if the environment gives no action masks. Finding out may take a reset."""
        reader = masking.MaskReader(env)
        if not reader.is_offered():  # A mask in `info` shows only after a reset.
            env.unwrapped.reset()
            self._trainer.observations = None  # type: ignore[assignment]
            if self.seed is not None:  # That reset has used up the seed.
                seed_next_reset(env, self.seed)
        reader.check_offered()

    def _apply_setting(self, name: str) -> None:
        super()._apply_setting(name)
        if name in _EPSILON_SETTINGS:
            settings = self._trainer.settings
            self.exploration_schedule = linear(
                start=settings.exploration_initial_eps,
                end=settings.exploration_final_eps,
                until=settings.exploration_fraction,
            )

    # ---- Predicting

    def predict(
        self,
        observation: Observations,
        state: MemoryState = None,
        episode_start: Starts = None,
        deterministic: bool = True,
        action_masks: np.ndarray | None = None,
    ) -> tuple[Any, MemoryState]:
        """Choose the best action for one observation or a batch. Return it with the next state.

        :param observation: If the model was trained on normalised observations, this must be normalised too, unless the
            model was loaded with ``normalize=True``. A model that learnt from a table also takes rows by column name.
        :param state: With ``memory``, the state that the last call returned. Otherwise it is returned unchanged.
        :param episode_start: With ``memory``, whether each observation is the first of its episode.
        :param deterministic: ``False`` explores as training does, with epsilon and the noise of any noisy layers.
        :param action_masks: True for each allowed action: one row for all observations, or a row for each. A model with
            ``use_masking`` needs them, unless the observation has an ``action_mask``.
        """
        trainer = self._trainer
        needs_masks = action_masks is None and self.use_masking
        if needs_masks and trainer.names.is_table(observation):
            action_masks = trainer.names.read(observation, self.observation_space, with_masks=True).masks
        inputs, memory_states = self._network_inputs(observation, state, episode_start)
        if needs_masks and action_masks is None:
            action_masks = self._masks_in_observation(inputs)

        # Choose greedily.
        rule = trainer.rule()
        space: Any = trainer.behaviour.actions
        masks = None
        if action_masks is None and rule.has_user_predict():  # The user's policy has its own way of choosing.
            actions, state = rule.policy_predict(inputs, state, episode_start, deterministic)
            actions = np.asarray(actions + action_offset(rule.policy, space))
        else:
            layer_noise = None if deterministic else rule.draw_noise(np.random)
            scores, is_batch = rule.outputs_for(inputs, layer_noise)
            if action_masks is not None:
                masks = masking.as_masks(action_masks, len(scores), space, "`action_masks`")
            actions = space.choose(scores, masks).reshape((-1, *space.shape) if is_batch else space.shape)

        # Replace each entry by a random allowed one, with probability epsilon.
        if not deterministic:
            explores = np.random.random(actions.shape) < self.exploration_rate
            if np.count_nonzero(explores):
                rng = np.random.default_rng(np.random.randint(2**31))  # From the global generator, which SB3 uses here.
                n_observations = actions.size // len(space.sizes)
                random_actions = space.random(rng, n_observations, masks).reshape(actions.shape)
                actions = np.where(explores, random_actions, actions)

        if memory_states is not None:
            state = self._next_state(memory_states, actions)
        return space.to_env(actions), state

    def q_values(
        self, observation: Observations, *, state: MemoryState = None, episode_start: Starts = None
    ) -> np.ndarray:
        """Estimate the return of each action: ``(B, actions)``, or ``(actions,)`` for a single observation.

        For ``MultiDiscrete`` and ``MultiBinary``, the last axis has the choices of the action's first entry, then those
        of its second, and so on. The value of a whole action is the mean of the values of its choices.

        :param observation: One observation or a batch, as for ``predict``.
        :param state: With ``memory``, as for ``predict``.
        :param episode_start: With ``memory``, as for ``predict``.
        """
        inputs, is_batch = self._input_tensors(observation, state, episode_start)
        rule = self._trainer.rule()
        values = rule.inspect(rule.q_values, inputs)
        values = self._trainer.return_scaling.in_env_units(values)
        return values if is_batch else values[0]

    def return_distribution(
        self, observation: Observations, *, state: MemoryState = None, episode_start: Starts = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Give each action's distribution of the return, as ``K`` possible returns and their probabilities.

        Both have shape ``(B, actions, K)``, or ``(actions, K)`` for a single observation.

        :param observation: One observation or a batch, as for ``predict``.
        :param state: With ``memory``, as for ``predict``.
        :param episode_start: With ``memory``, as for ``predict``.
        """
        inputs, is_batch = self._input_tensors(observation, state, episode_start)
        rule = self._trainer.rule()

        def distribution(inputs: Tensors) -> tuple[th.Tensor, th.Tensor]:
            assert isinstance(rule, DiscreteRule)
            return rule.head.distribution(rule.outputs_without_bonus(inputs))

        values, probabilities = rule.inspect(distribution, inputs)
        if not is_batch:
            values = values[0]
            probabilities = probabilities[0]
        return self._trainer.return_scaling.in_env_units(values), probabilities
