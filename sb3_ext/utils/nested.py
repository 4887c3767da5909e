"""Walking over plain data in nested containers."""

from collections.abc import Iterator


def leaves(value: object, with_keys: bool = True) -> Iterator[object]:
    """Yield everything in a value, at any depth, that is not itself a dict, list, tuple or set.

    :param with_keys: Also yield the keys of dicts.
    """
    if isinstance(value, dict):
        value = list(value.items() if with_keys else value.values())
    if isinstance(value, list | tuple | set):
        for item in value:
            yield from leaves(item, with_keys)
    else:
        yield value
