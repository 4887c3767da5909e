"""The program's global random generators, which saving and loading must not move."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch as th


@contextmanager
def globals_kept() -> Iterator[None]:
    """Whatever is seeded or drawn inside, the global generators go on from where they were."""
    python, numpy, seed = random.getstate(), np.random.get_state(), th.initial_seed()
    with th.random.fork_rng(range(th.cuda.device_count()) if th.cuda.is_initialized() else []):
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            if th.initial_seed() != seed:
                th.manual_seed(seed)  # A device that is not yet in use has no state to put back, only a seed.
