"""What goes into a replay buffer (a ``Transition``), and what comes out of it for an update (a ``Batch``).

Shapes: ``B`` samples, ``A`` columns of a network for discrete actions, ``N`` branches of a discrete action, ``D``
entries of a continuous action.
"""

from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch as th

from sb3_ext.envs.observations import map_observations
from sb3_ext.utils.type_aliases import Infos, Observations

Array = TypeVar("Array", np.ndarray, th.Tensor)


class Transition(NamedTuple):
    """One step of each environment, before ``VecNormalize``. The fields are the arguments of a buffer's ``add``."""

    observations: Observations
    # Where an episode has ended, this is its last observation, and not the next episode's first.
    next_observations: Observations
    # Discrete actions are numbered as in the environment. Continuous actions are flat, and scaled to [-1, 1].
    actions: np.ndarray
    rewards: np.ndarray
    dones: np.ndarray
    infos: Infos


@dataclass  # Without slots, so that a recording's guard can see which fields the user's loss reads.
class Batch(Generic[Array]):
    """``B`` transitions: NumPy arrays as they come from the buffer, and tensors inside an update rule's loss.

    Discrete actions are a network's columns, ``(B,)``, or ``(B, N)`` with branches. Continuous actions are ``(B, D)``
    in [-1, 1]. Masks are ``(B, A)``, and the other values for each sample are ``(B,)``.
    """

    observations: Array | dict[str, Array]
    actions: Array
    rewards: Array  # The discounted sum over the transition's k steps, where k is at most `n_steps`.
    next_observations: Array | dict[str, Array]  # After those k steps.
    discounts: Array  # gamma^k, or 0 after termination.
    weights: Array  # Importance weights, which multiply each sample's loss.

    # With `use_masking`: which actions are allowed.
    masks: Array | None = None
    next_masks: Array | None = None

    # With an expert or demonstrations.
    expert_actions: Array | None = None
    cloning_weights: Array | None = None  # 0 where the expert's action is unknown.
    next_expert_actions: Array | None = None
    follows_expert: Array | None = None  # Where the target takes the expert's next action, and not the policy's.

    # In offline training.
    conservatism: Array | None = None  # `(1,)` or `(D,)`: the strength of the penalty for leaving `actions`.
    value_unit: Array | None = None  # One number: the size of return that `auto_scale` would map to 1.

    # The fields from here on stay NumPy arrays, and no loss gets them.
    indices: np.ndarray | None = None  # For `update_priorities`. Those of demonstrations are negative.
    raw_observations: Observations | None = None  # Before `VecNormalize`.
    raw_next_observations: Observations | None = None

    def loss_fields(self) -> tuple[Array | dict[str, Array] | None, ...]:
        """Return the fields that a loss gets, which are those before ``indices``, in the constructor's order."""
        return _get_loss_fields(self)

    def join(self, other: "Batch[Array]") -> "Batch[Array]":
        """Return a batch of these samples followed by those of ``other``, which must have the same fields set."""
        joined = []
        for name in _FIELD_NAMES:
            own = getattr(self, name)
            joined.append(None if own is None else map_observations(_concatenate, own, getattr(other, name)))
        return Batch(*joined)  # type: ignore[arg-type]


_FIELD_NAMES = [field.name for field in fields(Batch)]
_get_loss_fields = attrgetter(*_FIELD_NAMES[: _FIELD_NAMES.index("indices")])


def _concatenate(*arrays: np.ndarray) -> np.ndarray:
    return np.concatenate(arrays)
