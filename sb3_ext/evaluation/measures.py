"""The user's own measures of an episode, such as its cost, which an environment reports step by step in ``info``."""

from collections.abc import Iterable, Sequence

import numpy as np

from sb3_ext.envs.step_results import Info

# SB3's convention for whether an episode has reached its goal. Unlike all other entries, it is not summed.
SUCCESS_KEY = "is_success"


def checked_info_keys(info_keys: object, taken: Iterable[str] = ()) -> tuple[str, ...]:
    """Validate the argument ``info_keys``.

    :param taken: Further names that the result has already, besides ``return`` and ``length``.
    """
    keys = (info_keys,) if isinstance(info_keys, str) else info_keys
    if not isinstance(keys, Sequence) or not all(isinstance(key, str) for key in keys):
        raise ValueError(f"`info_keys` must be a list of names from the environment's `info`, not {info_keys!r:.200}")
    clashes = {"return", "length", *taken}.intersection(keys)
    if clashes:
        raise ValueError(
            f"`info_keys` cannot have {min(clashes)!r}, which the result uses itself. Give that entry another name."
        )
    return tuple(dict.fromkeys(keys))


def add_measures(measures: dict[str, float], info: Info, info_keys: Sequence[str]) -> None:
    """Count one step's ``info`` into an episode's ``measures``. A step that lacks an entry counts as 0."""
    for key in info_keys:
        if key in info:
            earlier = 0.0 if key == SUCCESS_KEY else measures.get(key, 0.0)
            measures[key] = earlier + _as_number(key, info[key])
        elif key == SUCCESS_KEY and key in measures:
            measures[key] = 0.0


def _as_number(key: str, value: object) -> float:
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ValueError(f"`info[{key!r}]` is {value!r:.200}. To be in `info_keys`, it must be one number or bool.")
    return float(array.item())
