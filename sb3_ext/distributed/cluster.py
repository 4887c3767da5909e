"""Getting a running Ray for the length of a run.

If the program has started Ray, that is used. Otherwise the cluster at ``RAY_ADDRESS`` is joined, if that variable is
set. Failing both, a private Ray starts on this machine, and contacts no other address.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from sb3_ext.distributed.ray_patches import loopback_only

# Workers never use an accelerator, and Ray would ask a cloud's metadata server about a TPU that it finds.
NO_ACCELERATORS: dict[str, Any] = {"num_gpus": 0, "resources": {"TPU": 0}}


def import_ray() -> Any:
    """Import and return Ray, which is optional, or say how to install it."""
    try:
        import ray
    except ImportError as error:
        raise ImportError(
            "A3C and sb3_ext.distributed need Ray. In a checkout of sb3_ext, run: pip install '.[ray]'"
        ) from error
    return ray


@contextmanager
def connection(n_workers: int) -> Iterator[None]:
    """Have Ray running inside this block, and leave it afterwards as it was found.

    :param n_workers: How many CPUs a private Ray offers.
    """
    ray = import_ray()
    if ray.is_initialized():
        yield
        return

    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        has_cluster = os.environ.get("RAY_ADDRESS", "") not in ("", "local")
        if has_cluster:
            ray.init()
        else:
            stack.enter_context(loopback_only())
            ray.init(
                "local",
                num_cpus=n_workers,
                include_dashboard=False,
                logging_level=logging.WARNING,
                **NO_ACCELERATORS,
            )
        yield
