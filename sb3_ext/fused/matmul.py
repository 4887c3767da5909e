"""Which library multiplies two matrices.

The choice follows from the shapes and the processor, never from a stopwatch: libraries round differently, so a
choice that could change between runs would stop a seed from repeating. docs/speed.md has the measurements.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch as th

# Up to here NumPy has the cheapest call, and its OpenBLAS stays on one thread. Above, torch does all the
# threaded work, so there is one thread pool and `torch.set_num_threads` governs it.
_SMALL = 64**3
# The other ways to multiply cost more per call, which only large products repay.
LARGE = 128**3


def aligned_zeros(*shape: int) -> np.ndarray:
    """Torch aligns to 64 bytes. BLAS may round differently at other alignments, and NumPy's vary between runs."""
    return th.zeros(shape, dtype=th.float32).numpy()


@cache
def _prefers_onednn() -> bool:
    """On AMD processors, the only ones with SSE4a, the MKL behind ``torch.mm`` leaves AVX-512 unused."""
    features = th.cpu.get_capabilities() if hasattr(th.cpu, "get_capabilities") else {}
    return bool(features.get("sse4a") and features.get("avx512_f") and th.backends.mkldnn.is_available())


def _onednn_product(left: th.Tensor, right_transposed: th.Tensor, out: th.Tensor) -> None:
    out.copy_(th.ops.mkldnn._linear_pointwise(left, right_transposed, None, "none", [], ""))


def product(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> Callable[[], object]:
    """A call that sets ``out`` to ``left @ right``, from whatever the arrays hold by then."""
    work = left.size * right.shape[1]
    if work <= _SMALL:
        return partial(left.dot, right, out)
    tensors = [th.from_numpy(array) for array in (left, right, out)]
    if work > LARGE and _prefers_onednn():
        return partial(_onednn_product, tensors[0], tensors[1].T, tensors[2])
    if work > LARGE and th.get_num_threads() == 2 and len(left) % 2 == 0:
        # A half for each thread spares the two the waiting that they do inside one product.
        halves = tensors[0].unflatten(0, (2, -1)), tensors[1].expand(2, -1, -1)
        return partial(th.bmm, *halves, out=tensors[2].unflatten(0, (2, -1)))
    return partial(th.mm, tensors[0], tensors[1], out=tensors[2])


def backward_products(
    d_outputs: np.ndarray, weight: np.ndarray, inputs: np.ndarray, d_inputs: np.ndarray, d_weight: np.ndarray | None
) -> list[Callable[[], object]]:
    """The calls that set a linear layer's ``d_inputs`` and, unless it is None, its ``d_weight``."""
    to_weight = [] if d_weight is None else [product(d_outputs.T, inputs, d_weight)]
    return [product(d_outputs, weight, d_inputs), *to_weight]
