"""Objects that a config or a command line gives by name. Saved models never get to name anything."""

import os
import pkgutil
import re
from typing import Any

_DOTTED = re.compile(r"\w+(\.\w+)*[.:]\w+(\.\w+)*")


def resolve(option: str, value: Any) -> Any:
    """The object that ``module.name`` stands for. An expert may also be a saved model, which stays a path."""
    if not isinstance(value, str) or (option == "expert" and _is_model(value)):
        return value
    try:
        return pkgutil.resolve_name(value)
    except (ImportError, AttributeError, ValueError) as error:
        file = "is not a file, and " if option == "expert" else ""
        raise ValueError(f"`{option}`: {value!r} {file}cannot be imported as module.name ({error})") from error


def _is_model(text: str) -> bool:
    return not _DOTTED.fullmatch(text) or text.endswith(".zip") or any(map(os.path.isfile, (text, f"{text}.zip")))
