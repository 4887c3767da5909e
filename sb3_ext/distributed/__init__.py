"""Training with many actor processes, on one machine or a Ray cluster. Ray is imported when training starts."""

from sb3_ext.distributed.transitions import learn

__all__ = ["learn"]
