"""All that a model has learnt, kept in memory to go back to."""

from copy import deepcopy

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.normalization.statistics import normalization_of


class Snapshot:
    """Of one of our models or of SB3's, during a run. The statistics of ``auto_scale`` are among the weights."""

    def __init__(self, model: BaseAlgorithm):
        self.parameters = deepcopy(model.get_parameters())
        temperature = getattr(model, "log_ent_coef", None)  # SAC's, which is in no network.
        self.temperature = None if temperature is None else temperature.detach().clone()
        self.statistics = deepcopy(normalization_of(model).state())

    def has_nan(self) -> bool:
        return any(isinstance(each, th.Tensor) and each.isnan().any() for each in self.parameters["policy"].values())

    def restore(self, model: BaseAlgorithm) -> None:
        model.set_parameters(deepcopy(self.parameters))  # type: ignore[arg-type]
        if self.temperature is not None:
            model.log_ent_coef.data.copy_(self.temperature)  # type: ignore[attr-defined]
        if self.statistics is not None:
            normalization_of(model).restore(self.statistics, model.env)
