"""``OffPolicy``: the options and the public methods that all off-policy algorithms share.

Its docstring is the manual's reference for those options. ``assembly.py`` builds a model from them, and ``hooks.py``
has the methods of SB3's that ``learn`` goes through.
"""

import os
import time
from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from gymnasium.vector import VectorEnv
from stable_baselines3.common import utils
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.her import HerReplayBuffer

from sb3_ext.algorithms import conservatism_trial, presets
from sb3_ext.algorithms.hooks import OffPolicyHooks
from sb3_ext.datasets.table_history import predict_along_history
from sb3_ext.envs.observations import select_rows
from sb3_ext.envs.vec_envs import make_if_id
from sb3_ext.normalization.statistics import already_normalized
from sb3_ext.registry import Registration
from sb3_ext.replay import any_buffer, building
from sb3_ext.saving import buffer_files
from sb3_ext.saving.archive import Source
from sb3_ext.settings import OffPolicyOptions
from sb3_ext.training import offline
from sb3_ext.utils.checks import checked, integer
from sb3_ext.utils.type_aliases import MemoryState, Observations, Starts, Tensors

if TYPE_CHECKING:
    from pandas import DataFrame, Series

SelfOffPolicy = TypeVar("SelfOffPolicy", bound="OffPolicy")
# Epsilon starts here after `learn_offline`. It is small so that a later `learn` mostly follows the learnt policy.
_EPSILON_AFTER_LOGS = 0.1


class OffPolicy(OffPolicyHooks):
    """The base of every off-policy algorithm here. The arguments up to ``device`` are SB3's.

    Among the later arguments, a switch is off by default, and a number's default is given in brackets.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or a policy class.
    :param env: The environment or its id, a ``VecEnv``, or a Gymnasium ``VectorEnv``. To learn from logs alone, pass
        ``None`` with ``demonstrations`` and ``action_space``.
    :param learning_rate: The optimiser's step size (schedule). Lower it if ``train/mean_q`` grows past any possible
        return.
    :param buffer_size: How many transitions the replay buffer keeps.
    :param learning_starts: The length of the warm-up: how many transitions are collected, with random actions, before
        the first update.
    :param batch_size: The number of transitions in each gradient step.
    :param tau: How far the target network moves towards the online one at each of its updates; 1 is a hard copy.
    :param gamma: The discount factor (schedule). Rewards count for about ``1 / (1 - gamma)`` steps, so raise it if a
        decision pays off later than that. A schedule that rises learns quickly at first, and looks far ahead later.
    :param train_freq: The number of steps between two rounds of updates, or ``(n, "episode")``.
    :param gradient_steps: The number of gradient steps in each round; -1 takes one for each transition collected.
    :param n_steps: How many rewards a target sums before it bootstraps. Try 3 if rewards come long after the actions
        that earn them.
    :param replay_buffer_class: A buffer to use in place of ``sb3_ext.replay.ReplayBuffer``, such as SB3's for HER.
    :param replay_buffer_kwargs: Keywords for the buffer's class.
    :param optimize_memory_usage: Save RAM by storing each observation once, and not again as a next observation. It
        applies to vectors of 32 bytes or more. Image frames are always stored once.
    :param stats_window_size: How many of the latest episodes the logged means cover.
    :param tensorboard_log: A folder for TensorBoard's files; ``None`` writes none.
    :param policy_kwargs: Keywords for the policy class, such as ``net_arch`` or ``optimizer_class``.
    :param verbose: 0 prints nothing, and 1 prints the logs.
    :param seed: Seeds the weights, the exploration, the sampling and the environment.
    :param device: A torch device; ``"auto"`` takes a GPU if there is one.
    :param auto_scale: Standardise observations and scale returns inside the model, so that their units do not matter.
        Use it if they are far from 1 in size. ``True`` is refused together with a ``VecNormalize``, ``v_min`` or
        ``v_max``, and ``None`` means on unless one of those is given. The default is ``None``, except that DQN, QRDQN,
        DDPG, TD3, SAC and TQC keep SB3's behaviour (off) unless they have ``n_atoms``, ``memory`` or
        ``demonstrations``.

        Each entry of a ``Box``, also inside a Dict, is standardised by its running mean and standard deviation, and
        kept within [-10, 10]; a constant entry becomes 0. Where rare events recur beyond 10 deviations, all beyond 4 is
        squeezed so that they fit. The statistics ignore outliers: up to 5% of readings that lie ten times as far out as
        all others. Images, and grids within [0, 1], stay as they are. This is the first layer of each network,
        ``observation_scale``.

        Values are centred on the median of the recent discounted returns. They are scaled so that three quarters of
        [-10, 10] hold all recent returns, the best return in the buffer, and its largest sudden loss. Targets below
        -10 are clipped. The range slides slowly as the policy changes, and the networks follow it by learning. In
        ``learn_offline``, with HER, and with a head or an update rule of your own, it holds all stored returns.

        The buffer keeps raw values, and the statistics are saved with the policy. Collected steps and demonstrations
        update them; ``predict`` does not.
    :param memory: Also give the networks features of the episode's past. Use it if an observation does not show the
        whole state, such as a position without the speed. These memory traces are the last three changes in the
        observation, the last three actions, and running averages of both at decays of 0.7, 0.9 and 0.98. A number
        keeps that many steps in place of three. ``predict`` then needs ``state`` and ``episode_start``.

        The policy, the buffer and an explorer get one vector, which starts with the observation's entries, or for a
        Dict the further key ``memory``. Images, HER, ``VecNormalize`` and ``NormalizeObservation`` are refused.
    :param input_penalty: With ``auto_scale``, how strongly to shrink the weights of inputs that may be useless (1); 0
        is off. Those are the entries without outliers that no chain of effects links to the actions or the rewards,
        alone or in pairs, and the memory traces that predict little. The penalty is a group lasso on the first layer,
        and weakens as the buffer fills. It needs the built-in buffer and MLPs, and Adam or RMSprop.
    :param prioritized: Prioritized replay: sample a transition more often the larger its last error was.
    :param priority_alpha: The exponent on the priorities (0.6); 0 samples uniformly.
    :param priority_beta: The exponent on the importance weights at the start (0.4), from which it rises to 1. A
        schedule is used as it is. It is logged as ``train/priority_beta``.
    :param priority_eps: Added to each priority, so that every transition can be sampled (1e-6).
    :param recency: Sample newer transitions more often (0). The ``i``-th oldest is drawn with a probability in
        proportion to ``i ** recency``. Demonstrations are drawn uniformly. With ``prioritized``, the priorities draw,
        and a transition's loss is weighted in that proportion.
    :param param_noise: Explore with noisy weights that are drawn anew for each episode (Plappert et al. 2018), in place
        of epsilon-greedy. Try it if the agent never finds the reward. Normalisation layers get no noise. A draw is
        rescaled and repeated, ten times at most, until it moves the policy by between half and twice
        ``param_noise_distance``. If it is then still too far, the episode is played without noise.
    :param param_noise_distance: How far the noisy policy should be from the clean one (schedule). For continuous
        actions it is their root-mean-square difference, with actions scaled to [-1, 1], and by default 0.2. For
        discrete actions it is the KL divergence between the softmaxes of the Q-values, and by default
        ``-log(1 - eps + eps / actions)`` at the current epsilon.
    :param param_noise_initial_std: The standard deviation of the noise before it adapts (0.1).
    :param param_noise_factor: How fast the noise adapts (1.01). Every 50 steps, a new draw is measured on a batch from
        the buffer. The standard deviation is divided by this if the draw is too far, and otherwise multiplied.
    :param param_noise_metric: Your own distance, as ``metric(raw_observations, clean, perturbed) -> float``. The last
        two are actions in [-1, 1], or Q-values. It is not saved.
    :param layer_norm: Apply layer normalisation in the hidden layers. By default it is on only with ``param_noise``.
    :param explorer: Your own way of exploring: a subclass of ``sb3_ext.exploration.Explorer``, or an instance of one.
    :param expert: A controller or a model to start from and improve on. Try one if the agent never finds the reward.
        It may be a function from a batch of raw observations to actions in the environment's units, an object with
        SB3's ``predict``, or the path of a saved model, which applies its own ``VecNormalize`` statistics. Images are
        given channels-first. With ``use_masking``, an expert that has an ``action_masks`` parameter gets the masks.
        An action that has the wrong shape, is NaN, or is outside the space or the mask raises an error.
    :param expert_prob: The probability that the expert takes the next action (schedule). By default it falls from 0.5
        to 0 over the first half of the run.
    :param expert_target_prob: The probability that a target uses the expert's next action (schedule), so that the
        model first learns the expert's values. By default it is ``expert_prob``.
    :param bc_weight: The weight of the behaviour-cloning loss (schedule). By default it falls from 1 to 0 over the
        first half of the run. The loss is the mean squared error of actions scaled to [-1, 1], or for discrete actions
        the large-margin loss. It competes with the values, so without ``auto_scale`` raise it when returns are large.
    :param q_filter: Clone only those actions of the expert that the critic rates above the policy's own. For classes
        with a critic.
    :param expert_margin: For discrete actions, by how much the value of the expert's action should lead (0.8).
    :param demonstrations: Recorded transitions to learn from: a dict of arrays, an ``.npz`` or ``.hdf5`` file of them,
        what ``sb3_ext.offline.read_table`` returns, an SB3 replay buffer, or a local Minari dataset (the object, its
        folder or its id; without Tuple, Text or nested Dict spaces). A file that is damaged, or would unpack to more
        than the free RAM, is refused.

        Arrays have a row for each transition, under the names ``observations``, ``actions``, ``rewards``,
        ``next_observations``, ``terminations`` and optionally ``truncations``. In place of the last two, you may give
        SB3's ``dones`` and ``timeouts``, or D4RL's ``terminals`` and ``timeouts``. Dict observations are dicts, or
        have keys such as ``observations/image``. ``use_masking`` needs ``action_masks`` and ``next_action_masks``.

        Without ``next_observations``, each row leads to the next, and an episode's last row serves only as a next
        observation unless it terminated. An n-step return stops where a row does not follow from the one before.
    :param demo_ratio: The share of each batch that comes from the demonstrations (0.25).
    :param pretrain_steps: The number of updates on the demonstrations alone, before the first step in the environment
        (0). They are counted over the model's life, so raise this to pretrain a loaded model again.
    :param conservatism: Multiplies the penalty that keeps ``learn_offline`` close to the logged actions (1); 0 is off.
        The penalty is also stronger the less noise those actions have. Raise this if the logs come from a controller
        that is too intricate to learn from them, since that passes for noise.

        For discrete actions the penalty is CQL's loss (Kumar et al. 2020), weighted to pull as hard as the head's own
        loss does at an error of 1/1500 of the range of the logged returns. For continuous actions it is the actor's
        squared distance from the logged action, as in TD3+BC (Fujimoto and Gu 2021) with alpha 2.5.
    :param action_space: With ``env=None``, the actions that are possible. It is not needed for a Minari dataset, a
        replay buffer, or a table whose actions are labels.
    :param observation_space: With ``env=None``, the space of the observations. By default it is a ``Box`` with the
        shape of those in the demonstrations, and is replaced by the space of a later environment of that shape.
    :param backend: ``"auto"`` runs updates as compiled code on the CPU wherever that computes the same as torch.
        ``"fused"`` raises an error where it cannot, and ``"torch"`` always uses torch.
    """

    # The values for `auto`, here and in the subclasses, were found by trial. docs/results.md has their scores.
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
        """Build a model with settings that work on a small task without tuning, whatever units the task has.

        It turns ``auto_scale`` on, and chooses the policy from the observation space. It uses action masks if the
        environment has ``action_masks()``, or its observation has an ``action_mask``. In a short run, the warm-up
        takes at most a fifth of the steps.

        :param env: The environment, or its id. ``None`` needs ``demonstrations`` and ``action_space``.
        :param overrides: Any of the constructor's arguments. ``policy_kwargs`` are added to those chosen here.
        """
        env = cls._wrap_env(env) if isinstance(env, VectorEnv) else make_if_id(env)
        env_to_inspect = env
        if env is None:
            env_to_inspect, _ = offline.absent_env(
                overrides.get("demonstrations"), overrides.get("observation_space"), overrides.get("action_space")
            )
        if not hasattr(env_to_inspect, "observation_space"):
            raise ValueError(f"`env` must be an environment or the id of one, not {env!r:.200}")

        model = cls._build_with_presets(env, env_to_inspect, overrides)
        if "learning_starts" not in overrides:  # Only a choice that was not the user's may be revised later.
            model._trainer.warm_up.chosen_by_auto = model.learning_starts
        if "n_steps" not in overrides:
            model._trainer.conservatism.auto_n_steps = model.n_steps
        return model

    # ---- Training

    def learn(
        self: SelfOffPolicy,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfOffPolicy:
        """Train in the environment, as in SB3, and return the model.

        :param total_timesteps: How many environment steps to take.
        :param callback: One of SB3's callbacks, a list of them or a function, which may act at every step.
        :param log_interval: The number of episodes between two logs.
        :param tb_log_name: The run's name in TensorBoard; by default the algorithm's.
        :param reset_num_timesteps: ``False`` carries on where the last call stopped, schedules included. ``True``
            starts the schedules again, but keeps the weights and the buffer.
        :param progress_bar: Show a progress bar (needs ``tqdm`` and ``rich``).
        """
        trainer = self._trainer
        tb_log_name = tb_log_name or type(self).__name__
        run = self._training_run(
            total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        )
        with run as (callback, rounds):
            trainer.pretrain(self.train)
            if trainer.driver.user_code_may_run:
                self._learn_through_hooks(callback, rounds, log_interval)
            else:
                self._learn_without_hooks(rounds, log_interval)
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
        """Train on the ``demonstrations`` alone, and return the model. ``conservatism`` keeps it near their actions.

        For schedules and callbacks, each update counts as a step. A later ``learn`` starts from the learnt policy: it
        has no random warm-up, and an ``exploration_initial_eps`` of 1 becomes 0.1.

        On broad logs, a long run ends with a trial: half as many updates again, under a looser or a tighter
        penalty, which are kept only if ``estimate_return`` favours them. They do not count as steps, and
        callbacks see only their result, in ``on_training_end``. On such logs, ``auto``'s ``n_steps`` counts as 1.

        :param n_updates: How many gradient steps to take, apart from the trial.
        :param callback: Called after every update.
        :param log_interval: The number of updates between two logs.
        :param tb_log_name: The run's name in TensorBoard.
        :param reset_num_timesteps: ``False`` carries on where the last call stopped, schedules included.
        :param progress_bar: Show a progress bar (needs ``tqdm`` and ``rich``).
        """
        trainer = self._trainer

        def update_once() -> None:
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self.train(gradient_steps=1, batch_size=self.batch_size)

        with offline.only_logs(trainer):
            n_updates = checked("n_updates", n_updates, integer(0))
            if log_interval is not None:
                log_interval = checked("log_interval", log_interval, integer(1))
            run = self._training_run(
                n_updates, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar, self._setup_offline
            )
            with run as (callback, rounds):
                is_complete = offline.learn(trainer, callback, rounds, update_once, log_interval, self.dump_logs)
                if is_complete:
                    conservatism_trial.try_other_penalty(self)
        return self

    def _setup_offline(
        self, n_updates: int, callback: MaybeCallback, reset_num_timesteps: bool, tb_log_name: str, progress_bar: bool
    ) -> tuple[int, BaseCallback]:
        """Prepare a run as SB3's ``_setup_learn`` does, but without touching the environment."""
        settings = self._trainer.settings
        self._apply_changed_settings()
        if settings.exploration_initial_eps == 1:  # A later `learn` would start with purely random actions.
            self.exploration_initial_eps = max(settings.exploration_final_eps, _EPSILON_AFTER_LOGS)
        offline.start_run(self._trainer, n_updates, reset_num_timesteps)

        if reset_num_timesteps or self.ep_info_buffer is None:
            self.ep_info_buffer = deque(maxlen=self._stats_window_size)
            self.ep_success_buffer = deque(maxlen=self._stats_window_size)
        self.start_time = time.time_ns()
        self._num_timesteps_at_start = self.num_timesteps
        if not self._custom_logger:
            self._logger = utils.configure_logger(self.verbose, self.tensorboard_log, tb_log_name, reset_num_timesteps)

        callback = self._init_callback(callback)  # This makes one callback of a list, a function or None.
        if progress_bar:
            callback = [callback, offline.UpdatesBar()]
        return self._total_timesteps, self._init_callback(callback)

    # ---- Predicting

    def decide(self, table: "DataFrame | Series | Mapping[str, object] | str | os.PathLike") -> "DataFrame | Series":
        """Choose the best action for each row of a table, under the column names and labels that the model learnt.

        With ``memory``, the rows are a history. If the table has the columns of episodes, ends and times, they divide
        and order it. Its action columns say what was done; without them, the model's own decisions count as taken.

        :param table: A DataFrame, whose index the result keeps, or a file as for ``read_table``. It needs the columns
            of the observation and of any masks, in any order. A Series or a dict is one row, and gives a Series.
        """
        memory = self._trainer.memory.filter
        rows = self._trainer.names.read(
            table, self.observation_space, with_masks=self.use_masking, as_history=memory is not None
        )
        if rows.observations.size == 0:
            return rows.with_actions(np.zeros(0))
        observations = self._prepare_table_observations(rows.observations)

        def predict_rows(indices: slice | np.ndarray, **options: Any) -> tuple[np.ndarray, MemoryState]:
            if rows.masks is not None:
                options["action_masks"] = rows.masks[indices]
            actions, state = self.predict(select_rows(observations, indices), deterministic=True, **options)
            return self._trainer.actions.to_table(actions), state

        with already_normalized(self):
            if memory is None or rows.history is None:
                actions = predict_rows(slice(None))[0]
            else:
                actions = predict_along_history(predict_rows, memory, observations, rows.history)
            return rows.with_actions(actions)

    def _input_tensors(
        self, observation: Observations, state: MemoryState, episode_start: Starts
    ) -> tuple[Tensors, bool]:
        """Give the networks' inputs as a batch of tensors, and say whether the caller gave a batch."""
        inputs, _ = self._network_inputs(observation, state, episode_start)
        return self.policy.obs_to_tensor(inputs)

    # ---- The replay buffer's file

    def save_replay_buffer(self, path: Source) -> None:
        """Save the buffer's transitions, priorities and demonstrations. A failed save leaves an earlier file whole.

        :param path: A path (``.pkl`` is added if it has no suffix, as in SB3) or a binary file object.
        """
        self._trainer.driver.finish_step()
        buffer_files.save(self.replay_buffer, path, self.action_space)

    def load_replay_buffer(self, path: Source, truncate_last_traj: bool = True, *, allow_pickle: bool = False) -> None:
        """Replace the replay buffer by one that this package or SB3 has saved.

        The buffer must have the model's spaces and number of environments. It keeps all its transitions, even more than
        ``buffer_size``. The model's own settings for ``n_steps``, ``gamma`` and priorities apply.

        :param path: A path or a binary file object.
        :param truncate_last_traj: For HER, end the last episode. ``False`` if the environment is still in it.
        :param allow_pickle: Unpickle what is not plain data. That can run any code, so only for files that you trust.
        """
        trainer = self._trainer
        trainer.driver.finish_step()
        buffer = buffer_files.load(path, trainer.empty_buffer(), self.action_space, allow_pickle)
        building.check_buffer(buffer, trainer.settings)
        buffer.device = self.device
        if isinstance(buffer, HerReplayBuffer):
            buffer.env = self.env
            if truncate_last_traj:
                buffer.truncate_last_trajectory()
        if trainer.driver.is_running:  # The steps that come next do not continue this buffer's open episodes.
            any_buffer.cut_episodes(buffer)
        trainer.add_demonstrations(buffer, trainer.settings.demonstrations)
        self.replay_buffer = buffer
