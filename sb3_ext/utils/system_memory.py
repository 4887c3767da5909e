"""How much RAM is free."""

import psutil


def available_bytes() -> int:
    """Return how many bytes of RAM the system can give this process now, without swapping."""
    return int(psutil.virtual_memory().available)
