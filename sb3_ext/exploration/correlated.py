"""Action noise that keeps its direction for several steps."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ext._checks import checked, number, schedule
from sb3_ext.exploration.explorer import Explorer, Step
from sb3_ext.schedules import ScheduleLike, _value_at


class CorrelatedNoise(Explorer):
    """Gaussian noise on continuous actions that keeps its direction for some steps. An episode starts with none.

    Independent noise cancels out before it has moved a body. This is Ornstein-Uhlenbeck noise, given by a size that
    can fall over training, for any number of actions and environments.

    :param std: The standard deviation that the noise settles at, in [-1, 1] units (schedule).
    :param correlation: That of one step's noise with the next: 0 is independent noise.
    """

    _noise: np.ndarray | None = None  # In standard deviations, with a row for each environment.

    def __init__(self, std: ScheduleLike = "linear(start=0.25, end=0.05)", correlation: float = 0.85):
        self.std = checked("std", std, schedule(0))
        self.correlation = checked("correlation", correlation, number(0, 1))
        if self.correlation == 1:
            raise ValueError("`correlation` must be below 1, or no noise would ever enter")

    def act(self, step: Step) -> np.ndarray:
        if not isinstance(step.action_space, spaces.Box):
            raise ValueError(f"CorrelatedNoise needs continuous actions, not {step.action_space}")
        actions = step.greedy_actions()
        noise = step.rng.normal(0, math.sqrt(1 - self.correlation**2), actions.shape)
        if self._noise is not None and self._noise.shape == noise.shape:
            noise += self.correlation * self._noise
        self._noise = noise
        step.log("action_noise_std", std := _value_at(self.std, step.progress_remaining))
        return actions + std * noise

    def reset(self, env_index: int) -> None:
        if self._noise is not None:
            self._noise[env_index : env_index + 1] = 0

    def get_state(self) -> dict[str, Any]:
        return {"noise": None if self._noise is None else self._noise.copy()}

    def set_state(self, state: dict[str, Any]) -> None:
        self._noise = None if state["noise"] is None else np.array(state["noise"], float)
