"""Running kernels on tensors. This is the only place where a tensor's address reaches compiled code.

Torch can move a storage at any time and free its old memory, for example when ``multiprocessing`` pickles a tensor,
which it may do in a thread of its own. No check in Python can rule that out, because that thread may run between the
check and the kernel. So a table keeps its storages alive, and the compiled call itself looks up where they are. It
holds the interpreter's lock from then until its last kernel ends, and torch needs that lock to share a storage.
"""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch as th

from sb3_ext.fused.kernels.rows import Kernel, call_kernel, longs
from sb3_ext.utils.jit import kernel

_WORD = 8  # Bytes.
_SEARCHED_WORDS = 8  # Torch's record of a storage is longer than this.
_HEADER = 4  # The words that a table has for each storage. See `Table._link`.


class Place(NamedTuple):
    """A position in a storage, which a kernel gets as an address. The offset counts bytes."""

    storage: th.UntypedStorage
    offset: int


Entry: TypeAlias = th.Tensor | Place | int | float


def _find_storage_fields() -> tuple[int, int] | None:
    """Find where torch's record of a storage has its address and its size, as offsets in bytes.

    Torch does not promise that layout, so it is read from two storages whose addresses and sizes are known.
    """
    if ctypes.sizeof(ctypes.c_void_p) != _WORD:
        return None
    address_words = set(range(_SEARCHED_WORDS))
    size_words = set(range(_SEARCHED_WORDS))
    for tensor in (th.empty(1237, dtype=th.uint8, device="cpu"), th.from_numpy(np.empty(4099, np.uint8))):
        storage = tensor.untyped_storage()
        words = (ctypes.c_int64 * _SEARCHED_WORDS).from_address(storage._cdata)
        address_words = {index for index in address_words if words[index] == storage.data_ptr()}
        size_words = {index for index in size_words if words[index] == storage.nbytes()}
    if len(address_words) != 1 or len(size_words) != 1:
        return None
    return _WORD * address_words.pop(), _WORD * size_words.pop()


_STORAGE_FIELDS = _find_storage_fields()


def can_follow_storages() -> bool:
    """Whether tables work with this build of torch. If not, everything must run on torch."""
    return _STORAGE_FIELDS is not None


@kernel
def _run_rows(words: np.ndarray) -> bool:
    """Run a table's rows. If a storage is no longer where they point, run none and return False."""
    start = 1 + _HEADER * words[0]
    for at in range(1, start, _HEADER):
        if longs(words[at])[0] != words[at + 1] or longs(words[at + 2])[0] != words[at + 3]:
            return False
    at = start
    first = np.int64(words.ctypes.data)
    while at < len(words):
        if call_kernel(words[at], first + _WORD * (at + 2)):
            raise IndexError("An index, such as an action or a discrete observation, is outside its range")
        at += 2 + words[at + 1]
    return True


class Table:
    """Kernels with their rows, which run in turn in one compiled call.

    :param rows: Each kernel with its entries. A tensor stands for the address of its first element.
    """

    def __init__(self, rows: Sequence[tuple[Kernel, Sequence[Entry]]]):
        self._rows = [(each, [_as_place(entry) for entry in entries]) for each, entries in rows]
        storages = [entry.storage for _, entries in self._rows for entry in entries if type(entry) is Place]
        # Each storage once, with the size that the rows rely on.
        self._storages = {storage._cdata: (storage, storage.nbytes()) for storage in storages}
        self._words = self._link()

    def run(self) -> None:
        while not _run_rows(self._words):
            self._words = self._link()

    def _link(self) -> np.ndarray:
        """Write the table for where the storages are now.

        It starts with the count of storages. For each follow the location and the expected value of its address, and
        the same of its size. Then come the rows: a kernel's address, the count of its entries, and those.
        """
        if _STORAGE_FIELDS is None:
            raise RuntimeError("sb3_ext's kernels do not work with this build of torch. Use `backend='torch'`.")
        address_field, size_field = _STORAGE_FIELDS
        addresses: dict[int, int] = {}
        words = [len(self._storages)]
        for record, (storage, needed) in self._storages.items():
            size = storage.nbytes()
            if size < needed:
                raise RuntimeError(f"The storage of a tensor that is in use was resized from {needed} to {size} bytes")
            addresses[record] = storage.data_ptr()
            words += [record + address_field, addresses[record], record + size_field, size]
        for each, entries in self._rows:
            words += [each.address, len(entries)]
            for entry in entries:
                if isinstance(entry, Place):
                    words.append(addresses[entry.storage._cdata] + entry.offset)
                elif type(entry) is float:
                    words.append(int(np.float64(entry).view(np.int64)))
                else:
                    words.append(int(entry))
        return np.array(words, np.int64)


def _as_place(entry: Entry) -> Place | int | float:
    if not isinstance(entry, th.Tensor):
        return entry
    storage = entry.untyped_storage()
    offset = int(entry.storage_offset()) * entry.element_size()
    if not entry.is_cpu or not entry.is_contiguous() or (entry.numel() and offset + entry.nbytes > storage.nbytes()):
        raise RuntimeError("A kernel needs a contiguous tensor on the CPU, whose storage holds all its elements")
    return Place(storage, offset)
