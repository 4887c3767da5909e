"""Moving values between the CPU and another device."""

import io
import pickle
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch as th
from torch import nn


def to_device(inputs: Sequence[Any], device: th.device) -> list[Any]:
    """Turn the arrays among ``inputs``, and in dicts among them, into tensors on a device. Constants stay as they are.

    Each copy to a GPU waits for it, so all arrays of one dtype travel together.
    """
    uploaded = {} if device.type == "cpu" else _upload_by_dtype(list(_arrays_in(inputs)), device)

    def convert(value: object) -> object:
        if isinstance(value, dict):
            return {key: convert(item) for key, item in value.items()}
        if isinstance(value, np.ndarray | th.Tensor):
            return th.as_tensor(uploaded.get(id(value), value), device=device)
        return value

    return [convert(value) for value in inputs]


def in_supported_precision(values: Any, device: th.device) -> Any:
    """Round a float64 array to float32 for a device that lacks float64, as Apple's MPS does. Leave anything else.

    With ``memory``, even integer observations reach the networks as float64, in which their changes are exact.
    """
    if device.type == "cpu" or getattr(values, "dtype", None) != np.float64:
        return values
    try:
        th.empty(0, dtype=th.float64, device=device)
    except TypeError:
        return values.astype(np.float32)
    return values


def _arrays_in(values: Sequence[object]) -> Iterator[np.ndarray]:
    """Yield the arrays among the values, and in dicts among them."""
    for value in values:
        if isinstance(value, dict):
            yield from _arrays_in(list(value.values()))
        elif isinstance(value, np.ndarray):
            yield value


def _upload_by_dtype(arrays: list[np.ndarray], device: th.device) -> dict[int, th.Tensor]:
    """Return a tensor for each array, by the array's ``id``."""
    groups: dict[np.dtype, list[np.ndarray]] = defaultdict(list)
    for array in arrays:
        groups[array.dtype].append(array)

    tensors = {}
    for group in groups.values():
        numbers = np.concatenate([array.ravel() for array in group])
        joined = th.as_tensor(in_supported_precision(numbers, device), device=device)
        # After a plain `split`, autograd would take a change to one part for a change to all of them.
        parts = joined.unsafe_split_with_sizes([array.size for array in group])
        for array, part in zip(group, parts, strict=True):
            tensors[id(array)] = part.view(array.shape)
    return tensors


class _CpuPickler(cloudpickle.Pickler):
    """Pickles each tensor and each device as the CPU's."""

    def reducer_override(self, value: object) -> object:
        if isinstance(value, th.device):
            return th.device, ("cpu",)
        if isinstance(value, th.Tensor) and not value.is_cpu:
            copy = value.detach().cpu().requires_grad_(value.requires_grad)
            if isinstance(value, nn.Parameter):
                copy = nn.Parameter(copy, value.requires_grad)
            return copy.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)


def pickle_for_cpu(value: object) -> bytes:
    """Pickle a value for a process without a GPU: each tensor and each ``torch.device`` in it becomes the CPU's."""
    file = io.BytesIO()
    _CpuPickler(file).dump(value)
    return file.getvalue()
