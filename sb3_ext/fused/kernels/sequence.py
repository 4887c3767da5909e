"""Running a list of instructions in one compiled call. Only here does a tensor's address reach compiled code.

Torch can move a storage at any time and free its old bytes, for example when ``multiprocessing`` pickles a tensor,
which it may do in a thread of its own. No check in Python can rule that out, because that thread may run between the
check and the kernel. So a sequence keeps its storages alive, and the compiled call itself looks up where they are. It
holds the interpreter's lock from then until its last kernel ends, and torch needs that lock to share a storage.

The compiled call gets one array of 64-bit words:

1. The number of storages.
2. Four words for each storage: where torch keeps its address, the expected address, where torch keeps its size, and
   the expected size.
3. For each instruction: the kernel's address, the number of arguments, and the arguments.
"""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch as th

from sb3_ext.fused.kernels.base import INDEX_OUT_OF_RANGE, NOT_A_DISTRIBUTION, WORD_BYTES, Kernel, call_kernel, longs
from sb3_ext.utils.jit import kernel

# How much of torch's C++ storage object is searched for its address and size. The object is longer than this.
_SEARCHED_WORDS = 8
_WORDS_PER_STORAGE = 4
_WORDS_BEFORE_ARGUMENTS = 2


class Location(NamedTuple):
    """A position in a storage, which a kernel gets as an address. The offset counts bytes."""

    storage: th.UntypedStorage
    offset: int


Argument: TypeAlias = th.Tensor | Location | int | float


def _find_storage_fields() -> tuple[int, int] | None:
    """Find where torch's C++ storage object keeps its address and its size, as offsets in bytes.

    Torch does not promise that layout, so it is read from two storages whose addresses and sizes are known. Their
    sizes are arbitrary numbers that no other field is likely to hold. Returns None if the answer is not unique.
    """
    if ctypes.sizeof(ctypes.c_void_p) != WORD_BYTES:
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
    return WORD_BYTES * address_words.pop(), WORD_BYTES * size_words.pop()


_STORAGE_FIELDS = _find_storage_fields()


def can_follow_storages() -> bool:
    """Whether kernels can run safely with this build of torch. If not, everything must run on torch."""
    return _STORAGE_FIELDS is not None


@kernel
def _run_instructions(words: np.ndarray) -> bool:
    """Run the instructions in ``words``. If a storage has moved or changed its size, run none and return False."""
    n_storages = words[0]
    first_instruction = 1 + _WORDS_PER_STORAGE * n_storages
    for at in range(1, first_instruction, _WORDS_PER_STORAGE):
        address = longs(words[at])[0]
        size = longs(words[at + 2])[0]
        if address != words[at + 1] or size != words[at + 3]:
            return False

    words_address = np.int64(words.ctypes.data)
    at = first_instruction
    while at < len(words):
        kernel_address = words[at]
        n_arguments = words[at + 1]
        at += _WORDS_BEFORE_ARGUMENTS
        status = call_kernel(kernel_address, words_address + WORD_BYTES * at)
        if status == NOT_A_DISTRIBUTION:
            raise RuntimeError("The probabilities to draw from are all 0, or one is negative, NaN or infinite.")
        if status == INDEX_OUT_OF_RANGE:
            raise IndexError(
                "An index, such as an action or a discrete observation, is outside its range. Check that the "
                "environment and any demonstrations keep to the spaces that they declare."
            )
        at += n_arguments
    return True


class KernelSequence:
    """Instructions that run one after another, in a single call from Python.

    :param instructions: Each is a kernel and its arguments. A tensor stands for the address of its first element.
    """

    def __init__(self, instructions: Sequence[tuple[Kernel, Sequence[Argument]]]):
        self._instructions: list[tuple[Kernel, list[Location | int | float]]] = []
        # Each storage with the size that the instructions rely on, by the address of torch's C++ object.
        self._storages: dict[int, tuple[th.UntypedStorage, int]] = {}
        for function, arguments in instructions:
            located = [_locate(argument) for argument in arguments]
            self._instructions.append((function, located))
            for argument in located:
                if type(argument) is Location:
                    self._storages[argument.storage._cdata] = (argument.storage, argument.storage.nbytes())
        self._words = self._encode()

    def run(self) -> None:
        """Run the instructions, on their storages wherever those are now."""
        while not _run_instructions(self._words):
            self._words = self._encode()

    def _encode(self) -> np.ndarray:
        """Write the words for the storages' present addresses. The module's docstring gives the layout."""
        if _STORAGE_FIELDS is None:
            raise RuntimeError("sb3_ext's kernels do not work with this build of torch. Use `backend='torch'`.")
        address_field, size_field = _STORAGE_FIELDS

        words = [len(self._storages)]
        addresses: dict[int, int] = {}
        for storage_object, (storage, needed_size) in self._storages.items():
            size = storage.nbytes()
            if size < needed_size:
                raise RuntimeError(
                    f"The storage of a tensor that the model uses was resized from {needed_size} to {size} bytes. "
                    "Give it back its size, or replace the tensor, before you use the model again."
                )
            address = storage.data_ptr()
            addresses[storage_object] = address
            words += [storage_object + address_field, address, storage_object + size_field, size]

        for function, arguments in self._instructions:
            words += [function.address, len(arguments)]
            for argument in arguments:
                if isinstance(argument, Location):
                    words.append(addresses[argument.storage._cdata] + argument.offset)
                elif type(argument) is float:
                    words.append(int(np.float64(argument).view(np.int64)))
                else:
                    words.append(int(argument))
        return np.array(words, np.int64)


def _locate(argument: Argument) -> Location | int | float:
    """Replace a tensor by the location of its first element, and leave other arguments as they are."""
    if not isinstance(argument, th.Tensor):
        return argument
    storage = argument.untyped_storage()
    offset = int(argument.storage_offset()) * argument.element_size()
    overruns_storage = argument.numel() > 0 and offset + argument.nbytes > storage.nbytes()
    if not argument.is_cpu or not argument.is_contiguous() or overruns_storage:
        raise RuntimeError(
            "A kernel needs a contiguous tensor on the CPU, whose storage holds all its elements. If you have resized "
            "a weight's storage, give it back its size. Otherwise use `backend='torch'`."
        )
    return Location(storage, offset)
