"""Make a drop-in pass ``isinstance`` for the class of SB3's that it replaces, which it does not inherit from."""

from abc import ABC, ABCMeta
from collections.abc import Callable
from typing import TypeVar

Class = TypeVar("Class", bound=type)


def twin_of(sb3_class: ABCMeta) -> Callable[[Class], Class]:
    """A class decorator: models of this class and of its subclasses count as instances of ``sb3_class``.

    ``sb3_class.register(cls)`` would claim too much. Our TQC inherits from our SAC, while sb3-contrib's TQC is no
    SAC. So a class counts only for its nearest twin, and for that twin's own parents.
    """

    class DropIns(ABC):  # noqa: B024  It only answers `issubclass`.
        @classmethod
        def __subclasshook__(cls, other: type) -> bool:
            return getattr(other, "_twin_marker", None) is cls

    def decorate(cls: Class) -> Class:
        cls._twin_marker = DropIns  # type: ignore[attr-defined]  # This also keeps it alive: `register` does not.
        sb3_class.register(DropIns)
        return cls

    return decorate
