"""The off-policy training loop: act, step the environments, store, sample, update. The methods come in that order.

There are two ways through these stages. ``OffPolicyTrainer.learn`` calls them directly, when no code of the user's can
run between them. Otherwise the algorithm class runs SB3's loop, with its callbacks and hooks, and each hook calls the
stage here. The direct loop is kept because it takes 60 microseconds a step, against 102 through the hooks.

Subclasses say when the target networks move: ``DiscreteTrainer`` and ``ContinuousTrainer`` below, and ``sac.py``.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from statistics import fmean

import numpy as np
import torch as th
from stable_baselines3.common import buffers
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.type_aliases import TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.auto_scale.input_penalty import InputPenalty
from sb3_ext.auto_scale.observation_scaling import ObservationScaling
from sb3_ext.auto_scale.return_scaling import ReturnScaling
from sb3_ext.auto_scale.units_warning import UnitsWatch
from sb3_ext.datasets.demonstrations import add_demonstrations
from sb3_ext.envs.actions import branch_sizes
from sb3_ext.envs.observations import select_rows
from sb3_ext.exploration.explorer import Step
from sb3_ext.exploration.loops import LoopBreaker
from sb3_ext.exploration.param_noise import epsilon_distance
from sb3_ext.imitation.conservatism import Conservatism
from sb3_ext.imitation.guidance import Imitation
from sb3_ext.normalization import vec_normalize
from sb3_ext.replay import any_buffer, building
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.replay.sampler import Sampler
from sb3_ext.rules.base import Clock, Rule
from sb3_ext.schedules import schedule_value
from sb3_ext.training.base import BaseTrainer
from sb3_ext.training.behaviour import Behaviour
from sb3_ext.training.collector import Outcome
from sb3_ext.training.update_log import ClippingWatch, UpdateLog, check_converging
from sb3_ext.training.warm_up import WarmUp
from sb3_ext.utils.type_aliases import Observations

# VecNormalize's first statistics come from about this many demonstrated observations, which bounds the time taken.
_STATISTICS_SAMPLE_SIZE = 10_000
# How far parameter noise moves continuous actions by default, as a root mean square in [-1, 1].
_DEFAULT_ACTION_DISTANCE = 0.2


class OffPolicyTrainer(BaseTrainer[Rule], ABC):
    """Trains a policy from a replay buffer, which it fills by acting in the environments."""

    observations: Observations
    original_observations: Observations
    # What callbacks get as the environment during `learn_offline`, if the model has none.
    stand_in: VecEnv | None = None
    # For a model built with `env=None`: whether its observation space was inferred from the logs, or given.
    # None once the model has an environment with that space.
    is_space_inferred: bool | None = None

    def __init__(self, rule_class: type[Rule]):
        super().__init__(rule_class)
        settings = self.settings
        self.epsilon = 0.0  # SB3's `exploration_rate`.
        self.observation_scaling = ObservationScaling()
        self.return_scaling = ReturnScaling(settings)
        self.conservatism = Conservatism(settings)
        self.warm_up = WarmUp()
        self.behaviour = Behaviour(settings, self.generators, self.backend, self.return_scaling)
        self.loop_breaker = LoopBreaker()
        self.imitation = Imitation(settings, self.conservatism, self.memory)
        self.input_penalty = InputPenalty(settings)
        self.units_watch = UnitsWatch()
        self.clipping = ClippingWatch(settings)
        self.update_log = UpdateLog(self.clipping)

    def learn(self, rounds: Iterator[int], log_interval: int | None, dump_logs: Callable[[], None]) -> None:
        """Run the loop while no callback or hook acts. Nothing can then replace a part, so each is looked up once.

        :param rounds: Yields once for each rollout; see ``BaseTrainer.rounds``.
        :param log_interval: The number of episodes between calls to ``dump_logs``, or None for no calls.
        :param dump_logs: Writes out the log.
        """
        settings = self.settings
        driver = self.driver
        interrupt = driver.interrupt
        buffer = self.buffer
        env = self.env_to_step()
        sampler = self.sampler()
        optimizers = self.optimizers()
        with self.behaviour.policy_fixed():
            for _ in rounds:
                # Collect a rollout.
                length = settings.train_freq.frequency
                counts_steps = settings.train_freq.unit is TrainFrequencyUnit.STEP
                while (driver.steps if counts_steps else driver.episodes) < length:
                    if interrupt.is_requested:
                        interrupt.check()
                    env_actions, actions = self.act(settings.learning_starts, settings.action_noise, env.num_envs)
                    outcome = self.step(env, env_actions)
                    driver.steps += 1
                    self.store_step(buffer, actions, outcome, settings.action_noise, log_interval, dump_logs)

                # Update the networks.
                n_updates = self.updates_due(driver.steps * env.num_envs - driver.autoreset_steps)
                driver.drop_rollout()
                if n_updates:
                    self.set_learning_rate(optimizers)
                    self.update(sampler, n_updates, settings.batch_size)

    # ---- Starting a run

    def check_run(self, num_timesteps: int, progress_remaining: float) -> None:
        """Raise if the run lacks something that files do not hold, such as an expert. Offline runs need none of it."""
        if not self.conservatism.is_offline:
            self.behaviour.check_run()
            self.imitation.check_run(self.demonstrations is not None, num_timesteps, progress_remaining)

    def prepare_buffer(self, continues_run: bool, steps_now: int) -> None:
        """Prepare the replay buffer for a run. It may have been loaded, lost or replaced since the last one.

        :param continues_run: Whether the run continues the open episodes.
        :param steps_now: ``num_timesteps`` at the start of the run.
        """
        building.check_buffer(self.buffer, self.settings)
        # Its latest transitions must lead to the current observations, or n-step returns would join two episodes.
        if not continues_run or not any_buffer.open_episodes_stand_at(
            self.buffer, self.memory.inputs(self.raw_observations())
        ):
            self.cut_episodes()
        self.warm_up.start_run(self.buffer, self.num_timesteps, steps_now, self.conservatism.has_learned)

    def pretrain(self, train: Callable[..., None]) -> None:
        """Account for any new demonstrations, and call SB3's ``train`` for each of the ``pretrain_steps`` still due."""
        imitation = self.imitation
        demonstrations = self.demonstrations
        self.observation_scaling.catch_up(self.buffer)
        imitation.start_run(demonstrations is not None, self.num_timesteps, self.settings.progress_remaining)
        if demonstrations is None or imitation.pretrained_steps >= self.settings.pretrain_steps:
            return
        self.fit_normalizer(demonstrations)
        imitation.is_pretraining = True
        try:
            while imitation.pretrained_steps < self.settings.pretrain_steps:
                self.driver.interrupt.check()
                train(gradient_steps=1, batch_size=self.settings.batch_size)
                imitation.pretrained_steps += 1
        finally:
            imitation.is_pretraining = False

    def fit_normalizer(self, logs: ReplayBuffer) -> None:
        """Give ``VecNormalize`` the statistics of the logs, before the first update on them.

        Otherwise its statistics would rest on one observation, and jump as soon as acting begins.
        """
        normalizer = self.normalization.vec_normalize
        if not normalizer or not normalizer.training or self.has_policy_from_logs():
            return
        stride = max(logs.size() // _STATISTICS_SAMPLE_SIZE, 1)
        rows = np.arange(0, logs.size(), stride)
        observations = select_rows(logs.observations, (rows, 0))  # Logs are stored as one environment.
        vec_normalize.update_from_logs(normalizer, observations, logs.rewards, logs.dones)
        if self.observations is not None:
            self.observations = normalizer.normalize_obs(self.raw_observations())

    def has_policy_from_logs(self) -> bool:
        """Return whether the policy has been pretrained, or trained by ``learn_offline``."""
        return bool(self.imitation.pretrained_steps) or self.conservatism.has_learned

    def begin_episodes(self) -> None:
        """Restart the memory traces, the action noise and the explorer, after all environments were reset."""
        self.memory.restart()
        normalizer = self.normalization.vec_normalize
        if normalizer is not None:
            self.original_observations = vec_normalize.raw_observations(normalizer, self.observations)
        if self.settings.action_noise is not None:
            self.settings.action_noise.reset()
        for env_index in range(self.n_envs):
            self.behaviour.begin_episode(env_index)
            self.loop_breaker.begin_episode(env_index)

    # ---- Acting

    def act(
        self,
        learning_starts: int,
        action_noise: ActionNoise | None,
        n_envs: int,
        choose: Callable[[Step], np.ndarray] | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Choose an action for each environment, as SB3's ``_sample_action`` does.

        :param choose: Chooses the actions after the warm-up, in place of the explorer.
        :return: The actions as the environments take them, and as the replay buffer stores them.
        """
        behaviour = self.behaviour
        masks = self.collector.masks
        # The first condition lets a run that resumes without its buffer refill it by its policy, not at random.
        is_random = (
            self.num_timesteps < learning_starts + self.warm_up.added
            and not self.has_policy_from_logs()
            and self.num_timesteps < self.warm_up.last_step(learning_starts, self.total_timesteps)
        )
        inputs = self.observations if self.memory.filter is None else self.memory.inputs(self.observations)
        if behaviour.is_epsilon_greedy and not is_random and choose is None and self.imitation.expert is None:
            # The commonest case takes a short cut, which saves building a `Step`.
            epsilon = self._epsilons_against_loops(n_envs) if self.loop_breaker.is_on else self.epsilon
            actions = behaviour.epsilon_greedy(inputs, masks, n_envs, epsilon)
            return behaviour.actions.to_env(actions), actions

        step = Step(
            inputs,
            masks,
            n_envs,
            self.num_timesteps,
            self.settings.progress_remaining,
            self.epsilon,
            self.generators.own,
            behaviour,
            self.logger,
            self.noise_target,
            self._noise_probe,
        )
        if is_random:
            actions = self.warm_up_actions(step)
        elif choose is not None:
            actions = choose(step)
        else:
            actions = behaviour.explore(step)
        actions = behaviour.add_noise(actions, action_noise, step)
        if self.imitation.expert is not None:
            actions = self.imitation.let_expert_act(actions, self.raw_observations(), step)
        return behaviour.actions.to_env(actions), actions

    def _epsilons_against_loops(self, n_envs: int) -> float | np.ndarray:
        """Return an epsilon for each environment that leads out of loops, or the usual one where that would harm."""
        if (
            self.epsilon == 0  # The model is meant to explore in another way, or not at all.
            or self.memory.filter is not None  # The same observation need not be the same situation.
            or self.has_policy_from_logs()  # It has learnt from rewards that were not counted.
        ):
            return self.epsilon
        return self.loop_breaker.epsilons(self.raw_observations(), n_envs, self.epsilon)

    def warm_up_actions(self, step: Step) -> np.ndarray:
        """Choose the actions for a step of the warm-up."""
        return step.random_actions()

    def raw_observations(self) -> Observations:
        """Return the current observations, before ``VecNormalize``."""
        normalizer = self.normalization.vec_normalize
        if normalizer is not None and normalizer.norm_obs:
            return self.original_observations
        return self.observations

    @abstractmethod
    def noise_target(self) -> float:
        """Return the distance by which parameter noise should now move the policy."""

    def _noise_probe(self) -> tuple[Observations, Observations]:
        """Sample observations on which to measure parameter noise: as the networks take them, and raw."""
        if not self.buffer.size():
            return self.memory.inputs(self.observations), self.raw_observations()
        stored = any_buffer.sample_observations(self.buffer, self.settings.batch_size, self.generators.own)
        normalizer = self.normalization.vec_normalize
        inputs = stored if normalizer is None else normalizer.normalize_obs(stored)
        return inputs, self.memory.plain(stored)

    # ---- Storing

    @cached_property
    def buffer(self) -> buffers.ReplayBuffer:
        """The replay buffer. It is built at first use, so a model that only predicts needs no RAM or env for it."""
        buffer = self.empty_buffer()
        self.add_demonstrations(buffer, self.settings.demonstrations)
        return buffer

    @property
    def built_buffer(self) -> buffers.ReplayBuffer | None:
        """The replay buffer, or None if it has not been built yet."""
        return vars(self).get("buffer")

    @property
    def demonstrations(self) -> ReplayBuffer | None:
        """The demonstrations, which the replay buffer keeps in a buffer of their own, or None."""
        return getattr(self.buffer, "demonstrations", None)

    def empty_buffer(self) -> ReplayBuffer:
        """Build a replay buffer for the current settings and spaces."""
        return building.empty_buffer(self.settings, self.input_space, self.actions.space, self.n_envs, self.env)

    def add_demonstrations(self, buffer: buffers.ReplayBuffer, source: object) -> None:
        """Put ``source``, which is anything that ``demonstrations=`` takes, into ``buffer`` with its memory traces."""
        add_demonstrations(buffer, source, self.actions, self.memory.filter)

    def what_cannot_skip_autoresets(self) -> str | None:
        """Name the replay buffer if its own ``sample`` would return autoreset steps."""
        if any_buffer.has_built_in_sampling(self.buffer):
            return None
        return f"The buffer {type(self.buffer).__name__}"

    def store_step(
        self,
        buffer: buffers.ReplayBuffer,
        actions: np.ndarray,
        outcome: Outcome,
        noise: ActionNoise | None,
        log_interval: int | None,
        dump_logs: Callable[[], None],
    ) -> None:
        """Do all that follows a step: note episodes' statistics, store it, advance the schedules, and end episodes."""
        infos = outcome.infos
        ended = outcome.ended
        # A Gymnasium vector environment reports an episode only at its end, so the other infos need not be read.
        reads_all_infos = self.collector.adapter is None or self.driver.user_code_may_run
        infos_to_read = infos if reads_all_infos else map(infos.__getitem__, ended)
        for info in infos_to_read:
            episode_info = info.get("episode")
            if episode_info is not None:
                self.episode_infos.append(episode_info)
        for index in ended:
            success = infos[index].get("is_success")
            if success is not None:
                self.successes.append(success)

        self.store(buffer, actions, outcome)
        self.update_progress(self.num_timesteps, self.total_timesteps)
        self.after_step()
        if ended:
            self.end_episodes(ended, noise, log_interval, dump_logs)

    def store(self, buffer: buffers.ReplayBuffer, actions: np.ndarray, outcome: Outcome) -> None:
        """Add a step's transitions to ``buffer``, and make its observations the current ones."""
        collector = self.collector
        normalizer = self.normalization.vec_normalize
        raw_before = self.observations if normalizer is None else self.raw_observations()
        transition, raw_after = collector.transition(raw_before, actions, outcome, normalizer)
        if self.memory.filter is not None:
            transition = self.memory.add_step(transition, collector.autoresets)
        buffer.add(*transition)  # type: ignore[arg-type]
        if collector.autoresets is not None:
            buffer._mark_autoreset_steps(collector.autoresets)  # type: ignore[attr-defined]
        if self.observation_scaling.scale is not None:
            self.observation_scaling.add_step(transition, gaps=collector.autoresets)
        if self.loop_breaker.is_on:
            self.loop_breaker.count_rewards(transition.rewards)
        self.observations = outcome.observations
        self.original_observations = raw_after

    def after_step(self) -> None:
        """Do what is due after each vector step, as SB3's ``_on_step`` does."""

    def end_episodes(
        self, ended: list[int], noise: ActionNoise | None, log_interval: int | None, dump_logs: Callable[[], None]
    ) -> None:
        """Count the episodes of the environments in ``ended``, restart their exploration, and log if that is due."""
        self.driver.episodes += len(ended)
        for env_index in ended:
            self.n_episodes += 1
            if noise is not None:
                _reset_noise(noise, env_index)
            self.behaviour.begin_episode(env_index)
            self.loop_breaker.begin_episode(env_index)
            if log_interval is not None and self.n_episodes % log_interval == 0:
                dump_logs()

    def cut_episodes(self) -> None:
        """End the open episodes in the replay buffer, as a time limit would."""
        if self.built_buffer is not None:
            any_buffer.cut_episodes(self.buffer)

    # ---- Updating

    def updates_due(self, n_transitions: int) -> int:
        """Return the number of updates that follow a rollout of ``n_transitions``."""
        if self.num_timesteps <= self.warm_up.last_step(self.settings.learning_starts, self.total_timesteps):
            return 0
        if self.settings.gradient_steps < 0:  # SB3's way to ask for one update per transition.
            return n_transitions
        return self.settings.gradient_steps

    def sampler(self) -> Sampler:
        """Build a sampler for the current replay buffer and ``VecNormalize``."""
        normalizer = self.normalization.vec_normalize
        return Sampler(self.buffer, normalizer, self.settings, self.generators.sb3, self.conservatism.n_steps_in_logs())

    def optimizers(self) -> list[th.optim.Optimizer]:
        """List the optimisers that follow the schedule of ``learning_rate``."""
        return [trained.optimizer for trained in self.rule().networks]

    def set_learning_rate(self, optimizers: list[th.optim.Optimizer]) -> None:
        """Give ``optimizers`` the current value of the ``learning_rate`` schedule, and log it."""
        rate = self.lr_schedule(self.settings.progress_remaining)
        self.update_log.unrecorded["train/learning_rate"] = rate
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate

    def update(self, sampler: Sampler, gradient_steps: int, batch_size: int) -> None:
        """Sample a batch, take a gradient step, and update priorities and targets, ``gradient_steps`` times."""
        settings = self.settings
        return_scaling = self.return_scaling
        imitation = self.imitation
        conservatism = self.conservatism
        rule = self.rule()
        log = self.update_log
        rng = self.generators.own
        progress = settings.progress_remaining
        is_from_logs = conservatism.is_offline or imitation.is_pretraining
        imitates = not conservatism.is_offline and (imitation.expert is not None or sampler.demonstrations is not None)

        # Follow the schedules.
        beta = sampler.follow_schedules()
        if beta is not None:
            log.unrecorded["train/priority_beta"] = beta
        if settings.critic_learning_rate is not None:
            self._set_critic_learning_rate(rule, schedule_value(settings.critic_learning_rate, progress))

        # Follow the scale of the data, or without `auto_scale`, warn if that is far from 1.
        if settings.auto_scale:
            self.observation_scaling.check_observations(self.buffer)
        elif self.normalization.vec_normalize is None:
            source = sampler.demonstrations if conservatism.is_offline else self.buffer
            self.units_watch.warn_if_far_from_unit_scale(source, settings)

        for _ in range(gradient_steps):
            # Sample a batch, and add to it what the conservative and cloning losses need.
            batch = sampler.sample(batch_size, is_from_logs)
            if settings.auto_scale:
                return_scaling.follow_returns(rule, self.buffer, is_from_logs, self.n_updates)
                return_scaling.scale_rewards(batch)
            conservatism.mark(batch, self.n_updates)
            if imitates:
                imitation.mark(batch, progress, rng)

            # Take the gradient step.
            logged, priorities = rule.update(batch, Clock(self.n_updates, self.num_timesteps, is_from_logs), rng)
            if priorities is not None and settings.prioritized:
                check_converging(float(priorities.sum()), self.num_timesteps)  # Keep NaN out of the buffer.
                sampler.update_priorities(batch, priorities)
            self.n_updates += 1

            if settings.auto_scale:
                self.input_penalty.after_update(self.n_updates, rule.networks, self.buffer, self.memory.filter)
            if self.are_targets_due(is_from_logs):
                rule.update_targets()
            log.unread.append(return_scaling.logs_in_env_units(logged) if settings.auto_scale else logged)

        log.unrecorded["train/n_updates"] = self.n_updates
        # Reading results waits for a GPU, so during a run that is done only now and then.
        if settings.device.type == "cpu" or log.is_due() or not self.driver.is_running:
            log.read(self.num_timesteps)

    def _set_critic_learning_rate(self, rule: Rule, rate: float) -> None:
        self.update_log.unrecorded["train/critic_learning_rate"] = rate
        for group in rule.networks[-1].optimizer.param_groups:
            group["lr"] = rate

    @abstractmethod
    def are_targets_due(self, is_from_logs: bool) -> bool:
        """Return whether the target networks move after the latest update, which may be from logs alone."""

    def record_logs(self) -> None:
        """Pass everything that the updates have reported to the logger."""
        self.update_log.read(self.num_timesteps)
        self.update_log.record(self.logger)


class DiscreteTrainer(OffPolicyTrainer):
    """The trainer of the DQN family. As in SB3, epsilon and the target network follow the environments' steps."""

    epsilon_schedule: Callable[[float], float]

    def __init__(self, rule_class: type[Rule]):
        super().__init__(rule_class)
        self.n_vector_steps = 0  # SB3's `_n_calls`.

    def after_step(self) -> None:
        """Move the target network if that is due, and lower epsilon."""
        self.n_vector_steps += 1
        vector_steps_per_target_update = self.settings.target_update_interval // self.n_envs or 1
        if self.n_vector_steps % vector_steps_per_target_update == 0:
            self.rule().update_targets()
        self.epsilon = self.epsilon_schedule(self.settings.progress_remaining)
        if self.driver.user_code_may_run:  # A callback may read the logger at any step.
            self.logger.record("rollout/exploration_rate", self.epsilon)
        else:
            self.update_log.unrecorded["rollout/exploration_rate"] = self.epsilon

    def are_targets_due(self, is_from_logs: bool) -> bool:
        """Learning from logs takes no steps, so convert the interval to the updates that its steps would bring."""
        if not is_from_logs:
            return False  # `after_step` moves the target.
        settings = self.settings
        imitation = self.imitation
        frequency, unit = settings.train_freq
        if settings.gradient_steps < 0 or unit == TrainFrequencyUnit.EPISODE:
            updates_per_step = 1.0
        else:
            updates_per_step = settings.gradient_steps / (frequency * self.n_envs)
        interval = max(round(settings.target_update_interval * updates_per_step), 1)
        n_updates = imitation.pretrained_steps + 1 if imitation.is_pretraining else self.n_updates
        return n_updates % interval == 0

    def noise_target(self) -> float:
        """Return ``param_noise_distance``, or by default the KL divergence that epsilon-greedy would now cause."""
        progress = self.settings.progress_remaining
        if self.settings.param_noise_distance is not None:
            return schedule_value(self.settings.param_noise_distance, progress)
        epsilon = self.epsilon_schedule(progress)
        return fmean(epsilon_distance(epsilon, size) for size in branch_sizes(self.action_space))


class ContinuousTrainer(OffPolicyTrainer):
    """The trainer for continuous actions. The target networks follow the count of updates."""

    needs_box_actions = True

    def are_targets_due(self, is_from_logs: bool) -> bool:
        """Return true once in ``target_update_interval`` updates of the actor."""
        return self.n_updates % (self.settings.target_update_interval * self.settings.policy_delay) == 0

    def noise_target(self) -> float:
        """Return ``param_noise_distance``, or the default distance between actions."""
        if self.settings.param_noise_distance is None:
            return _DEFAULT_ACTION_DISTANCE
        return schedule_value(self.settings.param_noise_distance, self.settings.progress_remaining)


def _reset_noise(noise: ActionNoise, env_index: int) -> None:
    """Restart the action noise of one environment, or all of it if the environments share it."""
    if isinstance(noise, VectorizedActionNoise):
        noise.reset([env_index])
    else:
        noise.reset()
