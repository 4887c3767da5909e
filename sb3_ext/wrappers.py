"""Gymnasium wrappers."""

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

# What acts during a delay. None acts at random.
_Policy: TypeAlias = Callable[[Any], object] | PolicyPredictor | None

_MAX_RESETS = 100


class FinalActionMask(gym.Wrapper, RecordConstructorArgs):
    """Puts the action mask of a truncated episode's last state in ``info``, before a reset replaces it.

    Apply it outside the time limit. It is needed only where a model cannot reach in before the reset: in an
    ``AsyncVectorEnv`` in ``SAME_STEP`` mode, or in a vector environment of your own.

    :param env: An environment with ``action_masks()``.
    """

    KEY = masking.FINAL_KEY

    def __init__(self, env: gym.Env):
        RecordConstructorArgs.__init__(self)
        super().__init__(env)

    def step(self, action: object) -> tuple[object, SupportsFloat, bool, bool, dict[str, object]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if truncated and not terminated:
            mask = self.env.get_wrapper_attr("action_masks")()
            info = {**info, self.KEY: masking.joined(mask, branch_sizes(self.action_space))}
        return observation, reward, terminated, truncated, info


class _UnrecordedStart(gym.Wrapper, RecordConstructorArgs):
    """Takes steps inside ``reset``, which the agent never sees. An episode that ends during them is started anew."""

    def __init__(self, env: gym.Env, max_steps: int, policy: _Policy, **own: object):
        RecordConstructorArgs.__init__(self, _disable_deepcopy=True, max_steps=max_steps, policy=policy, **own)
        super().__init__(env)
        self.max_steps = checked("max_steps", max_steps, integer(0))
        if policy is not None and not callable(policy) and not hasattr(policy, "predict"):
            raise ValueError(f"`policy` must be a function of one observation or have `predict`, not {policy!r:.200}")
        self.policy: Any = policy
        predict = getattr(policy, "predict", None)
        self._remembers = predict is not None and "episode_start" in inspect.signature(predict).parameters
        self._state: object = None
        self._rng = np.random.default_rng()

    def _plan(self) -> Callable[[int, object], bool]:
        """For one episode: whether to hand over, given the steps taken and the observation."""
        raise NotImplementedError

    def _action(self, observation: object, info: dict[str, object], is_first: bool) -> object:
        if self.policy is None:
            return masking.random_action(self.action_space, masking.of_env(self.env, observation, info))
        if not hasattr(self.policy, "predict"):
            return self.policy(observation)
        options: dict[str, object] = {"deterministic": True}
        if getattr(self.policy, "use_masking", False):
            options["action_masks"] = masking.of_env(self.env, observation, info)
        if self._remembers:
            options.update(state=None if is_first else self._state, episode_start=np.array([is_first]))
        action, self._state = self.policy.predict(observation, **options)
        return action

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[object, dict[str, object]]:
        if seed is not None:
            self._rng = np.random.default_rng([seed, 1])  # Not the stream that the environment gets.
            self.action_space.seed(int(self._rng.integers(2**32)))
        for _ in range(_MAX_RESETS):
            observation, info = self.env.reset(seed=seed, options=options)
            seed, hands_over = None, self._plan()
            for steps in range(self.max_steps + 1):
                if hands_over(steps, observation) or steps == self.max_steps:
                    if (monitor := unwrap_wrapper(self.env, Monitor)) is not None:
                        monitor.rewards.clear()  # type: ignore[attr-defined]
                    return observation, {**info, "start_delay": steps}
                observation, _, terminated, truncated, info = self.env.step(self._action(observation, info, steps == 0))
                if terminated or truncated:
                    break
        raise RuntimeError(
            f"{type(self).__name__}: {_MAX_RESETS} episodes in a row ended before the agent could start. "
            "Lower `max_steps`, or give a `policy` that lasts longer."
        )


class DelayedStart(_UnrecordedStart):
    """Starts each episode after a random number of steps. ``info["start_delay"]`` from ``reset`` is that number.

    :param env: The environment.
    :param max_steps: The most steps to take.
    :param policy: Acts during the delay: a function of one observation, or anything with SB3's ``predict``.
        By default actions are random.
    :param min_steps: The fewest steps to take.
    """

    def __init__(self, env: gym.Env, max_steps: int, policy: _Policy = None, min_steps: int = 0):
        super().__init__(env, max_steps, policy, min_steps=min_steps)
        self.min_steps = checked("min_steps", min_steps, integer(0, self.max_steps))

    def _plan(self) -> Callable[[int, object], bool]:
        delay = int(self._rng.integers(self.min_steps, self.max_steps + 1))
        return lambda steps, _: steps == delay


class StartWhen(_UnrecordedStart):
    """Starts each episode once a condition holds. ``info["start_delay"]`` from ``reset`` is the steps that took.

    :param env: The environment.
    :param condition: A function of one observation.
    :param max_steps: After this many steps the episode starts anyway.
    :param policy: Acts during the delay, as for ``DelayedStart``.
    """

    def __init__(self, env: gym.Env, condition: Callable[[Any], bool], max_steps: int = 1000, policy: _Policy = None):
        super().__init__(env, max_steps, policy, condition=condition)
        if not callable(condition):
            raise ValueError(f"`condition` must be a function of one observation, not {condition!r:.200}")
        self.condition = condition

    def _plan(self) -> Callable[[int, object], bool]:
        return lambda _, observation: bool(self.condition(observation))
