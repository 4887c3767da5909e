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
_HUGE = 512**3


def aligned_zeros(*shape: int) -> np.ndarray:
    """Torch aligns to 64 bytes. BLAS may round differently at other alignments, and NumPy's vary between runs."""
    return th.zeros(shape, dtype=th.float32).numpy()


@cache
def _has(feature: str) -> bool:
    return bool(hasattr(th.cpu, "get_capabilities") and th.cpu.get_capabilities().get(feature))


def _prefers_torch(work: int) -> bool:
    """Our own product has one thread, is shaped for AVX2, and does not cut matrices down to a cache's size."""
    # On AMD processors, the only ones with SSE4a, the MKL behind `torch.mm` leaves AVX-512 unused.
    has_wider_vectors = _has("avx512_f") and not _has("sse4a")
    return work > _HUGE or th.get_num_threads() > 1 or has_wider_vectors or not _has("avx2")


def product(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> Step | Callable[[], object]:
    """The step that sets ``out`` to ``left @ right``."""
    if (work := left.size * right.shape[1]) <= LARGE or not _prefers_torch(work):
        return Step(MULTIPLY, (left, right, out))
    tensors = [th.from_numpy(array) for array in (left, right, out)]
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
