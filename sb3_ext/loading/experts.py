"""Building an expert from a function, a model or a model's file."""

import os
import warnings

import gymnasium as gym
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.imitation.expert import Expert
from sb3_ext.loading.model_loader import CLASSES_FOR_TRAINING, NOT_ARGUMENTS, any_model_from, local
from sb3_ext.normalization.statistics import normalization_of
from sb3_ext.registry import ALGORITHMS
from sb3_ext.saving.archive import Source
from sb3_ext.saving.model_files import ModelFile
from sb3_ext.utils.checks import Keywords


def make_expert(
    source: object, observation_space: gym.Space, action_space: gym.Space, device: th.device | str = "auto"
) -> Expert:
    """From a function, an object with ``predict`` or the path of a saved model."""
    name = getattr(source, "__qualname__", type(source).__name__)
    if isinstance(source, str | os.PathLike):
        name, source = os.fspath(source), _saved_expert(source, observation_space, action_space, device)
    return Expert(source, observation_space, action_space, name, normalization_of(source).normalizer())


def _saved_expert(
    source: Source, observation_space: gym.Space, action_space: gym.Space, device: th.device | str
) -> BaseAlgorithm:
    overrides: Keywords = {"device": device}
    with ModelFile(local(source)) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Could not recover")  # Those settings only matter to further training.
        if file.is_stock:
            overrides.update(observation_space=observation_space, action_space=action_space)
        elif file.algorithm in ALGORITHMS:  # What only training needs gives way to the defaults.
            blank = ALGORITHMS[file.algorithm]("MlpPolicy", None, _init_setup_model=False)
            unneeded = {*file.pickled_entries, *CLASSES_FOR_TRAINING} - {*NOT_ARGUMENTS, "policy_kwargs"}
            overrides["custom_objects"] = {name: getattr(blank, name, None) for name in unneeded}
        model = any_model_from(file, None, False, overrides)
    if model.observation_space.shape != observation_space.shape:
        raise ValueError(f"The expert `{source}` observes {model.observation_space}, not {observation_space}")
    return model
