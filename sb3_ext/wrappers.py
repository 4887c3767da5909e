"""Gymnasium wrappers that start episodes later, and one that keeps the action mask of an episode's last state."""

import inspect
from collections.abc import Callable
from typing import Any, SupportsFloat, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.utils import RecordConstructorArgs
from stable_baselines3.common.env_util import unwrap_wrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.type_aliases import PolicyPredictor

from sb3_ext.envs import masking
from sb3_ext.envs.actions import branch_sizes
from sb3_ext.utils.checks import checked, integer

__all__ = ["DelayedStart", "FinalActionMask", "StartWhen"]

# What acts before the agent starts. None acts at random.
_Policy: TypeAlias = Callable[[Any], object] | PolicyPredictor | None
# Tells whether the agent starts now, given the number of steps taken and the observation.
_StartCondition: TypeAlias = Callable[[int, object], bool]
_ResetResult: TypeAlias = tuple[object, dict[str, object]]

# If this many episodes in a row end before the agent starts, `reset` raises an error and does not loop for ever.
_MAX_RESETS = 100


class FinalActionMask(gym.Wrapper, RecordConstructorArgs):
    """Adds the action mask of a truncated episode's last state to ``info``, before a reset replaces that state.

    A model with ``use_masking`` needs this mask to bootstrap from the last state, and usually reads it by itself. You
    need the wrapper only where the environment resets before the model can do so: in an ``AsyncVectorEnv`` in
    ``SAME_STEP`` mode, or in a vector environment of your own. Apply it outside the time limit.

    :param env: An environment with a method ``action_masks()``.
    """

    KEY = masking.FINAL_KEY

    def __init__(self, env: gym.Env):
        RecordConstructorArgs.__init__(self)
        super().__init__(env)

    def step(self, action: object) -> tuple[object, SupportsFloat, bool, bool, dict[str, object]]:
        """Take a step, and add the mask to ``info`` if the step truncates the episode."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        if truncated and not terminated:
            mask = self.env.get_wrapper_attr("action_masks")()
            info = {**info, self.KEY: masking.as_flat_masks(mask, branch_sizes(self.action_space))}
        return observation, reward, terminated, truncated, info


class _UnrecordedStart(gym.Wrapper, RecordConstructorArgs):
    """Base of the wrappers that take steps inside ``reset``, which the agent never sees.

    A subclass says when the agent starts, in ``_new_start_condition``.

    :param other_arguments: The subclass's own arguments, which Gymnasium records in order to rebuild the wrapper.
    """

    def __init__(self, env: gym.Env, max_steps: int, policy: _Policy, **other_arguments: object):
        # The policy may be a whole model, which must not be copied.
        RecordConstructorArgs.__init__(
            self, _disable_deepcopy=True, max_steps=max_steps, policy=policy, **other_arguments
        )
        super().__init__(env)
        self.max_steps = checked("max_steps", max_steps, integer(0))
        if policy is not None and not callable(policy) and not hasattr(policy, "predict"):
            raise ValueError(f"`policy` must be a function of one observation or have `predict`, not {policy!r:.200}")
        self.policy: Any = policy
        # Whether the policy's `predict` can carry a state through an episode, and the latest such state.
        predict = getattr(policy, "predict", None)
        self._remembers = predict is not None and "episode_start" in inspect.signature(predict).parameters
        self._state: object = None
        self._rng = np.random.default_rng()

    def _new_start_condition(self) -> _StartCondition:
        """Return the condition on which the agent starts, for one episode."""
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: dict[str, object] | None = None) -> _ResetResult:
        """Reset, and take steps until the agent is to start. If the episode ends before that, begin another."""
        if seed is not None:
            self._rng = np.random.default_rng([seed, 1])  # A stream apart from the one that the environment gets.
            self.action_space.seed(int(self._rng.integers(2**32)))
        for _ in range(_MAX_RESETS):
            start = self._play_until_start(*self.env.reset(seed=seed, options=options))
            if start is not None:
                self._clear_monitor()
                return start
            seed = None  # The same seed could repeat the episode that has just failed.
        raise RuntimeError(
            f"{type(self).__name__}: {_MAX_RESETS} episodes in a row ended before the agent could start. "
            "Lower `max_steps`, or give a `policy` that lasts longer."
        )

    def _play_until_start(self, observation: object, info: dict[str, object]) -> _ResetResult | None:
        """Play on from a reset. Return the agent's first observation and info, or None if the episode ends first."""
        is_start = self._new_start_condition()
        n_steps = 0
        while not is_start(n_steps, observation) and n_steps < self.max_steps:
            action = self._choose_action(observation, info, is_first=n_steps == 0)
            observation, _, terminated, truncated, info = self.env.step(action)
            if terminated or truncated:
                return None
            n_steps += 1
        return observation, {**info, "start_delay": n_steps}

    def _choose_action(self, observation: object, info: dict[str, object], is_first: bool) -> object:
        """Get the action for one of the steps before the agent starts."""
        if self.policy is None:
            return masking.random_action(self.action_space, masking.mask_of_env(self.env, observation, info))
        if not hasattr(self.policy, "predict"):
            return self.policy(observation)
        options: dict[str, object] = {"deterministic": True}
        if getattr(self.policy, "use_masking", False):
            options["action_masks"] = masking.mask_of_env(self.env, observation, info)
        if self._remembers:
            options["state"] = None if is_first else self._state
            options["episode_start"] = np.array([is_first])
        action, self._state = self.policy.predict(observation, **options)
        return action

    def _clear_monitor(self) -> None:
        """Make a ``Monitor`` inside this wrapper forget the steps so far, so that it scores only the agent's."""
        monitor = unwrap_wrapper(self.env, Monitor)
        if isinstance(monitor, Monitor):
            monitor.rewards.clear()


class DelayedStart(_UnrecordedStart):
    """Takes a random number of steps at each reset, so that the agent starts from a wider range of states.

    The agent does not see those steps. The ``info`` from ``reset`` has their number under ``"start_delay"``.

    :param env: The environment to wrap.
    :param max_steps: The most steps to take.
    :param policy: Chooses the actions of those steps: a function from one observation to an action, or anything with
        SB3's ``predict``. By default the actions are random.
    :param min_steps: The fewest steps to take.
    """

    def __init__(self, env: gym.Env, max_steps: int, policy: _Policy = None, min_steps: int = 0):
        super().__init__(env, max_steps, policy, min_steps=min_steps)
        self.min_steps = checked("min_steps", min_steps, integer(0, self.max_steps))

    def _new_start_condition(self) -> _StartCondition:
        delay = int(self._rng.integers(self.min_steps, self.max_steps + 1))
        return lambda n_steps, observation: n_steps == delay


class StartWhen(_UnrecordedStart):
    """Takes steps at each reset until the observation meets a condition, and lets the agent start there.

    The agent does not see those steps. The ``info`` from ``reset`` has their number under ``"start_delay"``.

    :param env: The environment to wrap.
    :param condition: A function of one observation that returns True when the agent is to start.
    :param max_steps: After this many steps, the agent starts even if the condition is not met.
    :param policy: Chooses the actions of those steps, as for ``DelayedStart``. By default the actions are random.
    """

    def __init__(self, env: gym.Env, condition: Callable[[Any], bool], max_steps: int = 1000, policy: _Policy = None):
        super().__init__(env, max_steps, policy, condition=condition)
        if not callable(condition):
            raise ValueError(f"`condition` must be a function of one observation, not {condition!r:.200}")
        self.condition = condition

    def _new_start_condition(self) -> _StartCondition:
        return lambda n_steps, observation: bool(self.condition(observation))
