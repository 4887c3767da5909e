"""Names for the types that many modules share."""

from typing import Any, TypeAlias

import numpy as np
import torch as th

Observations: TypeAlias = np.ndarray | dict[str, np.ndarray]
Tensors: TypeAlias = th.Tensor | dict[str, th.Tensor]
Infos: TypeAlias = list[dict[str, Any]]  # One for each environment.
State: TypeAlias = dict[str, Any]  # Plain data, as a file holds it.
# `predict`'s `state` and `episode_start`.
Recalled: TypeAlias = tuple[np.ndarray, ...] | None
Starts: TypeAlias = np.ndarray | bool | None
# A model's own generator, or the ``numpy.random`` module where SB3 would use that.
Random: TypeAlias = Any
