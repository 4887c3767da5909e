"""Record a learning curve during training.

By default the curve shows the returns of training episodes, exploration included. Unlike an evaluation, that costs
nothing and leaves the run as it is.
"""

import sys
import time
from collections.abc import Callable

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ext.algorithms.base import Algorithm
from sb3_ext.study.cases import Result
from sb3_ext.training.callback_turns import OccasionalCallback

# How many of the latest episodes each point averages. More would be smoother, but would lag further behind.
EPISODES = 10
# How many points a curve has, at evenly spaced steps. The last is at the end of training.
POINTS = 20
LABEL = f"return of the last {EPISODES} training episodes"


def training_return(model: BaseAlgorithm) -> float | None:
    """Give the mean return of a model's latest training episodes, to six digits. None if none has ended."""
    returns = [episode["r"] for episode in model.ep_info_buffer or ()]
    if not returns:
        return None
    return float(f"{np.mean(returns[-EPISODES:]):.6g}")


def points_of(result: Result) -> list[tuple[int, float, float]]:
    """List the step, the seconds and the score of each point of a run: its evaluations, or else its training returns.

    What is not known is NaN. A baseline that was not trained has no points.
    """
    if "evaluations" in result:
        return result["evaluations"]
    values = np.array(result.get("curve", []), float)
    steps = np.linspace(0, result.get("steps", 0), len(values) + 1)[1:]
    return [(round(step), np.nan, value) for step, value in zip(steps, values, strict=True)]


def learn(model: BaseAlgorithm, steps: int, callback: BaseCallback | None = None) -> list[float | None]:
    """Train a model, and give its curve."""
    if not isinstance(model, Algorithm):
        curve = Curve(steps)
        model.learn(steps, curve if callback is None else [curve, callback])
        return curve.values

    # This package's models keep a history of their episodes, and are faster without a callback.
    history = model.learn(steps, callback).history
    point_steps = np.linspace(0, steps, POINTS + 1)[1:]
    values: list[float | None] = []
    for n_ended in np.searchsorted(history["step"], point_steps, "right"):
        latest_returns = history["return"][:n_ended][-EPISODES:]
        values.append(float(latest_returns.mean()) if n_ended else None)
    return values


class Curve(BaseCallback):
    """A callback that appends ``measure(model)`` to ``values`` at ``points`` evenly spaced steps, up to ``steps``."""

    def __init__(
        self, steps: int, points: int = POINTS, measure: Callable[[BaseAlgorithm], float | None] = training_return
    ):
        super().__init__()
        self.steps = steps
        self.points = points
        self.measure = measure
        self.values: list[float | None] = []

    def _on_step(self) -> bool:
        n_due = min(self.num_timesteps * self.points // self.steps, self.points)
        while len(self.values) < n_due:
            self.values.append(self.measure(self.model))
        return True


class Evaluations(OccasionalCallback):
    """A callback that scores the model at evenly spaced steps, and keeps the time that training alone has taken.

    It leaves the last of the ``n_evaluations`` to the caller, since that one comes after the last update.
    """

    def __init__(self, steps: int, n_evaluations: int, score: Callable[[], float]):
        super().__init__()
        self.points: list[tuple[int, float, float]] = []  # The step, the seconds and the score.
        self.seconds = 0.0
        self._score = score
        self._due = [steps * index // n_evaluations for index in range(1, n_evaluations)]

    def _on_training_start(self) -> None:
        self._resumed_at = time.perf_counter()

    def _next_turn(self) -> int:
        return self._due[0] if self._due else sys.maxsize

    def _on_step(self) -> bool:
        if self._due and self.num_timesteps >= self._due[0]:
            self._due = [step for step in self._due if step > self.num_timesteps]
            self.seconds += time.perf_counter() - self._resumed_at
            self.points.append((self.num_timesteps, self.seconds, self._score()))
            self._resumed_at = time.perf_counter()
        return True

    def _on_training_end(self) -> None:
        self.seconds += time.perf_counter() - self._resumed_at
