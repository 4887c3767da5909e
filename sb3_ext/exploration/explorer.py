"""The interface of an explorer, and epsilon-greedy.

At each step after the warm-up, the trainer hands the explorer a ``Step``. That has the observations, and can ask the
policy for its own choice or its values. The explorer returns an action for each environment.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.logger import Logger

from sb3_ext.utils.type_aliases import Observations, State


@dataclass(slots=True)
class Step:
    """The situation in which an ``Explorer`` acts, with methods to ask the policy about it.

    Actions come one for each environment. Discrete ones are as the environment takes them, and continuous ones are
    ``(n_envs, D)`` in [-1, 1].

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
    _behaviour: Any  # The trainer's `Behaviour`, which does the work of the methods below.
    _logger: Logger
    # For parameter noise: the distance to aim for, and observations to measure it on, as the policy sees them and raw.
    _noise_target: Callable[[], float]
    _noise_probe: Callable[[], tuple[Observations, Observations]]

    @property
    def action_space(self) -> spaces.Space:
        """The action space of one environment."""
        return self._behaviour.actions.space

    def greedy_actions(self) -> np.ndarray:
        """Return the policy's own choice for each environment."""
        return self._behaviour.greedy_actions(self.observations, self.action_masks, self.n_envs)

    def random_actions(self) -> np.ndarray:
        """Return an allowed action for each environment, drawn uniformly."""
        return self._behaviour.actions.random(self.rng, self.n_envs, self.action_masks)

    def q_values(self) -> np.ndarray:
        """Return the values of discrete actions, ``(n_envs, actions)``, in the units of the environment's rewards."""
        return self._behaviour.q_values(self.observations)

    def log(self, name: str, value: float) -> None:
        """Record ``rollout/<name>`` in the model's logger."""
        self._logger.record(f"rollout/{name}", value)


class Explorer:
    """The base of all explorers. Subclass it, and pass the class or an instance as ``explorer=``.

    An explorer chooses every action after the warm-up, in place of epsilon-greedy or NAF's default noise.
    The base class is greedy.
    """

    def act(self, step: Step) -> np.ndarray:
        """Return one action for each environment."""
        return step.greedy_actions()

    def reset(self, env_index: int) -> None:
        """Prepare for a new episode in the environment with this index."""

    def get_state(self) -> State:
        """Return what a resumed run needs, as numbers, text, arrays, and lists or dicts of them."""
        return {}

    def set_state(self, state: State) -> None:
        """Take back what ``get_state`` gave."""


class EpsilonGreedy(Explorer):
    """The default explorer for discrete actions: random with probability ``step.epsilon``, and otherwise greedy."""

    def act(self, step: Step) -> np.ndarray:
        """Decide for each environment, and each branch of its action, whether to explore."""
        return step._behaviour.epsilon_greedy(step.observations, step.action_masks, step.n_envs, step.epsilon)
