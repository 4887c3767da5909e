"""Where a buffer keeps observations: plainly, or each distinct frame once.

A slot is ``row * n_envs + env``. Memory is taken at the first write, so a model that only predicts takes none.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np

from sb3_ext.utils.jit import kernel

# Below this, a frame's bookkeeping eats what sharing it would save.
_SMALLEST_FRAME_BYTES = 256


def check_array(array: np.ndarray, shape: tuple[int, ...], dtype: Any, name: str) -> np.ndarray:
    if not isinstance(array, np.ndarray) or array.shape != shape or array.dtype != dtype:
        raise ValueError(f"its `{name}` is not a {np.dtype(dtype)} array of shape {shape}")
    return array


class PlainStore:
    """Two arrays, as in SB3."""

    def __init__(self, rows: int, n_envs: int, shape: tuple[int, ...], dtype: Any):
        self.rows, self.n_envs, self.shape, self.dtype = rows, n_envs, shape, np.dtype(dtype)

    @cached_property
    def arrays(self) -> list[np.ndarray]:
        """Observations and next observations, each ``(rows, n_envs, ...)``."""
        return [np.zeros((self.rows, self.n_envs, *self.shape), self.dtype) for _ in range(2)]

    def bytes_when_full(self) -> int:
        return 2 * self.rows * self.n_envs * math.prod(self.shape) * self.dtype.itemsize

    def put(self, row: int, observations: np.ndarray, next_observations: np.ndarray) -> None:
        if self.shape == (1,):  # A Discrete's observations lack this axis.
            observations, next_observations = observations.reshape(-1, 1), next_observations.reshape(-1, 1)
        current, following = self.arrays
        current[row], following[row] = observations, next_observations

    def get(self, slots: np.ndarray, is_next: bool) -> np.ndarray:
        return self.arrays[is_next].reshape(-1, *self.shape).take(slots, 0)

    def view(self, is_next: bool) -> Any:
        return self.arrays[is_next]

    def get_state(self, filled: int) -> dict[str, np.ndarray]:
        if not filled:
            return dict.fromkeys(("current", "following"), np.zeros((0, self.n_envs, *self.shape), self.dtype))
        return {"current": self.arrays[0][:filled], "following": self.arrays[1][:filled]}

    def set_state(self, state: dict[str, np.ndarray], order: np.ndarray) -> None:
        """Take over saved rows, so that row ``i`` is the saved row ``order[i]``."""
        for array, name in zip(self.arrays, ("current", "following"), strict=True):
            saved = check_array(state[name], (len(order), *array.shape[1:]), self.dtype, "observations")
            saved.take(order, axis=0, out=array[: len(order)], mode="clip")


@kernel
def _same(first: np.ndarray, second: np.ndarray) -> bool:
    for start in range(0, len(first), 256):
        left, right = first[start : start + 256], second[start : start + 256]
        difference = np.uint8(0)
        for i in range(len(left)):
            difference |= left[i] ^ right[i]
        if difference:
            return False
    return True


@kernel
def _store_frames(
    frames: np.ndarray, index: np.ndarray, row: int, pool: np.ndarray, users: np.ndarray, free: np.ndarray, n_free: int
) -> int:
    """Point ``index[row]`` at pooled copies of ``frames`` (envs, 2 * depth, bytes). Returns how many stay free."""
    width = frames.shape[1]
    depth = width // 2
    for env in range(len(frames)):
        replaced = index[row, env].copy()
        # A frame can repeat one from the previous step's next observation, or an earlier one of this step.
        known = np.concatenate((index[row - 1, env, depth:], np.zeros(width, np.int32)))
        for j in range(width):
            frame, found = frames[env, j], 0
            for candidate in known[: depth + j]:
                if candidate and _same(pool[candidate], frame):
                    found = candidate
                    break
            if not found:
                n_free -= 1
                found = free[n_free]
                copy = pool[found]
                for i in range(len(frame)):
                    copy[i] = frame[i]
            users[found] += 1
            known[depth + j] = index[row, env, j] = found
        for old in replaced:
            if old:
                users[old] -= 1
                if not users[old]:
                    free[n_free] = old
                    n_free += 1
    return n_free


class FrameStore:
    """Keeps each frame of a stack once.

    A frame is shared only after its bytes have been compared, so the store is exact for any sequence of
    observations: it knows nothing of stacking, episodes or lives. Frames that repeat less than a stack's make it grow.
    Frame 0 stands for "not written yet".
    """

    def __init__(self, rows: int, n_envs: int, shape: tuple[int, ...], dtype: Any):
        self.rows, self.n_envs, self.shape, self.dtype = rows, n_envs, shape, np.dtype(dtype)
        self.channels_last, self.depth, self.frame_bytes = _frame_layout(shape, self.dtype)
        self.index = np.zeros((rows, n_envs, 2 * self.depth), np.int32)
        self.pool = np.zeros((1, self.frame_bytes), np.uint8)
        self.users = np.zeros(1, np.int32)
        self.free = np.zeros(0, np.int32)
        self.n_free = 0

    def bytes_when_full(self) -> int:
        """If a step brings one new picture, in colour where the channels allow that."""
        return self.index.nbytes + self.rows * self.n_envs * self.frame_bytes * (1 if self.depth % 3 else 3)

    def _grow(self) -> None:
        size = len(self.pool)
        new_size = size + size // 32 + self.index[0].size
        if size == 1:  # Untouched zeros cost no memory.
            self.pool = np.zeros((new_size + self.rows * self.n_envs, self.frame_bytes), np.uint8)
        else:
            try:  # In place where the allocator can, since two pools may not fit in memory.
                self.pool.resize((new_size, self.frame_bytes))
            except ValueError:  # A view of it is still in use, such as a state that was taken.
                self.pool = np.concatenate((self.pool, np.zeros((new_size - size, self.frame_bytes), np.uint8)))
        self._count_users()

    def _count_users(self) -> None:
        self.users = np.bincount(self.index.ravel(), minlength=len(self.pool)).astype(np.int32)
        unused = np.flatnonzero(self.users[1:] == 0)[::-1] + 1
        self.n_free = len(unused)
        self.free = np.zeros(len(self.pool), np.int32)
        self.free[: self.n_free] = unused

    def put(self, row: int, observations: np.ndarray, next_observations: np.ndarray) -> None:
        if self.n_free < self.index[0].size:
            self._grow()
        pair = [np.broadcast_to(array, (self.n_envs, *self.shape)) for array in (observations, next_observations)]
        if self.channels_last:
            pair = [np.moveaxis(array, -1, 1) for array in pair]
        frames = np.empty((self.n_envs, 2, *pair[0].shape[1:]), self.dtype)
        frames[:, 0], frames[:, 1] = pair
        as_bytes = frames.view(np.uint8).reshape(self.n_envs, 2 * self.depth, self.frame_bytes)
        self.n_free = _store_frames(as_bytes, self.index, row, self.pool, self.users, self.free, self.n_free)

    def get(self, slots: np.ndarray, is_next: bool) -> np.ndarray:
        frames = self.pool.take(self.index.reshape(-1, 2, self.depth)[slots, int(is_next)], axis=0).view(self.dtype)
        return (frames.swapaxes(1, 2) if self.channels_last else frames).reshape(len(slots), *self.shape)

    def view(self, is_next: bool) -> Any:
        return _FrameView(self, is_next)

    def get_state(self, filled: int) -> dict[str, np.ndarray]:
        index = self.index[:filled]
        return {"index": index, "pool": self.pool[: index.max(initial=0) + 1]}

    def set_state(self, state: dict[str, np.ndarray], order: np.ndarray) -> None:
        """Take over saved rows, so that row ``i`` is the saved row ``order[i]``."""
        index = check_array(state["index"], (len(order), *self.index.shape[1:]), np.int32, "frame index")
        pool = check_array(state["pool"], (len(state["pool"]), self.frame_bytes), np.uint8, "frames")
        if index.min(initial=1) < 1 or index.max(initial=0) >= len(pool):
            raise ValueError("its frame index points outside the frames")
        self.index[: len(order)] = index[order]
        self.pool = np.require(pool, requirements=["C", "W", "O"])
        self._count_users()


class _FrameView:
    """Reads like SB3's ``(rows, n_envs, ...)`` array, and builds only the observations asked for."""

    def __init__(self, store: FrameStore, is_next: bool):
        self._store, self._is_next = store, is_next
        self.shape, self.dtype = (store.rows, store.n_envs, *store.shape), store.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> np.ndarray:
        key = key if isinstance(key, tuple) else (key,)
        slots = np.asarray(np.arange(self.shape[0] * self.shape[1]).reshape(self.shape[:2])[key[:2]])
        built = self._store.get(slots.ravel(), self._is_next).reshape(*slots.shape, *self.shape[2:])
        built.flags.writeable = False
        return built[(*[slice(None)] * slots.ndim, *key[2:])]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def _frame_layout(shape: tuple[int, ...], dtype: np.dtype) -> tuple[bool, int, int]:
    """Whether frames lie along the last axis, how many there are, and the bytes in each."""
    channels_last = len(shape) == 3 and shape[2] < min(shape[:2])
    depth = 1 if len(shape) < 3 else shape[-1 if channels_last else 0]
    return channels_last, depth, math.prod(shape) // depth * dtype.itemsize


def store_for(rows: int, n_envs: int, shape: tuple[int, ...], dtype: Any, save_memory: bool) -> PlainStore | FrameStore:
    """Images always share frames; ``save_memory`` also lets large vectors share a step's end with the next's start."""
    worthwhile = _frame_layout(shape, np.dtype(dtype))[2] >= (32 if save_memory else _SMALLEST_FRAME_BYTES)
    shares = worthwhile and (save_memory or len(shape) >= 3)
    return (FrameStore if shares else PlainStore)(rows, n_envs, shape, dtype)
