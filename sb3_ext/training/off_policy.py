"""The off-policy loop: act, collect, store, sample, update. It reads in that order."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from statistics import fmean

import numpy as np
import torch as th
from gymnasium import Space
from stable_baselines3.common import buffers
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.type_aliases import TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.auto_scale.input_penalty import InputPenalty
from sb3_ext.auto_scale.scaling import Scaling
from sb3_ext.auto_scale.units_warning import UnitsWatch
from sb3_ext.datasets.demonstrations import add_demonstrations
from sb3_ext.envs.actions import branch_sizes
from sb3_ext.envs.observations import take
from sb3_ext.exploration.explorer import Step
from sb3_ext.exploration.param_noise import epsilon_distance
from sb3_ext.imitation.conservatism import Conservatism
from sb3_ext.imitation.guidance import Imitation
from sb3_ext.normalization import vec_normalize
from sb3_ext.replay import any_buffer, building
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.replay.sampler import Sampler
from sb3_ext.rules.base import Clock, Rule
from sb3_ext.schedules import _value_at
from sb3_ext.training.base import BaseTrainer
from sb3_ext.training.behaviour import Behaviour
from sb3_ext.training.collector import Outcome
from sb3_ext.training.update_log import ClippingWatch, UpdateLog, check_converging
from sb3_ext.training.warm_up import WarmUp
from sb3_ext.utils.type_aliases import Observations

_STATISTICS_SAMPLE = 10_000
_DEFAULT_ACTION_DISTANCE = 0.2


class Trainer(BaseTrainer[Rule], ABC):
    """``learn`` is the whole loop. A caller that has hooks to run between its stages calls those itself."""

    observations: Observations
    original_observations: Observations
    stand_in: VecEnv | None = None  # What callbacks get for the environment, while there is none.
    is_space_inferred: bool | None = None  # From logs. None once there has been an environment.

    def __init__(self, rule_class: type[Rule]):
        super().__init__(rule_class)
        settings, self.epsilon = self.settings, 0.0
        self.scaling, self.conservatism, self.warm_up = Scaling(settings), Conservatism(settings), WarmUp()
        self.behaviour = Behaviour(settings, self.generators, self.backend, self.scaling)
        self.imitation = Imitation(settings, self.conservatism, self.memory)
        self.input_penalty = InputPenalty(settings)
        self.units_watch, self.clipping = UnitsWatch(), ClippingWatch(settings)
        self.update_log = UpdateLog(self.scaling.widen_if_clipped, self.clipping)

    def learn(self, rounds: Iterator[int], log_interval: int | None, dump_logs: Callable[[], None]) -> None:
        """The rest of a run in which no code of the user's can change anything, so nothing is looked up twice."""
        settings, driver, interrupt, buffer = self.settings, self.driver, self.driver.interrupt, self.buffer
        env, sampler, optimizers = self.env_to_step(), self.sampler(), self.optimizers()
        with self.behaviour.policy_fixed():
            for _ in rounds:
                length, in_steps = settings.train_freq.frequency, settings.train_freq.unit is TrainFrequencyUnit.STEP
                while (driver.steps if in_steps else driver.episodes) < length:
                    if interrupt.is_requested:
                        interrupt.check()
                    env_actions, actions = self.act(settings.learning_starts, settings.action_noise, env.num_envs)
                    outcome = self.step(env, env_actions)
                    driver.steps += 1
                    self.take_in(buffer, actions, outcome, settings.action_noise, log_interval, dump_logs)
                n_updates = self.updates_due(driver.steps * env.num_envs - driver.gaps)
                driver.drop_rollout()
                if n_updates:
                    self.set_learning_rate(optimizers)
                    self.update(sampler, n_updates, settings.batch_size)

    # ---- The start of a run

    def check_run(self, num_timesteps: int, progress_remaining: float) -> None:
        if not self.conservatism.is_offline:
            self.behaviour.check_run()
            self.imitation.check_run(self.demonstrations is not None, num_timesteps, progress_remaining)

    def take_over_buffer(self, carries_on: bool, steps_now: int) -> None:
        """It may have been loaded, lost or replaced since the last run."""
        building.check_buffer(self.buffer, self.settings)
        if not carries_on or not any_buffer.leads_to(self.buffer, self.memory.inputs(self.raw_observations())):
            self.cut_episodes()
        self.warm_up.start_run(self.buffer, self.num_timesteps, steps_now, self.conservatism.has_learned)

    def pretrain(self, train: Callable[..., None]) -> None:
        """Take stock of the demonstrations, and call ``train`` for each update that is due before the first step."""
        imitation, logs = self.imitation, self.demonstrations
        self.scaling.catch_up(self.buffer)
        imitation.start_run(logs is not None, self.num_timesteps, self.settings.progress_remaining)
        if logs is None or imitation.pretrained_steps >= self.settings.pretrain_steps:
            return
        self.fit_normalizer(logs)
        imitation.is_pretraining = True
        try:
            while imitation.pretrained_steps < self.settings.pretrain_steps:
                self.driver.interrupt.check()
                train(gradient_steps=1, batch_size=self.settings.batch_size)
                imitation.pretrained_steps += 1
        finally:
            imitation.is_pretraining = False

    def fit_normalizer(self, logs: ReplayBuffer) -> None:
        """Before the first update, or the statistics would know one observation, and jump as soon as acting begins."""
        normalizer, size = self.normalization.vec_normalize, logs.size()
        if normalizer and normalizer.training and not self.has_policy_from_logs():
            some = take(logs.observations, (np.arange(0, size, max(size // _STATISTICS_SAMPLE, 1)), 0))
            vec_normalize.update_from_logs(normalizer, some, logs.rewards, logs.dones)
            if self.observations is not None:
                self.observations = normalizer.normalize_obs(self.raw_observations())

    def has_policy_from_logs(self) -> bool:
        return bool(self.imitation.pretrained_steps) or self.conservatism.has_learned

    def begin_episodes(self) -> None:
        self.memory.restart()
        normalizer = self.normalization.vec_normalize
        if normalizer is not None:
            self.original_observations = vec_normalize.raw_observations(normalizer, self.observations)
        if self.settings.action_noise is not None:
            self.settings.action_noise.reset()
        for env_index in range(self.n_envs):
            self.behaviour.begin_episode(env_index)

    # ---- Acting

    def act(
        self,
        learning_starts: int,
        action_noise: ActionNoise | None,
        n_envs: int,
        choose: Callable[[Step], np.ndarray] | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Actions for the environments, and the same as the buffer stores them.

        :param choose: Stands in for the explorer.
        """
        behaviour, masks, settings = self.behaviour, self.collector.masks, self.settings
        # A run that goes on without its buffer fills a new one by its policy.
        is_early = self.num_timesteps < learning_starts + self.warm_up.added and not self.has_policy_from_logs()
        is_random = is_early and self.num_timesteps < self.warm_up.last_step(learning_starts, self.total_timesteps)
        inputs = self.observations if self.memory.filter is None else self.memory.inputs(self.observations)
        if behaviour.is_epsilon_greedy and not is_random and choose is None and self.imitation.expert is None:
            actions = behaviour.epsilon_greedy(inputs, masks, n_envs, self.epsilon)  # It needs no `Step`.
            return behaviour.actions.to_env(actions), actions
        situation = inputs, masks, n_envs, self.num_timesteps, settings.progress_remaining, self.epsilon
        step = Step(*situation, self.generators.own, behaviour, self.logger, self.noise_target, self._noise_probe)
        actions = self.warm_up_actions(step) if is_random else (choose or behaviour.explore)(step)
        actions = behaviour.add_noise(actions, action_noise, step)
        if self.imitation.expert is not None:
            actions = self.imitation.let_expert_act(actions, self.raw_observations(), step)
        return behaviour.actions.to_env(actions), actions

    def warm_up_actions(self, step: Step) -> np.ndarray:
        return step.random_actions()

    def raw_observations(self) -> Observations:
        """The current observations, before ``VecNormalize``."""
        normalizer = self.normalization.vec_normalize
        return self.original_observations if normalizer is not None and normalizer.norm_obs else self.observations

    @abstractmethod
    def noise_target(self) -> float:
        """How far parameter noise should move the policy."""

    def _noise_probe(self) -> tuple[Observations, Observations]:
        if not self.buffer.size():
            return self.memory.inputs(self.observations), self.raw_observations()
        raw = any_buffer.sample_observations(self.buffer, self.settings.batch_size, self.generators.own)
        normalizer = self.normalization.vec_normalize
        return raw if normalizer is None else normalizer.normalize_obs(raw), self.memory.plain(raw)

    # ---- Storing

    @cached_property
    def buffer(self) -> buffers.ReplayBuffer:
        """Built at first use, so that a model loaded to predict needs neither the memory nor, for HER, an env."""
        buffer = self.empty_buffer()
        self.add_demonstrations(buffer, self.settings.demonstrations)
        return buffer

    def add_demonstrations(self, buffer: buffers.ReplayBuffer, source: object) -> None:
        add_demonstrations(buffer, source, self.memory.filter)

    @property
    def input_space(self) -> Space:
        """Of the networks and the buffer."""
        return self.observation_space if self.memory.filter is None else self.memory.filter.space

    def empty_buffer(self) -> ReplayBuffer:
        return building.empty_buffer(self.settings, self.input_space, self.action_space, self.n_envs, self.env)

    @property
    def built_buffer(self) -> buffers.ReplayBuffer | None:
        return vars(self).get("buffer")

    @property
    def demonstrations(self) -> ReplayBuffer | None:
        return getattr(self.buffer, "demonstrations", None)

    def what_cannot_skip_gaps(self) -> str | None:
        return None if any_buffer.samples_as_ours(self.buffer) else f"The buffer {type(self.buffer).__name__}"

    def take_in(
        self,
        buffer: buffers.ReplayBuffer,
        actions: np.ndarray,
        outcome: Outcome,
        noise: ActionNoise | None,
        log_interval: int | None,
        dump_logs: Callable[[], None],
    ) -> None:
        """All that follows a step."""
        infos, ended = outcome.infos, outcome.ended
        # In a Gymnasium vector environment, only an episode's end has news.
        reads_all = self.collector.adapter is None or self.driver.user_code_may_run
        for info in infos if reads_all else map(infos.__getitem__, ended):
            if (score := info.get("episode")) is not None:
                self.episode_infos.append(score)
        for index in ended:
            if (success := infos[index].get("is_success")) is not None:
                self.successes.append(success)
        self.store(buffer, actions, outcome)
        self.update_progress(self.num_timesteps, self.total_timesteps)
        self.after_step()
        if ended:
            self.end_episodes(ended, noise, log_interval, dump_logs)

    def store(self, buffer: buffers.ReplayBuffer, actions: np.ndarray, outcome: Outcome) -> None:
        """Add the step that these actions took, and move on to where it led."""
        collector, normalizer = self.collector, self.normalization.vec_normalize
        before = self.observations if normalizer is None else self.raw_observations()
        transition, after = collector.transition(before, actions, outcome, normalizer)
        if self.memory.filter is not None:
            transition = self.memory.take_in(transition, collector.gaps)
        buffer.add(*transition)  # type: ignore[arg-type]
        if collector.gaps is not None:
            buffer._mark_gaps(collector.gaps)  # type: ignore[attr-defined]
        if self.scaling.scale is not None:
            self.scaling.add_step(transition, gaps=collector.gaps)
        self.observations, self.original_observations = outcome.observations, after

    def after_step(self) -> None:
        """Whatever goes by the count of steps."""

    def end_episodes(
        self, ended: list[int], noise: ActionNoise | None, log_interval: int | None, dump_logs: Callable[[], None]
    ) -> None:
        self.driver.episodes += len(ended)
        for env_index in ended:
            self.n_episodes += 1
            if isinstance(noise, VectorizedActionNoise):
                noise.reset([env_index])
            elif noise is not None:
                noise.reset()
            self.behaviour.begin_episode(env_index)
            if log_interval is not None and self.n_episodes % log_interval == 0:
                dump_logs()

    def cut_episodes(self) -> None:
        if self.built_buffer is not None:
            any_buffer.cut_episodes(self.buffer)

    # ---- Updating

    def updates_due(self, n_transitions: int) -> int:
        """After a rollout of this size."""
        if self.num_timesteps <= self.warm_up.last_step(self.settings.learning_starts, self.total_timesteps):
            return 0
        return self.settings.gradient_steps if self.settings.gradient_steps >= 0 else n_transitions

    def sampler(self) -> Sampler:
        return Sampler(self.buffer, self.normalization.vec_normalize, self.settings, self.generators.sb3)

    def optimizers(self) -> list[th.optim.Optimizer]:
        return [trained.optimizer for trained in self.rule().networks]

    def set_learning_rate(self, optimizers: list[th.optim.Optimizer]) -> None:
        rate = self.update_log.unrecorded["train/learning_rate"] = self.lr_schedule(self.settings.progress_remaining)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate

    def update(self, sampler: Sampler, gradient_steps: int, batch_size: int) -> None:
        """Sample, take a gradient step and update the priorities, ``gradient_steps`` times."""
        settings, scaling, imitation, conservatism = self.settings, self.scaling, self.imitation, self.conservatism
        rule, log, rng, progress = self.rule(), self.update_log, self.generators.own, settings.progress_remaining
        is_from_logs = conservatism.is_offline or imitation.is_pretraining
        imitates = not conservatism.is_offline and (imitation.expert is not None or sampler.demonstrations is not None)
        if (beta := sampler.follow_schedules()) is not None:
            log.unrecorded["train/priority_beta"] = beta
        if settings.critic_learning_rate is not None:
            rate = log.unrecorded["train/critic_learning_rate"] = _value_at(settings.critic_learning_rate, progress)
            for group in rule.networks[-1].optimizer.param_groups:
                group["lr"] = rate
        if settings.auto_scale:
            scaling.check_observations(self.buffer)
            sample = partial(sampler.sample, only_demonstrations=is_from_logs)
            scaling.follow_returns(rule.networks[-1], self.backend.head, sample, self.n_updates, gradient_steps)
        elif self.normalization.vec_normalize is None:
            self.units_watch.look(sampler.demonstrations if conservatism.is_offline else self.buffer, settings)

        for _ in range(gradient_steps):
            batch = sampler.sample(batch_size, is_from_logs)
            if settings.auto_scale:
                scaling.rescale(batch)
            conservatism.mark(batch, self.n_updates)
            if imitates:
                imitation.mark(batch, progress, rng)
            logged, priorities = rule.update(batch, Clock(self.n_updates, self.num_timesteps, is_from_logs), rng)
            if priorities is not None and settings.prioritized:
                check_converging(float(priorities.sum()), self.num_timesteps)
                sampler.update_priorities(batch, priorities)
            self.n_updates += 1
            if settings.auto_scale:
                self.input_penalty.after_update(self.n_updates, rule.networks, self.buffer, self.memory.filter)
            if self.are_targets_due(is_from_logs):
                rule.update_targets()
            log.unread.append(scaling.logs_in_env_units(logged) if settings.auto_scale else logged)

        log.unrecorded["train/n_updates"] = self.n_updates
        if settings.device.type == "cpu" or log.is_due() or not self.driver.is_running:
            log.read(self.num_timesteps)

    @abstractmethod
    def are_targets_due(self, is_from_logs: bool) -> bool:
        """Whether the target networks move after the latest update."""

    def record_logs(self) -> None:
        """Bring the logger up to date."""
        self.update_log.read(self.num_timesteps)
        self.update_log.record(self.logger)


class DiscreteTrainer(Trainer):
    """Epsilon and the target network go by the steps in the environments."""

    epsilon_schedule: Callable[[float], float]

    def __init__(self, rule_class: type[Rule]):
        super().__init__(rule_class)
        self.n_vector_steps = 0

    def after_step(self) -> None:
        self.n_vector_steps += 1
        if self.n_vector_steps % (self.settings.target_update_interval // self.n_envs or 1) == 0:
            self.rule().update_targets()
        self.epsilon = self.epsilon_schedule(self.settings.progress_remaining)
        if self.driver.user_code_may_run:
            self.logger.record("rollout/exploration_rate", self.epsilon)
        else:
            self.update_log.unrecorded["rollout/exploration_rate"] = self.epsilon

    def are_targets_due(self, is_from_logs: bool) -> bool:
        """Learning from logs takes no steps, so the interval counts the updates that as many steps would bring."""
        if not is_from_logs:
            return False
        settings, imitation, (frequency, unit) = self.settings, self.imitation, self.settings.train_freq
        count = imitation.pretrained_steps + 1 if imitation.is_pretraining else self.n_updates
        is_level = settings.gradient_steps < 0 or unit == TrainFrequencyUnit.EPISODE
        updates_per_step = 1.0 if is_level else settings.gradient_steps / (frequency * self.n_envs)
        return count % max(round(settings.target_update_interval * updates_per_step), 1) == 0

    def noise_target(self) -> float:
        distance, progress = self.settings.param_noise_distance, self.settings.progress_remaining
        if distance is not None:
            return _value_at(distance, progress)
        epsilon = self.epsilon_schedule(progress)
        return fmean(epsilon_distance(epsilon, size) for size in branch_sizes(self.action_space))


class ContinuousTrainer(Trainer):
    """The target networks go by the updates."""

    def are_targets_due(self, is_from_logs: bool) -> bool:
        return self.n_updates % (self.settings.target_update_interval * self.settings.policy_delay) == 0

    def noise_target(self) -> float:
        distance = self.settings.param_noise_distance
        return _DEFAULT_ACTION_DISTANCE if distance is None else _value_at(distance, self.settings.progress_remaining)
