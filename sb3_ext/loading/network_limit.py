"""Stopping a file's settings from building networks far larger than the weights that the file holds.

Otherwise a file of a few bytes with ``net_arch=[10**6, 10**6]`` could exhaust the RAM. Torch's layers allocate their
weights with ``th.empty``, so those calls are counted while the model is set up.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from torch.overrides import TorchFunctionMode

from sb3_ext.saving.archive import FileError
from sb3_ext.saving.codec import Encoder, NotData
from sb3_ext.saving.model_files import ModelFile
from sb3_ext.utils.checks import Keywords
from sb3_ext.utils.user_code import is_user_class

# Building may allocate this many times the saved weights, since a layer may be built and then replaced or made noisy.
_BUILD_FACTOR = 4
# It may allocate this many numbers on top of that (64 MiB), so that no small model comes near the limit.
_BUILD_ALLOWANCE = 2**24
# The most tensors that building may allocate. Very many tiny layers would cost time while staying within the size.
MAX_TENSORS = 20_000
_BYTES_PER_WEIGHT = 4


@contextmanager
def building_within_limit(model: BaseAlgorithm, file: ModelFile) -> Iterator[None]:
    """Go around ``_setup_model``: limit what it allocates, and report an unexpected error as a fault of the file."""
    try:
        # The user's class may build what it likes, such as a large standard network of which it keeps the front.
        limit = nullcontext() if _has_users_networks(model) else _AllocationLimit(file)
        with limit:
            yield
    except (ValueError, OSError):  # These already say what is wrong.
        raise
    except Exception:
        with file.reading("data"):
            raise


class _AllocationLimit(TorchFunctionMode):
    """A context that sees every call of torch, and raises before a ``th.empty`` that would pass the limit."""

    def __init__(self, file: ModelFile):
        super().__init__()
        self.file_name = file.name
        saved_bytes = file.zip.getinfo("policy.pth").file_size
        self.numbers_left = _BUILD_FACTOR * saved_bytes // _BYTES_PER_WEIGHT + _BUILD_ALLOWANCE
        self.n_tensors = 0

    def __torch_function__(
        self, function: Callable, types: object, args: tuple = (), kwargs: Keywords | None = None
    ) -> object:
        if function is th.empty and args:
            shape = args[0] if isinstance(args[0], tuple | list) else args
            self.numbers_left -= math.prod(shape)
            self.n_tensors += 1
            if self.numbers_left < 0 or self.n_tensors > MAX_TENSORS:
                raise FileError(
                    f"{self.file_name} is damaged: its settings describe a network too large for its weights"
                )
        return function(*args, **(kwargs or {}))


def _has_users_networks(model: BaseAlgorithm) -> bool:
    """Whether the user's code helps to build the policy. Naming a class of torch's or SB3's does not count."""
    encoder = Encoder(names_classes=True)
    try:
        encoder.encode([model.policy_class, model.policy_kwargs], "policy_kwargs")
    except NotData:  # Such a value came from the caller, or from a file that the caller trusts.
        return True
    return any(is_user_class(cls) for cls in encoder.named)
