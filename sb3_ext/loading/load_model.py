"""The door for files from others."""

from typing import Any

from stable_baselines3.common.type_aliases import GymEnv

from sb3_ext.loading import model_loader
from sb3_ext.saving.archive import Source
from sb3_ext.saving.model_files import ModelFile


def load(
    source: Source,
    env: GymEnv | str | None = None,
    *,
    allow_pickle: bool = False,
    normalize: bool | None = None,
    **overrides: object,
) -> Any:
    """Open a model saved by this package, or by SB3's or sb3-contrib's twin of one of its classes. It runs no pickle.

    :param source: A path, a binary file object, or ``hf://owner/repo``.
    :param env: The environment; not needed to predict. A bare one is wrapped with the model's
        normalisation statistics, if it has any: ``model.get_env()`` gives the result.
    :param allow_pickle: Unpickle what is not plain data. That can run any code, so only for files that you trust.
    :param normalize: For a model trained under ``VecNormalize`` or Gymnasium's ``NormalizeObservation``. With ``True``,
        ``predict`` takes raw observations and applies the saved statistics. With ``False`` it takes normalised ones, as
        in SB3. Without either it raises, unless ``env`` has your own normalising wrapper or you use
        ``model.get_env()``.
    :param overrides: Arguments of the algorithm to replace, and ``device``, ``force_reset`` and ``custom_objects``
        as for SB3's ``load``.
    """
    with ModelFile(model_loader.local(source)) as file:
        return model_loader.any_model_from(file, env, allow_pickle, overrides, normalize)
