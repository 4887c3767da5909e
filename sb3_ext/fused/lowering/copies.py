"""Lowerings of the operators that only fill or copy.

Most of them ignore their other arguments. Those say what the result looks like, and ``out`` shows that already.
"""

from collections.abc import Sequence

from sb3_ext.fused.instructions import Emitter, require
from sb3_ext.fused.lowering.registry import Operand, lowers
from sb3_ext.fused.tracing import View
from sb3_ext.fused.views import numel, sliced, unsqueezed


@lowers("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided")
def _empty(emitter: Emitter, out: View, *_: object, **__: object) -> None:
    """Emit nothing: the program allocates every result anyway."""


@lowers("zero", "zeros", "zeros_like", "new_zeros")
def _zeros(emitter: Emitter, out: View, *_: object, **__: object) -> None:
    emitter.copy(out, 0)


@lowers("ones", "ones_like", "new_ones")
def _ones(emitter: Emitter, out: View, *_: object, **__: object) -> None:
    emitter.copy(out, 1)


@lowers("clone", "_to_copy")
def _clone(emitter: Emitter, out: View, source: View, **_: object) -> None:
    emitter.copy(out, source)


@lowers("copy", "fill")
def _copy(emitter: Emitter, out: View, target: View, source: Operand, non_blocking: bool = False) -> None:
    if isinstance(source, View):
        require(source.storage is not out.storage)  # The two might overlap.
    emitter.copy(out, source)


@lowers("cat")
def _cat(emitter: Emitter, out: View, parts: Sequence[View], axis: int = 0) -> None:
    start = 0
    for part in parts:
        if numel(part) > 0:
            emitter.copy(sliced(out, axis, start, part.shape[axis]), part)
            start += part.shape[axis]


@lowers("stack")
def _stack(emitter: Emitter, out: View, parts: Sequence[View], axis: int = 0) -> None:
    axis %= len(out.shape)
    _cat(emitter, out, [unsqueezed(part, axis) for part in parts], axis)


@lowers("slice_backward")
def _slice_backward(
    emitter: Emitter, out: View, grads: View, input_shape: object, axis: int, start: int, end: int, step: int
) -> None:
    """Emit zeros, with the gradient in the slice's place."""
    first, _, _ = slice(start, end).indices(out.shape[axis])  # `start` may be negative.
    emitter.copy(out, 0)
    emitter.copy(sliced(out, axis, first, grads.shape[axis], step), grads)


@lowers("select_backward")
def _select_backward(emitter: Emitter, out: View, grads: View, input_shape: object, axis: int, index: int) -> None:
    axis %= len(out.shape)
    _slice_backward(emitter, out, unsqueezed(grads, axis), input_shape, axis, index, out.shape[axis], 1)
