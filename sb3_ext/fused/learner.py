"""What the fused learners share."""

from abc import abstractmethod
from typing import Any

import numpy as np

from sb3_ext._spaces import Observations, Random
from sb3_ext.fused.flat import polyak
from sb3_ext.fused.network import FusedNetwork
from sb3_ext.kernels import loss_kernels
from sb3_ext.learners.base import Learner, Trained
from sb3_ext.replay.batch import Batch
from sb3_ext.settings import Settings


def summary(loss: np.ndarray, batch: Batch, values: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    mean_loss, mean_q, td_error = loss_kernels.summary(loss, batch.weights, values, targets)
    return {"loss": mean_loss, "mean_q": mean_q, "td_error": td_error}


class FusedLearner(Learner):
    def __init__(self, policy: Any, networks: list[Trained], head: Any, settings: Settings):
        super().__init__(policy, networks, head, settings)
        self.pairs = [(FusedNetwork(online, optimizer), FusedNetwork(target)) for online, target, optimizer in networks]
        self.online, self.target = self.pairs[0]

    def outputs(
        self, observations: Observations, perturbation: np.ndarray | None = None, rng: Random | None = None
    ) -> np.ndarray:
        self.online.perturb(perturbation, rng)
        return self._read(self.online.run(self.online.features(observations)).outputs).copy()

    def update_targets(self) -> None:
        for network, target in self.pairs:
            polyak(network.flat.values, target.flat.values, self.settings.tau)

    @abstractmethod
    def _read(self, outputs: np.ndarray) -> np.ndarray:
        """The acting network's last layer -> ``outputs``, possibly as a view."""
