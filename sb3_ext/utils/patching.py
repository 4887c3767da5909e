"""Replacing attributes for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

_ABSENT = object()


@contextmanager
def replaced(owner: object, **values: object) -> Iterator[None]:
    """Give an instance or a module these attributes for the length of the block, and then leave it as it was."""
    attributes = vars(owner)
    before = {name: attributes.get(name, _ABSENT) for name in values}
    attributes.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                del attributes[name]
            else:
                attributes[name] = value
