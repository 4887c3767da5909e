"""A learning curve, taken during training."""

from collections.abc import Callable

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

EPISODES = 10
LABEL = f"return of the last {EPISODES} training episodes"


def training_return(model: BaseAlgorithm, episodes: int = EPISODES) -> float | None:
    """Exploration is included. Unlike an evaluation, this costs nothing and leaves the run as it is."""
    latest = [episode["r"] for episode in model.ep_info_buffer or ()][-episodes:]
    return float(f"{np.mean(latest):.6g}") if latest else None


class Curve(BaseCallback):
    """Records ``measure(model)`` at ``points`` evenly spaced steps."""

    def __init__(
        self, steps: int, points: int = 20, measure: Callable[[BaseAlgorithm], float | None] = training_return
    ):
        super().__init__()
        self.steps, self.points, self.measure = steps, points, measure
        self.values: list[float | None] = []

    def _on_step(self) -> bool:
        while len(self.values) < min(self.num_timesteps * self.points // self.steps, self.points):
            self.values.append(self.measure(self.model))
        return True
