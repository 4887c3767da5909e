"""How much memory there is."""

import psutil


def available_bytes() -> int:
    """What the system can give this process now, without swapping."""
    return int(psutil.virtual_memory().available)
