"""What every way of training has: the parts, the counters, and the place where the environments stand."""

import copy
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic

import numpy as np
from gymnasium import Space
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.datasets.column_names import Names
from sb3_ext.envs.observations import map_observations
from sb3_ext.memory.episode_memory import Memory
from sb3_ext.normalization.statistics import Normalization
from sb3_ext.settings import Settings
from sb3_ext.training.backend import AnyRule, Backend
from sb3_ext.training.collector import Collector, Outcome, check_finite
from sb3_ext.training.driver import Driver
from sb3_ext.training.generators import Generators
from sb3_ext.training.history import History, OpenEpisodes
from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import Observations, State


class BaseTrainer(Generic[AnyRule]):
    """A model's attributes of the same meaning are views of the ones here."""

    policy: BasePolicy
    observation_space: Space
    action_space: Space
    n_envs: int
    lr_schedule: Callable[[float], float]
    env: VecEnv | None = None
    # Where the environments stand: as the policy sees it, and before VecNormalize. None until they are reset.
    observations: Observations | None = None
    original_observations: Observations | None = None
    episode_starts: np.ndarray
    # Of the latest episodes.
    episode_infos: deque[dict[str, float]]
    successes: deque[bool]

    def __init__(self, rule_class: type[AnyRule]):
        self.settings, self.generators, self.driver = Settings(), Generators(), Driver()
        self.collector, self.backend = Collector(self.settings), Backend(self.settings, rule_class)
        self.normalization = Normalization()
        self.names, self.history, self.open_episodes = Names(), History(), OpenEpisodes()
        self.memory = Memory()
        self.logger = Logger(None, [])  # For what is called without a run.
        self.num_timesteps = self.total_timesteps = self.n_updates = self.n_episodes = 0
        self.is_set_up = False

    def __copy__(self) -> "BaseTrainer[AnyRule]":
        """Share the parts, apart from the one that holds attributes of the model, which the copy may assign."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), normalization=copy.copy(self.normalization))
        return twin

    def get_state(self) -> dict[str, State]:
        return {name: part.get_state() for name, part in vars(self).items() if isinstance(part, Stateful)}

    def set_state(self, states: dict[str, State]) -> None:
        for name in states.keys() & vars(self).keys():
            getattr(self, name).set_state(states[name])

    def plain_policy(self) -> BasePolicy:
        """``torch.compile`` only wraps a policy's ``forward``, which a replay has no use for."""
        return self.policy._modules.get("_orig_mod", self.policy)  # type: ignore[return-value]

    def rule(self) -> AnyRule:
        """For the policy of this moment."""
        rule = self.backend.rule
        return rule if rule is not None and rule.policy is self.policy else self.backend.rule_for(self.plain_policy())

    def update_progress(self, num_timesteps: int, total_timesteps: int) -> None:
        remaining = 1.0 - num_timesteps / (total_timesteps or 1)
        # The last rollout may overshoot, which must not push a schedule past its end.
        self.settings.progress_remaining = remaining if remaining > 0 else 0.0

    # ---- The frame of a run

    def check_run(self, num_timesteps: int, progress_remaining: float) -> None:
        """Refuse a run that would start at this point, before it has changed anything."""

    def carries_on(self, reset_num_timesteps: bool) -> bool:
        """Whether a run that starts now goes on with the open episodes."""
        if self.env is None:
            raise ValueError("The model has no environment: pass `env=` when loading it, or call `set_env`")
        self.driver.finish_step()
        if self.collector.was_moved(self.env, self.num_timesteps):
            self.observations = None
        return not reset_num_timesteps and self.observations is not None

    @contextmanager
    def running(self, user_code_may_run: bool, calls_hooks: bool) -> Iterator[None]:
        with self.driver.running(user_code_may_run, calls_hooks), self.normalization.learning(self.env):
            try:
                yield
            finally:
                self.collector.note_position(self.num_timesteps)

    def rounds(self, total_timesteps: int) -> Iterator[int]:
        """Counts from 1, until no steps are left and the last rollout is whole."""
        iteration = 0
        has_gymnasium_wrappers = self.normalization.gymnasium_state() is not None
        while self.driver.steps or self.num_timesteps < total_timesteps:
            iteration += 1
            if has_gymnasium_wrappers:
                self.normalization.copy_if_due(iteration)
            yield iteration

    # ---- The environments

    def join(self, env: VecEnv, callback: BaseCallback | None = None) -> None:
        """Go on with these environments from where they stand."""
        if getattr(env.unwrapped, "has_gaps", False) and (name := self.what_cannot_skip_gaps()):
            raise ValueError(
                f"{name} cannot leave out the step after an episode's end, which is no transition in this vector "
                "environment. Make it with `autoreset_mode=AutoresetMode.SAME_STEP`, or use SB3's `make_vec_env`."
            )
        self.collector.join(env, self.observations, self.num_timesteps, callback)
        self.open_episodes.join(env)

    def what_cannot_skip_gaps(self) -> str | None:
        return None

    @contextmanager
    def resetting(self) -> Iterator[None]:
        """Goes around a reset that puts its results in ``observations``."""
        normalizer = self.normalization.vec_normalize
        with self.collector.resetting(normalizer):
            yield
            observations, self.observations = map_observations(np.array, self.observations), None
            check_finite(self.num_timesteps, observations if normalizer is None else normalizer.old_obs)
        self.observations, self.episode_starts = observations, np.ones(self.n_envs, bool)
        self.open_episodes.begin(self.n_envs)
        self.begin_episodes()

    def begin_episodes(self) -> None:
        """Called after all environments were reset."""

    def cut_episodes(self) -> None:
        """End the open episodes as a time limit would, so that no return runs on into what comes next."""

    def env_to_step(self) -> VecEnv:
        """The environment, standing at ``observations``. A callback may have used or replaced it."""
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

    def step(self, env: VecEnv, actions: np.ndarray) -> Outcome:
        """Step the environments, and count that."""
        collector, num_timesteps = self.collector, self.num_timesteps + env.num_envs
        normalizer = self.normalization.vec_normalize
        try:
            outcome = collector.step(env, normalizer, actions, num_timesteps)
        except BaseException:
            self.observations = None  # Nobody knows where they stand, so the next run resets them.
            raise
        if collector.gaps is not None:
            self.driver.gaps += (n_gaps := len(collector.gaps.nonzero()[0]))
            num_timesteps -= n_gaps
        self.history.steps += num_timesteps - self.num_timesteps
        self.num_timesteps = num_timesteps
        if env is collector.env:
            rewards = outcome.rewards if normalizer is None else normalizer.old_reward
            self.open_episodes.add_step(env, rewards, outcome.ended, outcome.infos, collector.gaps)
            for index in outcome.ended:
                if (episode := self.open_episodes.end(index, outcome.infos[index])) is not None:
                    self.history.add(episode)
        if self.driver.user_code_may_run:
            collector.note_position(num_timesteps)
        return outcome
