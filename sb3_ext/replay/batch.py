"""What goes into a buffer, and what comes out of it for an update."""

from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch as th

from sb3_ext.envs.observations import map_observations
from sb3_ext.utils.type_aliases import Infos, Observations

Array = TypeVar("Array", np.ndarray, th.Tensor)


class Transition(NamedTuple):
    """One step of each environment, before ``VecNormalize``. The order is that of a buffer's ``add``."""

    observations: Observations
    next_observations: Observations  # Where an episode has ended, its last.
    actions: np.ndarray  # Discrete ones as the environment numbers them, and continuous ones flat in [-1, 1].
    rewards: np.ndarray
    dones: np.ndarray
    infos: Infos


@dataclass  # Without slots, so that a recording's guard can see what a user's loss reads from it.
class Batch(Generic[Array]):
    """``B`` transitions: NumPy arrays from the buffer, and tensors inside a rule's loss.

    Actions are a network's columns, ``(B,)`` or with branches ``(B, N)``; or ``(B, D)`` in [-1, 1].
    Other per-sample values are ``(B,)``.
    """

    observations: Array | dict[str, Array]
    actions: Array
    rewards: Array
    next_observations: Array | dict[str, Array]
    discounts: Array  # gamma^k for the k steps summed; 0 after termination
    weights: Array
    masks: Array | None = None
    next_masks: Array | None = None
    expert_actions: Array | None = None
    cloning_weights: Array | None = None  # 0 where the expert's action is unknown
    next_expert_actions: Array | None = None
    follows_expert: Array | None = None  # where the target's next action is the expert's
    conservatism: Array | None = None  # `(1,)` or `(D,)`: how hard to hold the policy to `actions`
    value_unit: Array | None = None  # one number: what `auto_scale` would make 1
    # No loss gets these.
    indices: np.ndarray | None = None  # for `update_priorities`; demonstrations have negative ones
    raw_observations: Observations | None = None  # before VecNormalize
    raw_next_observations: Observations | None = None

    def for_rules(self) -> tuple[Array | dict[str, Array] | None, ...]:
        """The first arguments of the constructor."""
        return _for_rules(self)

    def join(self, other: "Batch[Array]") -> "Batch[Array]":
        pairs = ((getattr(self, name), getattr(other, name)) for name in _FIELDS)
        return Batch(*(None if pair[0] is None else map_observations(_concatenate, *pair) for pair in pairs))  # type: ignore[arg-type]


_FIELDS = [field.name for field in fields(Batch)]
_for_rules = attrgetter(*_FIELDS[: _FIELDS.index("indices")])


def _concatenate(*arrays: np.ndarray) -> np.ndarray:
    return np.concatenate(arrays)
