"""A base for statistics that are saved with a policy's weights, but are read and written by NumPy."""

from typing import Any, ClassVar

import numpy as np
from torch import nn

_NO_VIEW = (-1, np.empty(0))  # No tensor has this address.


class CpuStatistics(nn.Module):
    """A module whose float64 buffers stay on the CPU, wherever the policy is moved."""

    # The attributes that hold caches. A copy of the module starts with empty ones.
    cache_names: ClassVar[tuple[str, ...]] = ("_views",)

    def __init__(self) -> None:
        super().__init__()
        self._views: dict[str, tuple[int, np.ndarray]] = {}

    def _apply(self, *arguments: object, **keywords: object) -> "CpuStatistics":
        """Ignore ``to`` and its kin: training touches the buffers at every step, and some devices lack float64."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in self.cache_names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, **{name: {} for name in self.cache_names}})

    def array(self, name: str) -> np.ndarray:
        """Return a buffer as an array that shares its storage. Use the array at once, and do not keep it.

        Torch moves a tensor's storage when ``multiprocessing`` sends it, and frees the old storage under any view. A
        new view at each step would be slow, so a view is reused for as long as the tensor has the same address.
        """
        tensor: Any = self._buffers[name]
        address, view = self._views.get(name, _NO_VIEW)
        if address != tensor.data_ptr():
            view = tensor.numpy()
            self._views[name] = (tensor.data_ptr(), view)
        return view
