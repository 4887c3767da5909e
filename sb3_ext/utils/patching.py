"""Changing part of another library's object for a while: some of its attributes, or some of its methods."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


class Proxy:
    """Stands in for an object, and passes on every attribute that a subclass does not define."""

    def __init__(self, wrapped: Any):
        self.wrapped = wrapped

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)


@contextmanager
def replaced(owner: object, **values: object) -> Iterator[None]:
    """Give an instance, class or module these attributes for the length of the block, and then leave it as it was."""
    before = {name: vars(owner).get(name, _ABSENT) for name in values}
    for name, value in values.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, value)
