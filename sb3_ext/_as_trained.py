"""How the library tells ``predict``, even through a user's override, that it has applied the statistics itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_MODEL: ContextVar[object] = ContextVar("model", default=None)


@contextmanager
def as_trained(model: object) -> Iterator[None]:
    """In here, this model takes observations as its networks do: it neither normalises nor doubts them."""
    token = _MODEL.set(model)
    try:
        yield
    finally:
        _MODEL.reset(token)


def is_as_trained(model: object) -> bool:
    return _MODEL.get() is model
