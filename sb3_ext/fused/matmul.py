"""What multiplies two matrices.

The choice follows from the shapes and the processor, never from a stopwatch: libraries round differently, so a
choice that could change between runs would stop a seed from repeating. docs/speed.md has the measurements.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch as th

from sb3_ext.fused.program import MULTIPLY, Step

# Torch has threads and wider vectors, and a cost per call that only large products repay.
LARGE = 128**3


def aligned_zeros(*shape: int) -> np.ndarray:
    """Torch aligns to 64 bytes. BLAS may round differently at other alignments, and NumPy's vary between runs."""
    return th.zeros(shape, dtype=th.float32).numpy()


@cache
def _has(feature: str) -> bool:
    return bool(hasattr(th.cpu, "get_capabilities") and th.cpu.get_capabilities().get(feature))


def _prefers_onednn() -> bool:
    """On AMD processors, the only ones with SSE4a, the MKL behind ``torch.mm`` leaves AVX-512 unused."""
    return _has("sse4a") and _has("avx512_f") and th.backends.mkldnn.is_available()


def _prefers_torch() -> bool:
    """Our own product has one thread, and matches torch's only on the processors whose widest vectors are AVX2's."""
    return th.get_num_threads() > 1 or _has("avx512_f") or not _has("avx2")


def _onednn_product(left: th.Tensor, right_transposed: th.Tensor, out: th.Tensor) -> None:
    out.copy_(th.ops.mkldnn._linear_pointwise(left, right_transposed, None, "none", [], ""))


def product(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> Step | Callable[[], object]:
    """The step that sets ``out`` to ``left @ right``."""
    if left.size * right.shape[1] <= LARGE or not _prefers_torch():
        return Step(MULTIPLY, (left, right, out))
    tensors = [th.from_numpy(array) for array in (left, right, out)]
    if _prefers_onednn():
        return partial(_onednn_product, tensors[0], tensors[1].T, tensors[2])
    if th.get_num_threads() == 2 and len(left) % 2 == 0:
        # A half for each thread spares the two the waiting that they do inside one product.
        halves = tensors[0].unflatten(0, (2, -1)), tensors[1].expand(2, -1, -1)
        return partial(th.bmm, *halves, out=tensors[2].unflatten(0, (2, -1)))
    return partial(th.mm, tensors[0], tensors[1], out=tensors[2])


def backward_products(
    d_outputs: np.ndarray, weight: np.ndarray, inputs: np.ndarray, d_inputs: np.ndarray, d_weight: np.ndarray | None
) -> list[Step | Callable[[], object]]:
    """The steps that set a linear layer's ``d_inputs`` and, unless it is None, its ``d_weight``."""
    to_weight = [] if d_weight is None else [product(d_outputs.T, inputs, d_weight)]
    return [product(d_outputs, weight, d_inputs), *to_weight]
