"""What one update learns from."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch as th

from sb3_ext._spaces import map_observations


@dataclass(slots=True)
class Batch:
    """``B`` transitions, as NumPy arrays or, after ``to_torch``, as tensors.

    Actions are a network's columns, ``(B,)`` or with branches ``(B, N)``; or ``(B, D)`` in [-1, 1].
    Other per-sample values are ``(B,)``.
    """

    observations: Any
    actions: Any
    rewards: Any
    next_observations: Any
    discounts: Any  # gamma^k for the k steps summed; 0 after termination
    weights: Any
    indices: Any  # for `update_priorities`; demonstrations have negative ones
    raw_observations: Any  # before VecNormalize
    raw_next_observations: Any
    masks: Any = None
    next_masks: Any = None
    expert_actions: Any = None
    cloning_weights: Any = None  # 0 where the expert's action is unknown
    next_expert_actions: Any = None
    follows_expert: Any = None  # where the target's next action is the expert's
    conservatism: Any = None  # one number: how hard to hold the policy to `actions`
    value_unit: Any = None  # one number: what `auto_scale` would make 1

    def to_torch(self, device: th.device) -> "Batch":
        def convert(array: np.ndarray) -> th.Tensor:
            return th.from_numpy(array).to(device)

        values = ((name, getattr(self, name)) for name in _FIELDS)
        return Batch(
            *(value if value is None or name in _NUMPY else map_observations(convert, value) for name, value in values)
        )

    def join(self, other: "Batch") -> "Batch":
        pairs = ((getattr(self, name), getattr(other, name)) for name in _FIELDS)
        return Batch(*(None if pair[0] is None else map_observations(_concatenate, *pair) for pair in pairs))


_FIELDS = [field.name for field in fields(Batch)]
_NUMPY = {"indices", "raw_observations", "raw_next_observations", "conservatism", "value_unit"}


def _concatenate(*arrays: np.ndarray) -> np.ndarray:
    return np.concatenate(arrays)
