"""``sb3_ext.load``: load a saved model of any class without running code from the file."""

from typing import Any

from stable_baselines3.common.type_aliases import GymEnv

from sb3_ext.loading import hub
from sb3_ext.loading.building import build_model
from sb3_ext.loading.options import LoadOptions
from sb3_ext.registry import ALGORITHMS
from sb3_ext.saving import classes
from sb3_ext.saving.archive import FileError, Source
from sb3_ext.saving.model_files import ModelFile


def load(
    source: Source,
    env: GymEnv | str | None = None,
    *,
    allow_pickle: bool = False,
    normalize: bool | None = None,
    **overrides: Any,
) -> Any:
    """Load a model saved by this package, or by the SB3 or sb3-contrib twin of one of its classes.

    The model gets the class that the file names. No code from the file is run unless you allow it.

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
    device = overrides.pop("device", "auto")
    force_reset = overrides.pop("force_reset", True)
    custom_objects = overrides.pop("custom_objects", None) or {}
    options = LoadOptions(
        env=env,
        device=device,
        custom_objects=custom_objects,
        force_reset=force_reset,
        allow_pickle=allow_pickle,
        normalize=normalize,
        overrides=overrides,
        is_drop_in=False,
    )
    with ModelFile(hub.local_path(source)) as file:
        cls = _class_that_saved(file, allow_pickle)
        return build_model(cls, file, options)


def _class_that_saved(file: ModelFile, may_import: bool) -> type:
    """Find the registered algorithm that the file names, or the user's subclass of it if the file names one."""
    algorithm = ALGORITHMS.get(file.algorithm)
    if algorithm is None:
        raise FileError(
            f"{file.name} was saved by {file.algorithm}. sb3_ext opens {', '.join(ALGORITHMS)}, "
            "and any other algorithm once the module that registers it is imported."
        )
    if file.header is None or "subclass" not in file.header:
        return algorithm

    with file.reading():
        short_name = f"{file.header['subclass']!s:.100}"
        full_name = str(file.header.get("class", short_name))  # Format 1 has only the short name.
        try:
            return classes.find(full_name, algorithm, may_import=may_import)
        except classes.MissingClass as error:
            raise FileError(
                f"{file.name} was saved by {short_name}, a subclass of {algorithm.__name__}: {error}, "
                f"or open it with `{algorithm.__name__}.load` if it acts the same."
            ) from None
