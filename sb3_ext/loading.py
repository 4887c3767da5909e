"""The door for files from others."""

import os
import warnings
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.type_aliases import GymEnv

from sb3_ext.algorithms.a2c import A2C
from sb3_ext.algorithms.c51 import C51, Rainbow
from sb3_ext.algorithms.ddpg import DDPG
from sb3_ext.algorithms.dqn import DQN
from sb3_ext.algorithms.naf import NAF
from sb3_ext.algorithms.qrdqn import IQN, QRDQN
from sb3_ext.distributed.a3c import A3C
from sb3_ext.saving import rebuild
from sb3_ext.saving.archive import FileError, Source
from sb3_ext.saving.model_files import ModelFile

_ALGORITHMS: dict[str, Any] = {cls.__name__: cls for cls in (DQN, C51, QRDQN, IQN, Rainbow, NAF, DDPG, A2C, A3C)}
_NOT_ARGUMENTS = ("policy_class", "observation_space", "action_space")


def load(source: Source, env: GymEnv | str | None = None, *, allow_pickle: bool = False, **overrides: Any) -> Any:
    """Open a model saved by this package, or by SB3's DQN, DDPG and A2C or sb3-contrib's QR-DQN. It runs no pickle.

    :param source: A path, a binary file object, or ``hf://owner/repo``.
    :param env: The environment. SB3's files need it for their spaces. A bare one is wrapped with the model's
        ``VecNormalize`` statistics, if it has any: ``model.get_env()`` gives the result.
    :param allow_pickle: Unpickle what is not plain data. That can run any code, so only for files that you trust.
    :param overrides: Arguments of the algorithm to replace, and ``device``, ``force_reset`` and ``custom_objects``
        as for SB3's ``load``.
    """
    with ModelFile(_local(source)) as file:
        model = _model_from(file, env, allow_pickle, overrides)
    if model._normalization is not None and model._normalization.get("norm_obs"):
        warnings.warn(
            f"{file.name} was trained under VecNormalize, so `predict` expects normalised observations. "
            "Pass `env=`, and take them from `model.get_env()`.",
            stacklevel=2,
        )
    return model


def _local(source: Source) -> Source:
    if isinstance(source, str) and source.startswith("hf://"):
        from sb3_ext.saving import hub

        return hub.download(source)
    return source


def _model_from(file: ModelFile, env: GymEnv | str | None, allow_pickle: bool, overrides: dict[str, Any]) -> Any:
    cls = _ALGORITHMS.get(file.algorithm)
    if cls is None:
        raise FileError(f"{file.name} was saved by {file.algorithm}. sb3_ext opens {', '.join(_ALGORITHMS)}.")
    if file.header is not None and "subclass" in file.header:
        subclass = f"{file.header['subclass']!s:.100}"
        raise FileError(
            f"{file.name} was saved by {subclass}, a subclass of {cls.__name__} that is not part of sb3_ext. Open it "
            f"with `{subclass}.load(path, allow_pickle={allow_pickle})`, or with `{cls.__name__}.load` "
            "if it acts the same."
        )
    device, force_reset = overrides.pop("device", "auto"), overrides.pop("force_reset", True)
    custom_objects = overrides.pop("custom_objects", None) or {}
    cls._check_names(overrides, also=(*file.entries, *_NOT_ARGUMENTS))
    return rebuild.model_from(
        file, cls, rebuild.Request(env, device, custom_objects, force_reset, allow_pickle, overrides)
    )


def _load_expert(source: str | os.PathLike, observation_space: spaces.Space, action_space: spaces.Space) -> Any:
    overrides: dict[str, Any] = {"seed": None}  # Its own seed would reseed the learner's process.
    with ModelFile(_local(source)) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Could not recover")  # Those settings only matter to further training.
        if file.is_stock:
            overrides.update(observation_space=observation_space, action_space=action_space)
        elif file.algorithm in _ALGORITHMS:  # What only training needs gives way to the defaults.
            blank = _ALGORITHMS[file.algorithm]("MlpPolicy", None, _init_setup_model=False)
            unneeded = file.pickled_entries - {*_NOT_ARGUMENTS, "policy_kwargs"}
            overrides.update({name: getattr(blank, name, None) for name in unneeded})
        model = _model_from(file, None, False, overrides)
    if model.observation_space.shape != observation_space.shape:
        raise ValueError(f"The expert `{source}` observes {model.observation_space}, not {observation_space}")
    return model
