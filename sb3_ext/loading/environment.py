"""Giving a loaded model its environment, together with the normalisation statistics that it was trained under."""

import warnings
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage, unwrap_vec_normalize

from sb3_ext.envs.action_structure import check_same_order
from sb3_ext.envs.observations import map_observations
from sb3_ext.loading import sb3_files
from sb3_ext.loading.options import LoadOptions
from sb3_ext.normalization.statistics import normalization_of
from sb3_ext.saving.archive import FileError
from sb3_ext.saving.model_files import ModelFile
from sb3_ext.training import offline
from sb3_ext.training.base import BaseTrainer
from sb3_ext.training.off_policy import OffPolicyTrainer
from sb3_ext.utils.checks import checked, flag, optional


def attach(model: Any, file: ModelFile, options: LoadOptions, env: VecEnv | None) -> None:
    """Check the saved statistics, and give the model its environment if there is one.

    :param model: A model that has its attributes, and is not yet set up.
    :param env: ``options.env`` as a ``VecEnv``.
    """
    trainer = model._trainer
    with file.reading("_normalization"):
        trainer.normalization.load(trainer.normalization.saved)

    if env is None:
        if trainer.env is not None:  # Saved with `include=["env"]`.
            trainer.normalization.follow(trainer.env)
        return

    has_new_monitor = isinstance(options.env, gym.Env) and not is_wrapped(options.env, Monitor)
    if has_new_monitor and not options.force_reset:
        # The `Monitor` that was just added joins in mid-episode, and would refuse to step before a reset.
        env.unwrapped.envs[0].needs_reset = False  # type: ignore[attr-defined]
    _use_env(trainer, env, options.force_reset)


def _use_env(trainer: BaseTrainer, given_env: VecEnv, force_reset: bool) -> None:
    """Wrap an environment with the saved statistics, check its spaces, and hand it to the trainer."""
    resets = force_reset or given_env.num_envs != trainer.n_envs
    env = given_env
    if trainer.normalization.saved is not None:
        env = trainer.normalization.give_to(given_env, resets)
    if isinstance(trainer, OffPolicyTrainer) and trainer.is_space_inferred is not None:  # The model learnt from logs.
        env = offline.fit_to_env(trainer, env)
    check_for_correct_spaces(env, trainer.observation_space, trainer.action_space)
    check_same_order(trainer.action_space, env.action_space)

    trainer.env = env
    trainer.n_envs = env.num_envs
    trainer.normalization.follow(env, given_env)
    if resets:
        trainer.observations = None
    elif trainer.observations is not None and isinstance(env, VecTransposeImage) and not env.skip:
        # A file does not keep an array's strides, and convolutions round differently with other strides.
        trainer.observations = map_observations(_with_transposed_strides, trainer.observations, env.observation_space)


def _with_transposed_strides(array: np.ndarray, space: gym.Space) -> np.ndarray:
    """Give images ``(N, C, H, W)`` the strides that they had in the run, where they were stored channels last."""
    if not is_image_space(space):
        return array
    channels_last = array.transpose(0, 2, 3, 1).copy()
    # Copied once more as the collector does, since that changes the stride of a single channel.
    return np.array(channels_last.transpose(0, 3, 1, 2))


def check_has_sb3_statistics(file: ModelFile, space: gym.Space | None, env: VecEnv | None, is_drop_in: bool) -> None:
    """Raise or warn if a model of SB3's was trained under ``VecNormalize`` and ``env`` does not have one.

    SB3's file lacks the statistics, and without them the model would act wrongly in silence.

    :param space: The model's observation space.
    :param is_drop_in: Only warn if there is no ``env``, because SB3's scripts load a model that way.
    """
    if env is not None and unwrap_vec_normalize(env) is not None:
        return
    if not sb3_files.shows_vec_normalize(file, space):
        return
    problem = f"{file.name} was trained under VecNormalize, whose statistics SB3 keeps in another file."
    if env is not None or not is_drop_in:
        raise FileError(f"{problem} Pass an `env` that is wrapped with them: `VecNormalize.load(path, env)`.")
    warnings.warn(f"{problem} Give `predict` only observations that are normalised with them.", stacklevel=5)


def apply_normalize_option(model: Any, file: ModelFile, normalize: bool | None) -> None:
    """Tell the model whether ``predict`` gets raw observations, and raise if it could not normalise them."""
    normalize = checked("normalize", normalize, optional(flag))
    normalization = normalization_of(model)
    normalization.takes_raw = normalize
    state = normalization.observation_state()
    if not normalize:
        return
    if state is None:
        if file.is_from_sb3:
            raise ValueError(
                "`normalize=True` needs statistics, and SB3 saves none with a model: pass `env=` with them"
            )
        return

    moments = state["obs_rms"]
    space = model.observation_space
    if isinstance(moments, dict):
        shapes_agree = all(moments[key].mean.shape == space[key].shape for key in moments)
    else:
        shapes_agree = moments.mean.shape == space.shape
    if not shapes_agree:
        raise ValueError(
            "`normalize=True` cannot be used: another wrapper reshaped the observations after they were "
            "normalised. Pass `env=` wrapped in that same order, and take them from `model.get_env()`."
        )
