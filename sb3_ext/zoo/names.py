"""Import the objects that a config or a command line gives by name. Names from saved files never come here."""

import os
import pkgutil
import re
from collections.abc import Callable
from typing import Any

from sb3_ext.utils.checks import nearest

# `module.name` or `module:name`, where either side may have further dots.
_DOTTED_NAME = re.compile(r"\w+(\.\w+)*[.:]\w+(\.\w+)*")


def resolve(option: str, value: object, find: Callable[[str], object] = pkgutil.resolve_name) -> Any:
    """Import the object that ``module.name`` stands for. A value that is not text is returned as it is.

    :param option: The setting that has this value. For ``expert``, the path of a saved model also stays as it is.
    :param find: The function that imports a name.
    """
    if not isinstance(value, str) or (option == "expert" and is_model_source(value)):
        return value
    try:
        return find(value)
    except (ImportError, AttributeError, ValueError) as error:
        problem = f"cannot be imported as module.name ({error})"
        if option == "expert":
            problem = f"is not a file, and {problem}"
        raise ValueError(f"`{option}`: {value!r} {problem}.{nearest_attribute(error)}") from error


def nearest_attribute(error: Exception) -> str:
    """Give the "Did you mean" sentence for an ``AttributeError``, and no text for another error."""
    if isinstance(error, AttributeError):
        return nearest(error.name or "", dir(error.obj))
    return ""


def is_model_source(text: str) -> bool:
    """Whether text is the path or the address of a saved model, and not a ``module.name``."""
    if text.endswith(".zip") or not _DOTTED_NAME.fullmatch(text):
        return True
    return os.path.isfile(text) or os.path.isfile(f"{text}.zip")
