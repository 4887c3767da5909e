"""Telling the user which of the package's optional extras a feature needs."""

from importlib.util import find_spec


def require(extra: str, what: str, *modules: str) -> None:
    """Raise an ``ImportError`` that says how to install an extra, unless all its modules are there.

    :param extra: The extra's name in ``pyproject.toml``.
    :param what: The feature that needs it, as the subject of a sentence.
    """
    missing = [name for name in modules if find_spec(name) is None]
    if missing:
        raise ImportError(
            f"{what} needs the extra [{extra}] ({', '.join(missing)} not found). "
            f"In a checkout of sb3_ext, run: pip install '.[{extra}]'"
        )
