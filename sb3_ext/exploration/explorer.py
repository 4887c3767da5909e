"""The interface for exploration rules, and epsilon-greedy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.logger import Logger

from sb3_ext.utils.type_aliases import Observations, State


@dataclass(slots=True)
class Step:
    """What an ``Explorer`` is asked to act on.

    Discrete actions are as the environment takes them, one for each. Continuous ones are ``(n_envs, D)`` in [-1, 1].

    :param observations: One for each environment, as the policy sees them.
    :param action_masks: ``(n_envs, actions)``, true where allowed; ``None`` without ``use_masking``.
    :param n_envs: The number of environments.
    :param num_timesteps: The steps taken so far.
    :param progress_remaining: From 1 down to 0 over training.
    :param epsilon: The model's ``exploration_rate``; 0 for continuous actions.
    :param rng: The model's generator. Draw from it, and the run repeats and resumes exactly.
    """

    observations: Observations
    action_masks: np.ndarray | None
    n_envs: int
    num_timesteps: int
    progress_remaining: float
    epsilon: float
    rng: np.random.Generator
    _behaviour: Any
    _logger: Logger
    # For parameter noise: the distance to aim for, and observations to measure it on, as the policy sees them and raw.
    _noise_target: Callable[[], float]
    _noise_probe: Callable[[], tuple[Observations, Observations]]

    @property
    def action_space(self) -> spaces.Space:
        return self._behaviour.actions.space

    def greedy_actions(self) -> np.ndarray:
        """The policy's own choice."""
        return self._behaviour.greedy_actions(self.observations, self.action_masks, self.n_envs)

    def random_actions(self) -> np.ndarray:
        """Uniformly random allowed actions."""
        return self._behaviour.actions.random(self.rng, self.n_envs, self.action_masks)

    def q_values(self) -> np.ndarray:
        """``(n_envs, actions)``, for discrete actions."""
        return self._behaviour.q_values(self.observations)

    def log(self, name: str, value: float) -> None:
        """Record ``rollout/<name>`` in the model's logger."""
        self._logger.record(f"rollout/{name}", value)


class Explorer:
    """An exploration rule. Subclass it, and pass the class or an instance as ``explorer=``.

    It chooses every action after the warm-up, in place of epsilon-greedy or NAF's default noise.
    The base class is greedy.
    """

    def act(self, step: Step) -> np.ndarray:
        """One action for each environment."""
        return step.greedy_actions()

    def reset(self, env_index: int) -> None:
        """Called when an environment starts an episode."""

    def get_state(self) -> State:
        """What a resumed run needs, as numbers, text, arrays, and lists or dicts of them."""
        return {}

    def set_state(self, state: State) -> None:
        """Take back what ``get_state`` gave."""


class EpsilonGreedy(Explorer):
    """A random action with probability ``step.epsilon``, with a coin for each environment and branch."""

    def act(self, step: Step) -> np.ndarray:
        return step._behaviour.epsilon_greedy(step.observations, step.action_masks, step.n_envs, step.epsilon)
