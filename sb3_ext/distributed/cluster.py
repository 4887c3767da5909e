"""Joining a Ray cluster, or starting a private one."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from sb3_ext.distributed.ray_patches import loopback_only

# Workers never use an accelerator, and Ray would ask a cloud's metadata server about a TPU that it finds.
NO_ACCELERATORS: dict[str, Any] = {"num_gpus": 0, "resources": {"TPU": 0}}


def import_ray() -> Any:
    try:
        import ray
    except ImportError as error:
        raise ImportError(
            "A3C and sb3_ext.distributed need Ray. In a checkout of sb3_ext, run: pip install '.[ray]'"
        ) from error
    return ray


@contextmanager
def connection(n_workers: int) -> Iterator[None]:
    """Ray is ready in here, and afterwards is as it was found."""
    ray = import_ray()
    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            if os.environ.get("RAY_ADDRESS", "") not in ("", "local"):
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
