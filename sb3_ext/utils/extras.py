"""Optional dependencies."""

from importlib.util import find_spec


def require(extra: str, what: str, *modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise ImportError(
            f"{what} needs the extra [{extra}] ({', '.join(missing)} not found). "
            f"In a checkout of sb3_ext, run: pip install '.[{extra}]'"
        )
