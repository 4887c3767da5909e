"""Building an expert from whatever the user passes as one: a controller, a model, or the path of a saved model."""

import os
import warnings

import gymnasium as gym
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.envs.actions import Actions
from sb3_ext.imitation.expert import Expert
from sb3_ext.loading import hub
from sb3_ext.loading.attributes import NOT_ARGUMENTS
from sb3_ext.loading.load_model import load
from sb3_ext.normalization.statistics import normalization_of
from sb3_ext.registry import ALGORITHMS
from sb3_ext.saving.model_files import ModelFile
from sb3_ext.utils.checks import Keywords

# Entries that may name the user's classes, and that have no part in choosing a deterministic action.
_ONLY_FOR_TRAINING = ("explorer", "action_noise", "replay_buffer_class", "replay_buffer", "rollout_buffer_class")


def make_expert(
    source: object, observation_space: gym.Space, actions: Actions, device: th.device | str = "auto"
) -> Expert:
    """Make an ``Expert`` for these spaces from a function, an object with ``predict``, or a saved model's path.

    :param device: Where a saved model is loaded to.
    """
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        source = _load_expert(source, observation_space, actions.space, device)
    else:
        name = getattr(source, "__qualname__", type(source).__name__)
    return Expert(source, observation_space, actions, name, normalization_of(source).normalizer())


def _load_expert(
    source: str | os.PathLike, observation_space: gym.Space, action_space: gym.Space, device: th.device | str
) -> BaseAlgorithm:
    """Load a model only to act, so without the pickles and classes that it would need to train on."""
    path = hub.local_path(source)
    overrides: Keywords = {"device": device}
    with ModelFile(path) as file:
        if file.is_from_sb3:  # SB3 pickles its spaces, and they cannot always be read as data.
            overrides.update(observation_space=observation_space, action_space=action_space)
        elif file.algorithm in ALGORITHMS:
            overrides["custom_objects"] = _defaults_for_training_entries(file)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Could not recover")  # Those settings matter only to further training.
        model = load(path, **overrides)
    if model.observation_space.shape != observation_space.shape:
        raise ValueError(f"The expert `{source}` observes {model.observation_space}, not {observation_space}")
    return model


def _defaults_for_training_entries(file: ModelFile) -> Keywords:
    """Return the algorithm's default for each entry that only training needs and that might not load."""
    blank = ALGORITHMS[file.algorithm]("MlpPolicy", None, _init_setup_model=False)
    needed_to_act = {*NOT_ARGUMENTS, "policy_kwargs"}
    names = {*file.pickled_entries, *_ONLY_FOR_TRAINING} - needed_to_act
    return {name: getattr(blank, name, None) for name in names}
