"""Record a learning curve during training.

By default the curve shows the returns of training episodes, exploration included. Unlike an evaluation, that costs
nothing and leaves the run as it is.
"""

from collections.abc import Callable

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ext.algorithms.base import Algorithm

# How many of the latest episodes each point averages. More would be smoother, but would lag further behind.
EPISODES = 10
# How many points a curve has, at evenly spaced steps. The last is at the end of training.
POINTS = 20
LABEL = f"return of the last {EPISODES} training episodes"


def training_return(model: BaseAlgorithm, episodes: int = EPISODES) -> float | None:
    """Give the mean return of a model's latest training episodes, to six digits. None if none has ended."""
    returns = [episode["r"] for episode in model.ep_info_buffer or ()]
    if not returns:
        return None
    return float(f"{np.mean(returns[-episodes:]):.6g}")


def learn(model: BaseAlgorithm, steps: int) -> list[float | None]:
    """Train a model, and give its curve."""
    if not isinstance(model, Algorithm):
        callback = Curve(steps)
        model.learn(steps, callback)
        return callback.values

    # This package's models keep a history of their episodes, and are faster without a callback.
    history = model.learn(steps).history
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
