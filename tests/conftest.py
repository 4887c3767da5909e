import gc
import os
import signal

import torch as th
from hypothesis import HealthCheck, settings

os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")  # Or `device="auto"` would take tests off the backend they name.
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("MPLBACKEND", "Agg")
th.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores Ctrl-C, which tests send.

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Or each collection, and each search among live objects, would walk through all the libraries.
