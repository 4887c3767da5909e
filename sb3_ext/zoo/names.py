"""Objects that a config or a command line gives by name. Saved models never get to name anything."""

import os
import pkgutil
import re
from collections.abc import Callable
from typing import Any

from sb3_ext.utils.checks import nearest

_DOTTED = re.compile(r"\w+(\.\w+)*[.:]\w+(\.\w+)*")


def resolve(option: str, value: object, find: Callable[[str], object] = pkgutil.resolve_name) -> Any:
    """The object that ``module.name`` stands for. An expert may also be a saved model, which stays a path."""
    if not isinstance(value, str) or (option == "expert" and is_model(value)):
        return value
    try:
        return find(value)
    except (ImportError, AttributeError, ValueError) as error:
        file = "is not a file, and " if option == "expert" else ""
        problem = f"{file}cannot be imported as module.name ({error}).{nearest_attribute(error)}"
        raise ValueError(f"`{option}`: {value!r} {problem}") from error


def nearest_attribute(error: Exception) -> str:
    return nearest(error.name or "", dir(error.obj)) if isinstance(error, AttributeError) else ""


def is_model(text: str) -> bool:
    return not _DOTTED.fullmatch(text) or text.endswith(".zip") or any(map(os.path.isfile, (text, f"{text}.zip")))
