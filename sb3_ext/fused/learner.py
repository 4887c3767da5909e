"""What the fused learners share."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from sb3_ext._spaces import Observations, Random
from sb3_ext.fused import loss_kernels
from sb3_ext.fused.flat import polyak
from sb3_ext.fused.network import FusedNetwork
from sb3_ext.replay.batch import Batch

# New priorities, and the values to log by name.
Update = tuple[np.ndarray, dict[str, Any]]


def summary(loss: np.ndarray, batch: Batch, values: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    mean_loss, mean_q, td_error = loss_kernels.summary(loss, batch.weights, values, targets)
    return {"loss": mean_loss, "mean_q": mean_q, "td_error": td_error}


class Learner(ABC):
    """Does for a model what its torch methods do. Options are read from ``model`` at each call."""

    def __init__(self, model: Any):
        self.model = model
        self.pairs = [
            (FusedNetwork(network, optimizer), FusedNetwork(target)) for network, target, optimizer in model._networks()
        ]
        self.online, self.target = self.pairs[0]

    def policy_outputs(
        self, observations: Observations, perturbation: np.ndarray | None, rng: Random | None
    ) -> np.ndarray:
        """The scores of discrete actions, or continuous actions in [-1, 1]. A new array."""
        self.online.perturb(perturbation, rng)
        return self._read(self.online.run(self.online.features(observations)).outputs).copy()

    def update_targets(self, tau: float) -> None:
        for network, target in self.pairs:
            polyak(network.flat.values, target.flat.values, float(tau))

    @abstractmethod
    def _read(self, outputs: np.ndarray) -> np.ndarray:
        """The acting network's raw outputs -> :meth:`policy_outputs`, possibly as a view."""

    @abstractmethod
    def update(self, batch: Batch) -> Update:
        """One gradient step."""
