"""Advantage actor-critic."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext._checks import Check, checked, flag, integer, keywords, number, optional
from sb3_ext._spaces import Observations, map_observations
from sb3_ext.algorithms import stepping
from sb3_ext.algorithms.base import Algorithm
from sb3_ext.algorithms.interrupts import DeferredInterrupt
from sb3_ext.saving import normalization
from sb3_ext.schedules import ScheduleLike

SelfA2C = TypeVar("SelfA2C", bound="A2C")


def _epsilons(value: Any) -> float | list[float]:
    share = number(0, 1)
    return [share(item) for item in value] if np.ndim(value) else share(value)


_CHECKS: dict[str, Check] = {
    "ent_coef": number(),
    "exploration_eps": optional(_epsilons),
    "exploration_eps_jitter": number(0),
    "gae_lambda": number(0, 1),
    "normalize_advantage": flag,
    "rollout_buffer_kwargs": keywords,
    "sde_sample_freq": integer(-1),
    "use_sde": flag,
    "vf_coef": number(0),
}


class A2C(Algorithm, sb3.A2C):
    """A2C (Mnih et al. 2016), with the arguments and defaults of SB3's.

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
    """

    exploration_eps: float | Sequence[float] | None
    _interrupt = DeferredInterrupt()
    # The epsilons of the current rollout.
    _rollout_eps: np.ndarray | None = None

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
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        exploration_eps: float | Sequence[float] | None = None,
        exploration_eps_jitter: float = 0.0,
    ):
        stock = {name: value for name, value in locals().items() if not name.startswith(("self", "_", "exploration_"))}
        # SB3's constructor already uses these.
        early = {"policy_kwargs": keywords, "rms_prop_eps": number(0), "use_rms_prop": flag, "use_sde": flag}
        stock.update({name: checked(name, stock[name], check) for name, check in early.items()})
        super().__init__(**stock, _init_setup_model=False)
        self.exploration_eps, self.exploration_eps_jitter = exploration_eps, exploration_eps_jitter
        if _init_setup_model:
            if env is None:
                raise ValueError("`env` must be an environment or the id of one, not None")
            self._setup_model()

    def _setup_model(self) -> None:
        self._check_arguments()
        super()._setup_model()

    def _check_arguments(self) -> None:
        super()._check_arguments()
        for name, check in _CHECKS.items():
            setattr(self, name, checked(name, getattr(self, name), check))
        if self.max_grad_norm is None:
            self.max_grad_norm = math.inf
        if self.normalize_advantage and self.n_steps * self.n_envs == 1:
            raise ValueError("`normalize_advantage` needs more than one sample in a rollout: raise `n_steps`")
        if self.exploration_eps is None:
            if self.exploration_eps_jitter:
                raise ValueError("`exploration_eps_jitter` has no effect without `exploration_eps=`")
        elif not isinstance(self.action_space, spaces.Discrete):
            raise ValueError(f"`exploration_eps` needs a Discrete action space, not {self.action_space}")
        elif not self.num_timesteps:  # A trained model may be loaded with any number of environments, to predict.
            self._epsilon_per_env()

    def _n_explorers(self) -> int:
        return self.n_envs

    def _epsilon_per_env(self) -> np.ndarray:
        given, n = np.array(self.exploration_eps, dtype=float), self._n_explorers()
        if not given.ndim:
            return np.linspace(given, 0, n)[::-1]
        if len(given) != n:
            raise ValueError(f"`exploration_eps` has {len(given)} entries for {n} environments")
        return given

    # ---- Acting

    def _to_env(self, actions: np.ndarray) -> np.ndarray:
        """SB3's policies count discrete actions from 0."""
        start = getattr(self.action_space, "start", 0)
        return np.asarray(actions + start) if np.any(start) else actions

    def predict(
        self,
        observation: Observations,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in SB3. ``exploration_eps`` applies only while training."""
        actions, state = super().predict(observation, state, episode_start, deterministic)
        return self._to_env(actions), state

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """SB3's rollout, with epsilon and with every step checked."""
        self._rollout_eps = None
        if self.exploration_eps is not None:
            self._rollout_eps = np.random.normal(self._epsilon_per_env(), self.exploration_eps_jitter).clip(0, 1)
        stepper: Any = _Stepper(env, self)
        try:
            return super().collect_rollouts(stepper, callback, rollout_buffer, n_rollout_steps)
        finally:  # SB3 forgets the step at which a callback stops it.
            self._last_obs, self._last_episode_starts = stepper.observations, stepper.dones

    # ---- Learning

    def learn(
        self: SelfA2C,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 100,
        tb_log_name: str = "A2C",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfA2C:
        """Train, as in SB3."""
        with normalization.training(self.env), DeferredInterrupt() as self._interrupt:
            return super().learn(
                total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
            )

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        if self.env is None:
            raise ValueError("The model has no environment: pass `env=` when loading it, or call `set_env`")
        carries_on = not reset_num_timesteps and self._last_obs is not None
        self._resume_global_generators(carries_on)
        statistics = stepping.statistics_of(self._vec_normalize_env)
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        if not carries_on:
            stepping.check_reset(self, statistics)
        return result

    def train(self) -> None:
        """SB3's gradient step, on advantages and returns that are corrected for the random actions."""
        if self._rollout_eps is None:
            return super().train()
        buffer, ratios = self.rollout_buffer, self._probability_ratios(self._rollout_eps)
        advantages = _weigh_later_steps(buffer, ratios)
        buffer.returns = buffer.values + ratios * advantages
        # Ahead of the ratios: a baseline that is taken off after them would bias the gradient.
        normalizes, self.normalize_advantage = self.normalize_advantage, False
        if normalizes:
            advantages = (advantages - advantages.mean()) / (advantages.std(ddof=1) + 1e-8)
        buffer.advantages = ratios * advantages
        try:
            super().train()
        finally:
            self.normalize_advantage = normalizes

    def _probability_ratios(self, epsilons: np.ndarray) -> np.ndarray:
        """``(steps, n_envs)``: how much likelier the policy is to take each action than the explorer was."""
        buffer = self.rollout_buffer
        observations = map_observations(lambda array: array.reshape(-1, *array.shape[2:]), buffer.observations)
        with th.no_grad():
            distribution = self.policy.get_distribution(obs_as_tensor(observations, self.device))
            log_probs = distribution.log_prob(th.as_tensor(buffer.actions.ravel(), device=self.device))
        buffer.log_probs = log_probs.cpu().numpy().reshape(buffer.rewards.shape)
        policy = np.exp(buffer.log_probs, dtype=float)
        behaviour = (1 - epsilons) * policy + epsilons / self.action_space.n  # type: ignore[attr-defined]
        return (policy / behaviour).astype(np.float32)

    # ---- Saving

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_interrupt", "_rollout_eps"]


def _weigh_later_steps(buffer: RolloutBuffer, ratios: np.ndarray) -> np.ndarray:
    """Turn the buffer's ``A[t] = delta[t] + decay * A[t+1]`` into ``B[t] = delta[t] + decay * ratios[t+1] * B[t+1]``.

    That is V-trace (Espeholt et al. 2018) without its clipping, which would bias the gradient. A ratio is at most
    ``1 / (1 - epsilon)`` anyway.
    """
    plain, weighted = buffer.advantages, buffer.advantages.copy()
    for step in reversed(range(len(plain) - 1)):
        decay = buffer.gamma * buffer.gae_lambda * (1 - buffer.episode_starts[step + 1])
        weighted[step] += decay * (ratios[step + 1] * weighted[step + 1] - plain[step + 1])
    return weighted


class _Stepper:
    """Stands between SB3's rollout loop and the environments. Everything but ``step`` is theirs."""

    def __init__(self, venv: VecEnv, model: A2C):
        self.venv, self.model = venv, model
        self.observations, self.dones = model._last_obs, model._last_episode_starts

    def __getattr__(self, name: str) -> Any:
        return getattr(self.venv, name)

    def step(self, actions: np.ndarray) -> Any:
        model = self.model
        model._interrupt.check()
        if model._rollout_eps is not None:
            explores = np.random.random(len(actions)) < model._rollout_eps
            # In place, so that SB3 stores the actions that were taken, and shows them to callbacks.
            actions[explores] = np.random.randint(self.action_space.n, size=explores.sum())
        self.observations = None  # The rollout hands this to the model, also after a failure.
        observations, rewards, dones, infos = stepping.checked_step(model, self.venv, model._to_env(actions))
        self.observations, self.dones = observations, dones
        return observations, rewards, dones, infos
