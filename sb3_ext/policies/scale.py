"""The statistics of ``auto_scale`` as one module of a policy: those of the observations, and those of the returns.

Release 0.2.0 and earlier kept both in plain tensors of this module, ``moments`` and ``returns``. The pickles and state
dicts of those releases are converted as they are loaded.
"""

from typing import Any

import torch as th
from gymnasium import spaces
from torch import nn

from sb3_ext.policies.observation_scale import ObservationScale
from sb3_ext.policies.return_scale import ReturnScale


class Scale(nn.Module):
    """Holds a policy's ``ObservationScale``, which is also the first layer of each network, and its ``ReturnScale``."""

    def __init__(self, space: spaces.Space, skips_grids: bool = False):
        super().__init__()
        self.observations = ObservationScale(space, skips_grids)
        self.returns = ReturnScale()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "moments" not in state["_buffers"]:
            super().__setstate__(state)
            return
        # An earlier release's pickle. Its `returns` start with the centre and the unit. Format 1 has no `wide`.
        super().__init__()
        old_tensors = state["_buffers"]
        self.observations = ObservationScale.from_moments(old_tensors["moments"], state["spans"], state.get("wide", ()))
        self.returns = ReturnScale()
        self.returns.use(*old_tensors["returns"][:2].tolist())


def upgrade_weights(policy: nn.Module, weights: dict[str, th.Tensor], prefix: str) -> None:
    """Convert an earlier release's state dict of a policy in place. A newer one stays as it is.

    :param prefix: What the policy's keys start with.
    """
    old_returns = weights.pop(f"{prefix}auto_scale.returns", None)
    if old_returns is not None:
        weights[f"{prefix}auto_scale.returns.numbers"] = old_returns[:2]
    old_moments = weights.pop(f"{prefix}auto_scale.moments", None)
    if old_moments is not None:
        for name, layer in observation_scales_in(policy).items():
            saved = ObservationScale.from_moments(old_moments, layer.spans, layer.wide)
            weights.update(saved.state_dict(prefix=f"{prefix}{name}."))


def observation_scales_in(owner: nn.Module) -> dict[str, ObservationScale]:
    """Find each place at which a policy or a network holds an ``ObservationScale``, by its dotted name."""
    modules = owner.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, ObservationScale)}
