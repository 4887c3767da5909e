"""How much memory there is."""


def available_bytes() -> int:
    """What the system can give this process now, without swapping."""
    import psutil

    return int(psutil.virtual_memory().available)
