"""Pickling what a script or a notebook defines, so that another process can run it."""

import io
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import cloudpickle

# The type of a function under `functools.cache` or `lru_cache`. It has no public name.
_CACHED_FUNCTION = type(lru_cache(print))


def pickled(value: object) -> bytes:
    """Pickle a value with the script's definitions that it uses. ``pickle.loads`` reads the result."""
    content = io.BytesIO()
    _Pickler(content).dump(value)
    return content.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Send a script's cached function whole. Cloudpickle would send its name, which a worker does not know."""
        if isinstance(value, _CACHED_FUNCTION) and value.__module__ == "__main__":
            parameters = value.cache_parameters()
            return _with_cache, (value.__wrapped__, parameters["maxsize"], parameters["typed"])
        return super().reducer_override(value)


def _with_cache(function: Callable[..., object], maxsize: int | None, typed: bool) -> Callable[..., object]:
    return lru_cache(maxsize, typed)(function)
