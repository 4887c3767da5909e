"""How much RAM there is."""

import psutil


def available_bytes() -> int:
    """Return how many bytes of RAM the system can give this process now, without swapping."""
    return int(psutil.virtual_memory().available)


def total_bytes() -> int:
    """Return how many bytes of RAM the machine has. Unlike what is free, that is the same in every run."""
    return int(psutil.virtual_memory().total)
