"""SB3's hooks for an off-policy model, and the training loop that goes through them.

There are two loops, which compute the same. ``OffPolicyTrainer.learn`` is the fast one, for steps at which none of the
user's code can be called. The loop here is for steps with a callback, a subclass or a replaced method. It calls SB3's
methods in SB3's order, and each of them hands its work to the trainer:

    collect_rollouts
        _sample_action        choose the actions
        (step the environments, and call the callback)
        _update_info_buffer   note the episodes that ended
        _store_transition     add the step to the replay buffer
        _on_step              update epsilon and the target network
    train                     take the gradient steps that are due

With a callback but no replaced hook, ``driver.calls_hooks`` is false, and the hooks for each step are skipped.
The usual callbacks act only now and then, and the fast loop runs between their turns (``training/callback_turns.py``).
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.algorithms.assembly import OffPolicyAssembly
from sb3_ext.exploration.explorer import Step
from sb3_ext.normalization.statistics import already_normalized
from sb3_ext.training.base import SHORT_ROLLOUT
from sb3_ext.training.collector import Outcome
from sb3_ext.utils.type_aliases import Infos, Observations
from sb3_ext.utils.user_code import is_overridden

_NO_ACTIONS = np.zeros(0)


def _until(deadline: float, rounds: Iterator[int]) -> Iterator[int]:
    """Yield rounds, until one ends after ``time.monotonic()`` has passed the deadline."""
    for iteration in rounds:
        yield iteration
        if time.monotonic() > deadline:
            return


class OffPolicyHooks(OffPolicyAssembly):
    """The methods of SB3's ``OffPolicyAlgorithm`` that a subclass may override, on top of the trainer."""

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        """Also prepare the replay buffer, the action noise and the schedules."""
        continues_episodes = self._trainer.continues_run(reset_num_timesteps)
        steps_at_start = 0 if reset_num_timesteps else self.num_timesteps
        self._trainer.prepare_buffer(continues_episodes, steps_at_start)

        # SB3 resets the action noise. In the middle of an episode it must go on, so hide it meanwhile.
        noise = self._action_noise_for_envs()
        self.action_noise = None if continues_episodes else noise
        try:
            result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        finally:
            self.action_noise = noise

        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        return result

    def _learn_through_hooks(self, callback: BaseCallback, rounds: Iterator[int], log_interval: int | None) -> None:
        """Alternate between collecting and training, as SB3's ``learn`` does."""
        for _ in rounds:
            n_idle_rounds = self._count_idle_rounds()
            if n_idle_rounds > 0:
                self._learn_between_turns(rounds, n_idle_rounds, log_interval)
                continue
            rollout = self.collect_rollouts(
                self.env,  # type: ignore[arg-type]
                train_freq=self._trainer.settings.train_freq,
                action_noise=self.action_noise,
                callback=callback,
                learning_starts=self.learning_starts,
                replay_buffer=self.replay_buffer,
                log_interval=log_interval,
            )
            if not rollout.continue_training:
                break
            gradient_steps = self._trainer.updates_due(rollout.episode_timesteps)
            if gradient_steps > 0:
                self.train(batch_size=self.batch_size, gradient_steps=gradient_steps)

    def _learn_without_hooks(self, rounds: Iterator[int], log_interval: int | None) -> None:
        """Run the trainer's fast loop."""
        # With short episodes, logs that nobody reads would take much of the time.
        are_logs_read = self._custom_logger or self.logger.output_formats
        self._trainer.learn(rounds, log_interval if are_logs_read else None, self.dump_logs)

    def _count_idle_rounds(self) -> int:
        """Count the coming rollouts that the fast loop may take, since no callback has a turn in them."""
        trainer = self._trainer
        length, unit = trainer.settings.train_freq
        # A long rollout would hold up a progress bar. `take_idle_steps` serves those.
        if trainer.driver.turns is None or unit is not TrainFrequencyUnit.STEP or length > SHORT_ROLLOUT:
            return 0
        # The run's last step goes through the hooks, which fills the callbacks' `locals`.
        steps_before_last = (trainer.total_timesteps - trainer.num_timesteps - 1) // trainer.n_envs
        return int(min(trainer.idle_steps(), steps_before_last) // length)

    def _learn_between_turns(self, rounds: Iterator[int], n_rounds: int, log_interval: int | None) -> None:
        """Run the fast loop for the round that has begun, and for further ones up to ``n_rounds`` in all."""
        trainer = self._trainer
        self._apply_changed_settings()
        trainer.observation_scaling.catch_up(trainer.buffer)
        with trainer.between_turns() as deadline:
            begun_round = [0]  # The caller has drawn it from `rounds`, and its number is not used.
            idle_rounds = chain(begun_round, islice(rounds, n_rounds - 1))
            self._learn_without_hooks(_until(deadline, idle_rounds), log_interval)
        trainer.record_logs()

    # ---- Collecting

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
        """Step the environments and store the transitions, until the next update is due. The arguments are SB3's.

        The driver runs the loop and calls the callback. The functions below are the stages that it runs at each step.
        """
        callback_locals = dict(locals(), continue_training=True)
        trainer = self._trainer
        driver = trainer.driver
        uses_own_env = env is trainer.env
        uses_own_buffer = replay_buffer is trainer.buffer
        # The latest actions: as the environments took them, and as the buffer stores them.
        actions = _NO_ACTIONS
        buffer_actions = _NO_ACTIONS

        def take_step() -> Outcome:
            nonlocal env, replay_buffer, actions, buffer_actions
            # At the last step, a callback may have replaced the model's environment, its buffer or its policy.
            if uses_own_env:
                env = trainer.env_to_step()
            if uses_own_buffer:
                replay_buffer = trainer.buffer
            trainer.rule()  # This rebuilds the update rule for a new policy.

            act = self._sample_action if driver.calls_hooks else trainer.act
            actions, buffer_actions = act(learning_starts, action_noise, env.num_envs)
            return trainer.step(env, actions)

        def as_locals(step: Outcome) -> dict[str, object]:
            """Describe the step to callbacks, under the names of SB3's local variables."""
            callback_locals["env"] = env
            callback_locals["replay_buffer"] = replay_buffer
            callback_locals["actions"] = actions
            callback_locals["buffer_actions"] = buffer_actions
            callback_locals["new_obs"] = step.observations
            callback_locals["rewards"] = step.rewards
            callback_locals["dones"] = step.dones
            callback_locals["infos"] = step.infos
            callback_locals["num_collected_steps"] = driver.steps
            callback_locals["num_collected_episodes"] = driver.episodes
            return callback_locals

        def add_to_buffer(step: Outcome) -> None:
            self._store_transition(
                replay_buffer, buffer_actions, step.observations, step.rewards, step.dones, step.infos
            )

        def finish_step(step: Outcome) -> None:
            if driver.calls_hooks:
                self._finish_step_through_hooks(add_to_buffer, action_noise, log_interval, step)
            else:
                step.ended = step.dones.nonzero()[0].tolist()  # A callback may have changed `dones`.
                trainer.store_step(replay_buffer, buffer_actions, step, action_noise, log_interval, self.dump_logs)

        take_idle_steps = partial(trainer.take_idle_steps, take_step, finish_step)
        return driver.rollout(
            callback, train_freq, env.num_envs, take_step, as_locals, finish_step, take_idle_steps=take_idle_steps
        )

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Choose the next actions, with exploration. Return them for the environments, and for the buffer."""
        trainer = self._trainer
        trainer.rule()  # This rebuilds the update rule if the policy has been replaced.
        # SB3 collects through `predict`, so the user's override of that must choose the actions here too.
        uses_predict = is_overridden(self, "predict") and trainer.behaviour.has_default_explorer()
        choose = self._actions_from_predict if uses_predict else None
        return trainer.act(learning_starts, action_noise, n_envs, choose)

    def _actions_from_predict(self, step: Step) -> np.ndarray:
        """Ask the user's ``predict`` for the next actions, and return them as the buffer stores them."""
        trainer = self._trainer
        options: dict[str, Any] = {}
        if step.action_masks is not None:
            options["action_masks"] = step.action_masks
        if trainer.memory.filter is not None:
            states, episode_starts = trainer.memory.position(step.n_envs)
            options["state"] = (states,)
            options["episode_start"] = episode_starts
        with already_normalized(self):
            actions = self.predict(trainer.observations, deterministic=False, **options)[0]
        return trainer.behaviour.actions.from_env(actions, step.n_envs, "`predict`")

    def _finish_step_through_hooks(
        self,
        add_to_buffer: Callable[[Outcome], None],
        action_noise: ActionNoise | None,
        log_interval: int | None,
        step: Outcome,
    ) -> None:
        """Do all that follows a step, once the callbacks have seen it. The step may come from a remote worker."""
        trainer = self._trainer
        self._update_info_buffer(step.infos, step.dones)
        add_to_buffer(step)
        self._update_current_progress_remaining(trainer.num_timesteps, trainer.total_timesteps)
        self._on_step()
        ended = step.dones.nonzero()[0].tolist()  # Not `step.ended`, since a callback may have changed `dones`.
        if ended:
            trainer.end_episodes(ended, action_noise, log_interval, self.dump_logs)

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Observations,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: Infos,
    ) -> None:
        """Add one step of all environments to the buffer, and make ``new_obs`` the current observations."""
        ended = dones.nonzero()[0].tolist()
        self._trainer.store(replay_buffer, buffer_action, Outcome(new_obs, reward, dones, infos, ended))

    def _on_step(self) -> None:
        """For discrete actions, update epsilon, and the target network when it is due."""
        self._trainer.after_step()

    # ---- Training

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Sample a batch, take a gradient step and update the priorities, ``gradient_steps`` times."""
        trainer = self._trainer
        if trainer.driver.user_code_may_run:  # That code may have changed a setting, or filled the buffer itself.
            self._apply_changed_settings()
            trainer.observation_scaling.catch_up(trainer.buffer)
        sampler = trainer.sampler()
        if trainer.driver.calls_hooks:
            self._update_learning_rate(trainer.optimizers())
        else:
            trainer.set_learning_rate(trainer.optimizers())
        trainer.update(sampler, gradient_steps, batch_size)
        trainer.update_log.record(trainer.logger)

    def dump_logs(self) -> None:
        """Write the logs, with the values that the trainer has gathered since the last time."""
        self._trainer.record_logs()
        super().dump_logs()
        self._trainer.imitation.restart_counts()
