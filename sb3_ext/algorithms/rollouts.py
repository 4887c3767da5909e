"""The off-policy training loop: stepping the environments and storing what happened, so that nothing is lost."""

import warnings
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn, TrainFreq
from stable_baselines3.common.utils import should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext._spaces import Observations, map_observations
from sb3_ext.algorithms import stepping
from sb3_ext.algorithms.base import Algorithm
from sb3_ext.algorithms.interrupts import DeferredInterrupt
from sb3_ext.replay.any_buffer import cut_episodes, leads_to
from sb3_ext.saving import normalization

SelfRollouts = TypeVar("SelfRollouts", bound="Rollouts")


def _position(env: VecEnv) -> list[bytes]:
    """The latest observations of environments in this process. Those in others do not show them."""
    return [array.tobytes() for array in getattr(env.unwrapped, "buf_obs", {}).values()]


class Rollouts(Algorithm, OffPolicyAlgorithm):
    """SB3's loop, with its hooks and its order, made so that it can stop after any step and carry on from there."""

    replay_buffer: Any
    train_freq: Any
    _last_obs: Any
    _last_original_obs: Any

    # The position within the current rollout.
    _rollout_steps = 0
    _rollout_episodes = 0
    # After a restart without the buffer, updates wait until this step.
    _refill_until = 0
    # Callbacks run before a step is stored, as in SB3, so they can change it. Until then it waits here.
    _unstored: tuple | None = None
    _interrupt = DeferredInterrupt()
    _in_learn = False
    # The environment's id and its `_position` when the last `learn` ended.
    _left_at: tuple[int, list[bytes]] | None = None
    # Inside `learn` with no callback or subclass, nothing else runs that could change the model.
    _undisturbed = False

    @abstractmethod
    def _before_first_step(self) -> None:
        """Called when everything is set up, at the start of each ``learn``."""

    @abstractmethod
    def _seed_own_generators(self, seed: int | None) -> None: ...

    @abstractmethod
    def _after_last_step(self) -> None: ...

    @abstractmethod
    def _start_episode(self, env_index: int) -> None: ...

    def learn(
        self: SelfRollouts,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfRollouts:
        """Train, as in SB3.

        :param total_timesteps: How many environment steps to take.
        :param callback: Called at every step.
        :param log_interval: Episodes between two logs.
        :param tb_log_name: The run's name in TensorBoard; by default the algorithm's.
        :param reset_num_timesteps: ``False`` carries on where the last call stopped, schedules included.
        :param progress_bar: Show a progress bar (needs ``tqdm`` and ``rich``).
        """
        with self._learning(has_callbacks=callback is not None):
            name = tb_log_name or type(self).__name__
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, name, progress_bar
            )
            assert self.env is not None
            callback.on_training_start(locals(), globals())
            self._before_first_step()
            while self.num_timesteps < total_timesteps or self._rollout_steps:
                rollout = self.collect_rollouts(
                    self.env,
                    train_freq=self.train_freq,
                    action_noise=self.action_noise,
                    callback=callback,
                    learning_starts=self.learning_starts,
                    replay_buffer=self.replay_buffer,
                    log_interval=log_interval,
                )
                if not rollout.continue_training:
                    break
                gradient_steps = self.gradient_steps if self.gradient_steps >= 0 else rollout.episode_timesteps
                if gradient_steps > 0 and self._is_warm():
                    self.train(batch_size=self.batch_size, gradient_steps=gradient_steps)
            self._after_last_step()
            callback.on_training_end()
        return self

    @contextmanager
    def _learning(self, has_callbacks: bool) -> Iterator[None]:
        self._in_learn, self._undisturbed = True, not has_callbacks and type(self) is self._built_in_class()
        try:
            with normalization.training(self.env), DeferredInterrupt() as self._interrupt:
                yield
        finally:
            self._in_learn = self._undisturbed = False
            self._left_at = None if self.env is None else (id(self.env), _position(self.env))

    def _is_warm(self) -> bool:
        return self.num_timesteps > self.learning_starts and self.num_timesteps > self._refill_until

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
        self._finish_step()
        if self._left_at is not None and self._left_at[0] == id(self.env) and self._left_at[1] != _position(self.env):
            self._last_obs = None  # Something else has stepped or reset it, as an evaluation does.
        carries_on = not reset_num_timesteps and self._last_obs is not None
        if not carries_on or not leads_to(self.replay_buffer, self._raw_observations()):
            cut_episodes(self.replay_buffer)
        self._plan_warm_up(reset_num_timesteps)

        normalizer = self._vec_normalize_env
        statistics = stepping.statistics_of(normalizer)
        noise = self._noise_for_envs()
        self.action_noise = None if carries_on else noise  # Hidden from SB3, which would reset it.
        try:
            result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        finally:
            self.action_noise = noise
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)

        if not carries_on:
            self._rollout_steps = self._rollout_episodes = 0
            if normalizer is not None:
                self._last_original_obs = normalization.raw_observations(normalizer, self._last_obs)
            stepping.check_reset(self, statistics)
            # New runs from one unseeded file must differ.
            if self._global_generators is not None and self.seed is None:
                self._seed_own_generators(None)
            for env_index in range(self.n_envs):
                self._start_episode(env_index)
        self._resume_global_generators(carries_on)
        return result

    def _plan_warm_up(self, reset_num_timesteps: bool) -> None:
        if reset_num_timesteps:
            self._refill_until = 0
        elif self.num_timesteps and self.learning_starts and not self.replay_buffer.size():
            self._refill_until = self.num_timesteps + self.learning_starts
            warnings.warn(
                f"Continuing with an empty replay buffer: updates wait for a new warm-up of {self.learning_starts} "
                "steps (`learning_starts`). Call `load_replay_buffer` first to carry on where the run stopped.",
                stacklevel=2,
            )

    def _noise_for_envs(self) -> ActionNoise | None:
        noise = self.action_noise
        if isinstance(noise, VectorizedActionNoise):
            if noise.n_envs == self.n_envs:
                return noise
            noise = noise.base_noise
        return noise if noise is None or self.n_envs == 1 else VectorizedActionNoise(noise, self.n_envs)

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """Step the environments until the next update is due. The local names are SB3's, which callbacks read."""
        callback.on_rollout_start()
        continue_training = True
        while should_collect_more_steps(train_freq, self._rollout_steps, self._rollout_episodes):
            self._interrupt.check()
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
            new_obs, rewards, dones, infos = stepping.checked_step(self, env, actions, self._after_env_step)
            self.num_timesteps += env.num_envs
            self._rollout_steps += 1
            num_collected_steps, num_collected_episodes = self._rollout_steps, self._rollout_episodes
            self._unstored = replay_buffer, buffer_actions, new_obs, rewards, dones, infos, action_noise, log_interval
            try:
                callback.update_locals(locals())
                continue_training = callback.on_step()
            finally:
                self._finish_step()
            if not continue_training:
                return RolloutReturn(self._rollout_steps * env.num_envs, self._rollout_episodes, False)
        callback.on_rollout_end()
        result = RolloutReturn(self._rollout_steps * env.num_envs, self._rollout_episodes, True)
        self._rollout_steps = self._rollout_episodes = 0
        return result

    def _finish_step(self) -> None:
        """Store the waiting step and act on it. Saving calls this too, so a checkpoint never lacks its last step."""
        if self._unstored is None:
            return
        replay_buffer, buffer_actions, new_obs, rewards, dones, infos, action_noise, log_interval = self._unstored
        self._unstored = None
        self._update_info_buffer(infos, dones)
        self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        self._on_step()
        for env_index in dones.nonzero()[0].tolist():
            self._rollout_episodes += 1
            self._episode_num += 1
            if isinstance(action_noise, VectorizedActionNoise):
                action_noise.reset([env_index])
            elif action_noise is not None:
                action_noise.reset()
            self._start_episode(env_index)
            if log_interval is not None and self._episode_num % log_interval == 0:
                self.dump_logs()

    def _normalizes_observations(self) -> bool:
        return self._vec_normalize_env is not None and self._vec_normalize_env.norm_obs

    def _raw_observations(self) -> Observations:
        """The current observations, before ``VecNormalize``."""
        return self._last_original_obs if self._normalizes_observations() else self._last_obs

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Observations,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        normalizer, raw = self._vec_normalize_env, new_obs
        if normalizer is not None:
            reward = normalizer.get_original_reward()
            raw = normalization.raw_observations(normalizer, new_obs)
        next_obs = raw
        for env_index in dones.nonzero()[0]:
            last = infos[env_index].get("terminal_observation")
            if last is not None:
                next_obs = map_observations(np.array, raw) if next_obs is raw else next_obs
                last = last if normalizer is None else normalizer.unnormalize_obs(last)
                map_observations(lambda array, value, row=env_index: array.__setitem__(row, value), next_obs, last)
        replay_buffer.add(self._raw_observations(), next_obs, buffer_action, reward, dones, infos)  # type: ignore[arg-type]
        self._last_obs, self._last_original_obs = new_obs, raw

    def _after_env_step(self, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        """Read what only the environments' current state can tell."""

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_unstored", "_interrupt", "_in_learn", "_undisturbed", "_left_at"]

    def _saved_attributes(self) -> dict[str, Any]:
        self._finish_step()
        return super()._saved_attributes()
