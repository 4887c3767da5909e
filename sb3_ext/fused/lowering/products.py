"""Lowerings of matrix products, and the choice between the built-in kernel and torch for them.

That choice follows from the shapes, the processor and the number of threads, and never from timing. Libraries round
differently, so a choice that could change between runs would stop a seed from repeating.

*Work* is counted in multiplications.
"""

import math

import torch as th

from sb3_ext.fused.instructions import Emitter, Instruction, require
from sb3_ext.fused.kernels import matmul
from sb3_ext.fused.kernels.base import FLOAT_BYTES, cpu_has
from sb3_ext.fused.lowering.registry import lowers
from sb3_ext.fused.tracing import View
from sb3_ext.fused.views import is_contiguous, new_view, numel, sliced, unsqueezed

# These limits were found by trial.
# Torch has threads and may have wider vectors, but only more work than this repays its cost per call.
_LARGE_WORK = 128**3
# Above this, torch always multiplies: the kernel does not cut matrices down to the size of the processor's cache.
_HUGE_WORK = 512**3
# From this much work on, it pays to look for units that no sample of the batch activated.
_MIN_WORK_TO_SKIP_ZEROS = 2**20
# For a large batch, a weight's gradient is summed over chunks of this many samples, which stay in the cache.
_CHUNK_SIZE = 256
# The batch size from which that is done.
_MIN_CHUNKED_DEPTH = 4 * _CHUNK_SIZE
# The most elements in a gradient for which that is done, since each chunk's result must be added to the total.
_MAX_CHUNKED_RESULT = 2**16

NO_BIAS = 0  # The address that kernels take for that.


def torch_wins_large_work() -> bool:
    """Whether to leave large products and convolutions to torch. The kernels have one thread, and are tuned on AMD."""
    # Only AMD processors have SSE4a. Torch's libraries are Intel's, and are at their best on Intel's AVX-512.
    has_intels_avx512 = cpu_has("avx512_f") and not cpu_has("sse4a")
    return th.get_num_threads() > 1 or has_intels_avx512 or not cpu_has("avx2")


def _byte_strides(matrix: View) -> list[int]:
    """Return the bytes from row to row, and from column to column. An axis of size 1 counts as contiguous."""
    strides = [stride if size > 1 else 1 for size, stride in zip(matrix.shape, matrix.strides, strict=True)]
    return [FLOAT_BYTES * stride for stride in strides]


def _has_contiguous_rows(matrix: View) -> bool:
    _, column_stride = _byte_strides(matrix)
    return column_stride == FLOAT_BYTES


def _has_contiguous_columns(matrix: View) -> bool:
    row_stride, _ = _byte_strides(matrix)
    return row_stride == FLOAT_BYTES


@lowers("mm")
def _mm(
    emitter: Emitter, out: View, left: View, right: View, bias: View | None = None, applies_relu: bool = False
) -> None:
    """Emit ``out = left @ right + bias``, and perhaps a ReLU."""
    require(out.dtype == th.float32 and is_contiguous(out) and out.storage not in (left.storage, right.storage))
    height, depth = left.shape
    width = right.shape[1]
    work = height * depth * width

    if work > _HUGE_WORK or (work > _LARGE_WORK and torch_wins_large_work()):
        operands = [left, right] if bias is None else [left, right, bias]
        reads = [operand.storage for operand in operands]
        instruction = Instruction(multiply_in_torch, [out, applies_relu, *operands], reads, [out.storage])
        emitter.instructions.append(instruction)
        return

    # A weight's gradient is `grads.T @ inputs`, so its depth is the batch size.
    is_like_a_weight_gradient = bias is None and not _has_contiguous_rows(left)
    if is_like_a_weight_gradient and depth >= _MIN_CHUNKED_DEPTH and numel(out) <= _MAX_CHUNKED_RESULT:
        _mm_in_chunks(emitter, out, left, right)
        return

    if not _has_contiguous_rows(right) and not _has_contiguous_columns(right):
        right = emitter.contiguous(right)
    skip = matmul.SKIP_NOTHING
    if left.storage in emitter.relu_results and work >= _MIN_WORK_TO_SKIP_ZEROS:
        if _has_contiguous_rows(left):
            skip = matmul.SKIP_ZERO_COLUMNS
        elif _has_contiguous_columns(left) and bias is None:
            skip = matmul.SKIP_ZERO_ROWS
    bias_argument = NO_BIAS if bias is None else emitter.contiguous(bias)
    floor = 0.0 if applies_relu else -math.inf
    matrices: list[View | int] = [*_byte_strides(out), left, *_byte_strides(left), right, *_byte_strides(right)]
    emitter.emit(matmul.product, [out], *matrices, height, depth, width, bias_argument, floor, skip)


def _mm_in_chunks(emitter: Emitter, out: View, left: View, right: View) -> None:
    """Emit a deep product as a sum of shallower ones."""
    depth = left.shape[1]
    for start in range(0, depth, _CHUNK_SIZE):
        length = min(_CHUNK_SIZE, depth - start)
        left_chunk = sliced(left, 1, start, length)
        right_chunk = sliced(right, 0, start, length)
        if start == 0:
            _mm(emitter, out, left_chunk, right_chunk)
        else:
            term = new_view(out.shape)
            _mm(emitter, term, left_chunk, right_chunk)
            emitter.apply("add", out, out, term, p=1)


def multiply_in_torch(
    out: th.Tensor, applies_relu: bool, left: th.Tensor, right: th.Tensor, bias: th.Tensor | None = None
) -> None:
    """Compute a large product with torch, straight into ``out``."""
    if th.get_num_threads() == 2 and len(left) % 2 == 0:
        # Giving each thread one half spares the two the waiting that they do inside a single product.
        th.bmm(left.unflatten(0, (2, -1)), right.expand(2, -1, -1), out=out.unflatten(0, (2, -1)))
    else:
        th.mm(left, right, out=out)
    if bias is not None:
        out += bias
    if applies_relu:
        out.relu_()


@lowers("addmm")
def _addmm(
    emitter: Emitter,
    out: View,
    bias: View,
    left: View,
    right: View,
    applies_relu: bool = False,
    beta: float = 1,
    alpha: float = 1,
) -> None:
    """Lower a linear layer."""
    require(bias.shape == out.shape[1:] and beta == 1 and alpha == 1)
    _mm(emitter, out, left, right, bias, applies_relu)
    if applies_relu:
        emitter.relu_results.add(out.storage)


@lowers("mv")
def _mv(emitter: Emitter, out: View, matrix: View, vector: View) -> None:
    _mm(emitter, unsqueezed(out, 1), matrix, unsqueezed(vector, 1))
