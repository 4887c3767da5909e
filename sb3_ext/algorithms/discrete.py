"""Value-based learning with discrete actions: everything but the head."""

import math
import warnings
from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import get_parameters_by_name
from stable_baselines3.dqn import policies as stock
from torch import nn

from sb3_ext import losses
from sb3_ext._spaces import DiscreteActions, Observations, best_actions
from sb3_ext.algorithms.off_policy import OffPolicy, arguments
from sb3_ext.exploration import masking
from sb3_ext.exploration.explorer import EpsilonGreedy, Explorer
from sb3_ext.fused import support
from sb3_ext.fused.discrete import DiscreteLearner
from sb3_ext.fused.heads import FUSED_HEADS
from sb3_ext.policies import discrete as policies
from sb3_ext.policies.base import Policy
from sb3_ext.policies.heads import Head, QuantileHead, ScalarHead
from sb3_ext.policies.layers import noise_on
from sb3_ext.replay.batch import Batch
from sb3_ext.schedules import ScheduleLike, linear


class DiscreteAlgorithm(OffPolicy):
    """The base of DQN, C51, QRDQN, IQN and Rainbow. See :class:`OffPolicy` for the options of all algorithms.

    :param target_update_interval: Environment steps between two updates of the target network.
    :param exploration_fraction: The share of training over which epsilon falls.
    :param exploration_initial_eps: Epsilon at the start.
    :param exploration_final_eps: Epsilon at the end.
    :param max_grad_norm: The gradient is shortened to this length; ``None`` leaves it alone.
    :param double_q: The online network chooses the target's next action, and the target network values it.
    :param dueling: Split the output into value and advantages: ``"avg"`` (or ``True``), ``"max"`` or ``"naive"``.
    :param noisy: Learn noise in the fully connected layers. Epsilon still applies, so set it to 0 for noise alone.
    :param munchausen: Add the scaled log-policy to the reward, and bootstrap from the soft value.
    :param use_masking: Respect the environment's ``action_masks()``.
    """

    policy_aliases: ClassVar[dict[str, Any]] = {
        "MlpPolicy": policies.DQNPolicy,
        "CnnPolicy": policies.DQNCnnPolicy,
        "MultiInputPolicy": policies.DQNMultiInputPolicy,
    }
    _stock_policies: ClassVar[dict[type, str]] = {getattr(stock, name): name for name in policy_aliases}
    _space_kind = spaces.Discrete
    _instead = "Use NAF or DDPG for a Box, and A2C for MultiDiscrete or MultiBinary."
    _learner_class = DiscreteLearner
    _network_name: ClassVar[str] = "q_net"
    # Attributes that the head reads, and that may change between updates.
    _head_options: ClassVar[tuple[str, ...]] = ()

    policy: Any
    _actions: DiscreteActions
    exploration_fraction: float
    exploration_initial_eps: float
    exploration_final_eps: float
    double_q: bool
    dueling: str | None
    munchausen: bool
    _n_calls = 0

    def __init__(
        self,
        policy: Any,
        env: GymEnv | str,
        learning_rate: ScheduleLike = "linear(start=5e-3, end=1e-4)",
        buffer_size: int = 100_000,
        learning_starts: int = 1000,
        batch_size: int = 128,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        *,
        n_steps: int = 1,
        target_update_interval: int = 16,
        exploration_fraction: float = 0.2,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        max_grad_norm: float | None = 10,
        double_q: bool = False,
        dueling: str | bool | None = None,
        noisy: bool = False,
        munchausen: bool = False,
        use_masking: bool = False,
        **options: Any,
    ):
        super().__init__(**arguments(locals()))

    @abstractmethod
    def make_head(self) -> Head:
        """What the network's outputs mean. Override this to add a head of your own."""

    def _check_arguments(self) -> None:
        super()._check_arguments()
        self._head = self.make_head()
        if self.munchausen and self.double_q:
            raise ValueError("`munchausen` has no next action for `double_q` to choose: use one of them")
        if self.munchausen and not isinstance(self._head, ScalarHead | QuantileHead):
            raise ValueError(f"`munchausen` does not work with {type(self).__name__}: use DQN, QRDQN or IQN")
        if self.q_filter:
            raise ValueError("`q_filter` is for DDPG. Discrete actions are cloned with `expert_margin`.")

    def _setup_model(self) -> None:
        super()._setup_model()
        self.exploration_schedule = linear(
            self.exploration_initial_eps, self.exploration_final_eps, self.exploration_fraction
        )
        if self.use_masking and self.env is not None:
            masking.check_offered(self.env)
        if self.n_envs > self.target_update_interval:
            warnings.warn(
                f"The number of environments used is greater than `target_update_interval` ({self.n_envs} > "
                f"{self.target_update_interval}), so the target network is updated at every step.",
                stacklevel=2,
            )

    def _policy_options(self) -> dict[str, Any]:
        return {**super()._policy_options(), "head": self._head, "dueling": self.dueling, "noisy": self.noisy}

    def _suits_any_policy(self, option: Any) -> bool:
        return type(option) in (ScalarHead, QuantileHead)

    def _create_aliases(self) -> None:
        online, target, _ = self._networks()[0]
        vars(self).update({self._network_name: online, f"{self._network_name}_target": target})
        self.batch_norm_stats = get_parameters_by_name(online, ["running_"])
        self.batch_norm_stats_target = get_parameters_by_name(target, ["running_"])

    def _networks(self) -> list[tuple[nn.Module, nn.Module, th.optim.Optimizer]]:
        policy, name = self.policy, self._network_name
        return [(getattr(policy, name), getattr(policy, name + "_target"), policy.optimizer)]

    def _fused_obstacle(self, trained: support.Trained) -> str | None:
        if type(self._head) not in FUSED_HEADS:
            return f"it has no kernels for the head {type(self._head).__name__}"
        return super()._fused_obstacle(trained)

    def _check_backend(self) -> Any:
        self._sync_head()
        return super()._check_backend()

    def _sync_head(self) -> None:
        for name in self._head_options:
            setattr(self._head, name, getattr(self, name))

    # ---- Acting

    def _make_explorer(self) -> Explorer:
        return super()._make_explorer() if self.param_noise or self.explorer is not None else EpsilonGreedy()

    def _torch_outputs(self, observations: Any) -> th.Tensor:
        return self._head._evaluate(self._networks()[0][0], observations)

    def _choose(self, outputs: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        indices = best_actions(outputs, masks)
        return indices + self._actions.start if self._actions.start else indices

    def _predicted(self, observations: Observations) -> np.ndarray:
        return super()._predicted(observations) + self._missing_start()

    def _missing_start(self) -> int:
        """SB3's own networks count actions from 0."""
        return 0 if isinstance(self.policy, Policy) else self._actions.start

    def _checked_exploration(self, actions: Any, n_envs: int, source: str) -> np.ndarray:
        actions = self._actions.from_env(actions, n_envs, source)
        if self._last_masks is not None:
            masking.check_allowed(actions - self._actions.start, self._last_masks, source)
        return actions

    def _target_distance(self) -> float:
        if self.param_noise_distance is not None:
            return self._scheduled(self.param_noise_distance)
        epsilon = self.exploration_schedule(self._current_progress_remaining)
        return -math.log(1 - epsilon + epsilon / self._actions.n)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        result = super()._setup_learn(*args, **kwargs)
        if self.use_masking:
            assert self.env is not None
            masking.keep_final_masks(self.env)
            self._last_masks = masking.read(self.env, self.num_timesteps)
        return result

    def _after_env_step(self, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        if self.use_masking:
            assert self.env is not None and self._last_masks is not None
            before, self._last_masks = self._last_masks, masking.read(self.env, self.num_timesteps + self.n_envs)
            self._transition_masks = masking.of_transitions(before, self._last_masks, dones, infos)

    def _store_transition(
        self, replay_buffer: ReplayBuffer, buffer_action: Any, new_obs: Any, reward: Any, dones: Any, infos: list[dict]
    ) -> None:
        if self.use_masking:
            infos = [
                {**info, "transition_masks": pair} for info, pair in zip(infos, self._transition_masks, strict=True)
            ]
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)

    def _on_step(self) -> None:
        """Update the target network when it is due, and epsilon."""
        self._n_calls += 1
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            self._check_backend()
            self._update_targets()
        self.exploration_rate = self.exploration_schedule(self._current_progress_remaining)
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def _after_pretraining_step(self) -> None:
        if self._pretrained_steps % max(round(self.target_update_interval * self._updates_per_step()), 1) == 0:
            self._update_targets()

    def predict(
        self,
        observation: Observations,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Choose an action for one observation or a batch.

        :param observation: As the policy sees it, so normalised if it trained under ``VecNormalize``.
        :param state: Returned as it is; for SB3's interface.
        :param episode_start: Unused; for SB3's interface.
        :param deterministic: Leave out epsilon and the noisy layers' noise.
        :param action_masks: True for each allowed action: one row, or one for each observation.
        """
        self._sync_head()
        masks = None
        network = self._networks()[0][0]
        if action_masks is None and (self._head._acts_as_default or getattr(network, "head", None) is self._head):
            actions, state = self.policy.predict(observation, state, episode_start, deterministic)
            actions = np.asarray(actions + self._missing_start())
        else:
            tensors, is_batch = self._prepare_to_inspect(observation)
            with th.no_grad(), noise_on(network, None if deterministic else np.random):
                scores = self._torch_outputs(tensors).cpu().numpy()
            if action_masks is not None:
                masks = masking.as_masks(action_masks, scores.shape, "`action_masks`")
            actions = self._choose(scores, masks).reshape(-1 if is_batch else ())
        if not deterministic and np.any(explores := np.random.random(actions.shape) < self.exploration_rate):
            random_actions = self._actions.random(np.random.default_rng(np.random.randint(2**31)), actions.size, masks)
            actions = np.where(explores, random_actions.reshape(actions.shape), actions)
        return actions, state

    def q_values(self, observation: Observations) -> np.ndarray:
        """The expected return of each action: ``(B, actions)``, or ``(actions,)`` for a single observation.

        :param observation: One observation or a batch, as for ``predict``.
        """
        tensors, is_batch = self._prepare_to_inspect(observation)
        with th.no_grad():
            values = self._head.q_values(self._head.outputs(self._networks()[0][0], tensors)).cpu().numpy()
        return values if is_batch else values[0]

    def return_distribution(self, observation: Observations) -> tuple[np.ndarray, np.ndarray]:
        """Returns and their probabilities: each ``(B, actions, K)``, or ``(actions, K)`` for a single observation.

        :param observation: One observation or a batch, as for ``predict``.
        """
        tensors, is_batch = self._prepare_to_inspect(observation)
        with th.no_grad():
            pair = self._head.distribution(self._head.outputs(self._networks()[0][0], tensors))
        values, probabilities = (np.array(part.cpu().numpy() if is_batch else part[0].cpu().numpy()) for part in pair)
        return values, probabilities

    # ---- Learning

    def _torch_update(self, batch: Batch) -> tuple[th.Tensor, dict[str, th.Tensor]]:
        online, target, optimizer = self._networks()[0]
        head, noise = self._head, self._rng if self.noisy else None
        head._compiled = self._compiles_losses()
        with noise_on(online, noise), noise_on(target, noise):
            with th.no_grad():
                rewards, following = self._target_parts(batch, online, target)
            outputs = head.outputs(online, batch.observations, self._rng)
        taken = _select(outputs, batch.actions)
        learned = head.learn(taken, following, rewards, batch.discounts)
        loss = (batch.weights * learned.loss).mean()
        with th.no_grad():
            logged = self._summary(loss, head.q_values(taken), rewards + batch.discounts * head.q_values(following))
            logged.update({name: values.mean() for name, values in (learned.logged or {}).items()})
        if batch.expert_actions is not None:
            margins = losses.margin_loss(head.q_values(outputs), batch.expert_actions, self.expert_margin, batch.masks)
            cloning = (batch.weights * batch.cloning_weights * margins).mean()
            loss, logged["cloning_loss"] = loss + cloning, cloning.detach()
        self._descend(optimizer, loss)
        return learned.priorities.detach(), logged

    def _target_parts(self, batch: Batch, online: nn.Module, target: nn.Module) -> tuple[th.Tensor, th.Tensor]:
        """The rewards ``(B,)``, and the target network's outputs for the next action ``(B, K)``."""
        head, rewards = self._head, batch.rewards
        outputs = head.outputs(target, batch.next_observations, self._rng)
        if self.double_q:
            online.eval()  # Choosing must not use dropout, or move batch-norm statistics.
            scores = head._evaluate(online, batch.next_observations)
            online.train()
        else:
            scores = head._evaluate(target, batch.next_observations, known=outputs)
        if self.munchausen:
            current = head._evaluate(target, batch.observations)
            rewards = rewards + losses.munchausen_bonus(current, batch.actions, batch.masks)
            following = losses.soft_value(outputs, scores, batch.next_masks)
        else:
            allowed = scores if batch.next_masks is None else scores.masked_fill(~batch.next_masks, -math.inf)
            following = _select(outputs, allowed.argmax(dim=1))
        if batch.follows_expert is not None:
            following = th.where(batch.follows_expert[:, None], _select(outputs, batch.next_expert_actions), following)
        return rewards, following

    # ---- Saving

    def _excluded_save_params(self) -> list[str]:
        networks = [self._network_name, f"{self._network_name}_target", "batch_norm_stats", "batch_norm_stats_target"]
        return [*super()._excluded_save_params(), *networks, "exploration_schedule", "_head", "_transition_masks"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []


def _select(outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
    """``(B, A, K), (B,) -> (B, K)``."""
    return outputs.gather(1, actions[:, None, None].expand(-1, 1, outputs.shape[2])).squeeze(1)
