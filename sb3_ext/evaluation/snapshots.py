"""A copy in RAM of all that a model has learnt, so that ``KeepBest`` can go back to it."""

from copy import deepcopy

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.normalization.statistics import normalization_of


class Snapshot:
    """A model's weights, optimisers and normalisation statistics at one moment of a run.

    The model may be this package's or SB3's. The statistics of ``auto_scale`` are among the weights.
    """

    def __init__(self, model: BaseAlgorithm):
        self.parameters = deepcopy(model.get_parameters())
        log_ent_coef = getattr(model, "log_ent_coef", None)  # SAC's temperature, which belongs to no network.
        self.log_ent_coef = None if log_ent_coef is None else log_ent_coef.detach().clone()
        self.statistics = deepcopy(normalization_of(model).state())

    def has_nan(self) -> bool:
        """Tell whether any of the policy's weights is NaN."""
        weights = self.parameters["policy"].values()
        return any(isinstance(weight, th.Tensor) and weight.isnan().any() for weight in weights)

    def restore(self, model: BaseAlgorithm) -> None:
        """Put this state back into the model that it was taken from."""
        # An optimiser keeps the tensors that it is given, and would change the snapshot as it goes on learning.
        model.set_parameters(deepcopy(self.parameters))  # type: ignore[arg-type]
        if self.log_ent_coef is not None:
            model.log_ent_coef.data.copy_(self.log_ent_coef)  # type: ignore[attr-defined]
        if self.statistics is not None:
            normalization_of(model).restore(self.statistics, model.env)
