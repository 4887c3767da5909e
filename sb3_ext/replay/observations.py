"""Where a replay buffer keeps its observations: in plain arrays, or with each distinct frame stored once.

``PlainStore`` and ``FrameStore`` have the same methods, and ``store_for`` chooses between them. A buffer has one store,
or one for each key of a ``Dict`` space. Stores are written by *row*, which is one step of all environments, and read by
*slot*, which is ``row * n_envs + env``. RAM is taken at the first write, so a model that only predicts takes none.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from sb3_ext.utils.jit import kernel

# Frames are shared from this size on. Below it, their bookkeeping takes much of the RAM that sharing saves.
_SMALLEST_FRAME_BYTES = 256
# The same limit under `optimize_memory_usage`, where the user has asked for any saving. Bookkeeping takes 16 bytes.
_SMALLEST_FRAME_BYTES_IF_ASKED = 32
# Frames are compared in blocks of this size: long enough to vectorise, and short enough to stop soon at a difference.
_COMPARED_BLOCK_BYTES = 256
# A pool that is full grows by this part of its size. A small step leaves little RAM unused.
_POOL_GROWTH_DIVISOR = 32
# The number of a pool's frame that stands for "not written yet". It is all zeros, and is never handed out.
_NO_FRAME = 0


def check_array(array: np.ndarray, shape: tuple[int, ...], dtype: DTypeLike, name: str) -> np.ndarray:
    """Return an array from a file if it has this shape and type. The loader puts the file's name before the error."""
    if not isinstance(array, np.ndarray) or array.shape != shape or array.dtype != dtype:
        raise ValueError(f"its `{name}` is not a {np.dtype(dtype)} array of shape {shape}")
    return array


class PlainStore:
    """Keeps observations and next observations in two arrays, as SB3 does.

    :param shape: The shape of one observation.
    """

    def __init__(self, rows: int, n_envs: int, shape: tuple[int, ...], dtype: DTypeLike):
        self.rows = rows
        self.n_envs = n_envs
        self.shape = shape
        self.dtype = np.dtype(dtype)

    @cached_property
    def arrays(self) -> list[np.ndarray]:
        """The observations and the next observations, each ``(rows, n_envs, *shape)``. ``is_next`` indexes the list."""
        return [np.zeros((self.rows, self.n_envs, *self.shape), self.dtype) for _ in range(2)]

    def bytes_when_full(self) -> int:
        """Return how much RAM the store takes once every row is written."""
        return 2 * self.rows * self.n_envs * math.prod(self.shape) * self.dtype.itemsize

    def put(self, row: int, observations: np.ndarray, next_observations: np.ndarray) -> None:
        """Write one row. Both arrays are ``(n_envs, *shape)``."""
        if self.shape == (1,):  # Observations of a `Discrete` space come without this axis.
            observations = observations.reshape(-1, 1)
            next_observations = next_observations.reshape(-1, 1)
        current, following = self.arrays
        current[row] = observations
        following[row] = next_observations

    def get(self, slots: np.ndarray, is_next: bool) -> np.ndarray:
        """Return a copy of the observations, or of the next observations, in ``slots``. ``(B,) -> (B, *shape)``."""
        return self.arrays[is_next].reshape(-1, *self.shape).take(slots, 0)

    def view(self, is_next: bool) -> np.ndarray:
        """Return all observations, or all next observations, as SB3's array ``(rows, n_envs, *shape)``."""
        return self.arrays[is_next]

    def get_state(self, filled: int) -> dict[str, np.ndarray]:
        """Return views of the first ``filled`` rows."""
        if not filled:  # Do not allocate the arrays just to save nothing.
            empty = np.zeros((0, self.n_envs, *self.shape), self.dtype)
            return {"current": empty, "following": empty}
        current, following = self.arrays
        return {"current": current[:filled], "following": following[:filled]}

    def set_state(self, state: dict[str, np.ndarray], order: np.ndarray) -> None:
        """Copy in the rows of ``get_state``, so that row ``i`` is the saved row ``order[i]``."""
        filled = len(order)
        for array, name in zip(self.arrays, ("current", "following"), strict=True):
            saved = check_array(state[name], (filled, *array.shape[1:]), self.dtype, "observations")
            saved.take(order, axis=0, out=array[:filled], mode="clip")  # The default mode makes a temporary copy.


@kernel
def _have_same_bytes(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two uint8 arrays of one length are equal."""
    for start in range(0, len(first), _COMPARED_BLOCK_BYTES):
        first_block = first[start : start + _COMPARED_BLOCK_BYTES]
        second_block = second[start : start + _COMPARED_BLOCK_BYTES]
        difference = np.uint8(0)
        for i in range(len(first_block)):
            difference |= first_block[i] ^ second_block[i]
        if difference:
            return False
    return True


@kernel
def _store_frames(
    frames: np.ndarray, index: np.ndarray, row: int, pool: np.ndarray, users: np.ndarray, free: np.ndarray, n_free: int
) -> int:
    """Put those of a row's frames that are new into the pool, and point ``index[row]`` at all of them.

    :param frames: ``(n_envs, 2 * depth, frame_bytes)``: the observation's frames, and then the next observation's.
    :return: The new ``n_free``. See ``FrameStore`` for this and the other arguments.
    """
    n_frames = frames.shape[1]
    depth = n_frames // 2
    for env in range(len(frames)):
        overwritten = index[row, env].copy()
        # A frame may repeat one of the previous step's next observation, or an earlier one of this step. This step's
        # are filled in as they are stored.
        candidates = np.concatenate((index[row - 1, env, depth:], np.zeros(n_frames, np.int32)))

        for position in range(n_frames):
            frame = frames[env, position]
            number = _NO_FRAME
            for candidate in candidates[: depth + position]:
                if candidate != _NO_FRAME and _have_same_bytes(pool[candidate], frame):
                    number = candidate
                    break
            if number == _NO_FRAME:  # The frame is new, so copy it to a free place.
                n_free -= 1
                number = free[n_free]
                destination = pool[number]
                for i in range(len(frame)):
                    destination[i] = frame[i]
            users[number] += 1
            index[row, env, position] = number
            candidates[depth + position] = number

        # Free the frames that only the overwritten transition used.
        for old_number in overwritten:
            if old_number != _NO_FRAME:
                users[old_number] -= 1
                if users[old_number] == 0:
                    free[n_free] = old_number
                    n_free += 1
    return n_free


class FrameStore:
    """Splits observations into frames along their channels, and keeps a frame that repeats only once.

    With a stack of four, a transition has eight frames of which one is new. A frame is shared only after its bytes have
    been compared, so the store is exact for any sequence of observations: it knows nothing of stacking, episodes or
    lives. If frames repeat less often than those of a stack, the pool grows. The methods are those of ``PlainStore``.
    """

    def __init__(self, rows: int, n_envs: int, shape: tuple[int, ...], dtype: DTypeLike):
        self.rows = rows
        self.n_envs = n_envs
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.channels_last, self.depth, self.frame_bytes = _frame_layout(shape, self.dtype)
        # The distinct frames, as bytes. A frame's number is its place here.
        self.pool = np.zeros((1, self.frame_bytes), np.uint8)
        # For each transition, the numbers of the observation's frames and then of the next observation's.
        self.index = np.zeros((rows, n_envs, 2 * self.depth), np.int32)
        # For each frame of the pool, how many entries of `index` point at it.
        self.users = np.zeros(1, np.int32)
        # A stack of the numbers that no entry points at. Only its first `n_free` entries count.
        self.free = np.zeros(0, np.int32)
        self.n_free = 0

    def bytes_when_full(self) -> int:
        """Estimate the RAM of a full store, if each step brings one new picture: in colour, if the channels allow."""
        new_frames_per_step = 3 if self.depth % 3 == 0 else 1
        return self.index.nbytes + self.rows * self.n_envs * self.frame_bytes * new_frames_per_step

    def _grow(self) -> None:
        """Enlarge the pool by at least the frames of one row."""
        size = len(self.pool)
        new_size = size + size // _POOL_GROWTH_DIVISOR + self.index[0].size
        if size == 1:
            # At the first write, reserve one frame for each transition. Zeros take no RAM until they are written.
            self.pool = np.zeros((new_size + self.rows * self.n_envs, self.frame_bytes), np.uint8)
        else:
            try:  # In place where the allocator can, since two pools may not fit in RAM.
                self.pool.resize((new_size, self.frame_bytes))
            except ValueError:  # A view of the pool is still in use, such as one from `get_state`.
                extension = np.zeros((new_size - size, self.frame_bytes), np.uint8)
                self.pool = np.concatenate((self.pool, extension))
        self._count_users()

    def _count_users(self) -> None:
        """Work out ``users``, ``free`` and ``n_free`` afresh from ``index``."""
        self.users = np.bincount(self.index.ravel(), minlength=len(self.pool)).astype(np.int32)
        unused = np.flatnonzero(self.users[1:] == 0) + 1  # All but `_NO_FRAME`.
        self.n_free = len(unused)
        self.free = np.zeros(len(self.pool), np.int32)
        self.free[: self.n_free] = unused[::-1]  # Low numbers go first, which leaves the end of the pool untouched.

    def put(self, row: int, observations: np.ndarray, next_observations: np.ndarray) -> None:
        """Write one row. Both arrays are ``(n_envs, *shape)``."""
        if self.n_free < self.index[0].size:  # Every frame of the row may be new.
            self._grow()
        row_shape = (self.n_envs, *self.shape)
        observations = np.broadcast_to(observations, row_shape)
        next_observations = np.broadcast_to(next_observations, row_shape)
        if self.channels_last:
            observations = np.moveaxis(observations, -1, 1)
            next_observations = np.moveaxis(next_observations, -1, 1)

        frames = np.empty((self.n_envs, 2, *observations.shape[1:]), self.dtype)
        frames[:, 0] = observations
        frames[:, 1] = next_observations
        as_bytes = frames.view(np.uint8).reshape(self.n_envs, 2 * self.depth, self.frame_bytes)
        self.n_free = _store_frames(as_bytes, self.index, row, self.pool, self.users, self.free, self.n_free)

    def get(self, slots: np.ndarray, is_next: bool) -> np.ndarray:
        """Assemble the observations, or the next observations, in ``slots``. ``(B,) -> (B, *shape)``."""
        numbers = self.index.reshape(-1, 2, self.depth)[slots, int(is_next)]
        frames = self.pool.take(numbers, axis=0).view(self.dtype)  # (B, depth, pixels)
        if self.channels_last:
            frames = frames.swapaxes(1, 2)
        return frames.reshape(len(slots), *self.shape)

    def view(self, is_next: bool) -> "_FrameView":
        """Return a read-only stand-in for SB3's array of all observations, or of all next observations."""
        return _FrameView(self, is_next)

    def get_state(self, filled: int) -> dict[str, np.ndarray]:
        """Return views of the first ``filled`` rows of the index, and of the pool up to the last frame in use."""
        index = self.index[:filled]
        return {"index": index, "pool": self.pool[: index.max(initial=0) + 1]}

    def set_state(self, state: dict[str, np.ndarray], order: np.ndarray) -> None:
        """Take over the rows of ``get_state``, so that row ``i`` is the saved row ``order[i]``."""
        index = check_array(state["index"], (len(order), *self.index.shape[1:]), np.int32, "frame index")
        pool = check_array(state["pool"], (len(state["pool"]), self.frame_bytes), np.uint8, "frames")
        if index.min(initial=1) < 1 or index.max(initial=0) >= len(pool):
            raise ValueError("its frame index points outside the frames")
        self.index[: len(order)] = index[order]
        # Copy the pool only if it cannot be written and resized as it is.
        self.pool = np.require(pool, requirements=["C_CONTIGUOUS", "WRITEABLE", "OWNDATA"])
        self._count_users()


class _FrameView:
    """Reads like SB3's ``(rows, n_envs, *shape)`` array, and assembles only the observations that are asked for."""

    def __init__(self, store: FrameStore, is_next: bool):
        self._store = store
        self._is_next = is_next
        self.shape = (store.rows, store.n_envs, *store.shape)
        self.dtype = store.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> np.ndarray:
        if not isinstance(key, tuple):
            key = (key,)
        rows, n_envs, *observation_shape = self.shape

        # The first two entries of the key choose slots.
        all_slots = np.arange(rows * n_envs).reshape(rows, n_envs)
        slots = np.asarray(all_slots[key[:2]])
        observations = self._store.get(slots.ravel(), self._is_next).reshape(*slots.shape, *observation_shape)
        observations.flags.writeable = False  # A write would change only this copy, and be lost in silence.

        # The other entries choose within each observation.
        every_slot = (slice(None),) * slots.ndim
        return observations[every_slot + key[2:]]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def _frame_layout(shape: tuple[int, ...], dtype: np.dtype) -> tuple[bool, int, int]:
    """Return whether an observation's frames lie along its last axis, how many there are, and the bytes in each."""
    channels_last = len(shape) == 3 and shape[2] < min(shape[:2])
    if len(shape) < 3:
        depth = 1
    elif channels_last:
        depth = shape[-1]
    else:
        depth = shape[0]
    return channels_last, depth, math.prod(shape) // depth * dtype.itemsize


def store_for(
    rows: int, n_envs: int, shape: tuple[int, ...], dtype: DTypeLike, optimize_memory_usage: bool
) -> PlainStore | FrameStore:
    """Make the store that suits observations of this shape. Images share their frames, unless those are tiny.

    :param optimize_memory_usage: Treat a vector as one frame, so that a step's next observation and the following
        step's observation are stored once.
    """
    _channels_last, _depth, frame_bytes = _frame_layout(shape, np.dtype(dtype))
    if optimize_memory_usage:
        shares_frames = frame_bytes >= _SMALLEST_FRAME_BYTES_IF_ASKED
    else:
        shares_frames = len(shape) >= 3 and frame_bytes >= _SMALLEST_FRAME_BYTES
    store_class = FrameStore if shares_frames else PlainStore
    return store_class(rows, n_envs, shape, dtype)


def restored_store(
    store: PlainStore | FrameStore, saved: dict[str, np.ndarray], order: np.ndarray
) -> PlainStore | FrameStore:
    """Return a store whose row ``i`` is the saved row ``order[i]``.

    :param store: The empty store that the buffer would use. Saved frames get a ``FrameStore`` whatever this is.
    :param saved: The ``get_state`` of either kind of store.
    """
    if not len(order):
        return store
    has_frames = "pool" in saved
    if has_frames or type(store) is PlainStore:
        store_class = FrameStore if has_frames else PlainStore
        restored = store_class(store.rows, store.n_envs, store.shape, store.dtype)
        restored.set_state(saved, order)
        return restored

    # The images were saved plainly, as by SB3, and share their frames from now on.
    shape = (len(order), store.n_envs, *store.shape)
    current = check_array(saved["current"], shape, store.dtype, "current")
    following = check_array(saved["following"], shape, store.dtype, "following")
    for row, saved_row in enumerate(order):
        store.put(row, current[saved_row], following[saved_row])
    return store
