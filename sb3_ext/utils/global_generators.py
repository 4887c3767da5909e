"""The program's global random generators, which saving and loading must not move."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch as th


@contextmanager
def globals_kept() -> Iterator[None]:
    """Put the global generators of Python, NumPy and torch back after the block, whatever it seeds or draws."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_seed = th.initial_seed()
    # Reading a GPU's generator would start CUDA in a program that does not use it.
    gpus = range(th.cuda.device_count()) if th.cuda.is_initialized() else []
    with th.random.fork_rng(gpus):
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            if th.initial_seed() != torch_seed:
                th.manual_seed(torch_seed)  # A device that is not yet in use has no state to put back, only a seed.
