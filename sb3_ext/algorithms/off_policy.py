"""What the off-policy algorithms share: their arguments, and SB3's hooks around the trainer's stages."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from gymnasium.vector import VectorEnv
from stable_baselines3.common import utils
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, RolloutReturn, TrainFreq
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.algorithms import presets
from sb3_ext.algorithms.assembly import OffPolicyAssembly
from sb3_ext.datasets.table_history import along_history
from sb3_ext.envs.observations import take
from sb3_ext.envs.vec_envs import made
from sb3_ext.exploration.explorer import Step
from sb3_ext.normalization.statistics import already_normalized
from sb3_ext.registry import Registration, option_names
from sb3_ext.settings import OffPolicyOptions
from sb3_ext.training import offline
from sb3_ext.training.collector import Outcome
from sb3_ext.utils.checks import checked, integer
from sb3_ext.utils.type_aliases import Infos, Observations, Recalled
from sb3_ext.utils.user_code import is_overridden

if TYPE_CHECKING:
    from pandas import DataFrame, Series

SelfOffPolicy = TypeVar("SelfOffPolicy", bound="OffPolicy")
_EPSILON_AFTER_LOGS = 0.1
_NO_ACTIONS = np.zeros(0)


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
        That is the default, except in the twins of SB3's classes, which keep SB3's unless they have ``n_atoms``,
        ``memory`` or ``demonstrations``.
        Each entry of a ``Box``, also in a Dict, is scaled by its running mean and standard deviation, and clipped at
        10 deviations; a constant one becomes 0. Wild readings are not counted: up to 5% that lie ten times as far out
        as all others. Images, and grids within [0, 1], stay as they are. Values are centred, and divided so that the
        discounted returns seen fill three quarters of [-10, 10]; a categorical head widens that range while its
        targets overflow it. When the range moves, the last layer is rewritten (van Hasselt et al. 2016) or refitted,
        so that the values stay. With a head or value network of your own, the range moves at the learning rate.
        The buffer keeps raw values. The statistics are saved with the policy; collection and demonstrations update
        them, and ``predict`` does not.
    :param memory: Also give the networks the episode's past: the last three changes in the observation and the last
        three actions, and running averages of both at decays of 0.7, 0.9 and 0.98. A number keeps that many steps in
        place of three. ``predict`` then needs ``state`` and ``episode_start``. The policy, the buffer and an explorer
        get one vector, the observation's entries first, or a Dict with the further key ``memory``.
        Images, HER, ``VecNormalize`` and ``NormalizeObservation`` are refused.
    :param input_penalty: With ``auto_scale``, how hard to shrink the weights of inputs that may be useless (1); 0 is
        off. Those are the entries that no chain of effects links to actions or rewards, and the traces of ``memory``
        that foretell little. It is a group lasso on the first layer, which eases as the buffer fills. It needs our
        buffer and MLPs, and Adam or RMSprop.
    :param prioritized: Replay transitions in proportion to their last error.
    :param priority_alpha: How much priorities count (0.6); 0 is uniform.
    :param priority_beta: The importance weights' exponent at the start (0.4); it rises to 1. A schedule is used as
        it is. It is logged as ``train/priority_beta``.
    :param priority_eps: Added to each priority (1e-6).
    :param recency: Replay newer transitions more (0). The chance of one goes as its place, counted from the oldest, to
        this power. Demonstrations are drawn evenly.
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
    :param q_filter: Clone only where the critic rates the expert's action higher. For classes with a critic.
    :param expert_margin: By how much the expert's action should lead the others (0.8), for discrete actions.
    :param demonstrations: Recorded transitions: a dict of arrays, an ``.npz`` or ``.hdf5`` file of them, what
        ``sb3_ext.offline.read_table`` returns, an SB3 replay buffer, or a
        local Minari dataset (the object, its folder or its id; without Tuple, Text or nested Dict spaces). Arrays have
        a row for each transition: ``observations``, ``actions``, ``rewards``, ``next_observations``, ``terminations``
        and optionally ``truncations``, or SB3's ``dones`` and ``timeouts``, or D4RL's ``terminals`` and ``timeouts``.
        Without ``next_observations``, each row leads to the next, and an episode's last row is only that unless it
        terminated. Dict observations are dicts, or keys such
        as ``observations/image``. ``use_masking`` needs ``action_masks`` and ``next_action_masks``. An n-step return
        stops where a row does not carry on from the one before. A file that is damaged, or would unpack to more than
        the free memory, is refused.
    :param demo_ratio: The share of each batch that comes from the demonstrations (0.25).
    :param pretrain_steps: Updates on the demonstrations alone, before the first step in the environment (0).
        They count over the model's life, so raise this to pretrain a loaded model again.
    :param conservatism: Multiplies the hold that keeps ``learn_offline`` to the logged actions (1), which is the
        tighter the less noise they have; 0 lets it go anywhere.
        For discrete actions it multiplies CQL's loss (Kumar et al. 2020), whose weight matches the pull of the head's
        own loss at an error of 1/1500 of the range of the logs' returns. For continuous ones it multiplies the actor's
        squared distance to the logged action, as in TD3+BC (Fujimoto and Gu 2021) with alpha 2.5.
    :param action_space: With ``env=None``, the actions that are possible. A Minari dataset, a buffer and a table
        whose actions are labels have their own.
    :param observation_space: With ``env=None``. By default a ``Box`` in the shape of the demonstrations' observations,
        which gives way to the space of any environment of that shape.
    :param backend: ``"auto"`` uses the fused CPU path where it computes the same as ``"torch"``.
        ``"fused"`` insists on it.
    """

    registration = Registration(
        auto={"learning_starts": 1000, "batch_size": 128, "layer_norm": True, "policy_kwargs": {"net_arch": [64, 64]}},
        search={
            **presets.SEARCHED_IN_ALL,
            "batch_size": [32, 64, 128, 256],
            "train_freq": [1, 4, 16, 64],
            "updates_per_step": [0.25, 0.5, 1.0],
            "n_steps": [1, 2, 3, 5],
            "prioritized": [False, True],
            "priority_alpha": (0.3, 0.8),
            "layer_norm": [False, True],
        },
        options=(OffPolicyOptions,),
    )

    @classmethod
    def auto(cls: type[SelfOffPolicy], env: GymEnv | str | None, **overrides: Any) -> SelfOffPolicy:
        """A model with settings that work untuned on a small task, in whatever units it has.

        ``auto_scale`` is on, the policy suits the observations, and masks are used if there is an
        ``action_masks()`` or the observation has an ``action_mask``. The warm-up takes at most a fifth of a short run.

        :param env: The environment, or its id. ``None`` needs ``demonstrations`` and ``action_space``.
        :param overrides: Any of the constructor's arguments. ``policy_kwargs`` add to those chosen here.
        """
        env = seen = cls._wrap_env(env) if isinstance(env, VectorEnv) else made(env)
        if env is None:
            seen = offline.absent_env(*map(overrides.get, ("demonstrations", "observation_space", "action_space")))[0]
        if not hasattr(seen, "observation_space"):
            raise ValueError(f"`env` must be an environment or the id of one, not {env!r:.200}")
        settings = presets.settings_for(cls.registration.auto, option_names(cls), seen, overrides)
        model = cls(env=env, **settings)
        if "device" not in overrides and settings.get("device") == "cpu":
            model._auto_chose_cpu = True
        if "learning_starts" not in overrides:
            model._trainer.warm_up.chosen_by_auto = model.learning_starts
        return model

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
        :param reset_num_timesteps: ``False`` carries on where the last call stopped, schedules included. ``True``
            starts the schedules again, with the weights and the buffer as they are.
        :param progress_bar: Show a progress bar (needs ``tqdm`` and ``rich``).
        """
        trainer, name = self._trainer, tb_log_name or type(self).__name__
        run = self._run(total_timesteps, callback, log_interval, name, reset_num_timesteps, progress_bar)
        with run as (callback, rounds):
            trainer.pretrain(self.train)
            if trainer.driver.user_code_may_run:
                self._learn_through_hooks(callback, rounds, log_interval)
            else:  # With short episodes, logs that go nowhere would take much of the time.
                is_read = self._custom_logger or self.logger.output_formats
                trainer.learn(rounds, log_interval if is_read else None, self.dump_logs)
            trainer.record_logs()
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
        trainer = self._trainer

        def train() -> None:
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self.train(gradient_steps=1, batch_size=self.batch_size)

        with offline.only_logs(trainer):
            n_updates = checked("n_updates", n_updates, integer(0))
            log_interval = None if log_interval is None else checked("log_interval", log_interval, integer(1))
            options = log_interval, tb_log_name, reset_num_timesteps, progress_bar
            with self._run(n_updates, callback, *options, self._setup_offline) as (callback, rounds):
                offline.learn(trainer, callback, rounds, train, log_interval, self.dump_logs)
        return self

    # ---- Tables

    def decide(self, table: "DataFrame | Series | Mapping[str, object] | str | os.PathLike") -> "DataFrame | Series":
        """The best action for each row, under the names and labels of the table that the model learnt from.

        :param table: A DataFrame, whose index the result keeps, or a file as for ``read_table``. It needs the columns
            of the observation and of any masks, in any order. A Series or a dict is one row, and gives a Series.
            With ``memory`` the rows are a history, which the columns of episodes, ends and times divide and order if
            it has them. Its columns of actions say what was done; without them, the model's own decisions count.
        """
        names, memory = self._trainer.names, self._trainer.memory.filter
        rows = names.read(table, self.observation_space, with_masks=self.use_masking, as_history=memory is not None)
        if not rows.observations.size:
            return rows.with_actions(_NO_ACTIONS)
        seen = self._prepare_table_observations(rows.observations)

        def predict(some: slice | np.ndarray, **options: Any) -> tuple[np.ndarray, Recalled]:
            options |= {} if rows.masks is None else {"action_masks": rows.masks[some]}
            return self.predict(take(seen, some), deterministic=True, **options)

        with already_normalized(self):
            if memory is None or rows.history is None:
                return rows.with_actions(predict(slice(None))[0])
            return rows.with_actions(along_history(predict, memory, seen, rows.history))

    def _complete_settings(self) -> None:
        super()._complete_settings()
        trainer = self._trainer
        has_env = self.env is not None and trainer.is_space_inferred is None
        self.demonstrations = trainer.names.aligned(trainer.settings.demonstrations, self.action_space, has_env)
        trainer.names.adopt(self.demonstrations)

    def _apply_setting(self, name: str) -> None:
        super()._apply_setting(name)
        if name == "demonstrations":
            self._trainer.names.adopt(self.demonstrations)

    # ---- The start of a run

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        carries_on = self._trainer.carries_on(reset_num_timesteps)
        self._trainer.take_over_buffer(carries_on, steps_now=0 if reset_num_timesteps else self.num_timesteps)
        noise = self._noise_for_envs()
        self.action_noise = None if carries_on else noise  # Hidden from SB3, which would reset it.
        try:
            result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        finally:
            self.action_noise = noise
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        return result

    def _setup_offline(
        self, n_updates: int, callback: MaybeCallback, resets: bool, tb_log_name: str, progress_bar: bool
    ) -> tuple[int, BaseCallback]:
        """What SB3's ``_setup_learn`` does, apart from resetting the environment."""
        settings = self._trainer.settings
        self._apply_changed_settings()
        if settings.exploration_initial_eps == 1:  # That would be a random warm-up by another name.
            self.exploration_initial_eps = max(settings.exploration_final_eps, _EPSILON_AFTER_LOGS)
        offline.start_run(self._trainer, n_updates, resets)
        if resets or self.ep_info_buffer is None:
            self.ep_info_buffer, self.ep_success_buffer = (deque(maxlen=self._stats_window_size) for _ in range(2))
        self.start_time, self._num_timesteps_at_start = time.time_ns(), self.num_timesteps
        if not self._custom_logger:
            self._logger = utils.configure_logger(self.verbose, self.tensorboard_log, tb_log_name, resets)
        callback = self._init_callback(callback)
        return self._total_timesteps, self._init_callback(
            [callback, offline.UpdatesBar()] if progress_bar else callback
        )

    # ---- The trainer's loop once more, with a hook of SB3's around each stage

    def _learn_through_hooks(self, callback: BaseCallback, rounds: Iterator[int], log_interval: int | None) -> None:
        for _ in rounds:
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
            if gradient_steps := self._trainer.updates_due(rollout.episode_timesteps):
                self.train(batch_size=self.batch_size, gradient_steps=gradient_steps)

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
        names = dict(locals(), continue_training=True)  # What callbacks see.
        trainer, driver = self._trainer, self._trainer.driver
        is_own_env, is_own_buffer = env is trainer.env, replay_buffer is trainer.buffer
        actions = buffer_actions = _NO_ACTIONS

        def take_step() -> Outcome:
            nonlocal env, replay_buffer, actions, buffer_actions
            # A callback may have replaced either.
            env = trainer.env_to_step() if is_own_env else env
            replay_buffer = trainer.buffer if is_own_buffer else replay_buffer
            trainer.rule()  # And the policy.
            act = self._sample_action if driver.calls_hooks else trainer.act
            actions, buffer_actions = act(learning_starts, action_noise, env.num_envs)
            return trainer.step(env, actions)

        def as_locals(step: Outcome) -> dict[str, object]:
            names["env"], names["replay_buffer"] = env, replay_buffer
            names["actions"], names["buffer_actions"], names["new_obs"] = actions, buffer_actions, step.observations
            names["rewards"], names["dones"], names["infos"] = step.rewards, step.dones, step.infos
            names["num_collected_steps"], names["num_collected_episodes"] = driver.steps, driver.episodes
            return names

        def store(step: Outcome) -> None:
            self._store_transition(
                replay_buffer, buffer_actions, step.observations, step.rewards, step.dones, step.infos
            )

        def store_step(step: Outcome) -> None:
            if driver.calls_hooks:
                return self._store_step(store, action_noise, log_interval, step)
            step.ended = step.dones.nonzero()[0].tolist()  # A callback may have changed them.
            trainer.take_in(replay_buffer, buffer_actions, step, action_noise, log_interval, self.dump_logs)

        return driver.rollout(callback, train_freq, env.num_envs, take_step, as_locals, store_step)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Actions for the environments, and the same as the buffer stores them."""
        trainer = self._trainer
        trainer.rule()  # The policy may have been replaced.
        predicts = is_overridden(self, "predict") and trainer.behaviour.has_default_explorer()
        return trainer.act(learning_starts, action_noise, n_envs, self._predicted_actions if predicts else None)

    def _predicted_actions(self, step: Step) -> np.ndarray:
        """SB3 collects through ``predict``, so an override of that chooses the actions."""
        options: Any = {} if step.action_masks is None else {"action_masks": step.action_masks}
        if (memory := self._trainer.memory).filter is not None:
            states, starts = memory.position(step.n_envs)
            options.update(state=(states,), episode_start=starts)
        with already_normalized(self):
            chosen = self.predict(self._trainer.observations, deterministic=False, **options)[0]
        return self._trainer.behaviour.actions.from_env(chosen, step.n_envs, "`predict`")

    def _store_step(
        self, store: Callable[[Outcome], None], noise: ActionNoise | None, log_interval: int | None, step: Outcome
    ) -> None:
        """The trainer's ``take_in`` through the hooks, wherever the step was taken."""
        trainer = self._trainer
        self._update_info_buffer(step.infos, step.dones)
        store(step)
        self._update_current_progress_remaining(trainer.num_timesteps, trainer.total_timesteps)
        self._on_step()
        if ended := step.dones.nonzero()[0].tolist():  # A callback may have changed them.
            trainer.end_episodes(ended, noise, log_interval, self.dump_logs)

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Observations,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: Infos,
    ) -> None:
        outcome = Outcome(new_obs, reward, dones, infos, dones.nonzero()[0].tolist())
        self._trainer.store(replay_buffer, buffer_action, outcome)

    def _on_step(self) -> None:
        """For discrete actions: update the target network when it is due, and epsilon."""
        self._trainer.after_step()

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Sample, take a gradient step and update the priorities, ``gradient_steps`` times."""
        trainer = self._trainer
        if trainer.driver.user_code_may_run:
            self._apply_changed_settings()
            trainer.scaling.catch_up(trainer.buffer)
        sampler = trainer.sampler()
        (self._update_learning_rate if trainer.driver.calls_hooks else trainer.set_learning_rate)(trainer.optimizers())
        trainer.update(sampler, gradient_steps, batch_size)
        trainer.update_log.record(trainer.logger)

    def dump_logs(self) -> None:
        self._trainer.record_logs()
        super().dump_logs()
        self._trainer.imitation.restart_counts()
