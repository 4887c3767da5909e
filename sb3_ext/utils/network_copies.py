"""Copying a network that has been trained."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, TypeVar

import torch as th
from torch.overrides import TorchFunctionMode

Networks = TypeVar("Networks")


class _DetachingCopies(TorchFunctionMode):
    """While this is active, ``deepcopy`` leaves a tensor's autograd graph behind. It would otherwise raise."""

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is th.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def detached_copy(networks: Networks) -> Networks:
    """Deep-copy networks that may still hold results of their last update, as SB3's action distributions do."""
    with _DetachingCopies():
        return deepcopy(networks)
