"""The arguments of a load, as the steps of ``building.build_model`` pass them on."""

from dataclasses import dataclass

import torch as th
from stable_baselines3.common.type_aliases import GymEnv

from sb3_ext.utils.checks import Keywords


@dataclass(kw_only=True)
class LoadOptions:
    """What the caller passed to ``Class.load`` or ``sb3_ext.load``, whose docstrings explain the fields."""

    env: GymEnv | str | None
    device: th.device | str
    custom_objects: Keywords
    force_reset: bool
    allow_pickle: bool
    normalize: bool | None
    # The remaining keywords: arguments of the algorithm that replace the saved values.
    overrides: Keywords
    # True for `Class.load`, which has to accept what SB3's scripts do: they load a model without its environment,
    # and then give it observations from a `VecNormalize` of their own.
    is_drop_in: bool = True
