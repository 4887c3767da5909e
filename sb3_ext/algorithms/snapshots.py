"""All that a model has learnt, kept in memory to go back to."""

from copy import deepcopy

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.algorithms.base import Algorithm
from sb3_ext.algorithms.inspection import normalization_of
from sb3_ext.saving import gym_statistics, normalization


class Snapshot:
    """Of one of our models or of SB3's, during a run. The statistics of ``auto_scale`` are among the weights."""

    def __init__(self, model: BaseAlgorithm):
        self.parameters = deepcopy(model.get_parameters())
        temperature = getattr(model, "log_ent_coef", None)  # SAC's, which is in no network.
        self.temperature = None if temperature is None else temperature.detach().clone()
        self.statistics = deepcopy(normalization_of(model) or {})

    def has_nan(self) -> bool:
        return any(isinstance(each, th.Tensor) and each.isnan().any() for each in self.parameters["policy"].values())

    def restore(self, model: BaseAlgorithm) -> None:
        model.set_parameters(deepcopy(self.parameters))  # type: ignore[arg-type]
        if self.temperature is not None:
            model.log_ent_coef.data.copy_(self.temperature)  # type: ignore[attr-defined]
        if (wrapper := model.get_vec_normalize_env()) is not None:
            pairs = zip(
                normalization.running_means(vars(wrapper)), normalization.running_means(self.statistics), strict=True
            )
            for own, kept in pairs:
                vars(own).update(deepcopy(vars(kept)))
        if (state := self.statistics.get(normalization.GYMNASIUM)) is None:
            return
        if isinstance(model, Algorithm):
            model._trainer.wrapper_statistics.restore(state)
        else:
            gym_statistics.Statistics(model.get_env()).write(state)
