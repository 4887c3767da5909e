"""What every trainer has: the common parts, the counters, and the current observations of the environments.

A *run* is one call to ``learn``. It may start new episodes, or continue the *open* ones, which the last run or a
loaded file left unfinished. Subclasses add how to act, store and update.
"""

import copy
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from gymnasium import Space
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.datasets.column_names import ColumnNames
from sb3_ext.envs.actions import Actions, actions_for
from sb3_ext.envs.observations import map_observations
from sb3_ext.memory.episode_memory import Memory
from sb3_ext.normalization.statistics import Normalization
from sb3_ext.saving import state_keys
from sb3_ext.settings import Settings
from sb3_ext.training.backend import AnyRule, Backend
from sb3_ext.training.collector import Collector, Outcome, check_finite
from sb3_ext.training.driver import Driver
from sb3_ext.training.generators import Generators
from sb3_ext.training.history import History, OpenEpisodes
from sb3_ext.utils.type_aliases import Observations, State

# Within a rollout, fewer idle steps than this do not repay the cost of switching between the two ways of stepping.
SHORT_ROLLOUT = 16
# The callbacks' counters catch up at least this often, so that a progress bar keeps moving.
_MAX_IDLE_SECONDS = 0.2

Step = TypeVar("Step")


class BaseTrainer(Generic[AnyRule]):
    """The state of a model's training, and the stepping of its environments.

    The model's attributes of the same meaning, such as ``policy`` and ``num_timesteps``, are views of the ones here.
    Each attribute that is ``Stateful`` is saved with the model, under its key in ``state_keys.PARTS``.

    :param rule_class: The update rule, which is built once there is a policy.
    """

    needs_box_actions: ClassVar[bool] = False  # Whether the networks can give only continuous actions.

    # The model assigns these while it is built or loaded.
    policy: BasePolicy
    observation_space: Space
    action_space: Space
    n_envs: int
    lr_schedule: Callable[[float], float]
    env: VecEnv | None = None
    # The current observations: as the policy sees them, and before VecNormalize. None means that a reset is due.
    observations: Observations | None = None
    original_observations: Observations | None = None
    episode_starts: np.ndarray
    # SB3's `ep_info_buffer` and `ep_success_buffer`.
    episode_infos: deque[dict[str, float]]
    successes: deque[bool]

    def __init__(self, rule_class: type[AnyRule]):
        self.settings = Settings()
        self.generators = Generators()
        self.driver = Driver()
        self.collector = Collector(self.settings)
        self.backend = Backend(self.settings, rule_class)
        self.normalization = Normalization()
        self.names = ColumnNames()
        self.history = History()
        self.open_episodes = OpenEpisodes()
        self.memory = Memory()
        self.logger = Logger(None, [])  # Writes nowhere. It serves calls that come before any run.
        self.num_timesteps = 0
        self.total_timesteps = 0
        self.n_updates = 0
        self.n_episodes = 0
        self.is_set_up = False

    def __copy__(self) -> "BaseTrainer[AnyRule]":
        """Share all parts but ``normalization``, which holds attributes that a copy of the model may assign."""
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        duplicate.normalization = copy.copy(self.normalization)
        return duplicate

    def get_state(self) -> dict[str, State]:
        """Return the state of each part, with the keys that files use."""
        return state_keys.gather_states(self)

    def set_state(self, states: dict[str, State]) -> None:
        """Restore the parts that ``states`` has. Raise a ``ValueError`` for a key that no release has written."""
        state_keys.restore_states(self, states)

    @cached_property
    def actions(self) -> Actions:
        """The converter between the environment's actions and the flat ones of the networks and the buffer."""
        return actions_for(self.action_space, self.needs_box_actions)

    @property
    def input_space(self) -> Space:
        """The observation space of the networks and the replay buffer, which includes any memory traces."""
        return self.observation_space if self.memory.filter is None else self.memory.filter.space

    def plain_policy(self) -> BasePolicy:
        """Return the policy without the wrapper of ``torch.compile``, which the update rules have no use for."""
        return self.policy._modules.get("_orig_mod", self.policy)  # type: ignore[return-value]

    def rule(self) -> AnyRule:
        """Return the update rule for the current policy, which the user may have replaced."""
        rule = self.backend.rule
        if rule is not None and rule.policy is self.policy:
            return rule
        return self.backend.rule_for(self.plain_policy())

    def update_progress(self, num_timesteps: int, total_timesteps: int) -> None:
        """Set the remaining progress, from 1 down to 0, at which all schedules are read."""
        remaining = 1.0 - num_timesteps / (total_timesteps or 1)
        # The last rollout may overshoot, which must not push a schedule past its end.
        self.settings.progress_remaining = remaining if remaining > 0 else 0.0

    # ---- Starting and ending a run

    def check_run(self, num_timesteps: int, progress_remaining: float) -> None:
        """Raise if a run cannot start at this point. This is called before the run has changed anything."""

    def continues_run(self, reset_num_timesteps: bool) -> bool:
        """Return whether a run that starts now continues the open episodes, and so needs no reset."""
        if self.env is None:
            raise ValueError("The model has no environment: pass `env=` when loading it, or call `set_env`")
        self.driver.finish_step()
        if self.collector.was_moved(self.env, self.num_timesteps):
            self.observations = None
        return not reset_num_timesteps and self.observations is not None

    @contextmanager
    def running(self, user_code_may_run: bool, calls_hooks: bool) -> Iterator[None]:
        """Enclose a run: defer Ctrl-C, and let the normalisation statistics learn. ``Driver`` explains the flags."""
        with self.driver.running(user_code_may_run, calls_hooks), self.normalization.learning(self.env):
            try:
                yield
            finally:
                # The next run can then tell whether something has used the environments in between.
                self.collector.note_position(self.num_timesteps)

    def rounds(self, total_timesteps: int) -> Iterator[int]:
        """Yield 1, 2, ... for each rollout, until ``total_timesteps`` is reached and no rollout is left open."""
        iteration = 0
        has_gymnasium_wrappers = self.normalization.gymnasium_state() is not None
        while self.driver.steps or self.num_timesteps < total_timesteps:
            iteration += 1
            if has_gymnasium_wrappers:
                self.normalization.copy_if_due(iteration)
            yield iteration

    # ---- Between the callbacks' turns

    def idle_steps(self) -> int:
        """Count the coming vector steps at which none of the user's callbacks or hooks would do anything."""
        turns = self.driver.turns
        return 0 if turns is None else turns.idle_steps(self.num_timesteps, self.n_envs)

    @contextmanager
    def between_turns(self) -> Iterator[float]:
        """Enclose idle steps, which then run as in a run without callbacks. Afterwards, count them for the callbacks.

        Yields the value of ``time.monotonic()`` by which the block should end.
        """
        driver = self.driver
        turns = driver.turns
        assert turns is not None
        self.env_to_step()  # The latest turn may have used the environment.
        steps_before = driver.earlier_steps + driver.steps
        driver.user_code_may_run = False
        try:
            with self.backend.running(self.plain_policy(), user_code_may_run=False):
                yield time.monotonic() + _MAX_IDLE_SECONDS
        finally:
            driver.user_code_may_run = True
            self.collector.note_position(self.num_timesteps)
            turns.count(driver.earlier_steps + driver.steps - steps_before, self.num_timesteps, self.n_envs)

    def take_idle_steps(self, take_step: Callable[[], Step], store_step: Callable[[Step], None], limit: int) -> None:
        """Take and store the open rollout's steps up to the callbacks' next turn, but no more than ``limit``."""
        if limit < SHORT_ROLLOUT:
            return
        n_steps = min(self.idle_steps(), limit)
        if n_steps < SHORT_ROLLOUT:
            return
        driver = self.driver
        with self.between_turns() as deadline:
            for _ in range(n_steps):
                step = take_step()
                driver.steps += 1
                store_step(step)
                if driver.interrupt.is_requested or time.monotonic() > deadline:
                    break
        driver.interrupt.check()

    # ---- The environments

    def join(self, env: VecEnv, callback: BaseCallback | None = None) -> None:
        """Start to collect from ``env``, in whatever state it is, without a reset."""
        if getattr(env.unwrapped, "has_gaps", False):
            culprit = self.what_cannot_skip_autoresets()
            if culprit:
                raise ValueError(
                    f"{culprit} cannot leave out the step after an episode's end, which this vector environment "
                    "spends on a reset. Make the environment with `autoreset_mode=AutoresetMode.SAME_STEP`, or use "
                    "SB3's `make_vec_env`."
                )
        self.collector.join(env, self.observations, self.num_timesteps, callback)
        self.open_episodes.join(env)

    def what_cannot_skip_autoresets(self) -> str | None:
        """Name whatever would learn from an autoreset step as if it were a transition, or return None."""
        return None

    @contextmanager
    def resetting(self) -> Iterator[None]:
        """Enclose a reset of the environments that assigns ``self.observations``: check them, and begin episodes."""
        normalizer = self.normalization.vec_normalize
        with self.collector.resetting(normalizer):
            yield
            observations = map_observations(np.array, self.observations)
            self.observations = None  # If the check fails, the next run resets again.
            raw_observations = observations if normalizer is None else normalizer.old_obs
            check_finite(self.num_timesteps, raw_observations)
        self.observations = observations
        self.episode_starts = np.ones(self.n_envs, bool)
        self.open_episodes.begin(self.n_envs)
        self.begin_episodes()

    def begin_episodes(self) -> None:
        """Prepare for new episodes, after all environments were reset."""

    def cut_episodes(self) -> None:
        """End the open episodes as a time limit would, so that no return runs on into what comes next."""

    def env_to_step(self) -> VecEnv:
        """Return the environment, made to agree with ``self.observations`` if a callback has used or replaced it."""
        env = self.env
        assert env is not None
        was_moved = self.driver.user_code_may_run and self.collector.was_moved(env, self.num_timesteps)
        if was_moved:
            warnings.warn(
                "A callback stepped or reset the training environment, so its episodes are cut short there. "
                "Evaluate on an environment of its own.",
                stacklevel=2,
            )
        if was_moved or self.observations is None:
            self.cut_episodes()
            with self.resetting():
                self.observations = env.reset()  # type: ignore[assignment]
        if env is not self.collector.env:
            self.join(env)
        return env

    def step(self, env: VecEnv, actions: Any) -> Outcome:
        """Step the environments, and count the steps and the finished episodes. The caller stores the outcome."""
        collector = self.collector
        normalizer = self.normalization.vec_normalize
        num_timesteps = self.num_timesteps + env.num_envs
        try:
            outcome = collector.step(env, normalizer, actions, num_timesteps)
        except BaseException:
            self.observations = None  # The state of the environments is unknown, so the next run resets them.
            raise

        if collector.autoresets is not None:  # An autoreset step is no transition, and does not count.
            n_autoresets = len(collector.autoresets.nonzero()[0])
            self.driver.autoreset_steps += n_autoresets
            num_timesteps -= n_autoresets
        self.history.steps += num_timesteps - self.num_timesteps
        self.num_timesteps = num_timesteps

        if env is collector.env:  # A caller of SB3's `collect_rollouts` may pass another.
            raw_rewards = outcome.rewards if normalizer is None else normalizer.old_reward
            self.open_episodes.add_step(env, raw_rewards, outcome.ended, outcome.infos, collector.autoresets)
            for index in outcome.ended:
                episode = self.open_episodes.end(index, outcome.infos[index])
                if episode is not None:
                    self.history.add(episode)
        if self.driver.user_code_may_run:
            collector.note_position(num_timesteps)
        return outcome
