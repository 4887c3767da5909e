"""The returns of ``auto_scale`` in the on-policy algorithms.

An off-policy critic bootstraps, so the range that it needs can only be estimated (see ``return_scaling.py``). An
on-policy critic's targets are known before each update: they are the rollout's returns. So here the ``ReturnScale``
is their running mean and standard deviation. When it moves, the critic's last layer is rewritten so that the values
stay (PopArt, van Hasselt et al. 2016), because the next rollout's advantages depend on them at once.
"""

import math

import numpy as np
import torch as th
from torch import nn

from sb3_ext.policies.return_scale import ReturnScale
from sb3_ext.replay.rollouts import RolloutBatch
from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import State

# The mean and the deviation cover about this many of the latest steps: several rollouts of PPO, so that the scale
# moves smoothly, and few enough that the costly first episodes are soon forgotten.
_STEPS_REMEMBERED = 10_000
# The unit is at least this share of the mean's size. Where all returns are equal, their deviation is only rounding.
_SMALLEST_RELATIVE_UNIT = 1e-3


class RolloutScaling(Stateful):
    """Moves a policy's ``ReturnScale``, and converts by it. Without ``auto_scale`` there is none, and values stay."""

    state_names = ("n_steps",)

    def __init__(self) -> None:
        self.scale: ReturnScale | None = None
        self.n_steps = 0  # Those whose returns have been counted.

    def get_state(self) -> State:
        return {} if self.scale is None else super().get_state()

    def follow_returns(self, returns: np.ndarray, last_layer: nn.Linear) -> None:
        """Move the scale towards a rollout's returns, which are in the environment's units."""
        if self.scale is None:
            return
        centre, unit = self.scale.centre_and_unit()
        # A scale that came with given weights counts as settled.
        if self.n_steps == 0 and (centre, unit) != (0, 1):
            self.n_steps = _STEPS_REMEMBERED
        share = returns.size / (min(self.n_steps, _STEPS_REMEMBERED) + returns.size)

        # The mean and the variance of a mixture of the old returns and the new.
        shift = float(returns.mean(dtype=np.float64)) - centre
        new_centre = centre + share * shift
        variance = (1 - share) * (unit**2 + share * shift**2) + share * float(returns.var(dtype=np.float64))
        new_unit = max(math.sqrt(variance), _SMALLEST_RELATIVE_UNIT * abs(new_centre))
        if new_unit == 0:  # No reward yet.
            return

        if self.n_steps > 0:  # Before that, the critic has learnt nothing, and should start from the mean.
            with th.no_grad():
                last_layer.weight.mul_(unit / new_unit)
                last_layer.bias.mul_(unit / new_unit).add_((centre - new_centre) / new_unit)
        self.scale.use(new_centre, new_unit)
        self.n_steps += returns.size

    def unit(self) -> float:
        """Return how much of the environment's reward a network's output of 1 stands for."""
        return 1.0 if self.scale is None else self.scale.centre_and_unit()[1]

    def in_env_units(self, values: np.ndarray) -> np.ndarray:
        """Convert the critic's outputs to the environment's units."""
        if self.scale is None:
            return values
        centre, unit = self.scale.centre_and_unit()
        return centre + unit * values

    def in_network_units(self, batch: RolloutBatch) -> RolloutBatch:
        """Convert a batch's values, returns and advantages to the critic's units."""
        if self.scale is None:
            return batch
        centre, unit = self.scale.centre_and_unit()
        return batch._replace(
            old_values=(batch.old_values - centre) / unit,
            returns=(batch.returns - centre) / unit,
            advantages=batch.advantages / unit,
        )
