"""The table of lowerings, by the name of the ATen operator.

A *lowering* is a function ``(emitter, out, *args, **kwargs)`` that emits the instructions for one call. ``out`` is the
view of the call's result, or a tuple of them, and the rest are the operator's own arguments, with views for tensors.
ATen passes its keyword-only arguments by name, so those must keep ATen's names.

A lowering refuses a call through ``require``. An overload whose arguments do not fit the signature is refused too.
"""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

from sb3_ext.fused.tracing import View

Operand: TypeAlias = View | float
Lowering = TypeVar("Lowering", bound=Callable[..., None])

LOWERINGS: dict[str, Callable[..., None]] = {}


def lowers(*operator_names: str) -> Callable[[Lowering], Lowering]:
    """Register the decorated function as the lowering of these operators, and of their in-place versions."""

    def register(lowering: Lowering) -> Lowering:
        for name in operator_names:
            LOWERINGS[name] = lowering
        return lowering

    return register
