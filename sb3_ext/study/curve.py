"""A learning curve, taken during training."""

from collections.abc import Callable

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ext.algorithms.base import Algorithm

EPISODES, POINTS = 10, 20
LABEL = f"return of the last {EPISODES} training episodes"


def training_return(model: BaseAlgorithm, episodes: int = EPISODES) -> float | None:
    """Exploration is included. Unlike an evaluation, this costs nothing and leaves the run as it is."""
    latest = [episode["r"] for episode in model.ep_info_buffer or ()][-episodes:]
    return float(f"{np.mean(latest):.6g}") if latest else None


def learn(model: BaseAlgorithm, steps: int) -> list[float | None]:
    """Train, and give the curve. Our models need no callback for it, and are faster without one."""
    if not isinstance(model, Algorithm):
        model.learn(steps, curve := Curve(steps))
        return curve.values
    history = model.learn(steps).history
    ends = np.searchsorted(history["step"], np.linspace(0, steps, POINTS + 1)[1:], "right")
    return [float(history["return"][:end][-EPISODES:].mean()) if end else None for end in ends]


class Curve(BaseCallback):
    """Records ``measure(model)`` at ``points`` evenly spaced steps."""

    def __init__(
        self, steps: int, points: int = POINTS, measure: Callable[[BaseAlgorithm], float | None] = training_return
    ):
        super().__init__()
        self.steps, self.points, self.measure = steps, points, measure
        self.values: list[float | None] = []

    def _on_step(self) -> bool:
        while len(self.values) < min(self.num_timesteps * self.points // self.steps, self.points):
            self.values.append(self.measure(self.model))
        return True
