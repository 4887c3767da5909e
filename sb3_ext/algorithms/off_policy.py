"""What the off-policy algorithms share. From ``learn`` on, this file follows a transition to a change of weights."""

from abc import abstractmethod
from functools import partial
from typing import Any, TypeVar

import numpy as np
from gymnasium.vector import VectorEnv
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, RolloutReturn, TrainFreq
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext._as_trained import as_trained
from sb3_ext._spaces import Observations
from sb3_ext.algorithms import offline, presets
from sb3_ext.algorithms.assembly import OffPolicyAssembly
from sb3_ext.algorithms.inspection import built_in_class, option_names
from sb3_ext.exploration.explorer import Step
from sb3_ext.replay import any_buffer, building
from sb3_ext.replay.sampler import Sampler
from sb3_ext.rules.base import Clock, Rule
from sb3_ext.saving import normalization
from sb3_ext.training.behaviour import is_users
from sb3_ext.training.driver import Locals
from sb3_ext.training.parts import Parts
from sb3_ext.training.update_log import check_converging
from sb3_ext.training.warm_up import WarmUp

SelfOffPolicy = TypeVar("SelfOffPolicy", bound="OffPolicy")


def _reset_noise(noise: ActionNoise, env_index: int) -> None:
    if isinstance(noise, VectorizedActionNoise):
        noise.reset([env_index])
    else:
        noise.reset()


class OffPolicy(OffPolicyAssembly):
    """The base of every off-policy algorithm here. The arguments up to ``device`` are SB3's.

    Of the others, a switch is off by default, and a number's default stands in brackets.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or a policy class.
    :param env: The environment or its id, a ``VecEnv``, or a Gymnasium ``VectorEnv``. ``None`` needs
        ``demonstrations`` and ``action_space``.
    :param learning_rate: The optimiser's step size (schedule).
    :param buffer_size: How many transitions the replay buffer keeps.
    :param learning_starts: Transitions that the buffer must hold before the first update. They are taken at random.
    :param batch_size: Transitions in each gradient step.
    :param tau: How far the target network moves at each of its updates; 1 is a hard copy.
    :param gamma: The discount factor (schedule). One that rises learns quickly at first, and looks far ahead later.
    :param train_freq: Steps between two rounds of updates, or ``(n, "episode")``.
    :param gradient_steps: Gradient steps in each round; -1 takes as many as environment steps.
    :param n_steps: How many rewards a target sums before it bootstraps.
    :param replay_buffer_class: Another buffer than ``sb3_ext.replay.ReplayBuffer``, such as SB3's for HER.
    :param replay_buffer_kwargs: Keywords for the buffer's class.
    :param optimize_memory_usage: Store a vector of 32 bytes or more once, and not again as a next observation.
    :param stats_window_size: How many of the latest episodes the logged means cover.
    :param tensorboard_log: A folder for TensorBoard's files; ``None`` writes none.
    :param policy_kwargs: Keywords for the policy class, such as ``net_arch`` or ``optimizer_class``.
    :param verbose: 0 prints nothing, and 1 prints the logs.
    :param seed: Seeds the weights, the exploration, the sampling and the environment.
    :param device: A torch device; ``"auto"`` takes a GPU if there is one.
    :param auto_scale: Standardise observations and scale returns inside the model, so that their units do not matter.
        ``None`` turns it on unless there is a ``VecNormalize`` or a given support, with which ``True`` is refused.
        That is the default, except in DQN, QRDQN, and DDPG and TD3 without ``n_atoms``, which keep SB3's.
        Each entry of a ``Box``, also in a Dict, is scaled by its running mean and standard deviation, and clipped at
        10 deviations; a constant one becomes 0. Wild readings are not counted: up to 5% that lie ten times as far out
        as all others. Images, and grids within [0, 1], stay as they are. Values are centred, and divided so that the
        discounted returns seen fill three quarters of [-10, 10]; a categorical head widens that range while its
        targets overflow it. When the range moves, the last layer is rewritten (van Hasselt et al. 2016) or refitted,
        so that the values stay. With a head or value network of your own, the range moves at the learning rate.
        The buffer keeps raw values. The statistics are saved with the policy; collection and demonstrations update
        them, and ``predict`` does not.
    :param prioritized: Replay transitions in proportion to their last error.
    :param priority_alpha: How much priorities count (0.6); 0 is uniform.
    :param priority_beta: The importance weights' exponent at the start (0.4); it rises to 1. A schedule is used as
        it is. It is logged as ``train/priority_beta``.
    :param priority_eps: Added to each priority (1e-6).
    :param param_noise: Explore with noisy weights, drawn for each episode (Plappert et al. 2018). Replaces
        epsilon-greedy. Normalisation layers get none. A draw is rescaled and repeated, ten times at most, until its
        distance is between half and twice the target; if it is still too far, the episode has the clean weights.
    :param param_noise_distance: How far the noisy policy should be from the clean one (schedule). For continuous
        actions it is a root-mean-square difference in [-1, 1] units, by default 0.2. For discrete ones it is the KL
        divergence between the softmaxes of Q, by default ``-log(1 - eps + eps / actions)`` at the current epsilon.
    :param param_noise_initial_std: The noise's scale before it adapts (0.1).
    :param param_noise_factor: Every 50 steps, the scale is divided by this (1.01) if a fresh perturbation is too far
        on a replay batch, and otherwise multiplied.
    :param param_noise_metric: ``metric(raw_observations, clean, perturbed) -> float`` in place of the usual distance.
        The last two are actions in [-1, 1], or Q-values. It is not saved.
    :param layer_norm: Normalise the hidden layers. By default, on with ``param_noise`` and off without.
    :param explorer: Your own rule: a subclass of ``sb3_ext.exploration.Explorer``, or an instance of one.
    :param expert: A function from a batch of raw observations to actions in the environment's units, an object with
        SB3's ``predict``, or the path of a saved model, which applies its own ``VecNormalize`` statistics. Images are
        channels-first. With ``use_masking``, an expert that has an ``action_masks`` parameter gets the masks. A wrong
        shape, a NaN, or an action outside the space or the mask is an error.
    :param expert_prob: The probability that the expert acts (schedule). By default 0.5, down to 0 at half time.
    :param expert_target_prob: The probability that a target follows the expert's next action (schedule).
        By default ``expert_prob``.
    :param bc_weight: The weight of the cloning loss (schedule). By default 1, down to 0 at half time.
        That loss is the mean squared error in [-1, 1] units, or for discrete actions the large-margin loss.
    :param q_filter: Clone only where the critic rates the expert's action higher. For DDPG, TD3 and D4PG.
    :param expert_margin: By how much the expert's action should lead the others (0.8), for discrete actions.
    :param demonstrations: Recorded transitions: a dict of arrays, an ``.npz`` file, an SB3 replay buffer, or a
        local Minari dataset (the object, its folder or its id; without Tuple, Text or nested Dict spaces). Arrays have
        a row for each transition: ``observations``, ``actions``, ``rewards``, ``next_observations``, ``terminations``
        and optionally ``truncations``, or SB3's ``dones`` and ``timeouts``. Dict observations are dicts, or keys such
        as ``observations/image``. ``use_masking`` needs ``action_masks`` and ``next_action_masks``. An n-step return
        stops where a row does not carry on from the one before. A file that is damaged, or would unpack to more than
        the free memory, is refused.
    :param demo_ratio: The share of each batch that comes from the demonstrations (0.25).
    :param pretrain_steps: Updates on the demonstrations alone, before the first step in the environment (0).
        They count over the model's life, so raise this to pretrain a loaded model again.
    :param conservatism: How closely ``learn_offline`` keeps to the logged actions (1); 0 lets it go anywhere.
        For discrete actions it multiplies CQL's loss (Kumar et al. 2020), whose weight matches the pull of the head's
        own loss at an error of 1/1500 of the range of the logs' returns. For continuous ones it multiplies the actor's
        squared distance to the logged action, as in TD3+BC (Fujimoto and Gu 2021) with alpha 2.5.
    :param action_space: With ``env=None``, the actions that are possible. A Minari dataset or a buffer has its own.
    :param observation_space: With ``env=None``. By default a ``Box`` in the shape of the demonstrations' observations,
        which gives way to the space of any environment of that shape.
    :param backend: ``"auto"`` uses the fused CPU path where it computes the same as ``"torch"``.
        ``"fused"`` insists on it.
    """

    @classmethod
    def auto(cls: type[SelfOffPolicy], env: GymEnv | str | None, **overrides: Any) -> SelfOffPolicy:
        """A model with settings that work untuned on a small task, in whatever units it has.

        ``auto_scale`` is on, the policy suits the observations, and action masks are used if there are any.
        The warm-up takes at most a fifth of a short run.

        :param env: The environment, or its id. ``None`` needs ``demonstrations`` and ``action_space``.
        :param overrides: Any of the constructor's arguments. ``policy_kwargs`` add to those chosen here.
        """
        made = seen = None if env is None else maybe_make_env(env, overrides.get("verbose", 0))
        if isinstance(made, VectorEnv):
            made = seen = cls._wrap_env(made)
        if made is None:
            seen = offline.absent_env(*map(overrides.get, ("demonstrations", "observation_space", "action_space")))[0]
        if not hasattr(seen, "observation_space"):
            raise ValueError(f"`env` must be an environment or the id of one, not {env!r:.200}")
        model = cls(env=made, **presets.settings_for(built_in_class(cls).__name__, option_names(cls), seen, overrides))
        if "learning_starts" not in overrides:
            model._parts.warm_up.chosen_by_auto = model.learning_starts
        return model

    def _make_parts(self) -> Parts:
        parts = super()._make_parts()
        parts.warm_up = WarmUp()
        return parts

    def learn(
        self: SelfOffPolicy,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfOffPolicy:
        """Train, as in SB3.

        :param total_timesteps: How many environment steps to take.
        :param callback: Called at every step.
        :param log_interval: Episodes between two logs.
        :param tb_log_name: The run's name in TensorBoard; by default the algorithm's.
        :param reset_num_timesteps: ``False`` carries on where the last call stopped, schedules included.
        :param progress_bar: Show a progress bar (needs ``tqdm`` and ``rich``).
        """
        name = tb_log_name or type(self).__name__
        run = self._run(total_timesteps, callback, log_interval, name, reset_num_timesteps, progress_bar)
        with run as (callback, rounds):
            self._before_first_step()
            for _ in rounds:
                rollout = self.collect_rollouts(
                    self.env,  # type: ignore[arg-type]
                    train_freq=self._parts.settings.train_freq,
                    action_noise=self.action_noise,
                    callback=callback,
                    learning_starts=self.learning_starts,
                    replay_buffer=self.replay_buffer,
                    log_interval=log_interval,
                )
                if not rollout.continue_training:
                    break
                self._train_after(rollout)
            self._parts.update_log.record(self.logger, self.num_timesteps)
        return self

    def learn_offline(
        self: SelfOffPolicy,
        n_updates: int,
        callback: MaybeCallback = None,
        *,
        log_interval: int | None = 1000,
        tb_log_name: str = "offline",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfOffPolicy:
        """Learn from the ``demonstrations`` alone, held to their actions by ``conservatism``.

        An update counts as a step, for schedules and callbacks. A later ``learn`` starts from the policy: it has no
        random warm-up, and an ``exploration_initial_eps`` of 1 becomes 0.1.

        :param n_updates: How many gradient steps to take.
        :param callback: Called after every update.
        :param log_interval: Updates between two logs.
        :param tb_log_name: The run's name in TensorBoard.
        :param reset_num_timesteps: ``False`` carries on where the last call stopped, schedules included.
        :param progress_bar: Show a progress bar (needs ``tqdm`` and ``rich``).
        """
        offline.learn(self, n_updates, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
        return self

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
        """Step the environments until the next update is due."""
        arguments = dict(locals(), continue_training=True)
        driver, is_own_env, is_own_buffer = self._parts.driver, env is self.env, replay_buffer is self.replay_buffer

        def take_step() -> Locals:
            current_env = self._env_to_step() if is_own_env else env
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
            new_obs, rewards, dones, infos = self._step_env(current_env, actions)
            step = arguments.copy()
            step["actions"], step["buffer_actions"], step["env"] = actions, buffer_actions, current_env
            step["new_obs"], step["rewards"], step["dones"], step["infos"] = new_obs, rewards, dones, infos
            step["num_collected_steps"], step["num_collected_episodes"] = driver.steps + 1, driver.episodes
            if is_own_buffer:
                step["replay_buffer"] = self.replay_buffer
            return step

        return driver.rollout(callback, train_freq, env.num_envs, take_step, self._store_step)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Actions for the environments, and the same as the buffer stores them."""
        parts = self._parts
        if parts.driver.user_code_may_run:
            self._rule()  # A callback may have replaced the policy.
        behaviour, masks = parts.behaviour, parts.collector.masks
        situation = self._last_obs, masks, n_envs, self.num_timesteps, self._current_progress_remaining
        private = behaviour, self.logger, self._noise_target, self._noise_probe
        step = Step(*situation, self.exploration_rate, parts.generators.own, *private)
        # A run that goes on without its buffer fills a new one by its policy.
        is_early = self.num_timesteps < learning_starts and not parts.has_policy_from_logs()
        if is_early and self.num_timesteps < parts.warm_up.last_step(learning_starts, self._total_timesteps):
            actions = step.random_actions()
        elif parts.driver.user_code_may_run and is_users(type(self).predict) and behaviour.has_default_explorer():
            keywords: Any = {} if masks is None else {"action_masks": masks}  # SB3 collects through `predict`.
            with as_trained(self):
                chosen = self.predict(self._last_obs, deterministic=False, **keywords)[0]
            actions = behaviour.actions.from_env(chosen, n_envs, "`predict`")
        else:
            actions = behaviour.explore(step)
        actions = behaviour.add_noise(actions, action_noise, step)
        if parts.imitation.expert is not None:
            actions = parts.imitation.let_expert_act(actions, self._raw_observations(), step)
        return behaviour.actions.to_env(actions), actions

    def _store_step(self, step: Locals) -> None:
        dones, infos = step["dones"], step["infos"]
        if (
            self._parts.collector.adapter is not None and not self._parts.driver.user_code_may_run
        ):  # Only an episode's end has news.
            self._update_info_buffer([infos[index] for index in dones.nonzero()[0].tolist()], dones[dones])
        else:
            self._update_info_buffer(infos, dones)
        self._store_transition(
            step["replay_buffer"], step["buffer_actions"], step["new_obs"], step["rewards"], dones, infos
        )
        self._after_step(dones, step["action_noise"], step["log_interval"])

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Observations,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        raw, ends, reward, infos = self._parts.collector.as_stored(
            self._vec_normalize_env, new_obs, reward, dones, infos
        )
        replay_buffer.add(self._raw_observations(), ends, buffer_action, reward, dones, infos)  # type: ignore[arg-type]
        if (gaps := self._parts.collector.gaps) is not None:
            replay_buffer._mark_gaps(gaps)  # type: ignore[attr-defined]
        self._parts.scaling.add_step(self._last_obs, reward, dones, infos, gaps=gaps)
        self._last_obs, self._last_original_obs = new_obs, raw

    def _after_step(self, dones: np.ndarray, action_noise: ActionNoise | None, log_interval: int | None) -> None:
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        self._on_step()
        for env_index in dones.nonzero()[0].tolist():
            self._episode_num += 1
            if action_noise is not None:
                _reset_noise(action_noise, env_index)
            self._parts.behaviour.explorer.reset(env_index)
            if log_interval is not None and self._episode_num % log_interval == 0 and self._has_readers():
                self.dump_logs()

    def _has_readers(self) -> bool:
        """With short episodes, logs that go nowhere would take much of a run's time."""
        is_custom = self._custom_logger or "dump_logs" in vars(self)
        return is_custom or self._parts.driver.user_code_may_run or bool(self.logger.output_formats)

    def _train_after(self, rollout: RolloutReturn) -> None:
        gradient_steps = self.gradient_steps if self.gradient_steps >= 0 else rollout.episode_timesteps
        warm_up_ends = self._parts.warm_up.last_step(self.learning_starts, self._total_timesteps)
        if gradient_steps > 0 and self.num_timesteps > warm_up_ends:
            self.train(batch_size=self.batch_size, gradient_steps=gradient_steps)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Sample, take a gradient step and update the priorities, ``gradient_steps`` times."""
        parts, progress, logger = self._parts, self._current_progress_remaining, self.logger
        if parts.driver.user_code_may_run:
            self._follow_settings()
            parts.scaling.catch_up(self.replay_buffer)
        settings, imitation, rng, rule = parts.settings, parts.imitation, parts.generators.own, self._rule()
        sampler = Sampler(self.replay_buffer, self._vec_normalize_env, settings, progress, parts.generators.sb3)
        is_offline = parts.conservatism.is_offline
        is_from_logs = is_offline or imitation.is_pretraining
        if not settings.auto_scale and self._vec_normalize_env is None:
            parts.units_watch(sampler.demonstrations if is_offline else self.replay_buffer, settings.discount)
        self._update_learning_rates(rule)
        if settings.auto_scale:
            parts.scaling.check_observations(self.replay_buffer)
            sample = partial(sampler.sample, only_demonstrations=is_from_logs)
            values, head = rule.networks[-1], parts.backend.head
            parts.scaling.follow_returns(values, head, sample, self._n_updates, gradient_steps)
        for _ in range(gradient_steps):
            batch = sampler.sample(batch_size, only_demonstrations=is_from_logs)
            parts.scaling.rescale(batch)
            parts.conservatism.mark(batch, self._n_updates)
            if not is_offline and (imitation.expert is not None or sampler.demonstrations is not None):
                imitation.mark(batch, progress, rng)
            clock = Clock(self._n_updates, self.num_timesteps, is_from_logs)
            logged, priorities = rule.update(batch, clock, rng)
            if priorities is not None:
                check_converging(float(priorities.sum()), self.num_timesteps)
                sampler.update_priorities(batch, priorities)
            self._n_updates += 1
            self._after_update(rule)
            parts.update_log.unread.append(parts.scaling.logs_in_env_units(logged))
        logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if sampler.beta is not None:
            logger.record("train/priority_beta", sampler.beta)
        if settings.device.type == "cpu" or parts.update_log.is_due() or not parts.driver.is_running:
            parts.update_log.read(self.num_timesteps)
            if parts.driver.user_code_may_run:  # Otherwise nothing looks before the next `dump_logs`.
                parts.update_log.record(logger, self.num_timesteps)

    def _update_learning_rates(self, rule: Rule) -> None:
        self._update_learning_rate([trained.optimizer for trained in rule.networks])

    @abstractmethod
    def _after_update(self, rule: Rule) -> None:
        """Update the target networks, if gradient steps make that due."""

    def dump_logs(self) -> None:
        self._parts.update_log.record(self.logger, self.num_timesteps)
        super().dump_logs()
        self._parts.imitation.restart_counts()

    # ---- What acting asks for

    def _raw_observations(self) -> Observations:
        """The current observations, before ``VecNormalize``."""
        normalizer = self._vec_normalize_env
        return self._last_original_obs if normalizer is not None and normalizer.norm_obs else self._last_obs

    @abstractmethod
    def _noise_target(self) -> float:
        """How far parameter noise should move the policy."""

    def _noise_probe(self) -> tuple[Observations, Observations]:
        if not self.replay_buffer.size():
            return self._last_obs, self._raw_observations()
        raw = any_buffer.sample_observations(self.replay_buffer, self.batch_size, self._parts.generators.own)
        return raw if self._vec_normalize_env is None else self._vec_normalize_env.normalize_obs(raw), raw

    # ---- The start of a run

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        carries_on, buffer = self._carries_on(reset_num_timesteps), self.replay_buffer
        building.check_buffer(buffer, self._parts.settings)
        if not carries_on or not any_buffer.leads_to(buffer, self._raw_observations()):
            self._cut_episodes()
        steps_now = 0 if reset_num_timesteps else self.num_timesteps
        self._parts.warm_up.start_run(buffer, self.num_timesteps, steps_now, self._parts.conservatism.has_learned)

        noise = self._noise_for_envs()
        self.action_noise = None if carries_on else noise  # Hidden from SB3, which would reset it.
        try:
            result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        finally:
            self.action_noise = noise
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        return result

    def _why_no_gaps(self) -> str | None:
        buffer = self.replay_buffer
        return None if any_buffer.samples_as_ours(buffer) else f"The buffer {type(buffer).__name__}"

    def _cut_episodes(self) -> None:
        if vars(self).get("replay_buffer") is not None:
            any_buffer.cut_episodes(self.replay_buffer)

    def _begin_episodes(self) -> None:
        if self._vec_normalize_env is not None:
            self._last_original_obs = normalization.raw_observations(self._vec_normalize_env, self._last_obs)
        if self.action_noise is not None:
            self.action_noise.reset()
        for env_index in range(self.n_envs):
            self._parts.behaviour.explorer.reset(env_index)

    def _before_first_step(self) -> None:
        parts, demonstrations = self._parts, getattr(self.replay_buffer, "demonstrations", None)
        parts.scaling.catch_up(self.replay_buffer)
        parts.imitation.start_run(demonstrations is not None, self.num_timesteps, self._current_progress_remaining)
        if demonstrations is not None and parts.imitation.pretrained_steps < self.pretrain_steps:
            self._pretrain(demonstrations)

    def _pretrain(self, demonstrations: Any) -> None:
        imitation = self._parts.imitation
        offline.fit_normalizer(self, demonstrations)
        imitation.is_pretraining = True
        try:
            while imitation.pretrained_steps < self.pretrain_steps:
                self._parts.driver.interrupt.check()
                self.train(gradient_steps=1, batch_size=self.batch_size)
                imitation.pretrained_steps += 1
        finally:
            imitation.is_pretraining = False
