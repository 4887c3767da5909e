"""Names for the types that many modules share."""

from typing import Any, TypeAlias

import numpy as np
import torch as th

# Observations as arrays, and as tensors. Those of a Dict space are a dict.
Observations: TypeAlias = np.ndarray | dict[str, np.ndarray]
Tensors: TypeAlias = th.Tensor | dict[str, th.Tensor]
Infos: TypeAlias = list[dict[str, Any]]  # The `info` of each environment.
State: TypeAlias = dict[str, Any]  # Plain data, as a file holds it.
# The `state` that `predict` takes and returns for a model with `memory`.
MemoryState: TypeAlias = tuple[np.ndarray, ...] | None
# The `episode_start` that `predict` takes.
Starts: TypeAlias = np.ndarray | bool | None
# A model's own generator, or the ``numpy.random`` module where SB3 would use that.
Random: TypeAlias = Any
