"""Making a drop-in class pass ``isinstance`` for its SB3 twin, the class that it replaces but does not inherit from."""

from abc import ABC, ABCMeta
from collections.abc import Callable
from typing import TypeVar

Class = TypeVar("Class", bound=type)


def twin_of(sb3_class: ABCMeta) -> Callable[[Class], Class]:
    """Make a class decorator, after which models of that class and its subclasses count as instances of ``sb3_class``.

    A plain ``sb3_class.register(cls)`` would claim too much. The built-in TQC inherits from the built-in SAC, so it
    would count as SB3's SAC, which sb3-contrib's TQC does not. So what is registered is a marker class instead. It
    claims only the classes whose ``_twin_marker`` it is, and a subclass with a twin of its own replaces that attribute.
    """

    class Marker(ABC):  # noqa: B024  It has no abstract methods, since it only answers `issubclass`.
        @classmethod
        def __subclasshook__(cls, other: type) -> bool:
            return getattr(other, "_twin_marker", None) is cls

    def decorate(cls: Class) -> Class:
        # The attribute also keeps the marker alive, since `register` holds only a weak reference.
        cls._twin_marker = Marker  # type: ignore[attr-defined]
        sb3_class.register(Marker)
        return cls

    return decorate
